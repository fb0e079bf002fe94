"""How a group takes gradients in rounds."""

import operator
from dataclasses import dataclass

from momentumd_common.errors import InvalidArgument
from momentumd_common.rules import checked_rate

TRAINERS_MAX = 10_000
LATENESS_MAX = 1000
FRAGMENTS_MAX = 1024
COMPRESSIONS = ("int8", "int4", "sparse")


def checked_count(value: object, what: str, least: int, most: int, reason: str = "BAD_ROUNDS") -> int:
    try:
        count = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        count = least - 1
    if not least <= count <= most:
        raise InvalidArgument(f"{what} must be an integer from {least} to {most}, not {value!r:.60}", reason)
    return count


@dataclass(frozen=True)
class Rounds:
    """A round closes with the first `size` trainers, or with `quorum` of them after `grace_s` more.

    With no `size` it waits for the trainers that are attached, and not for those that have ended or died.
    Their weighted mean is applied once. A trainer waits up to `timeout_s` for that, whatever its client's timeout.

    A gradient that is up to `max_lateness` rounds old joins the open round. With `clip_each`, each trainer's gradient
    is scaled down to that norm before it enters the mean.
    """

    size: int | None = None
    quorum: int | None = None
    grace_s: float = 30
    timeout_s: float = 3600
    max_lateness: int = 0
    clip_each: float | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            object.__setattr__(self, "size", checked_count(self.size, "size", 1, TRAINERS_MAX))
        if self.quorum is not None:
            object.__setattr__(self, "quorum", checked_count(self.quorum, "quorum", 1, self.size or TRAINERS_MAX))
        object.__setattr__(self, "grace_s", checked_rate(self.grace_s, "grace_s"))
        object.__setattr__(self, "timeout_s", checked_rate(self.timeout_s, "timeout_s"))
        if not self.timeout_s:
            raise InvalidArgument("timeout_s must be above zero", "BAD_ROUNDS")
        object.__setattr__(self, "max_lateness", checked_count(self.max_lateness, "max_lateness", 0, LATENESS_MAX))
        if self.clip_each is not None:
            object.__setattr__(self, "clip_each", checked_rate(self.clip_each, "clip_each"))
            if not self.clip_each:
                raise InvalidArgument("clip_each must be above zero, or None", "BAD_ROUNDS")
