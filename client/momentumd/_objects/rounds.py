"""A trainer's side of rounds: ask for a turn, upload the gradient, be counted, and wait."""

import hashlib
import math
import os
import tempfile
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from momentumd._calls.updates import IN_DOUBT
from momentumd._objects.compression import Compressed
from momentumd._objects.handle import Handle
from momentumd._objects.parts import Parts, Share
from momentumd._objects.values_ahead import ValuesAhead
from momentumd_common.backoff import pauses
from momentumd_common.deadline import Deadline
from momentumd_common.dtypes import BYTE, Array
from momentumd_common.errors import (
    NO_VERDICT,
    DataLoss,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    reworded,
)
from momentumd_common.exchange import Exchange
from momentumd_common.layout import checked_name
from momentumd_common.rounds import checked_count
from momentumd_common.rules import checked_rate
from momentumd_protos.v1.request_pb2 import Op
from momentumd_protos.v1.rounds_pb2 import Contribution, Rate, RoundOp, RoundReply, RoundState

if TYPE_CHECKING:
    from momentumd._objects.group import GroupHandle

# Sends a gradient to every task, to be set aside.
Upload: TypeAlias = Callable[[Mapping[str, Array] | Compressed, RoundOp], None]

_SPOOL_BYTES = 1 << 20
_LAST_MOMENT_S = 0.3
_GROUP_IS_GONE = ("DELETED", "RESTORED", "STATE_LOST")  # Its round may have closed first, and be in a backup.
_STAYS = "the gradient stays in its round, so do not send it again; wait for it with pull(newer_than=group.version)"


class LateGradientWarning(UserWarning):
    """A gradient was too old, and was not applied."""


@dataclass(frozen=True)
class TrainerRecord:
    """A trainer's part in a group's recent rounds."""

    name: str
    counted: int  # Its gradients in them.
    late: int  # Those of them that were for an earlier round.
    missed: int  # Others, which came too late to count.
    clipped: int  # By `clip_each`.
    share: float  # Its part of their means, from 0 to 1.
    behind_s: float  # How long after a round's first gradient its own came, on average.


@dataclass(frozen=True)
class Round:
    """How a group's open round stands."""

    version: int  # Its base: the number of updates so far.
    arrived: list[str]
    missing: list[str]  # Trainers of the last round, or seen since, that have not arrived.
    size: int
    open_s: float
    trouble: str  # Why it cannot close, if something is wrong.
    age_s: float = field(default=0.0, compare=False)  # Since the last round closed.
    trainers: list[TrainerRecord] = field(default_factory=list, compare=False)

    @classmethod
    def from_message(cls, state: RoundState) -> "Round":
        trainers = [
            TrainerRecord(each.name, each.counted, each.late, each.missed, each.clipped, each.share, each.behind_s)
            for each in state.trainers
        ]
        arrived, missing = list(state.arrived), list(state.missing)
        return cls(state.version, arrived, missing, state.size, state.open_s, state.trouble, state.age_s, trainers)

    def __str__(self) -> str:
        waiting = self.trouble or (f"waiting for {', '.join(self.missing[:20])}" if self.missing else "")
        return f"round {self.version + 1} has {len(self.arrived)} of {self.size}" + (waiting and f", {waiting}")


@dataclass(slots=True)
class Terms:
    """What a caller says of a gradient, beside its values."""

    weight: float = 1.0
    trainer_id: str | None = None
    base_version: int | None = None
    wait: bool = True
    as_values: Collection[str] = ()
    zero_fill: bool = False
    share: Share | None = None
    turn: "Turn | None" = None
    may_be_counted: bool = False  # Another process may have sent it, under the same ticket.


@dataclass(frozen=True)
class Turn:
    """Makes a gradient that of one fragment of its group."""

    fragments: int
    turns_missed: int
    # A trainer that resumes from a checkpoint sends the gradient again under these, so that it counts once.
    ticket: str
    trainer: str


@dataclass(eq=False)
class _Gradient:
    contribution: Contribution
    flats: Callable[[], Mapping[str, Array] | Compressed]
    compressed: Compressed | None = None
    may_be_counted: bool = False  # It must not be sent in any other way until the decider has said that it is not.
    was_counted: bool = False
    awaits: bool = False  # Its first COUNT is answered when the round has closed.

    def hear(self, reply: RoundReply) -> None:
        if reply.verdict == RoundReply.APPLIED and self.compressed:
            self.compressed.note_applied()


