"""Keeps an optimizer's `param_groups` and its group's rules in step."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import momentumd as md
from momentumd._adapter_core.replica import Replica
from momentumd.torch._model import TorchModel
from momentumd_common.rules import Rule

ParamGroup = dict[str, Any]

# Arguments of PyTorch's optimizers that change a step. A rule that lacks one cannot honour it.
_ARGUMENTS = frozenset(
    {
        *("alpha", "amsgrad", "betas", "centered", "clip_norm", "dampening", "decoupled_weight_decay", "eps"),
        *("initial_accumulator_value", "lr_decay", "maximize", "momentum", "nesterov", "rho", "tau", "weight_decay"),
    }
)
_SCALE = "configured_scale"  # Of a scheduler's rates, which know nothing of `configure`.


def _fields(rule: Any) -> dict[str, Any]:
    if isinstance(rule, md.Custom):  # A parameter group's "name" is its own, and a checkpoint takes only plain values.
        return {"lr": rule.lr, "clip_norm": rule.clip_norm}
    return dataclasses.asdict(rule)


def _arguments(rule: Any) -> dict[str, Any]:
    return {"lr": rule.lr} | _fields(rule)


def _refuse_unknown(group: Mapping[str, Any], rule: Rule, reason: str) -> None:
    for key in sorted(_ARGUMENTS & group.keys() - _arguments(rule).keys()):
        if group[key]:
            raise md.InvalidArgument(f"{type(rule).__name__} cannot honour {key}={group[key]!r}", reason)


def take_rule(group: ParamGroup, default: Rule | None) -> Rule | None:
    """The group's rule. Its arguments are left in the group in place of it, as PyTorch's optimizers have them."""
    rule: Any = group.pop("rule", default)
    if rule is None:
        return None
    if not dataclasses.is_dataclass(rule) or isinstance(rule, type) or not isinstance(rule, Rule):
        raise md.InvalidArgument(f"a rule must be one such as momentumd.Adam(lr=0.001), not {rule!r:.60}", "BAD_RULE")
    _refuse_unknown(group, rule, "BAD_RULE")
    taken: Rule = dataclasses.replace(rule, **{key: group[key] for key in _fields(rule) if key in group})
    group.update(_arguments(taken))
    return taken


class ParamGroups:
    """Each parameter group shows the stored rule of its first pattern. Its other patterns' rates keep in proportion."""

    def __init__(self, replica: Replica, model: TorchModel, rules: list[Rule | None], groups: list[ParamGroup]) -> None:
        self._replica, self._model = replica, model
        self._shown: list[Rule] = []  # Each group's rule, as it was stored when the group last took its arguments.
        self._patterns: list[list[str]] = []
        self._patterns_are_of: tuple[object, object] = (None, None)
        for group, rule, patterns in zip(groups, rules, self._patterns_of(groups), strict=True):
            stored = replica.rates.rules[patterns[0]] if patterns else rule or replica.rates.rules.get("")
            if stored is None:
                raise md.InvalidArgument(f"group {replica.group.name!r} has no rule; pass one", "BAD_RULE")
            self._shown.append(stored)
            for key, value in _arguments(stored).items():
                if key != "lr" and rule is not None:
                    group[key] = value
                group.setdefault(key, value)

    @property
    def default_rule(self) -> Rule:
        return self._shown[0]

    def add(self, group: ParamGroup, rule: Rule | None) -> None:
        assert rule
        self._model.refresh()
        names = [self._model.name_of(each) for each in group["params"]]
        self._replica.rates.want(names, rule)
        self._shown.append(rule)

    def _patterns_of(self, groups: list[ParamGroup]) -> list[list[str]]:
        rates, model = self._replica.rates, self._model
        if self._patterns_are_of[0] is not model.trained or self._patterns_are_of[1] is not rates.rules:
            self._patterns_are_of = model.trained, rates.rules
            self._patterns = [rates.patterns_of(model.names_of(group["params"])) for group in groups]
        return self._patterns

    def follow(self, groups: list[ParamGroup]) -> None:
        """Shows what `configure` has changed."""
        for index, (group, patterns) in enumerate(zip(groups, self._patterns_of(groups), strict=True)):
            old, new = self._shown[index], self._replica.rates.rules[patterns[0]] if patterns else None
            if new is None or new == old:
                continue
            self._shown[index] = new
            for key in _arguments(old).keys() - _arguments(new).keys():
                group.pop(key, None)
            group.update({key: value for key, value in _arguments(new).items() if key != "lr"})
            if new.lr != old.lr and group.get("initial_lr"):
                group[_SCALE] = new.lr / group["initial_lr"]
            elif new.lr != old.lr:
                group["lr"] = new.lr

    def require_unchanged(self, groups: list[ParamGroup]) -> None:
        self._replica.follow_rules()
        self.follow(groups)
        if self._changed(groups):  # Perhaps the group has been configured to match, through another handle.
            self._model.island.each(self._replica.group.refresh)
            self._replica.follow_rules()
            self.follow(groups)
        if changed := self._changed(groups):
            raise md.InvalidArgument(
                f"{changed[0]} was changed to {changed[1]!r}, but only lr travels with a step; "
                "change the rule with optimizer.group.configure()",
                "RULE_MISMATCH",
            )

    def _changed(self, groups: list[ParamGroup]) -> tuple[str, Any] | None:
        for group, rule in zip(groups, self._shown, strict=True):
            for key in _ARGUMENTS.intersection(group) | ({"form"} & group.keys()):
                if _plain(group[key]) != getattr(rule, key, group[key] and None):
                    return key, group[key]
        return None

    def rates(self, groups: list[ParamGroup]) -> dict[str, float]:
        self.follow(groups)
        rates: dict[str, float] = {}
        for group, patterns in zip(groups, self._patterns_of(groups), strict=True):
            rates |= self._replica.rates.scaled(patterns, float(group["lr"]) * group.get(_SCALE, 1))
        return rates

    def load(self, groups: list[ParamGroup], state_dict: Mapping[str, Any]) -> None:
        saved = state_dict.get("param_groups", ())
        why = None
        if any(state_dict.get("state", {}).values()):
            why = "it has slots, and this one's are on the cluster"
        elif len(saved) != len(groups):
            why = f"it has {len(saved)} parameter groups, not {len(groups)}"
        elif any("clip_norm" in ours and "clip_norm" not in theirs for ours, theirs in zip(groups, saved, strict=True)):
            why = "it was not made by momentumd"
        if why:
            raise md.InvalidArgument(
                f"this state_dict is another optimizer's: {why}; load only the model's weights", "FOREIGN_STATE"
            )
        for ours, theirs in zip(groups, saved, strict=True):  # The rule's other arguments are the cluster's.
            ours.update({key: theirs[key] for key in theirs.keys() - _ARGUMENTS - {"params", "param_names", "form"}})


def _plain(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
