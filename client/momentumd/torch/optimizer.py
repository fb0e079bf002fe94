"""An optimizer whose state and arithmetic are on the cluster."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch

import momentumd as md
from momentumd.torch._replica import Replica, names_in, pattern_for
from momentumd_protos.rules import Rule


class Optimizer(torch.optim.Optimizer):
    """Sends the model's gradients to the group `name` at each `step`, and loads the values that come back.

    The first trainer creates the group from its model, and the others' models are overwritten from it.
    Persistent buffers are averaged in the same exchange.

    `param_groups` are as in PyTorch: each may change arguments of `rule`, or give a `"rule"` of its own. Without
    them, every parameter that requires a gradient is trained. `missing_gradients` says what becomes of one that
    has none at a step: "skip" leaves it still, as PyTorch does; "zero" sends zeros, and is the default in rounds,
    where all trainers must send the same names. Other options go to `client.parameters`.
    """

    def __init__(
        self,
        client: md.Client,
        name: str,
        model: torch.nn.Module,
        rule: Rule,
        *,
        param_groups: Iterable[Mapping[str, Any]] | None = None,
        rounds: md.Rounds | None = None,
        missing_gradients: Literal["skip", "zero"] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise md.InvalidArgument("pass the module itself, whose names its parameters are stored under", "BAD_SPEC")
        if missing_gradients not in (None, "skip", "zero"):
            raise md.InvalidArgument(f"missing_gradients is 'skip' or 'zero', not {missing_gradients!r}", "BAD_SPEC")
        if param_groups is None:
            param_groups = [{"params": [each for each in model.parameters() if each.requires_grad]}]
        groups = [dict(group) for group in param_groups]
        self._rules = [_take_rule(group, rule) for group in groups]
        self._replica: Replica | None = None
        super().__init__(groups, {"lr": self._rules[0].lr if groups else 0})
        self._names = [names_in(model, group["params"]) for group in self.param_groups]
        # The first group follows the default rule, and the others' tensors are listed one by one.
        self._patterns = [[""], *([pattern_for(each) for each in names] for names in self._names[1:])]
        rules = {pattern: own for own, group in zip(self._rules, self._patterns, strict=True) for pattern in group}
        every_name = [each for names in self._names for each in names]
        self._replica = Replica(client, name, model, every_name, rules, rule=rules.pop(""), rounds=rounds, **options)
        self.group = self._replica.group
        self._sends_zeros = self.group.rounds is not None if missing_gradients is None else missing_gradients == "zero"

    def step(self, closure: Callable[[], Any] | None = None, *, weight: float = 1.0) -> Any:
        """One exchange. In rounds, `weight` is this trainer's share of the mean, such as its batch's size."""
        assert self._replica
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        gradients: dict[str, torch.Tensor | None] = {}
        rates: dict[str, float] = {}
        for group, rule, names, patterns in zip(
            self.param_groups, self._rules, self._names, self._patterns, strict=True
        ):
            _require_unchanged(group, rule)
            if names:
                rates |= dict.fromkeys(patterns, float(group["lr"]))
            for name, parameter in zip(names, group["params"], strict=True):
                if parameter.grad is not None or (self._sends_zeros and parameter.requires_grad):
                    gradients[name] = parameter.grad
        if gradients:
            self._replica.send_gradients(gradients, lr=rates, weight=weight)
        return loss

    def pull(self) -> None:
        """Loads the cluster's current values into the model."""
        assert self._replica
        self._replica.pull()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._replica is not None:
            raise md.FailedPrecondition(
                "a group's tensors are fixed; list the parameter from the start, with requires_grad=False", "BAD_SPEC"
            )
        super().add_param_group(param_group)


def _take_rule(group: dict[str, Any], default: Rule) -> Any:
    """The group's rule. Its arguments are left in the group in place of it, as PyTorch's optimizers have them."""
    rule = group.pop("rule", default)
    if not dataclasses.is_dataclass(rule) or isinstance(rule, type) or not hasattr(rule, "lr"):
        raise md.InvalidArgument(f"a rule must be one such as momentumd.Adam(lr=0.001), not {rule!r:.60}", "BAD_RULE")
    rule = dataclasses.replace(rule, **{key: group[key] for key in dataclasses.asdict(rule) if key in group})
    group.update(dataclasses.asdict(rule))
    return rule


def _require_unchanged(group: Mapping[str, Any], rule: Any) -> None:
    for field in dataclasses.fields(rule):
        if field.name != "lr" and group[field.name] != getattr(rule, field.name):
            raise md.InvalidArgument(
                f"{field.name} was changed to {group[field.name]!r}, but only lr travels with a step; "
                "change the rule with optimizer.group.configure()",
                "RULE_MISMATCH",
            )
