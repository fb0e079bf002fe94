"""Update rules: how a gradient changes values and their slots."""

import math
import numbers
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from momentumd_protos.errors import InvalidArgument


def checked_rate(value: object, what: str) -> float:
    """`value` as a float, if it is a finite number that is not negative."""
    if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
        number = float(value)  # type: ignore[arg-type]
        if math.isfinite(number) and number >= 0:
            return number
    raise InvalidArgument(f"{what} must be a finite number, zero or more, not {value!r}", "BAD_RULE")


@dataclass(frozen=True)
class Momentum:
    """Gradient descent with momentum μ.

    TensorFlow's and PyTorch's form:  a = μa + g;  w -= lr·a,  or with Nesterov  w -= lr·(g + μa).
    Keras's form:  v = μv − lr·g;  w += v,  or with Nesterov  w += μv − lr·g.

    They agree until `lr` changes: since `a` excludes it, a new `lr` rescales past gradients too, while `v`
    keeps them as they were. Weight decay follows the form: PyTorch adds `weight_decay·w` to `g`, and Keras
    first shrinks `w` by `lr·weight_decay·w`.
    """

    lr: float
    momentum: float = 0.9
    nesterov: bool = False
    form: Literal["tensorflow", "keras"] = "tensorflow"
    weight_decay: float = 0.0

    slots: ClassVar[int] = 1

    def __post_init__(self) -> None:
        for name in ("lr", "momentum", "weight_decay"):
            object.__setattr__(self, name, checked_rate(getattr(self, name), name))
        if self.form not in ("tensorflow", "keras"):
            raise InvalidArgument(f"form must be 'tensorflow' or 'keras', not {self.form!r}", "BAD_RULE")


Rule: TypeAlias = Momentum


def checked_rule(rule: object) -> Rule | None:
    if rule is not None and not isinstance(rule, Rule):
        raise InvalidArgument(f"a rule must be one such as momentumd.Momentum(lr=0.1), not {rule!r:.60}", "BAD_RULE")
    return rule
