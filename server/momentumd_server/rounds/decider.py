"""A group's rounds, as a state machine on the task that has its first shard.

Every task prepares its mean, on the disk if it has one. The round is closed at the moment that this task applies
its own; from then on, and after any restart, it brings the others to its version before it does anything else.
"""

import enum
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from momentumd_common.errors import NO_VERDICT, DataLoss, Error, FailedPrecondition, NotFound, reworded
from momentumd_common.layout import Manifest, checked_name
from momentumd_common.rules import clip_scale, scale_to
from momentumd_protos.v1.request_pb2 import Op, Request
from momentumd_protos.v1.rounds_pb2 import Contribution, MoveReply, RoundMove, RoundOp, RoundReply, RoundState
from momentumd_server.machine.canvass import Canvass
from momentumd_server.machine.events import Action, Answer, Call, Event, HungUp, Tell, Told, Wait, checked_move
from momentumd_server.rounds.round import Arrival, Entry, Round
from momentumd_server.runtime.closed_rounds import ClosedRounds

TURNS_MAX = 8
TURNLESS_MAX = 1024  # Gradients that a task holds for trainers that have not asked for a turn.

_TIMEOUT_S = 120.0  # Long enough to put a large mean on a slow disk.
_GATHERING_S = 2.0  # After a start, the trainers of a round with no size get this long to attach.
_LEASE_TICK_S = 0.25
_RUN_SHIFT = 32  # An attempt is the task's run, and then a count.


class Phase(enum.Enum):
    IDLE = enum.auto()  # The group is not in rounds.
    ALIGNING = enum.auto()  # The other tasks are being brought to this one's version.
    OPEN = enum.auto()
    WEIGHING = enum.auto()  # One gradient's norm is being found, to clip it.
    FOLDING = enum.auto()
    MEASURING = enum.auto()
    PREPARING = enum.auto()
    COMMITTING = enum.auto()  # On this task alone.
    REVISING = enum.auto()  # Likewise.


_MOVES = {
    Phase.IDLE: {Phase.ALIGNING, Phase.REVISING},
    Phase.ALIGNING: {Phase.ALIGNING, Phase.OPEN},
    Phase.OPEN: {Phase.WEIGHING, Phase.FOLDING, Phase.MEASURING, Phase.PREPARING, Phase.REVISING},
    Phase.WEIGHING: {Phase.FOLDING, Phase.OPEN},
    Phase.FOLDING: {Phase.OPEN},
    Phase.MEASURING: {Phase.PREPARING, Phase.OPEN},
    Phase.PREPARING: {Phase.COMMITTING, Phase.OPEN},
    Phase.COMMITTING: {Phase.ALIGNING},
    Phase.REVISING: {Phase.IDLE},
}
_ADDING = (Phase.WEIGHING, Phase.FOLDING)
_TAKING = (Phase.OPEN, *_ADDING)


class Group(Protocol):
    """This task's part of the group. The machine only reads it."""

    manifest: Manifest
    version: int
    closed: ClosedRounds


class Observer(Protocol):
    def closed(self, state: RoundState, arrivals: Sequence[Arrival], accounts: Collection[MoveReply]) -> None:
        """`accounts` are the tasks' answers to PREPARE."""

    def voided(self, number: int, cause: Error) -> None: ...

    def held_up(self, cause: Error) -> None: ...

    def late(self, trainer: str) -> None: ...


@dataclass(frozen=True)
class Terms:
    run: int  # Higher at each start of a task that keeps its state.
    lease_s: float
    in_flight_bytes: int


