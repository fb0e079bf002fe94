"""Update rules: how a gradient changes values and their slots."""

import copy
import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, InitVar, dataclass, field, fields
from typing import ClassVar, Literal, cast

from momentumd_common.errors import InvalidArgument
from momentumd_common.rule_definitions import FLOAT32_MAX, SUPPLIED, Arguments, Definition, checked_identifier


def checked_rate(value: object, what: str) -> float:
    """`value` as a float, if it is a finite number that is not negative."""
    if isinstance(value, (float, numbers.Real)) or getattr(value, "shape", None) == ():
        number = float(value)  # type: ignore[arg-type]
        if 0 <= number <= FLOAT32_MAX:
            return number
    raise InvalidArgument(
        f"{what} must be a finite number, zero or more, that float32 can hold, not {value!r}", "BAD_RULE"
    )


def _checked_power(value: object, what: str) -> float:
    if isinstance(value, numbers.Real) and -FLOAT32_MAX <= float(value) <= 0:
        return float(value)
    raise InvalidArgument(f"{what} must be a finite number, zero or less, not {value!r}", "BAD_RULE")


def _checked_betas(value: object) -> tuple[float, ...]:
    betas = tuple(checked_rate(each, "a beta") for each in value) if isinstance(value, Iterable) else ()
    if len(betas) != 2 or max(betas) >= 1:
        raise InvalidArgument(f"betas must be two numbers from 0 to below 1, not {value!r}", "BAD_RULE")
    return betas


class Rule:
    """A rule's fields are those of its message in manifest.proto. Its `kernel` names its formula in the server.

    With `clip_norm`, a gradient is first scaled down to that norm. The norm is taken over all the tensors whose
    rules have one, and in rounds over their mean.
    """

    lr: float
    clip_norm: float | None
    counts_steps: ClassVar[bool] = False  # Its numbers depend on how many updates a tensor has had.
    is_row_wise: ClassVar[bool] = False  # Its slots have one number for each row.

    def __post_init__(self) -> None:
        for each in fields(self):  # type: ignore[arg-type]
            value = getattr(self, each.name)
            if each.type is bool:
                object.__setattr__(self, each.name, bool(value))
            elif each.metadata.get("is_negative"):
                object.__setattr__(self, each.name, _checked_power(value, each.name))
            elif each.name == "betas":
                object.__setattr__(self, each.name, _checked_betas(value))
            elif each.type is float or (each.type == float | None and value is not None):
                object.__setattr__(self, each.name, checked_rate(value, each.name))

    @property
    def kernel(self) -> str:
        """Rules with one kernel give their slots one meaning."""
        raise NotImplementedError

    @property
    def slots(self) -> int:
        return 1

    def numbers(self, lr: float, step: int) -> tuple[float, ...]:
        """The kernel's arguments for a tensor's `step`-th update."""
        raise NotImplementedError


@dataclass(frozen=True)
class Momentum(Rule):
    """Gradient descent with momentum μ.

    TensorFlow's and PyTorch's form:  a = μa + g;  w -= lr·a,  or with Nesterov  w -= lr·(g + μa).
    Keras's form:  v = μv − lr·g;  w += v,  or with Nesterov  w += μv − lr·g.

    They agree until `lr` changes: since `a` excludes it, a new `lr` rescales past gradients too, while `v`
    keeps them as they were. Weight decay follows the form: PyTorch adds `weight_decay·w` to `g`, and Keras
    first shrinks `w` by `lr·weight_decay·w`. With no momentum it keeps no slot.
    """

    lr: float
    momentum: float = 0.9
    nesterov: bool = False
    form: Literal["tensorflow", "keras"] = "tensorflow"
    weight_decay: float = 0.0
    clip_norm: float | None = None

    _has_idle_slot = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.form not in ("tensorflow", "keras"):
            raise InvalidArgument(f"form must be 'tensorflow' or 'keras', not {self.form!r}", "BAD_RULE")

    @property
    def kernel(self) -> str:
        kernel = "momentum" if self.slots else "descent"
        return f"keras_{kernel}" if self.form == "keras" else kernel

    @property
    def slots(self) -> int:
        return int(self.momentum != 0 or self._has_idle_slot)

    def with_idle_slot(self) -> "Momentum":
        """Returns an equal rule that keeps a slot even with no momentum, as the objects of format 1 do."""
        rule = copy.copy(self)
        object.__setattr__(rule, "_has_idle_slot", True)
        return rule

    def numbers(self, lr: float, step: int) -> tuple[float, ...]:
        return (lr, self.momentum, self.nesterov, self.weight_decay) if self.slots else (lr, self.weight_decay)


@dataclass(frozen=True)
class Adagrad(Rule):
    """PyTorch's:  s += g²;  w -= lr / (1 + (t − 1)·lr_decay) · g / (√(s + initial_accumulator_value) + eps)."""

    lr: float = 0.01
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    clip_norm: float | None = None

    counts_steps = True

    @property
    def kernel(self) -> str:
        return "adagrad"

    def numbers(self, lr: float, step: int) -> tuple[float, ...]:
        return lr / (1 + (step - 1) * self.lr_decay), self.weight_decay, self.initial_accumulator_value, self.eps