class _Spool:
    """A copy of a gradient whose sender does not wait, in case a restart voids its round. Large ones go to a file."""

    def __init__(self, flats: Mapping[str, Array]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._cover = flats.cover if isinstance(flats, Parts) else None
        self._layout = [(name, flat.size, flat.dtype) for name, flat in flats.items()]
        for flat in flats.values():
            self._file.write(flat.view(BYTE).data)

    def __call__(self) -> Mapping[str, Array]:
        self._file.seek(0)
        flats = {
            name: np.frombuffer(self._file.read(size * dtype.itemsize), dtype) for name, size, dtype in self._layout
        }
        return Parts(flats, self._cover) if self._cover else flats


class Participant:
    def __init__(self, group: "GroupHandle") -> None:
        self._group = weakref.proxy(group)
        self._group_itself = weakref.ref(group)
        self.unsettled: list[_Gradient] = []  # In the open round, as far as is known, and nobody waits for them.
        self._detach: Callable[[], None] | None = None
        self._turnless: dict[tuple[str, int], int] = {}  # The trainer and base that need no turn, and their attempt.

    def look(self, deadline: Deadline) -> Round:
        return Round.from_message((self._ask(RoundOp(action=RoundOp.LOOK), deadline)).state)

    def look_if_in_rounds(self, deadline: Deadline) -> bool:
        try:
            return bool(self._group.manifest.spec.rounds and self.look(deadline))
        except FailedPrecondition as error:
            if error.reason != "WRONG_MODE":
                raise
            return False

    def attach(self, deadline: Deadline) -> None:
        """Rounds with no size wait for this trainer from now on."""
        if self._detach:
            return
        cluster, group = self._group.cluster, self._group
        who = Contribution(trainer=checked_name(cluster.trainer_id, "trainer_id"), ticket=os.urandom(12).hex())

        def renew(deadline: Deadline) -> None:
            cluster.deliver(_question(group, RoundOp(action=RoundOp.ATTACH, contribution=who, hold=True)), deadline)

        self._ask(RoundOp(action=RoundOp.ATTACH, contribution=who), deadline)
        self._detach = self._detach or cluster.keep_attached(self, renew)

    def detach(self) -> None:
        detach, self._detach = self._detach, None
        if detach:
            detach()

    def contribute(
        self,
        flats: Mapping[str, Array],
        upload: Upload,
        rates: Sequence[Rate],
        terms: Terms,
        base: int,
        values: ValuesAhead | None,
        deadline: Deadline,
    ) -> bool | None:
        """Whether it was applied or, if the caller does not wait, counted. None if the group has left rounds."""
        share = terms.share
        other_id = terms.trainer_id or (share and share.trainer_id)
        contribution = Contribution(
            trainer=checked_name(other_id or self._group.cluster.trainer_id, "trainer_id"),
            ticket=os.urandom(12).hex(),
            base=checked_count(base, "base_version", 0, 2**62),
            weight=checked_rate(terms.weight, "weight"),
            rates=rates,
            zero_fill=terms.zero_fill,
        )
        if share:
            contribution.shares, contribution.share = share.count, share.index
            contribution.ticket = _digest([contribution.trainer, base, share.key]).hex()
        elif not terms.zero_fill:
            contribution.names = _digest(sorted(flats))
        sender = contribution.trainer
        if terms.turn:
            contribution.MergeFrom(Contribution(**vars(terms.turn)))
        rounds = self._group.manifest.spec.rounds
        if rounds and not rounds.size and not other_id and sender == contribution.trainer:
            self.attach(deadline)
        self.review(base, deadline, contribution.trainer)
        # With earlier gradients unsettled, the round may be waiting for one of those, which a restart has voided.
        gradient = _Gradient(contribution, lambda: flats, awaits=terms.wait and not self.unsettled)
        gradient.may_be_counted = terms.may_be_counted
        if contribution.weight and (compressed := self._group.compress(flats, sender)):
            gradient.flats, gradient.compressed = lambda: compressed, compressed
        try:
            reply = self._count_without_turn(gradient, upload, values, deadline)
            if reply.verdict in (RoundReply.WAIT, RoundReply.VOID):
                reply, _ = self._submit(gradient, upload, deadline)
            if reply.verdict == RoundReply.COUNTED and terms.wait:
                reply = self._await_close([*self.unsettled, gradient], deadline, upload)
        except BaseException as error:
            if gradient.may_be_counted and (not isinstance(error, Error) or isinstance(error, NO_VERDICT)):
                self._keep(gradient)
                error.add_note(f"momentumd: {_STAYS}")
                error.unfinished = True  # type: ignore[attr-defined]
            elif gradient.may_be_counted and isinstance(error, Error) and error.reason in _GROUP_IS_GONE:
                raise reworded(error, suffix=IN_DOUBT) from None
            raise
        gradient.hear(reply)
        self._turnless = {(contribution.trainer, base + 1): reply.next_attempt}
        if reply.verdict == RoundReply.COUNTED:
            self._keep(gradient)
        elif reply.verdict == RoundReply.UNKNOWN:
            raise FailedPrecondition(f"{self._group.manifest}: {_about(gradient, reply)}", "ROUND_FORGOTTEN")
        elif reply.verdict == RoundReply.LATE:
            self._warn(_about(gradient, reply))
        return None if reply.verdict == RoundReply.ENDED else reply.verdict != RoundReply.LATE

    def settle(self, deadline: Deadline) -> None:
        """Waits for the round of the gradients that were not waited for."""
        self._await_close(list(self.unsettled), deadline)

    def review(self, version: float, deadline: Deadline, trainer: str = "") -> None:
        """Finds out what has become of the unsettled gradients with a base below `version`, and of that trainer's.

        One that a restart has voided is sent again, and one that was not applied is warned of.
        """
        for gradient in list(self.unsettled):
            if gradient.contribution.base < version or gradient.contribution.trainer == trainer:
                self._send_again(gradient, deadline)

    def _send_again(self, gradient: _Gradient, deadline: Deadline) -> tuple[RoundReply, bool]:
        try:
            reply, was_sent = self._submit(gradient, partial(self._group.upload, None, deadline), deadline)
            account = "" if reply.verdict in (RoundReply.COUNTED, RoundReply.APPLIED) else _about(gradient, reply)
        except (InvalidArgument, FailedPrecondition, DataLoss) as error:
            if error.reason not in ("ROUND_MISMATCH", "ALREADY_IN_ROUND", "STATE_LOST"):
                raise
            reply, was_sent = RoundReply(verdict=RoundReply.LATE), False
            account = f"the gradient of trainer {gradient.contribution.trainer!r} was not applied: {error}"
        gradient.hear(reply)
        if reply.verdict != RoundReply.COUNTED and gradient in self.unsettled:
            self.unsettled.remove(gradient)
            if not self.unsettled:
                self._group.cluster.before_close.pop(self, None)
            if account:
                self._warn(account)
        return reply, was_sent

    def _keep(self, gradient: _Gradient) -> None:
        gradient.awaits = False
        if not isinstance(flats := gradient.flats(), Compressed):
            gradient.flats = _Spool(flats if gradient.contribution.weight else {})
        self.unsettled.append(gradient)
        self._group.cluster.before_close[self] = partial(_review_all, self._group_itself())

    def _count_without_turn(
        self, gradient: _Gradient, upload: Upload, values: ValuesAhead | None, deadline: Deadline
    ) -> RoundReply:
        """Spares two round trips, if the decider said after the last round that all its trainers' gradients fit."""
        contribution = gradient.contribution
        attempt = self._turnless.pop((contribution.trainer, contribution.base), 0)
        if not attempt or not contribution.weight or contribution.shares:
            return RoundReply(verdict=RoundReply.VOID)
        if not _uploads(upload, gradient, has_no_turn=True):
            return RoundReply(verdict=RoundReply.VOID)
        reply = RoundReply()
        try:
            if values and gradient.awaits:
                values.ask(contribution.base, deadline)
            reply = self._count(gradient, attempt, deadline)
        finally:
            if values and reply.verdict != RoundReply.APPLIED:
                values.drop()
        gradient.was_counted |= reply.verdict == RoundReply.COUNTED
        if reply.verdict == RoundReply.WAIT:
            self._check_time(reply, deadline)
        return reply

    def _submit(self, gradient: _Gradient, upload: Upload, deadline: Deadline) -> tuple[RoundReply, bool]:
        """The last answer, and whether the gradient had to be sent."""
        contribution, was_sent, pauses_s = gradient.contribution, False, pauses()
        while True:
            op = RoundOp(action=RoundOp.ENTER, contribution=contribution, may_be_counted=gradient.may_be_counted)
            gradient.may_be_counted |= not contribution.weight  # It needs no upload.
            reply = self._ask(op, deadline)
            if reply.verdict == RoundReply.UPLOAD:
                reply, was_sent = self._take_turn(gradient, upload, reply, deadline), True
            if reply.verdict not in (RoundReply.WAIT, RoundReply.VOID):
                gradient.was_counted |= reply.verdict == RoundReply.COUNTED
                return reply, was_sent
            if reply.verdict == RoundReply.VOID:  # Unlike WAIT, it comes at once.
                spare_s = max(deadline.remaining_s() - _LAST_MOMENT_S, 0)
                self._group.cluster.threads.pause(min(next(pauses_s), spare_s))
            self._check_time(reply, deadline)

    def _take_turn(self, gradient: _Gradient, upload: Upload, turn: RoundReply, deadline: Deadline) -> RoundReply:
        contribution = gradient.contribution

        def keep_turn() -> None:
            self._ask(RoundOp(action=RoundOp.ENTER, contribution=contribution), Deadline(turn.lease_s))

        with self._group.cluster.threads.repeating(turn.lease_s / 4, keep_turn):
            if not _uploads(upload, gradient, has_no_turn=False):
                return RoundReply(verdict=RoundReply.VOID)
        return self._count(gradient, turn.attempt, deadline)

    def _count(self, gradient: _Gradient, attempt: int, deadline: Deadline) -> RoundReply:
        count = RoundOp(action=RoundOp.COUNT, contribution=gradient.contribution, attempt=attempt, may_be_counted=True)
        count.awaits, gradient.awaits, gradient.may_be_counted = gradient.awaits, False, True
        reply = self._ask(count, deadline)
        if reply.verdict == RoundReply.VOID:  # That attempt is over, so no late COUNT can count it either.
            gradient.may_be_counted = gradient.was_counted
        return reply

    def _await_close(self, gradients: list[_Gradient], deadline: Deadline, upload: Upload | None = None) -> RoundReply:
        """Gives the last one's verdict. With `upload`, that one is its caller's, and is not among the unsettled."""
        *earlier, last = gradients
        is_doubtful = bool(earlier)  # A restart may have voided those.
        while True:
            while is_doubtful:
                outcomes = [self._send_again(each, deadline) for each in earlier]
                outcomes.append(self._submit(last, upload, deadline) if upload else self._send_again(last, deadline))
                is_doubtful = bool(earlier) and any(was_sent for _, was_sent in outcomes)
                if (reply := outcomes[-1][0]).verdict != RoundReply.COUNTED:
                    return reply
            reply = self._ask(
                RoundOp(action=RoundOp.AWAIT, contribution=last.contribution, may_be_counted=True), deadline
            )
            if reply.verdict not in (RoundReply.WAIT, RoundReply.VOID):
                return reply
            self._check_time(reply, deadline)
            is_doubtful = reply.verdict == RoundReply.VOID

    def _check_time(self, reply: RoundReply, deadline: Deadline) -> None:
        if deadline.remaining_s() < _LAST_MOMENT_S:
            state = Round.from_message(reply.state) if reply.HasField("state") else "a task keeps losing its part"
            lacks_trainers = isinstance(state, Round) and not state.trouble and len(state.arrived) < state.size
            advice = "; start the other trainers, or give the rounds a quorum" if lacks_trainers else ""
            raise DeadlineExceeded(
                f"{self._group.manifest} waited {deadline.timeout_s:g} s: {state}{advice}", "ROUND_TIMEOUT"
            )

    def _warn(self, account: str) -> None:
        self._group.cluster.warn(LateGradientWarning(f"{self._group.manifest}: {account}"))

    def _ask(self, op: RoundOp, deadline: Deadline) -> RoundReply:
        group: Handle = self._group
        return (group.run([_question(group, op)], deadline))[0].round


def _uploads(upload: Upload, gradient: _Gradient, has_no_turn: bool) -> bool:
    """False if a task would not set it aside. Only the decider can say what that means for it."""
    try:
        upload(gradient.flats(), RoundOp(contribution=gradient.contribution, has_no_turn=has_no_turn))
    except FailedPrecondition as error:
        if error.reason not in ("WRONG_MODE", "NO_TURN"):
            raise
        return False
    return True


def _review_all(group: "GroupHandle | None", deadline: Deadline) -> None:
    if group:
        group.participant.review(math.inf, deadline)


def _digest(items: Sequence[object]) -> bytes:
    return hashlib.blake2b(repr(items).encode(), digest_size=16).digest()


def _question(group: Handle, question: RoundOp) -> Exchange:
    exchange, op = group.new_op(group.manifest.shards[0].task, Op.ROUND)
    op.round.CopyFrom(question)
    op.round.cluster_def.CopyFrom(group.cluster.session.cluster_def)
    return exchange


def _about(gradient: _Gradient, reply: RoundReply) -> str:
    whose = f"the gradient of trainer {gradient.contribution.trainer!r}"
    if reply.verdict == RoundReply.UNKNOWN:
        return f"{whose} may or may not have been applied: a later one under that trainer_id has been"
    if reply.verdict == RoundReply.ENDED:
        return f"{whose} was not applied: a restart voided its round, and the group has since left rounds"
    advice = (
        "; it keeps missing rounds, so it is too slow for the quorum: raise grace_s or max_lateness, "
        "or give it less work"
    )
    return f"{whose} was not applied: its round had closed without it" + advice * (reply.times_late > 1)
