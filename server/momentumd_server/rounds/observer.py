"""Turns what happens in a group's rounds into metrics, log lines and reports."""

import logging
from collections.abc import Collection, Sequence

from momentumd_common.errors import Error
from momentumd_common.rules import clip_scale
from momentumd_protos.v1.rounds_pb2 import MoveReply, RoundState, UpdateReport
from momentumd_server.metrics.counters import Counters
from momentumd_server.rounds.attendance import Attendance
from momentumd_server.rounds.round import Arrival
from momentumd_server.runtime.samples import note_update
from momentumd_server.runtime.store import StoredObject

log = logging.getLogger(__name__)


class RoundObserver:
    def __init__(self, stored: StoredObject, counters: Counters) -> None:
        self.attendance = Attendance()
        self._stored = stored
        self._group = str(stored.manifest)
        self._counters = counters
        self._was_short = False

    def closed(self, state: RoundState, arrivals: Sequence[Arrival], accounts: Collection[MoveReply]) -> None:
        self._note_update(arrivals, accounts)
        self.attendance.note_round(arrivals)
        is_short = len(state.arrived) < state.size
        self._counters.closed_rounds += 1
        self._counters.short_rounds += is_short
        self._counters.round_seconds.observe(state.open_s)
        if is_short and not self._was_short:  # Once for a run of them: rounds may close many times a second.
            log.warning(
                "round %d of %s closed with only %d trainers, without %s",
                state.version + 1,
                self._group,
                len(state.arrived),
                ", ".join(state.missing[:20]) or "some that it has never seen",
                extra={"event": "round_short"},
            )
        elif self._was_short and not is_short:
            log.info("the rounds of %s are full again", self._group, extra={"event": "round_full"})
        self._was_short = is_short

    def _note_update(self, arrivals: Sequence[Arrival], accounts: Collection[MoveReply]) -> None:
        squared_norm, spec = sum(each.squared_norm for each in accounts), self._stored.manifest.spec
        clipped = sum(each.is_clipped for each in arrivals)
        self._counters.clipped_gradients += clipped
        lateness = [each.rounds_late + each.entry.turns_missed for each in arrivals]
        self._counters.late_counted_gradients += sum(map(bool, lateness))
        is_mean_clipped = spec.clips and any(clip_scale(bucket.rule, squared_norm) < 1 for bucket in spec.buckets)
        update = UpdateReport(
            version=self._stored.version,
            gradients=len(arrivals),
            clipped=len(arrivals) if is_mean_clipped else clipped,
            staleness=max(lateness, default=0),
            received_bytes=sum(each.received_bytes for each in accounts),
            sent_bytes=sum(each.sent_bytes for each in accounts),
        )
        note_update(self._stored, update, squared_norm, self._counters)

    def voided(self, number: int, cause: Error) -> None:
        log.warning("round %d of %s starts again: %s", number, self._group, cause, extra={"event": "round_voided"})
        self._counters.voided_rounds += 1

    def held_up(self, cause: Error) -> None:
        if cause.reason == "DELETED":  # On purpose, as by a restore; this task hears of it next.
            return
        log.warning("the rounds of %s are held up: %s", self._group, cause, extra={"event": "round_held_up"})

    def late(self, trainer: str) -> None:
        self.attendance.note_missed(trainer)
        self._counters.late_gradients += 1