@dataclass(frozen=True)
class Adam(Rule):
    """PyTorch's:  m = β₁m + (1 − β₁)g;  v = β₂v + (1 − β₂)g²;  w -= lr · m / (1 − β₁ᵗ) / (√(v / (1 − β₂ᵗ)) + eps).

    Weight decay is added to `g`. With `amsgrad`, the last line uses the largest `v` so far.
    """

    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    clip_norm: float | None = None

    counts_steps = True
    _decouples: ClassVar[bool] = False

    @property
    def kernel(self) -> str:
        return "amsgrad" if self.amsgrad else "adam"

    @property
    def slots(self) -> int:
        return 3 if self.amsgrad else 2

    def numbers(self, lr: float, step: int) -> tuple[float, ...]:
        first, second = self.betas
        decays = (0.0, 1 - lr * self.weight_decay) if self._decouples else (self.weight_decay, 1.0)
        return lr / (1 - first**step), 1 - first, second, 1 - second, (1 - second**step) ** -0.5, self.eps, *decays


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam whose weight decay first shrinks `w` by `lr·weight_decay·w`, and is not added to `g`."""

    weight_decay: float = 0.01

    _decouples = True


@dataclass(frozen=True)
class FedAdam(Rule):
    """Reddi et al.'s, with no bias correction:  m = β₁m + (1 − β₁)g;  v = β₂v + (1 − β₂)g²;  w -= lr · m / (√v + tau).

    It is Algorithm 2 of "Adaptive Federated Optimization", whose Δ is −g. `v` starts at `initial_accumulator_value`,
    or at tau² if that is None.
    """

    lr: float = 0.01
    betas: tuple[float, float] = (0.9, 0.99)
    tau: float = 0.001
    initial_accumulator_value: float | None = None
    clip_norm: float | None = None

    @property
    def kernel(self) -> str:
        return "fed_adam"

    @property
    def slots(self) -> int:
        return 2

    def numbers(self, lr: float, step: int) -> tuple[float, ...]:
        first, second = self.betas
        initial = self.tau**2 if self.initial_accumulator_value is None else self.initial_accumulator_value
        return lr, 1 - first, 1 - second, initial, self.tau


@dataclass(frozen=True)
class Yogi(FedAdam):
    """FedYogi, from the same algorithm as FedAdam. It differs only in  v -= (1 − β₂) · g² · sign(v − g²)."""

    @property
    def kernel(self) -> str:
        return "yogi"


@dataclass(frozen=True)
class RMSprop(Rule):
    """PyTorch's:  v = αv + (1 − α)g²;  w -= lr · g / (√v + eps).

    Weight decay is added to `g`. `centered` takes the square of a like mean of `g` from `v`. With `momentum`,
    b = μb + g / (√v + eps);  w -= lr·b.  Each of those two takes one more slot.
    """

    lr: float = 0.01
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha > 1:
            raise InvalidArgument(f"alpha must be from 0 to 1, not {self.alpha!r}", "BAD_RULE")

    @property
    def kernel(self) -> str:
        kernel = "centered_rmsprop" if self.centered else "rmsprop"
        return f"{kernel}_with_momentum" if self.momentum else kernel

    @property
    def slots(self) -> int:
        return 1 + self.centered + (self.momentum != 0)

    def numbers(self, lr: float, step: int) -> tuple[float, ...]:
        return lr, self.alpha, 1 - self.alpha, self.eps, self.weight_decay, self.momentum


@dataclass(frozen=True)
class Lion(Rule):
    """Optax's and Keras's:  w -= lr · (sign(β₁m + (1 − β₁)g) + weight_decay·w);  m = β₂m + (1 − β₂)g."""

    lr: float = 0.0001
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.0
    clip_norm: float | None = None

    @property
    def kernel(self) -> str:
        return "lion"

    def numbers(self, lr: float, step: int) -> tuple[float, ...]:
        first, second = self.betas
        return lr, first, 1 - first, second, 1 - second, self.weight_decay


@dataclass(frozen=True)
class RowWiseAdagrad(Rule):
    """FBGEMM's, for tables on CPUs:  s += mean(g²);  w -= lr · g / (√s + eps),  with one `s` for each row."""

    lr: float = 0.01
    eps: float = 1e-10
    clip_norm: float | None = None

    is_row_wise = True

    @property
    def kernel(self) -> str:
        return "row_wise_adagrad"

    def numbers(self, lr: float, step: int) -> tuple[float, ...]:
        return lr, self.eps


