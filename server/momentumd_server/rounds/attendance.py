"""How each trainer has taken part in a group's recent rounds."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from momentumd_common.rounds import TRAINERS_MAX
from momentumd_protos.v1.rounds_pb2 import TrainerReport
from momentumd_server.rounds.round import Arrival
from momentumd_server.runtime.update_log import UPDATES_KEPT

TRAINERS_REPORTED = 200


class _Closed(NamedTuple):
    arrivals: Sequence[Arrival]
    missed: Counter[str]


class Attendance:
    def __init__(self) -> None:
        self._rounds: deque[_Closed] = deque()
        self._entries = 0  # In those. Rounds of very many trainers are forgotten sooner.
        self._missed = Counter[str]()  # In the open round.
        self._reports: list[TrainerReport] | None = None

    def note_missed(self, trainer: str) -> None:
        if trainer in self._missed or len(self._missed) < TRAINERS_REPORTED:
            self._missed[trainer] += 1
            self._reports = None

    def note_round(self, arrivals: Sequence[Arrival]) -> None:
        self._rounds.append(_Closed(arrivals, self._missed))
        self._entries += len(arrivals)
        self._missed, self._reports = Counter(), None
        while len(self._rounds) > UPDATES_KEPT or (self._entries > TRAINERS_MAX and len(self._rounds) > 1):
            self._entries -= len(self._rounds.popleft().arrivals)

    def reports(self) -> list[TrainerReport]:
        """If there are too many, it gives those that have had the most trouble."""
        if self._reports is None:
            found = sorted(self._summed(), key=lambda each: (-each.missed - each.late - each.clipped, each.name))
            self._reports = sorted(found[:TRAINERS_REPORTED], key=lambda each: each.name)
        return self._reports

    def _summed(self) -> list[TrainerReport]:
        missed = sum((closed.missed for closed in self._rounds), self._missed)
        reports = {name: TrainerReport(name=name, missed=count) for name, count in missed.items()}
        means = sum(any(each.entry.weight for each in closed.arrivals) for closed in self._rounds)
        for arrivals, _ in self._rounds:
            heaviest = max((each.entry.weight for each in arrivals), default=0) or 1  # Their own sum could overflow.
            total = sum(each.entry.weight / heaviest for each in arrivals)
            for entry, at_s, rounds_late, is_clipped in arrivals:
                report = reports.setdefault(entry.trainer, TrainerReport(name=entry.trainer))
                report.counted += 1
                report.late += bool(rounds_late or entry.turns_missed)
                report.clipped += is_clipped
                report.share += entry.weight / heaviest / total / means if total else 0
                report.behind_s += (at_s - arrivals[0].at_s - report.behind_s) / report.counted
        return list(reports.values())
