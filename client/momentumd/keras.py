"""momentumd for Keras 3: callbacks that make `model.fit` one trainer among several, on any back end.

The exchange is in a callback, between batches, so that the train step can still be compiled.
"""

import glob
import re
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

import momentumd as md
from momentumd._adapting import OUTER_RULE, change_as_gradient, checked_inner_steps, step_or_rejoin
from momentumd_protos.dtypes import Array
from momentumd_protos.rules import Rule

__all__ = ["ClusterStep", "DiLoCo", "GradientRecorder"]


class GradientRecorder(keras.optimizers.Optimizer):
    """The optimizer of a `ClusterStep`. It changes no weight, but keeps a step's gradients and rate for the cluster."""

    def __init__(self, learning_rate: Any, **options: Any) -> None:
        super().__init__(learning_rate=learning_rate, **options)
        self.has_callback = False

    def build(self, variables: list[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        self.step_rate = self.add_variable((), name="step_rate", dtype="float32")
        self._gradients = [self.add_variable_from_reference(each, "gradient") for each in variables]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        self._require_callback()
        self.assign(self.step_rate, keras.ops.cast(learning_rate, "float32"))
        # Added, since TensorFlow's sparse gradients may name a row twice.
        self.assign_add(self._gradients[self._get_variable_index(variable)], gradient)

    def finalize_variable_values(self, var_list: list[Any]) -> None:
        self._require_callback()  # `update_step` does not run again once it has been compiled.
        super().finalize_variable_values(var_list)

    def take_gradient(self, variable: Any) -> Array:
        """The gradient that was recorded since the last call, or zeros."""
        slot = self._gradients[self._get_variable_index(variable)]
        gradient = np.array(keras.ops.convert_to_numpy(slot))
        slot.assign(keras.ops.zeros(slot.shape, slot.dtype))
        return gradient

    def _require_callback(self) -> None:
        if not self.has_callback:
            raise md.FailedPrecondition(
                "this optimizer trains nothing by itself; pass its ClusterStep in fit(callbacks=[...])", "NO_CALLBACK"
            )


keras.saving.register_keras_serializable("momentumd")(GradientRecorder)


class _Replica(keras.callbacks.Callback):
    """Keeps a model's weights as a copy of a parameter group."""

    group: md.Group

    def __init__(
        self, client: md.Client, name: str, rules: Mapping[str, Rule] | None, weight: float, **options: Any
    ) -> None:
        super().__init__()
        self.weight = weight
        self._client = client
        self._name = name
        self._rules = dict(rules or {})
        self._options = options

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.model.built:
            raise md.FailedPrecondition("build the model before fit, for instance with keras.Input", "NOT_BUILT")
        self._variables = {_name_of(index, each): each for index, each in enumerate(self.model.weights)}
        # An outer step overshoots, which could make a variance negative.
        averaged = {glob.escape(name): md.Average() for name, each in self._variables.items() if not each.trainable}
        initial = {name: _as_float(each) for name, each in self._variables.items()}
        self.group = self._client.parameters(self._name, initial, rules=averaged | self._rules, **self._options)
        self._load(self.group.pull())

    def _attached_variables(self) -> dict[str, Any]:
        _ = self.model  # On JAX, this is what puts the train step's state back in the variables.
        return self._variables

    def _change_in(self, name: str) -> Array:
        return change_as_gradient(self._received[name], _as_float(self._variables[name]))

    def _step(self, gradients: Mapping[str, Array], rates: dict[str, float] | None) -> None:
        self._load(step_or_rejoin(self.group, gradients, lr=rates, weight=self.weight))

    def _load(self, values: md.Values) -> None:
        self._received = values
        for name, variable in self._variables.items():
            if _is_float(variable):
                variable.assign(values[name].copy())  # A back end may adopt the array, and then change it.
            else:  # An integer that has not changed keeps the digits that float32 lacks.
                local = keras.ops.convert_to_numpy(variable)
                unchanged = local.astype(np.float32) == values[name]
                variable.assign(np.where(unchanged, local, np.rint(values[name]).astype(local.dtype)))


class ClusterStep(_Replica):
    """Applies each batch's gradients on the cluster. Compile with its `optimizer`, and pass it to `fit`.

    The first trainer creates the group `name` from its model, and the others' models are overwritten from it.
    Weights that are not trainable are averaged. `learning_rate` may be a schedule; the rates of `rules` follow it
    in proportion. `weight` is this trainer's share of a round. Other options go to `client.parameters`.
    """

    def __init__(
        self,
        client: md.Client,
        name: str,
        rule: Rule,
        *,
        rules: Mapping[str, Rule] | None = None,
        rounds: md.Rounds | None = None,
        learning_rate: Any = None,
        weight: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(client, name, rules, weight, rule=rule, rounds=rounds, **options)
        rate = getattr(rule, "lr", 0)
        if not rate:
            raise md.InvalidArgument(f"the rule needs an lr above zero, but is {rule!r:.60}", "BAD_RULE")
        self._relative_rates = {"": 1.0} | {
            pattern: each.lr / rate for pattern, each in self._rules.items() if not isinstance(each, md.Average)
        }
        self.optimizer = GradientRecorder(rate if learning_rate is None else learning_rate)

    def on_train_begin(self, logs: Any = None) -> None:
        compiled = self.model.optimizer
        if getattr(compiled, "inner_optimizer", compiled) is not self.optimizer:  # Loss scaling wraps it.
            raise md.FailedPrecondition("compile the model with this callback's `optimizer`", "WRONG_OPTIMIZER")
        if self.model.steps_per_execution != 1:
            raise md.InvalidArgument("each batch needs an exchange, so steps_per_execution must be 1", "BAD_SPEC")
        for variable in self.model.trainable_weights:
            if variable.constraint is not None:
                raise md.InvalidArgument(f"the cluster cannot apply the constraint of {variable.path}", "BAD_SPEC")
        super().on_train_begin(logs)
        self.optimizer.has_callback = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        gradients = {
            name: self.optimizer.take_gradient(each).astype(self._received[name].dtype, copy=False)
            if each.trainable
            else self._change_in(name)
            for name, each in self._attached_variables().items()
        }
        rate = float(keras.ops.convert_to_numpy(self.optimizer.step_rate))
        rates = {each: rate * self._relative_rates[each] for each in self._relative_rates.keys() & self.group.rules}
        self._step(gradients, rates)

    def on_train_end(self, logs: Any = None) -> None:
        self.optimizer.has_callback = False

    def _load(self, values: md.Values) -> None:
        super()._load(values)
        if self.group.rounds is not None:  # A round has one rate, so a late joiner's schedule must catch up.
            self.optimizer.iterations.assign(values.version)


class DiLoCo(_Replica):
    """After every `inner_steps` batches of the model's own optimizer, applies `rule` to the mean of `global − local`.

    Batches that are left over when `fit` ends make one more round. The other arguments are `ClusterStep`'s.
    """

    def __init__(
        self,
        client: md.Client,
        name: str,
        *,
        inner_steps: int,
        rounds: md.Rounds | None = None,
        rule: Rule | None = OUTER_RULE,
        rules: Mapping[str, Rule] | None = None,
        weight: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(client, name, rules, weight, rule=rule, rounds=rounds, **options)
        self.inner_steps = checked_inner_steps(inner_steps)

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._steps_per_call = self.model.steps_per_execution
        self._steps_since_sync = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._steps_since_sync += self._steps_per_call
        if self._steps_since_sync >= self.inner_steps:
            self._sync()

    def on_train_end(self, logs: Any = None) -> None:
        if self._steps_since_sync:
            self._sync()

    def _sync(self) -> None:
        changes = {name: self._change_in(name) for name in self._attached_variables()}
        self._step(changes, None)
        self._steps_since_sync = 0


def _name_of(index: int, variable: Any) -> str:
    """Keras's own numbering of layers depends on what else a process has built, so the position replaces it."""
    return f"{index}/{re.sub(r'_[0-9]+(?=/|$)', '', variable.path)}"


def _is_float(variable: Any) -> bool:
    return "float" in variable.dtype


def _as_float(variable: Any) -> Array:
    """Rules need floats, so counters are stored as float32."""
    return np.asarray(keras.ops.convert_to_numpy(variable), variable.dtype if _is_float(variable) else np.float32)
