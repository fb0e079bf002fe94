"""DiLoCo: many steps alone, then one together."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch

import momentumd as md
from momentumd._adapter_core.diloco import InnerSteps, Position, wanted_for_diloco
from momentumd._adapter_core.pace import Pace
from momentumd._adapter_core.replica import Replica
from momentumd._adapter_core.resuming import trainer_for
from momentumd.torch._cluster_optimizer import WAY_OUT, ClusterOptimizer
from momentumd.torch._load_hooks import LoadHooks
from momentumd.torch._model import TorchModel
from momentumd.torch._pinning import pinning_for
from momentumd_common.rules import Rule

# Its place in a `state_dict` is the first parameter group, since distributed checkpoints keep no other keys.
_POSITION = "diloco_position"
_CARRIED = "diloco_carried_"  # And a rank, since those keep only one rank's value of a key.


class DiLoCo(ClusterOptimizer):
    """Wraps an inner optimizer. After every `inner_steps` of it, `rule` is applied to the mean of `global − local`.

    The first trainer creates the group `name` from its model; any other, however late, starts from the group's
    values. A new group's rounds wait for the trainers that are attached, and its rule is Nesterov's with lr 0.7.
    Persistent buffers are averaged. `param_groups` and `state` are the inner optimizer's. The ranks of
    `process_group`, or those that the model is sharded over, are one trainer. Other options go to
    `client.parameters`.

    With `inner_seconds`, rounds go by the clock, and each trainer is weighted by its steps. With `fragments`, the model
    is sent in so many parts, in turn, and training goes on for `overlap_steps` while each travels.
    """

    _trainer: InnerSteps

    def __init__(
        self,
        client: md.Client,
        name: str,
        model: torch.nn.Module,
        inner: torch.optim.Optimizer,
        *,
        inner_steps: int | None = None,
        inner_seconds: float | None = None,
        fragments: int = 1,
        overlap_steps: int = 0,
        rounds: md.Rounds | Literal[False] | None = None,
        rule: Rule | None = None,
        rules: Mapping[str, Rule] | None = None,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        pace = Pace(inner_steps, inner_seconds, fragments, overlap_steps)
        self.inner = inner
        self.__setstate__({})  # Makes the hooks' lists. The constructor would also make groups of its own.
        self._model = TorchModel(model, name, lambda: inner.param_groups, process_group)
        replica = Replica(client, name, self._model, wanted_for_diloco(rule, rules, rounds, options), WAY_OUT)
        self._model.share_with_others()
        self._model.pinning = pinning_for(replica)
        self.group = replica.group
        self._trainer = trainer_for(replica, pace)
        self._trainer.join()
        self._hooks = LoadHooks(self._trainer, self._model)

    @property
    def param_groups(self) -> Any:
        return self.inner.param_groups

    @param_groups.setter
    def param_groups(self, groups: Any) -> None:
        self.inner.param_groups = groups

    @property
    def state(self) -> Any:
        return self.inner.state

    @state.setter
    def state(self, state: Any) -> None:
        self.inner.state = state

    @property
    def defaults(self) -> Any:
        return self.inner.defaults

    @property
    def inner_steps(self) -> int | None:
        return self._trainer.pace.inner_steps

    @inner_steps.setter
    def inner_steps(self, count: int | None) -> None:
        self._trainer.pace = replace(self._trainer.pace, inner_steps=count)

    @property
    def steps_since_sync(self) -> int:
        return self._trainer.steps

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None, *, weight: float = 1.0) -> Any:
        """An inner step. If it is the round's last, `sync(weight=weight)` follows."""
        accumulation = getattr(self.inner, "gradient_state", None)  # It is there if accelerate has prepared `inner`.
        if (accumulation and not accumulation.sync_gradients) or (closure is None and self._is_dry_run()):
            return self.inner.step(closure)
        self._hooks.stop_waiting()
        is_current = self._trainer.before_step() or closure is not None
        loss = None
        # A step that is skipped still counts, so that every trainer's round ends at the same batch.
        if self._unscale() and is_current:
            loss = self.inner.step(closure)
        self.inner._opt_called = True  # Or a scheduler of `inner` would warn after a skipped step.
        self._trainer.after_step(weight)
        return loss

    def sync(self, *, lr: float | None = None, weight: float = 1.0) -> None:
        """Ends this trainer's part of the round now, waits for the others, and loads the result."""
        self._trainer.sync(lr, weight)

    def finish(self, *, weight: float = 1.0) -> None:
        """Sends any steps since the last round, and tells rounds not to wait for this trainer any more."""
        self._trainer.finish(weight)

    def state_dict(self) -> Any:
        """The inner optimizer's, with this trainer's place in its round, its residuals and any fragment in flight."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        state = self.inner.state_dict()
        first, *others = state["param_groups"]
        own: dict[str, Any] = {_POSITION: str(self._trainer.position())}
        if (carried := self._trainer.carried()).size:
            own[f"{_CARRIED}{self._model.island.index}"] = torch.from_numpy(carried)
        state = state | {"param_groups": [first | own, *others]}
        for hook in self._optimizer_state_dict_post_hooks.values():
            state = hook(self, state) or state
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this class's `state_dict` or the inner optimizer's. Load the model's before or after."""
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        self._require_fit(state_dict)
        groups = [dict(group) for group in state_dict["param_groups"]]
        position = groups[0].pop(_POSITION, None)
        carried = {key: groups[0].pop(key) for key in list(groups[0]) if key.startswith(_CARRIED)}
        self.inner.load_state_dict(state_dict | {"param_groups": groups})
        if position is not None:
            own, place = carried.get(f"{_CARRIED}{self._model.island.index}"), Position.parse(position)
            self._trainer.resume(place, None if own is None else own.cpu().numpy().copy())
            if place.steps:
                self._hooks.await_forward()
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def _require_fit(self, state_dict: Mapping[str, Any]) -> None:
        """PyTorch would take another optimizer's state, or another model's, and fail or go wrong at a later step."""
        self._model.refresh()
        theirs = state_dict.get("param_groups", ())
        sizes = [[len(group["params"]) for group in groups] for groups in (theirs, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise _foreign(f"its groups have {sizes[0]} parameters, not {sizes[1]}")
        for saved, ours in zip(theirs, self.param_groups, strict=True):
            if missing := (_OWN_ARGUMENTS & self.defaults.keys()) - saved.keys():
                raise _foreign(f"it has no {min(missing)!r}, so it is not of {type(self.inner).__name__}")
            for key, parameter in zip(saved["params"], ours["params"], strict=True):
                for slot, value in state_dict["state"].get(key, {}).items():
                    if slot in _SHAPED_SLOTS and torch.is_tensor(value) and value.shape != parameter.shape:
                        name = self._model.name_of(parameter)
                        raise _foreign(f"its {slot} for {name!r} has the shape {tuple(value.shape)}")


# What tells PyTorch's optimizers apart, and their slots that have a parameter's shape. Others' may be factored.
_OWN_ARGUMENTS = frozenset({"betas", "momentum", "dampening", "alpha", "lr_decay", "rho"})
_SHAPED_SLOTS = frozenset({"momentum_buffer", "exp_avg", "exp_avg_sq", "square_avg", "sum"})


def _foreign(why: str) -> md.Error:
    return md.InvalidArgument(
        f"this state_dict is another optimizer's: {why}; load only the model's weights", "FOREIGN_STATE"
    )