@dataclass(frozen=True)
class Ftrl(Rule):
    """Keras's FTRL, with its arguments; `learning_rate` is another name for `lr`. With p = −learning_rate_power:

    n' = n + g²;  z += g + 2·shrinkage·w − (n'ᵖ − nᵖ) / lr · w;  w = (clip(z, ±l1) − z) / ((n'ᵖ + beta) / lr + 2·l2).

    A step whose `lr` is zero changes nothing, where Keras gives NaN.
    """

    lr: float = 0.001
    learning_rate_power: float = field(default=-0.5, metadata={"is_negative": True})
    initial_accumulator_value: float = 0.1
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    l2_shrinkage_regularization_strength: float = 0.0
    beta: float = 0.0
    weight_decay: float = 0.0
    clip_norm: float | None = None
    _: KW_ONLY
    learning_rate: InitVar[float | None] = None

    def __post_init__(self, learning_rate: float | None) -> None:
        if learning_rate is not None:
            object.__setattr__(self, "lr", learning_rate)
        super().__post_init__()

    @property
    def kernel(self) -> str:
        return "ftrl" if self.learning_rate_power == -0.5 else "ftrl_of_any_power"

    @property
    def slots(self) -> int:
        return 2

    def numbers(self, lr: float, step: int) -> tuple[float, ...]:
        return (
            lr,
            -self.learning_rate_power,
            self.initial_accumulator_value,
            self.l1_regularization_strength,
            2 * self.l2_regularization_strength + (self.beta / lr if lr else 0),
            2 * self.l2_shrinkage_regularization_strength,
            self.weight_decay,
        )


@dataclass(frozen=True)
class Average(Rule):
    """w -= g, whatever the `lr`. When `g` is `global − local`, a round gives the trainers' mean.

    It is for buffers such as BatchNorm's, which an optimizer would overshoot: a variance could go below zero.
    """

    lr: ClassVar[float] = 1.0  # type: ignore[misc]
    clip_norm: ClassVar[None] = None  # type: ignore[misc]

    @property
    def kernel(self) -> str:
        return "average"

    @property
    def slots(self) -> int:
        return 0

    def numbers(self, lr: float, step: int) -> tuple[float, ...]:
        return ()


@dataclass(frozen=True)
class Custom(Rule):
    """The operator's function of that name, from a module that `momentumd serve --rules` names.

    `arguments` are numbers for its keyword-only parameters. One that is left out has the function's default.
    """

    name: str
    lr: float
    arguments: Mapping[str, float] = field(default=Arguments())
    clip_norm: float | None = None

    # What the cluster says of the function. These are not fields: they take no part in equality, and `replace`,
    # which may change the name, drops them.
    definition: ClassVar[Definition | None] = None
    _values: ClassVar[tuple[float, ...]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_identifier(self.name, "a rule's name")
        object.__setattr__(self, "arguments", Arguments(self.arguments))
        if supplied := self.arguments.keys() & SUPPLIED:
            raise InvalidArgument(f"the daemon supplies {min(supplied)}; leave it out of `arguments`", "BAD_RULE")

    def defined_by(self, definition: Definition) -> "Custom":
        """Returns an equal rule that has a kernel and slots. Its arguments must be those that the function takes."""
        rule = copy.copy(self)
        vars(rule).update(
            definition=definition, counts_steps=definition.counts_steps, _values=definition.values_of(self.arguments)
        )
        return rule

    def _defined(self) -> Definition:
        if self.definition is None:
            raise InvalidArgument(f"only a cluster knows the slots of the rule {self.name!r}", "BAD_RULE")
        return self.definition

    @property
    def kernel(self) -> str:
        return self._defined().kernel

    @property
    def slots(self) -> int:
        return self._defined().slots

    def numbers(self, lr: float, step: int) -> tuple[float, ...]:
        return lr, step, *self._values


# By their fields' names in the Rule message.
RULES: dict[str, type[Rule]] = {
    "momentum": Momentum,
    "adagrad": Adagrad,
    "adam": Adam,
    "adamw": AdamW,
    "average": Average,
    "row_wise_adagrad": RowWiseAdagrad,
    "ftrl": Ftrl,
    "fed_adam": FedAdam,
    "yogi": Yogi,
    "rmsprop": RMSprop,
    "lion": Lion,
    "custom": Custom,
}


def checked_rule(rule: object) -> Rule | None:
    if rule is not None and type(rule) not in RULES.values():
        raise InvalidArgument(f"a rule must be one such as momentumd.Momentum(lr=0.1), not {rule!r:.60}", "BAD_RULE")
    return cast(Rule | None, rule)


def clip_scale(rule: Rule | None, squared_norm: float) -> float:
    """What to multiply a gradient by, as in torch.nn.utils.clip_grad_norm_."""
    return scale_to(rule.clip_norm if rule else None, squared_norm)


def scale_to(norm: float | None, squared_norm: float) -> float:
    if norm is None or not math.isfinite(squared_norm):
        return 1.0
    return min(norm / (math.sqrt(squared_norm) + 1e-6), 1.0)


def trains(rule: Rule | None) -> bool:
    return rule is not None and not isinstance(rule, Average)