class Decider:
    def __init__(self, group: Group, terms: Terms, observer: Observer, now_s: float) -> None:
        self.phase = Phase.IDLE
        self._group = group
        self._terms = terms
        self._observer = observer
        self._gathered_s = now_s + _GATHERING_S
        self._round = Round(group.version, now_s)
        self._attempt = (terms.run << _RUN_SHIFT) + 1
        self._canvass = Canvass("MoveRound", {}, _TIMEOUT_S)
        self._folding: Entry | None = None
        self._fold = RoundMove()  # For that gradient.
        self._refused: tuple[str, Error] | None = None  # The last ticket whose fold was refused, and why.
        self._closing = RoundState()  # The round that is being closed, as it stood.
        self._accounts: list[MoveReply] = []  # The tasks' answers when it was prepared.
        self._revised: RoundMove | None = None
        self._obstacle: Error | None = None
        self._tells: list[Tell] = []

    def state(self, now_s: float) -> RoundState:
        rounds = self._group.manifest.spec.rounds
        return RoundState(
            version=self._round.base,
            arrived=list(self._round.arrived),
            missing=self._round.missing(rounds),
            size=self._round.size(rounds),
            open_s=self._round.open_s(now_s),
            trouble=str(self._obstacle or ""),
            age_s=now_s - self._round.opened_s,
        )

    def wakes_at_s(self, now_s: float) -> float:
        closes_at_s = self._closes_at_s() if self.phase is Phase.OPEN else math.inf
        return min(closes_at_s, now_s + _LEASE_TICK_S if self._round.has_leases else math.inf)

    def handle(self, event: Event, now_s: float) -> list[Action]:
        decision: list[Action] = []
        if isinstance(event, Call):
            decision.append(self._answer(event.request, now_s))
        elif isinstance(event, Told):
            self._hear(event, now_s)
        elif isinstance(event, HungUp) and isinstance(event.request, RoundOp) and event.request.hold:
            self._round.detach(event.request.contribution.trainer, event.request.contribution.ticket)
        else:
            self._round.end_leases(now_s)
        self._go_on(now_s)
        tells, self._tells = self._tells, []
        return [*decision, *tells]

    # Calls

    def _answer(self, request: RoundOp | RoundMove, now_s: float) -> Answer | Wait:
        if isinstance(request, RoundMove):
            return self._revise(request)
        if request.action == RoundOp.ATTACH:
            return self._attach(request, now_s)
        is_in_rounds = self._group.manifest.spec.rounds is not None
        if is_in_rounds and isinstance(self._obstacle, DataLoss | NotFound):
            raise reworded(self._obstacle)
        if request.action == RoundOp.LOOK:
            if not is_in_rounds:
                raise FailedPrecondition(f"{self._group.manifest} does not take gradients in rounds", "WRONG_MODE")
            is_settled = self.phase in _TAKING and now_s < self._closes_at_s()
            return Answer(RoundReply(state=self.state(now_s))) if is_settled or self._obstacle else self._wait()
        entry = Entry.of(request.contribution)
        if is_in_rounds and self.phase in (Phase.IDLE, Phase.ALIGNING, Phase.COMMITTING):
            return self._wait()
        if not is_in_rounds or (entry.base < self._round.base and not self._takes_late(entry)):
            return Answer(self._past_verdict(entry, request.may_be_counted, now_s))
        if entry.base > self._round.base:
            raise DataLoss(
                f"the gradient's base is version {entry.base}, but the group is at {self._round.base}", "STATE_LOST"
            )
        return self._open_verdict(entry, request, now_s)

    def _takes_late(self, entry: Entry) -> bool:
        """A trainer's gradients count in the order of their bases, one for each, so none can count twice."""
        if self._round.has(entry) or (self._folding and self._folding.ticket == entry.ticket):
            return True
        rounds = self._group.manifest.spec.rounds
        is_recent = rounds is not None and entry.fragments <= 1 and self._round.base - entry.base <= rounds.max_lateness
        is_new = self._group.closed.has_none_from(entry.trainer, entry.base)
        return is_recent and is_new and not self._round.was_turned_away(entry)

    def _past_verdict(self, entry: Entry, may_be_counted: bool, now_s: float) -> RoundReply:
        was_applied = self._group.closed.was_applied(entry.trainer, entry.ticket, entry.base)
        if was_applied:
            needs_turns = self._round.size(self._group.manifest.spec.rounds) > self._gradients_that_fit()
            return RoundReply(verdict=RoundReply.APPLIED, next_attempt=0 if needs_turns else self._attempt)
        if was_applied is None and may_be_counted:
            return RoundReply(verdict=RoundReply.UNKNOWN)
        if not self._group.manifest.spec.rounds:
            return RoundReply(verdict=RoundReply.ENDED)
        times_late, is_new = self._round.note_late(entry)
        if is_new:
            self._observer.late(entry.trainer)
        return RoundReply(verdict=RoundReply.LATE, times_late=times_late, state=self.state(now_s))

    def _open_verdict(self, entry: Entry, op: RoundOp, now_s: float) -> Answer | Wait:
        if self._round.has(entry):
            awaits = op.action == RoundOp.AWAIT or op.awaits
            return self._wait() if awaits else Answer(RoundReply(verdict=RoundReply.COUNTED))
        if self._folding and self._folding.ticket == entry.ticket:
            return self._wait()
        if self._refused and self._refused[0] == entry.ticket:
            raise reworded(self._refused[1])
        is_outdated = op.action == RoundOp.COUNT and op.attempt != self._attempt
        if is_outdated or op.action == RoundOp.AWAIT:
            return Answer(RoundReply(verdict=RoundReply.VOID))
        if self.phase not in _TAKING or self._revised or now_s >= self._closes_at_s():
            return self._wait()
        try:
            self._round.check_fits(entry, self._group.manifest.spec.buckets)
        except Error:
            self._round.turn_away(entry)
            raise
        if entry.weight and op.action == RoundOp.ENTER:
            turns = min(max(self._gradients_that_fit(), 1), TURNS_MAX)
            if not self._round.take_turn(entry, turns, now_s + self._terms.lease_s):
                return self._wait()
            return Answer(RoundReply(verdict=RoundReply.UPLOAD, lease_s=self._terms.lease_s, attempt=self._attempt))
        if self.phase is Phase.OPEN and not entry.weight:
            self._round.count(entry, now_s)
            return Answer(RoundReply(verdict=RoundReply.COUNTED))
        if self.phase is Phase.OPEN and self._round.note_staged(entry, op.contribution.share):
            self._start_fold(entry, op.contribution)
        return self._wait()

    def _start_fold(self, entry: Entry, contribution: Contribution) -> None:
        self._folding = entry
        self._fold = RoundMove(action=RoundMove.FOLD, contribution=contribution, share=self._round.share_of(entry))
        self._fold.contribution.base = self._round.base
        if self._clip_each() is None:
            self._move(Phase.FOLDING, self._fold)
        else:
            self._move(Phase.WEIGHING, RoundMove(action=RoundMove.WEIGH, contribution=self._fold.contribution))

    def _clip_each(self) -> float | None:
        rounds = self._group.manifest.spec.rounds
        return rounds.clip_each if rounds else None

    def _attach(self, op: RoundOp, now_s: float) -> Answer | Wait:
        who, reply = op.contribution, RoundReply(lease_s=self._terms.lease_s)
        self._round.attach(
            checked_name(who.trainer, "trainer_id"), checked_name(who.ticket, "a ticket"), now_s + reply.lease_s
        )
        return Wait(lambda _: reply) if op.hold else Answer(reply)

    def _revise(self, move: RoundMove) -> Answer | Wait:
        if self._group.manifest.revision >= move.revised.revision:
            return Answer(MoveReply(version=self._group.version))
        if isinstance(self._obstacle, DataLoss | NotFound):
            raise reworded(self._obstacle)
        self._revised = move
        return Wait(lambda _: reworded(self._obstacle or self._canvass.obstacle, "a round is closing: "))

    def _wait(self) -> Wait:
        return Wait(lambda now_s: RoundReply(verdict=RoundReply.WAIT, state=self.state(now_s)))

    def _gradients_that_fit(self) -> int:
        manifest = self._group.manifest
        sizes = [shard.size * manifest.spec.buckets[shard.bucket].dtype.itemsize for shard in manifest.shards]
        largest_bytes = max(sum(sizes[index] for index in shards) for shards in manifest.shards_by_task.values())
        return min(self._terms.in_flight_bytes // (2 * largest_bytes + 1), TURNLESS_MAX)

    # Moves

    def _closes_at_s(self) -> float:
        rounds = self._group.manifest.spec.rounds
        if not rounds or not self._round.arrived:
            return math.inf
        if self._revised and not self._revised.revised.spec.HasField("rounds"):
            return -math.inf
        return max(self._round.closes_at_s(rounds), -math.inf if rounds.size else self._gathered_s)

    def _go_on(self, now_s: float) -> None:
        if self._revised and self._revised.revised.revision <= self._group.manifest.revision:
            self._revised = None
        if self.phase is Phase.IDLE and self._group.manifest.spec.rounds:
            self._align(self._group.version)
        elif self.phase is Phase.OPEN and now_s >= self._closes_at_s():
            self._closing = self.state(now_s)
            if self._group.manifest.spec.clips and self._round.in_mean:
                self._move(Phase.MEASURING, RoundMove(action=RoundMove.MEASURE, contribution=self._closing_terms()))
            else:
                self._prepare(self._closing_terms())
        elif self.phase in (Phase.IDLE, Phase.OPEN) and self._revised:
            revised = self._revised.revised
            request = Request(ops=[Op(kind=Op.CONFIGURE, object_id=revised.id, manifest=revised)])
            self._canvass = Canvass("Execute", dict.fromkeys(self._own_task(), request), _TIMEOUT_S)
            self._enter(Phase.REVISING)
            self._tells.append(self._canvass.tell())

    def _hear(self, told: Told, now_s: float) -> None:
        if not self._canvass.hear(told):
            self._hear_of_failure(self._canvass.obstacle)
            return
        self._obstacle, replies = None, self._canvass.replies.values()
        if self.phase is Phase.WEIGHING:
            self._fold.scale = scale_to(self._clip_each(), sum(reply.squared_norm for reply in replies))
            self._move(Phase.FOLDING, self._fold)
        elif self.phase is Phase.FOLDING and self._folding:
            self._round.count(self._folding, now_s, self._fold.HasField("scale") and self._fold.scale < 1)
            self._end_fold()
        elif self.phase is Phase.MEASURING:
            terms, squared_norm = self._closing_terms(), sum(reply.squared_norm for reply in replies)
            for rate in terms.rates:
                rate.scale = clip_scale(self._group.manifest.spec.buckets[rate.bucket].rule, squared_norm)
            self._prepare(terms)
        elif self.phase is Phase.PREPARING:
            self._accounts = list(replies)
            commit = RoundMove(action=RoundMove.COMMIT, version=self._round.base + 1)
            self._move(Phase.COMMITTING, commit, self._own_task())
        elif self.phase is Phase.COMMITTING:
            self._observer.closed(self._closing, self._round.arrivals, self._accounts)
            self._align(self._group.version)
        elif self.phase is Phase.REVISING:
            self._round.spans_revisions = bool(self._round.arrived)
            self._gathered_s = max(self._gathered_s, 0.0 if self._round.has_leases else now_s + _GATHERING_S)
            self._enter(Phase.IDLE)
        elif (newest := max(reply.version for reply in replies)) > min(reply.version for reply in replies):
            self._align(newest)  # Shards that have taken steps as they came may differ.
        else:
            self._open(newest, now_s)

    def _hear_of_failure(self, cause: Error) -> None:
        is_lost = any(error.reason == "ROUND_LOST" for error in self._canvass.errors.values())
        is_refused_fold = self.phase in _ADDING and not isinstance(cause, NO_VERDICT)
        if (is_lost and self.phase in (Phase.MEASURING, Phase.PREPARING)) or is_refused_fold:
            self._void(cause, is_lost)
            return
        if str(cause) != str(self._obstacle):
            self._observer.held_up(cause)
        self._obstacle = cause
        self._tells.append(self._canvass.tell())

    def _void(self, cause: Error, is_lost: bool) -> None:
        """Voids the round. Some means may have a gradient that others lack, so all start again."""
        if self._round.arrived:
            self._observer.voided(self._round.base + 1, cause)
        self._round.void()
        self._attempt += 1
        self._obstacle = None
        if self._folding:
            self._refused = None if is_lost else (self._folding.ticket, cause)
            self._end_fold()
        else:
            self._enter(Phase.OPEN)

    def _end_fold(self) -> None:
        assert self._folding
        self._round.end_turn(self._folding)
        self._folding = None
        self._enter(Phase.OPEN)

    def _open(self, version: int, now_s: float) -> None:
        if version != self._round.base:
            rounds = self._group.manifest.spec.rounds
            self._round.advance(version, now_s, takes_late=bool(rounds and rounds.max_lateness))
        self._enter(Phase.OPEN)

    def _closing_terms(self) -> Contribution:
        terms = Contribution(base=self._round.base)
        if entry := self._round.pace_setter():
            terms.fragments = entry.fragments
            for index, lr in entry.learning_rates(self._group.manifest.spec.buckets).items():
                terms.rates.add(bucket=index, lr=lr)
        return terms

    def _prepare(self, terms: Contribution) -> None:
        counted = [
            Contribution(trainer=each.entry.trainer, ticket=each.entry.ticket, turns_missed=each.rounds_late)
            for each in self._round.arrivals
        ]
        self._move(Phase.PREPARING, RoundMove(action=RoundMove.PREPARE, contribution=terms), counted=counted)

    def _align(self, version: int) -> None:
        closed = self._group.closed
        attempt = closed.attempt if closed.version == version else 0
        self._move(Phase.ALIGNING, RoundMove(action=RoundMove.COMMIT, version=version), attempt=attempt)

    def _own_task(self) -> list[str]:
        return [self._group.manifest.shards[0].task]

    def _move(
        self,
        phase: Phase,
        move: RoundMove,
        tasks: Iterable[str] = (),
        attempt: int | None = None,
        counted: Iterable[Contribution] = (),
    ) -> None:
        """Sends a move to every task, unless some are named. Only this one keeps who was `counted`."""
        manifest = self._group.manifest
        move.object_id, move.revision, move.folded = manifest.id, manifest.revision, len(self._round.in_mean)
        move.attempt = self._attempt if attempt is None else attempt
        moves = dict.fromkeys(tasks or manifest.shards_by_task, move)
        moves[manifest.shards[0].task] = own = RoundMove(counted=counted)
        own.MergeFrom(move)
        self._canvass = Canvass("MoveRound", moves, _TIMEOUT_S)
        self._enter(phase)
        self._tells.append(self._canvass.tell())

    def _enter(self, phase: Phase) -> None:
        self.phase = checked_move(_MOVES, self.phase, phase)
