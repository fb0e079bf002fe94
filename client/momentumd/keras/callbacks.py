"""The callbacks that exchange a model's weights with a group."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import keras
import numpy as np

import momentumd as md
from momentumd._adapter_core.diloco import InnerSteps, wanted_for_diloco
from momentumd._adapter_core.fingerprint import digest_of
from momentumd._adapter_core.group_setup import Wanted
from momentumd._adapter_core.pace import Pace, checked_count
from momentumd._adapter_core.replica import Replica
from momentumd._adapter_core.resuming import trainer_for
from momentumd._adapter_core.step_trainer import Stepper
from momentumd._adapter_core.trainer import Trainer
from momentumd.keras._model import KerasModel
from momentumd.keras.recorder import GradientRecorder
from momentumd_common.dtypes import Array
from momentumd_common.rules import Rule

_WAY_OUT = "call fit() again to go on from the cluster's values"


class _Exchanging(keras.callbacks.Callback):
    """Keeps a model's weights as a copy of a parameter group."""

    group: md.Group
    _trainer: Trainer

    def __init__(self, client: md.Client, name: str, wanted: Wanted, weight: float) -> None:
        super().__init__()
        self.weight = weight
        self._client, self._name, self._wanted = client, name, wanted
        self._weights: KerasModel | None = None
        self._digest_before_fit: bytes | None = None

    def _new_trainer(self, replica: Replica) -> Trainer:
        raise NotImplementedError

    def set_model(self, model: Any) -> None:
        """It comes before any callback's `on_train_begin`, in which one may load weights."""
        super().set_model(model)
        if not self._has_trained(self.model):
            self._digest_before_fit = self._digest() if self.model.built else None

    def _has_trained(self, model: Any) -> bool:
        return self._weights is not None and self._weights.model is model

    def _digest(self) -> bytes:
        return digest_of(np.asarray(keras.ops.convert_to_numpy(each)) for each in self.model.weights)

    def _was_loaded(self) -> bool:
        if not self._has_trained(self.model):
            return self._digest_before_fit not in (None, self._digest())
        replica = self._trainer.replica
        return replica.is_whole and bool(replica.differing([*replica.stepped, *replica.still]))

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.model.built:
            raise md.FailedPrecondition("build the model before fit, for instance with keras.Input", "NOT_BUILT")
        was_loaded = self._was_loaded()
        weights = KerasModel(self.model)
        replica = Replica(self._client, self._name, weights, self._wanted, _WAY_OUT)
        self._weights, self._trainer, self.group = weights, self._new_trainer(replica), replica.group
        self._start(was_loaded)
        weights.announce_loads(self._trainer.note_load)

    def _start(self, was_loaded: bool) -> None:
        self._trainer.enter()
        if was_loaded:  # It is settled before the first batch, as it would be if this callback had come first.
            self._trainer.note_load()
        else:
            self._trainer.replica.load()

    def on_train_end(self, logs: Any = None) -> None:
        assert self._weights
        self._weights.stop_announcing()


