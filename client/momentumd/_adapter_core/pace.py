"""When a DiLoCo trainer takes its outer steps."""

import math
import numbers
from dataclasses import dataclass

import momentumd as md
from momentumd_common.rounds import FRAGMENTS_MAX


def checked_count(count: object, what: str, least: int = 1) -> int:
    if not isinstance(count, numbers.Integral) or int(count) < least:
        raise md.InvalidArgument(f"{what} must be {least} or more, not {count!r}", "BAD_SPEC")
    return int(count)


@dataclass(frozen=True)
class Pace:
    """A pass over the model has one slot for each fragment. A slot ends by steps or by time, whichever is first."""

    inner_steps: int | None
    inner_seconds: float | None = None
    fragments: int = 1
    overlap_steps: int = 0

    def __post_init__(self) -> None:
        if self.inner_steps is None and self.inner_seconds is None:
            raise md.InvalidArgument("give inner_steps, inner_seconds, or both", "BAD_SPEC")
        seconds = self.inner_seconds
        if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 < seconds < math.inf):
            raise md.InvalidArgument(f"inner_seconds must be finite and above zero, not {seconds!r}", "BAD_SPEC")
        for name, least in (("fragments", 1), ("overlap_steps", 0)):
            object.__setattr__(self, name, checked_count(getattr(self, name), name, least))
        if self.fragments > FRAGMENTS_MAX:
            raise md.InvalidArgument(f"fragments may be {FRAGMENTS_MAX} at most, not {self.fragments}", "BAD_SPEC")
        if self.inner_steps is None:
            return
        object.__setattr__(self, "inner_steps", checked_count(self.inner_steps, "inner_steps"))
        if self.inner_steps // self.fragments < max(self.overlap_steps, 1):
            raise md.InvalidArgument(
                f"a fragment lands before the next leaves, so with fragments={self.fragments} and "
                f"overlap_steps={self.overlap_steps}, inner_steps must be "
                f"{self.fragments * max(self.overlap_steps, 1)} or more, not {self.inner_steps}",
                "BAD_SPEC",
            )

    @property
    def streams(self) -> bool:
        return self.fragments > 1 or self.overlap_steps > 0

    @property
    def slot_s(self) -> float:
        return math.inf if self.inner_seconds is None else self.inner_seconds / self.fragments

    def slot_steps(self, version: int) -> float:
        """Returns how many steps come before the round with that base."""
        if self.inner_steps is None:
            return math.inf
        fragment = version % self.fragments
        return (fragment + 1) * self.inner_steps // self.fragments - fragment * self.inner_steps // self.fragments

    def weight_of(self, weight: float, steps: int) -> float:
        return weight if self.inner_seconds is None else weight * max(steps, 1)
