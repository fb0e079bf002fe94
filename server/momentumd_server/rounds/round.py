"""Who is in a group's open round, and when it closes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from momentumd_common.errors import FailedPrecondition, InvalidArgument
from momentumd_common.layout import Bucket, checked_name
from momentumd_common.rounds import TRAINERS_MAX, Rounds
from momentumd_common.rules import Average, checked_rate
from momentumd_protos.v1.rounds_pb2 import Contribution

SHARES_MAX = 4096


@dataclass(frozen=True)
class Entry:
    trainer: str
    ticket: str
    base: int
    weight: float
    rates: tuple[tuple[int, float], ...]  # The learning rates that it brings, by bucket.
    names: bytes
    shares: int
    fragments: int
    turns_missed: int

    @classmethod
    def of(cls, contribution: Contribution) -> "Entry":
        if not 0 <= contribution.weight < math.inf or len(contribution.names) > 64:
            raise InvalidArgument(f"a weight must be finite and not negative, not {contribution.weight}", "BAD_WEIGHT")
        if not contribution.share < (shares := contribution.shares or 1) <= SHARES_MAX:
            raise InvalidArgument(f"a gradient has up to {SHARES_MAX} shares, numbered from zero", "BAD_REQUEST")
        rates = tuple((rate.bucket, checked_rate(rate.lr, "lr")) for rate in contribution.rates if rate.HasField("lr"))
        trainer, ticket = (
            checked_name(contribution.trainer, "trainer_id"),
            checked_name(contribution.ticket, "a ticket"),
        )
        turn = contribution.fragments, contribution.turns_missed
        return cls(trainer, ticket, contribution.base, contribution.weight, rates, contribution.names, shares, *turn)

    def learning_rates(self, buckets: Sequence[Bucket]) -> dict[int, float]:
        """Returns the rate of each bucket that has one."""
        given = dict(self.rates)
        rules = {index: bucket.rule for index, bucket in enumerate(buckets) if not isinstance(bucket.rule, Average)}
        return {index: given.get(index, rule.lr) for index, rule in rules.items() if rule}


class Arrival(NamedTuple):
    entry: Entry
    at_s: float
    rounds_late: int
    is_clipped: bool


class Round:
    def __init__(self, base: int, now_s: float) -> None:
        self.base = base
        self.opened_s = now_s
        self.arrivals: list[Arrival] = []
        self.arrived: dict[str, Entry] = {}  # By trainer, in order. Those that are late have a lower base.
        self.in_mean: list[Entry] = []  # Those of them with a weight.
        self.spans_revisions = False  # The rules changed while it was open, so its trainers' rates may differ.
        self._uploading: dict[str, tuple[str, float]] = {}  # By trainer: the ticket, and when its turn ends.
        self._staged_shares: dict[str, set[int]] = {}  # By trainer, for the ticket that has the turn.
        self._turned_away: dict[str, str] = {}  # By trainer: the last ticket that was told that it does not count.
        self._known: dict[str, None] = {}  # The trainers of the last round, and those seen since.
        self._misses: dict[str, tuple[str, int]] = {}  # By trainer: the last late ticket, and how many in a row.
        self._attached: dict[tuple[str, str], float] = {}  # By trainer and ticket: when its lease ends.

    def missing(self, rounds: Rounds | None) -> list[str]:
        attached = {trainer for trainer, _ in self._attached}
        expected = self._known.keys() if rounds and rounds.size else attached
        return sorted(expected - self.arrived.keys())

    def size(self, rounds: Rounds | None) -> int:
        return (rounds.size or len(self.arrived) + len(self.missing(rounds))) if rounds else 0

    def open_s(self, now_s: float) -> float:
        return now_s - self.arrivals[0].at_s if self.arrivals else 0.0

    def closes_at_s(self, rounds: Rounds) -> float:
        if self.arrived and len(self.arrived) >= self.size(rounds):
            return -math.inf
        if rounds.quorum and len(self.arrived) >= rounds.quorum:
            return self.arrivals[rounds.quorum - 1].at_s + rounds.grace_s
        return math.inf

    def has(self, entry: Entry) -> bool:
        return entry.trainer in self.arrived and self.arrived[entry.trainer].ticket == entry.ticket

    def was_turned_away(self, entry: Entry) -> bool:
        return self._turned_away.get(entry.trainer) == entry.ticket

    def turn_away(self, entry: Entry) -> None:
        """A copy of its COUNT that was delayed must not join a later round."""
        self.end_turn(entry)
        self._turned_away.pop(entry.trainer, None)
        self._turned_away[entry.trainer] = entry.ticket
        if len(self._turned_away) > TRAINERS_MAX:
            del self._turned_away[next(iter(self._turned_away))]

    def pace_setter(self) -> Entry | None:
        """Returns the gradient whose rates the round has: the last with the newest base."""
        return max(reversed(self.in_mean), key=lambda each: each.base, default=None)

    def check_fits(self, entry: Entry, buckets: Sequence[Bucket]) -> None:
        if entry.trainer in self.arrived:
            raise FailedPrecondition(
                f"round {self.base + 1} already has a gradient from trainer {entry.trainer!r}; wait for it with "
                f"pull(newer_than={self.base}), and give each trainer its own trainer_id",
                "ALREADY_IN_ROUND",
            )
        if not entry.weight or not self.in_mean:
            return
        first = next((each for each in self.in_mean if each.base == self.base), self.in_mean[0])
        if (entry.fragments or 1) != (first.fragments or 1):
            raise InvalidArgument(
                f"this trainer has fragments={entry.fragments or 1}, but trainer {first.trainer!r} has "
                f"{first.fragments or 1}",
                "ROUND_MISMATCH",
            )
        ours, theirs = entry.learning_rates(buckets), first.learning_rates(buckets)
        if ours != theirs and entry.base == first.base == self.base and not self.spans_revisions:
            raise InvalidArgument(
                f"this gradient's lr is {sorted(set(ours.values()))}, but that of trainer {first.trainer!r} is "
                f"{sorted(set(theirs.values()))}",
                "ROUND_MISMATCH",
            )
        if entry.names and first.names and entry.names != first.names:
            raise InvalidArgument(
                f"this gradient has other names than that of trainer {first.trainer!r}", "ROUND_MISMATCH"
            )

    def take_turn(self, entry: Entry, turns: int, until_s: float) -> bool:
        """Returns whether the trainer may upload now.

        Only `turns` trainers upload at once, which bounds the memory of a round.
        """
        self._meet(entry.trainer)
        if entry.trainer not in self._uploading and len(self._uploading) >= turns:
            return False
        if self._uploading.get(entry.trainer, ("",))[0] != entry.ticket:
            self._staged_shares.pop(entry.trainer, None)
        self._uploading[entry.trainer] = entry.ticket, until_s
        return True

    def note_staged(self, entry: Entry, share: int) -> bool:
        """Returns whether all of its shares now are."""
        if entry.shares == 1:
            return True
        if self._uploading.get(entry.trainer, ("",))[0] != entry.ticket:
            return False
        (staged := self._staged_shares.setdefault(entry.trainer, set())).add(share)
        return len(staged) >= entry.shares

    def end_turn(self, entry: Entry) -> None:
        if self._uploading.get(entry.trainer, ("",))[0] == entry.ticket:
            del self._uploading[entry.trainer]
            self._staged_shares.pop(entry.trainer, None)

    def attach(self, trainer: str, ticket: str, until_s: float) -> None:
        if (trainer, ticket) in self._attached or len(self._attached) < 2 * TRAINERS_MAX:
            self._attached[trainer, ticket] = until_s

    def detach(self, trainer: str, ticket: str) -> None:
        self._attached.pop((trainer, ticket), None)

    def end_leases(self, now_s: float) -> None:
        self._attached = {key: until_s for key, until_s in self._attached.items() if until_s > now_s}
        self._uploading = {trainer: turn for trainer, turn in self._uploading.items() if turn[1] > now_s}
        self._staged_shares = {key: each for key, each in self._staged_shares.items() if key in self._uploading}

    @property
    def has_leases(self) -> bool:
        return bool(self._attached or self._uploading)

    def share_of(self, entry: Entry) -> float:
        """Returns a gradient's part of the mean of those counted so far and itself."""
        return 1 / (1 + sum(each.weight / entry.weight for each in self.in_mean))

    def count(self, entry: Entry, now_s: float, is_clipped: bool = False) -> None:
        self.arrived[entry.trainer] = entry
        self.in_mean += [entry] * bool(entry.weight)
        self.arrivals.append(Arrival(entry, now_s, self.base - entry.base, is_clipped))
        self._misses.pop(entry.trainer, None)

    def note_late(self, entry: Entry) -> tuple[int, bool]:
        """Returns the trainer's misses in a row, and whether this is a new one."""
        self._meet(entry.trainer)
        self.turn_away(entry)
        ticket, misses = self._misses.pop(entry.trainer, ("", 0))
        is_new = ticket != entry.ticket
        self._misses[entry.trainer] = entry.ticket, misses + is_new
        if len(self._misses) > TRAINERS_MAX:
            del self._misses[next(iter(self._misses))]
        return misses + is_new, is_new

    def void(self) -> None:
        self.arrived, self.in_mean, self.arrivals, self._staged_shares = {}, [], [], {}

    def advance(self, version: int, now_s: float, takes_late: bool) -> None:
        self._known = dict.fromkeys([*self.arrived, *self._uploading]) or self._known
        self.base, self.opened_s, self.spans_revisions = version, now_s, False
        if not takes_late:
            self._uploading = {}
        self.void()

    def _meet(self, trainer: str) -> None:
        if len(self._known) < TRAINERS_MAX:
            self._known[trainer] = None
