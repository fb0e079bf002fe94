"""Who is in a round, and when it closes."""

import enum
import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

from momentumd_protos.errors import DataLoss, FailedPrecondition, InvalidArgument
from momentumd_protos.rounds import TRAINERS_MAX, Rounds

_CLOSED_KEPT = 16


class Verdict(enum.Enum):
    WAIT = enum.auto()
    UPLOAD = enum.auto()
    COUNTED = enum.auto()
    APPLIED = enum.auto()
    LATE = enum.auto()
    VOID = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Entry:
    trainer: str
    ticket: str
    base: int
    weight: float
    rates: tuple[tuple[int, float], ...]  # The learning rate of each bucket that has one.
    names: bytes


class Round:
    """The open round of one group, and what is remembered of earlier ones."""

    def __init__(self, base: int) -> None:
        self.base = base
        self.arrived: dict[str, Entry] = {}  # By trainer, in order. All have this base, and the same rates and names.
        self.uploading: dict[str, tuple[str, float]] = {}  # By trainer: the ticket, and when its turn ends.
        self._arrival_s: list[float] = []
        self._known: dict[str, None] = {}  # The trainers of the last round, and those seen since.
        self._misses: dict[str, tuple[str, int]] = {}  # By trainer: the last late ticket, and how many in a row.
        self._closed: deque[tuple[int, frozenset[str]]] = deque(maxlen=_CLOSED_KEPT)  # Bases, with their tickets.

    @property
    def missing(self) -> list[str]:
        return sorted(self._known.keys() - self.arrived.keys())

    def open_s(self, now_s: float) -> float:
        return now_s - self._arrival_s[0] if self._arrival_s else 0.0

    def closes_at_s(self, rounds: Rounds) -> float:
        if len(self.arrived) >= rounds.size:
            return -math.inf
        if rounds.quorum and len(self.arrived) >= rounds.quorum:
            return self._arrival_s[rounds.quorum - 1] + rounds.grace_s
        return math.inf

    def standing(self, entry: Entry) -> Verdict:
        """VOID means that the open round does not have this gradient."""
        if entry.base > self.base:
            raise DataLoss(
                f"the gradient's base is version {entry.base}, but the group is at {self.base}", "STATE_LOST"
            )
        if entry.base < self.base:
            tickets = next((tickets for base, tickets in self._closed if base == entry.base), None)
            return Verdict.UNKNOWN if tickets is None else Verdict.APPLIED if entry.ticket in tickets else Verdict.LATE
        counted = self.arrived.get(entry.trainer)
        return Verdict.COUNTED if counted and counted.ticket == entry.ticket else Verdict.VOID

    def check_fits(self, entry: Entry) -> None:
        if entry.trainer in self.arrived:
            raise FailedPrecondition(
                f"round {self.base + 1} already has a gradient from trainer {entry.trainer!r}; wait for it with "
                f"pull(newer_than={self.base}), and give each trainer its own trainer_id",
                "ALREADY_IN_ROUND",
            )
        first = next(iter(self.arrived.values()), entry)
        if entry.rates != first.rates:
            ours, theirs = (sorted({lr for _, lr in each.rates}) for each in (entry, first))
            raise InvalidArgument(
                f"this gradient's lr is {ours}, but that of trainer {first.trainer!r} is {theirs}", "ROUND_MISMATCH"
            )
        if entry.names != first.names:
            raise InvalidArgument(
                f"this gradient has other names than that of trainer {first.trainer!r}", "ROUND_MISMATCH"
            )

    def enter(self, entry: Entry, turns: int, until_s: float, now_s: float) -> Verdict:
        """Only `turns` trainers upload at once, which bounds the memory of a round."""
        self.check_fits(entry)
        self._meet(entry.trainer)
        self.uploading = {trainer: turn for trainer, turn in self.uploading.items() if turn[1] > now_s}
        if entry.trainer not in self.uploading and len(self.uploading) >= turns:
            return Verdict.WAIT
        self.uploading[entry.trainer] = entry.ticket, until_s
        return Verdict.UPLOAD

    def end_turn(self, entry: Entry) -> None:
        if self.uploading.get(entry.trainer, ("",))[0] == entry.ticket:
            del self.uploading[entry.trainer]

    def share_of(self, entry: Entry) -> float:
        """Its part of the mean of those counted so far and itself."""
        return 1 / (1 + sum(each.weight / entry.weight for each in self.arrived.values()))

    def count(self, entry: Entry, now_s: float) -> None:
        self.arrived[entry.trainer] = entry
        self._arrival_s.append(now_s)
        self._misses.pop(entry.trainer, None)

    def note_late(self, entry: Entry) -> tuple[int, bool]:
        """The trainer's misses in a row, and whether this is a new one."""
        self._meet(entry.trainer)
        ticket, misses = self._misses.pop(entry.trainer, ("", 0))
        is_new = ticket != entry.ticket
        self._misses[entry.trainer] = entry.ticket, misses + is_new
        if len(self._misses) > TRAINERS_MAX:
            del self._misses[next(iter(self._misses))]
        return misses + is_new, is_new

    def void(self) -> None:
        self.arrived, self._arrival_s = {}, []

    def remember(self, base: int, tickets: Collection[str]) -> None:
        if all(known != base for known, _ in self._closed):
            self._closed.append((base, frozenset(tickets)))

    def advance(self, version: int) -> None:
        self._known = dict.fromkeys([*self.arrived, *self.uploading]) or self._known
        self.base, self.uploading = version, {}
        self.void()

    def _meet(self, trainer: str) -> None:
        if len(self._known) < TRAINERS_MAX:
            self._known[trainer] = None