class ClusterStep(_Exchanging):
    """Applies each batch's gradients on the cluster. Compile with its `optimizer`, and pass it to `fit`.

    The first trainer creates the group `name` from its model, and the others' models are overwritten from it.
    Statistics are averaged. `learning_rate` may be a schedule; the rates of `rules` follow it in proportion. With
    `gradient_accumulation_steps`, a step sends the mean of so many batches' gradients. `weight` is this trainer's
    share of a round. Other options go to `client.parameters`.
    """

    _trainer: Stepper

    def __init__(
        self,
        client: md.Client,
        name: str,
        rule: Rule,
        *,
        rules: Mapping[str, Rule] | None = None,
        rounds: md.Rounds | None = None,
        learning_rate: Any = None,
        gradient_accumulation_steps: int | None = None,
        weight: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(client, name, Wanted(rule, rules, options | {"rounds": rounds}), weight)
        rate = getattr(rule, "lr", 0)
        if not rate:
            raise md.InvalidArgument(f"the rule needs an lr above zero, but is {rule!r:.60}", "BAD_RULE")
        self._rule_rate = float(np.float32(rate))  # As the optimizer has it.
        accumulated = 1 if gradient_accumulation_steps is None else gradient_accumulation_steps
        self._batches_per_step = checked_count(accumulated, "gradient_accumulation_steps")
        self._batches = 0  # Since the last step.
        self._recorded = 0  # Those of them that loss scaling did not skip.
        self._iterations_before = 0  # What the optimizer's `iterations` was before this batch.
        self.optimizer = GradientRecorder(rate if learning_rate is None else learning_rate)

    def _new_trainer(self, replica: Replica) -> Trainer:
        return Stepper(replica)

    def on_train_begin(self, logs: Any = None) -> None:
        compiled = self.model.optimizer
        if getattr(compiled, "inner_optimizer", compiled) is not self.optimizer:  # Loss scaling wraps it.
            raise md.FailedPrecondition("compile the model with this callback's `optimizer`", "WRONG_OPTIMIZER")
        if self.model.steps_per_execution != 1:
            raise md.InvalidArgument("each batch needs an exchange, so steps_per_execution must be 1", "BAD_SPEC")
        for variable in self.model.trainable_weights:
            if variable.constraint is not None:
                raise md.InvalidArgument(f"the cluster cannot apply the constraint of {variable.path}", "BAD_SPEC")
            if not self.optimizer.knows(variable):
                raise md.FailedPrecondition(
                    f"{variable.path} was unfrozen after this optimizer was built; compile with a new ClusterStep's",
                    "WRONG_OPTIMIZER",
                )
        super().on_train_begin(logs)
        self.optimizer.fit_with_callback.begin(self.model)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # A checkpoint also has the optimizer's variables, which may hold a gradient that has been sent since.
        if self._trainer.is_unsettled and (not self._trainer.settle(before_forward=True) or not self._batches):
            self.optimizer.drop_gradients()
            self._recorded = 0
        self._keep_pace()
        self._iterations_before = self._iterations()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._trainer.replica.model.refresh()
        self._batches += 1
        was_recorded = self._iterations() != self._iterations_before
        self._recorded += was_recorded
        if self._batches < self._batches_per_step:
            return
        recorded, self._batches, self._recorded = self._recorded, 0, 0
        replica = self._trainer.replica
        for name in replica.model.trained & replica.sent.keys():
            gradient = self.optimizer.take_gradient(replica.tensors[name].variable)  # type: ignore[attr-defined]
            replica.sent[name][...] = gradient.reshape(-1)
            if recorded > 1:
                replica.sent[name] /= recorded
        rate = self.optimizer.step_rate if was_recorded else self.optimizer.learning_rate
        scale = float(keras.ops.convert_to_numpy(rate)) / self._rule_rate
        self._trainer.step(
            lambda: sorted(replica.model.trained),
            lambda: {pattern: scale * rate for pattern, rate in replica.rates.own.items()},
            self.weight * (recorded / self._batches_per_step),
        )
        self._keep_pace()

    def on_train_end(self, logs: Any = None) -> None:
        super().on_train_end(logs)
        self.optimizer.fit_with_callback.end()
        self._trainer.detach()

    def _keep_pace(self) -> None:
        """A round has one rate, so the schedule of a trainer that joined late or skipped a batch must catch up."""
        if self.group.rounds is not None:
            self.optimizer.iterations.assign(self.group.version * self._batches_per_step + self._batches)

    def _iterations(self) -> int:
        return int(keras.ops.convert_to_numpy(self.optimizer.iterations))


class DiLoCo(_Exchanging):
    """After every `inner_steps` steps of the model's own optimizer, applies `rule` to the mean of `global − local`.

    A new group's rounds wait for the trainers that are in `fit`, and its rule is Nesterov's with lr 0.7. Steps that
    are left over when `fit` ends make one more round. The other arguments are `ClusterStep`'s.

    With `inner_seconds`, rounds go by the clock, and each trainer is weighted by its steps. With `fragments`, the model
    is sent in so many parts, in turn, and training goes on for `overlap_steps` while each travels.
    """

    _trainer: InnerSteps

    def __init__(
        self,
        client: md.Client,
        name: str,
        *,
        inner_steps: int | None = None,
        inner_seconds: float | None = None,
        fragments: int = 1,
        overlap_steps: int = 0,
        rounds: md.Rounds | Literal[False] | None = None,
        rule: Rule | None = None,
        rules: Mapping[str, Rule] | None = None,
        weight: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(client, name, wanted_for_diloco(rule, rules, rounds, options), weight)
        self._pace = Pace(inner_steps, inner_seconds, fragments, overlap_steps)
        self.inner_steps = self._pace.inner_steps
        self._loaded: Mapping[str, Any] | None = None  # A `state_dict` for the next `fit`.
        self._batches = 0  # Whose gradients the optimizer has accumulated, and not yet applied.

    def _new_trainer(self, replica: Replica) -> Trainer:
        return trainer_for(replica, replace(self._pace, inner_steps=self.inner_steps))

    def state_dict(self) -> dict[str, Array]:
        """This trainer's place in its round, its residuals and any fragment in flight. Save it with the weights."""
        if self._weights is None:
            raise md.FailedPrecondition("a state_dict is for a checkpoint during fit, or after it", "PULL_NEEDED")
        return self._trainer.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next `fit` goes on from there. Load the checkpoint's weights before it too."""
        self._loaded = dict(state_dict)

    def _start(self, was_loaded: bool) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded is None:
            super()._start(was_loaded)
        else:
            self._trainer.join()
            self._trainer.load_state_dict(loaded)

    def on_train_begin(self, logs: Any = None) -> None:
        if self._weights:  # A fit that failed may have left a fragment on its way.
            self._trainer.stop_sending()
        super().on_train_begin(logs)
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        self._batches_per_step = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        self._batches_per_call = self.model.steps_per_execution

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._trainer.is_unsettled:
            self._trainer.before_step(before_forward=True)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.inner_steps != self._trainer.pace.inner_steps:
            self._trainer.pace = replace(self._pace, inner_steps=self.inner_steps)
        steps, self._batches = divmod(self._batches + self._batches_per_call, self._batches_per_step)
        self._trainer.after_step(self.weight, steps)

    def on_train_end(self, logs: Any = None) -> None:
        super().on_train_end(logs)
        self._trainer.finish(self.weight)
