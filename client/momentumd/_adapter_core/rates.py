"""The rules and rates that one trainer goes by."""

from collections.abc import Collection, Mapping

import momentumd as md
from momentumd._adapter_core.group_setup import Opened, with_rate
from momentumd_common.rules import Rule, checked_rate, trains


class Rates:
    """A trainer's own rate for a pattern is the one that it was started with, until `configure` gives another."""

    def __init__(self, opened: Opened) -> None:
        self._group = opened.group
        self._patterns = {name: stored.pattern for name, stored in opened.stored.items()}
        self._wanted = opened.rules
        self._default_changes: dict[Rule | None, Rule | None] = {}  # What `configure` has made of wanted rules.
        self._manifest, self.rules = self._group._handle.manifest, self._group.rules
        self.own = {pattern: rule.lr for pattern, rule in self.rules.items() if rule and trains(rule)}
        for name, rule in self._wanted.items():
            if rule and trains(rule) and self._patterns[name] in self.own:
                self.own[self._patterns[name]] = rule.lr

    def rule_of(self, name: str) -> Rule | None:
        return self.rules[self._patterns[name]]

    def rule_to_train(self, name: str) -> Rule | None:
        """For a tensor that has had none."""
        wanted = self._wanted[name]
        return self._default_changes.get(wanted, wanted) or self.rules.get("")

    def want(self, names: Collection[str], rule: Rule) -> None:
        """Sets the rule that these tensors get if they are unfrozen. One that already has a rule must have this one."""
        for name in names:
            stored = self.rule_of(name) if name in self._patterns else None
            if trains(stored) and with_rate(stored, 0) != with_rate(rule, 0):
                raise md.InvalidArgument(
                    f"the rule of {name!r} is {stored}, not {rule}; change it with configure()", "RULE_MISMATCH"
                )
        self._wanted |= dict.fromkeys(names, rule)

    def follow(self) -> bool:
        """Takes in what the group's handle has learnt of `configure`. True if there was anything."""
        if self._group._handle.manifest is self._manifest:  # Listing the rules at every step would be slow.
            return False
        self._manifest, rules = self._group._handle.manifest, self._group.rules
        if rules == self.rules:
            return False
        old_default, new_default = self.rules.get(""), rules.get("")
        for pattern, rule in rules.items():
            before = self.rules[pattern]
            if rule and trains(rule) and not (before and trains(before) and before.lr == rule.lr):
                self.own[pattern] = rule.lr
        if old_default != new_default:
            for name, pattern in self._patterns.items():
                if not pattern:
                    self._default_changes[self._wanted[name]] = with_rate(new_default, self.own.get("", 0))
        self.rules = rules
        return True

    def followers(self, old_default: Rule | None) -> dict[str, Rule]:
        """Tensors that were unfrozen under the default rule have patterns of their own, but should change with it."""
        new_default = self.rules.get("")
        if new_default is None or new_default == old_default:
            return {}
        return {
            pattern: new_default
            for name, pattern in self._patterns.items()
            if pattern and self._wanted[name] in self._default_changes and self.rules[pattern] == old_default
        }

    def patterns_of(self, names: Collection[str]) -> list[str]:
        """Those that have a rate. The default comes first."""
        found = dict.fromkeys(self._patterns[name] for name in names if name in self._patterns)
        return sorted((pattern for pattern in found if pattern in self.own), key=bool)

    def scaled(self, patterns: list[str], lr: float) -> dict[str, float]:
        """The first pattern gets `lr`, and the others keep their proportion to it."""
        first = self.own[patterns[0]] if patterns else 0
        return {pattern: lr * (self.own[pattern] / first) if first else lr for pattern in patterns}

    def for_step(self, given: float | Mapping[str, float] | None) -> dict[str, float] | None:
        """A rate that is the stored one is left out, so that a `configure` from elsewhere holds at once."""
        if given is None:
            given = {}
        elif not isinstance(given, Mapping):
            given = self.scaled(sorted(self.own, key=bool), checked_rate(given, "lr"))
        rules = self.rules
        rates = self.own | dict(given)
        return {each: rate for each, rate in rates.items() if rate != getattr(rules.get(each), "lr", None)} or None
