"""What clients and stored state know of an operator's rule. Its arithmetic stays in the daemons."""

import numbers
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from momentumd_common.errors import FailedPrecondition, InvalidArgument

FLOAT32_MAX = 3.4e38
SLOTS_MAX = 8  # With more, a piece of every plane would not fit in an accelerator's reserve.
ARGUMENTS_MAX = 32
SUPPLIED = ("lr", "step")  # A function that has these keywords gets them from the daemon.

_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")  # A rule's name is part of those of files in Numba's cache.
_DIGEST = re.compile(r"[0-9a-f]{32}")


def checked_identifier(name: object, what: str) -> str:
    if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name):
        raise InvalidArgument(
            f"{what} must be a letter and up to 63 more ASCII letters, digits or underscores, not {name!r:.80}",
            "BAD_RULE",
        )
    return name


def _checked_number(value: object, name: str) -> float:
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if is_number and abs(value) <= FLOAT32_MAX:  # type: ignore[arg-type]
        return float(value)  # type: ignore[arg-type]
    raise InvalidArgument(f"{name} must be a finite number that float32 can hold, not {value!r:.60}", "BAD_RULE")


class Arguments(Mapping[str, float]):
    """Numbers by name, in the order of their names. They cannot be changed, so a rule that has them can be hashed."""

    def __init__(self, given: object = None) -> None:
        given = {} if given is None else given
        if not isinstance(given, Mapping) or len(given) > ARGUMENTS_MAX:
            raise InvalidArgument(
                f"arguments must be a dict of up to {ARGUMENTS_MAX} numbers, not {given!r:.60}", "BAD_RULE"
            )
        names = sorted(checked_identifier(name, "an argument's name") for name in given)
        self._numbers = {name: _checked_number(given[name], name) for name in names}

    def __getitem__(self, name: str) -> float:
        return self._numbers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def __hash__(self) -> int:
        return hash(tuple(self._numbers.items()))

    def __repr__(self) -> str:
        return repr(self._numbers)


@dataclass(frozen=True)
class Definition:
    """manifest.proto describes each field, under RuleDefinition."""

    name: str
    digest: str
    slots: int
    counts_steps: bool
    parameters: tuple[str, ...]
    defaults: Arguments

    def __post_init__(self) -> None:
        checked_identifier(self.name, "a rule's name")
        if self.slots > SLOTS_MAX or len(self.parameters) > ARGUMENTS_MAX:
            raise InvalidArgument(f"a rule has at most {SLOTS_MAX} slots and {ARGUMENTS_MAX} arguments", "BAD_RULE")
        if not _DIGEST.fullmatch(self.digest):
            raise InvalidArgument(f"the digest of the rule {self.name!r} is not 32 hexadecimal digits", "BAD_RULE")

    @property
    def kernel(self) -> str:
        return f"custom_{self.name}_{self.digest}"

    def values_of(self, arguments: Mapping[str, float]) -> tuple[float, ...]:
        """Returns a number for each of `parameters`."""
        if unknown := arguments.keys() - set(self.parameters):
            known = ", ".join(self.parameters) or "none"
            raise InvalidArgument(
                f"the rule {self.name!r} has no argument {min(unknown)!r}; it has {known}", "BAD_RULE"
            )
        values = {**self.defaults, **arguments}
        if missing := set(self.parameters) - values.keys():
            raise InvalidArgument(f"the rule {self.name!r} needs the argument {min(missing)!r}", "BAD_RULE")
        return tuple(values[name] for name in self.parameters)


def find_definition(definitions: Mapping[str, Definition], name: str, holder: str) -> Definition:
    if name not in definitions:
        raise FailedPrecondition(
            f"{holder} has no rule {name!r} (it has {', '.join(sorted(definitions)) or 'none'}); "
            "start every task with --rules and the module that defines it",
            "UNKNOWN_RULE",
        )
    return definitions[name]
