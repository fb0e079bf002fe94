"""DiLoCo: many steps alone, then one together."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

import momentumd as md
from momentumd._adapting import OUTER_RULE, checked_inner_steps
from momentumd.torch._replica import Replica, names_in
from momentumd_protos.rules import Rule


class DiLoCo:
    """Wraps an inner optimizer. After every `inner_steps` of it, `rule` is applied to the mean of `global − local`.

    The first trainer creates the group `name` from its model; any other, however late, starts from the group's
    values. Persistent buffers are averaged. The inner optimizer's state stays with this trainer, and
    schedulers attach to it. Other options go to `client.parameters`.
    """

    def __init__(
        self,
        client: md.Client,
        name: str,
        model: torch.nn.Module,
        inner: torch.optim.Optimizer,
        *,
        inner_steps: int,
        rounds: md.Rounds | None = None,
        rule: Rule | None = OUTER_RULE,
        rules: Mapping[str, Rule] | None = None,
        **options: Any,
    ) -> None:
        self.inner = inner
        self.inner_steps = checked_inner_steps(inner_steps)
        self.steps_since_sync = 0
        trained = [each for group in inner.param_groups for each in group["params"] if each.requires_grad]
        names = names_in(model, trained)
        self._replica = Replica(client, name, model, names, rules or {}, rule=rule, rounds=rounds, **options)
        self.group = self._replica.group

    @property
    def param_groups(self) -> Any:
        return self.inner.param_groups

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None, *, weight: float = 1.0) -> Any:
        """An inner step. If it is the round's last, `sync(weight=weight)` follows."""
        loss = self.inner.step(closure)
        self.steps_since_sync += 1
        if self.steps_since_sync >= self.inner_steps:
            self.sync(weight=weight)
        return loss

    def sync(self, *, lr: float | None = None, weight: float = 1.0) -> None:
        """Ends this trainer's part of the round now, waits for the others, and loads the result."""
        self._replica.send_changes(lr=lr, weight=weight)
        self.steps_since_sync = 0

    def pull(self) -> None:
        """Drops the inner steps since the last round, and loads the cluster's current values."""
        self._replica.pull()
        self.steps_since_sync = 0

    def state_dict(self) -> Any:
        """The inner optimizer's. The rest is on the cluster."""
        return self.inner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state)
