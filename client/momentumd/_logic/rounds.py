"""A trainer's side of rounds: ask for a turn, stage the gradient, be counted, and wait."""

import hashlib
import os
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from momentumd._logic.deadline import Deadline
from momentumd._logic.fabric import Job
from momentumd._logic.handle import Handle
from momentumd._logic.session import pauses
from momentumd_protos.dtypes import BYTE, Array
from momentumd_protos.errors import DeadlineExceeded, InvalidArgument
from momentumd_protos.layout import checked_name
from momentumd_protos.rounds import checked_count
from momentumd_protos.rules import checked_rate
from momentumd_protos.v1.request_pb2 import Op
from momentumd_protos.v1.rounds_pb2 import Contribution, Rate, RoundOp, RoundReply, RoundState

# Sends a gradient to every task, to be set aside.
Stage: TypeAlias = Callable[[Mapping[str, Array], Contribution], Job[None]]

_SPOOL_BYTES = 1 << 20
_LAST_MOMENT_S = 0.3


class LateGradientWarning(UserWarning):
    """A gradient was too old, and was not applied."""


@dataclass(frozen=True)
class Round:
    """How a group's open round stands."""

    version: int  # Its base: the number of updates so far.
    arrived: list[str]
    missing: list[str]  # Trainers of the last round, or seen since, that have not arrived.
    size: int
    open_s: float
    trouble: str  # Why it cannot close, if something is wrong.

    @classmethod
    def from_message(cls, state: RoundState) -> "Round":
        return cls(state.version, list(state.arrived), list(state.missing), state.size, state.open_s, state.trouble)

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


@dataclass
class _Gradient:
    contribution: Contribution
    flats: Callable[[], Mapping[str, Array]]


class _Spool:
    """A copy of a gradient whose sender does not wait, in case a restart voids its round. Large ones go to a file."""

    def __init__(self, flats: Mapping[str, Array]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._layout = [(name, flat.size, flat.dtype) for name, flat in flats.items()]
        for flat in flats.values():
            self._file.write(flat.view(BYTE).data)

    def __call__(self) -> dict[str, Array]:
        self._file.seek(0)
        return {
            name: np.frombuffer(self._file.read(size * dtype.itemsize), dtype) for name, size, dtype in self._layout
        }


class Participant:
    def __init__(self, group: Handle) -> None:
        self._group = weakref.proxy(group)
        self.unsettled: list[_Gradient] = []  # Counted in the open round, as far as is known, and not waited for.

    async def look(self, deadline: Deadline) -> Round:
        return Round.from_message((await self._ask(RoundOp.LOOK, Contribution(), deadline)).state)

    async def contribute(
        self,
        flats: Mapping[str, Array],
        stage: Stage,
        rates: Sequence[Rate],
        terms: Terms,
        base: int,
        deadline: Deadline,
    ) -> bool:
        """Whether it was applied or, if the caller does not wait, counted."""
        if not (weight := checked_rate(terms.weight, "weight")):
            raise InvalidArgument("a weight must be above zero", "BAD_WEIGHT")
        contribution = Contribution(
            trainer=checked_name(terms.trainer_id or self._group.session.trainer_id, "trainer_id"),
            ticket=os.urandom(12).hex(),
            base=checked_count(base, "base_version", 0, 2**62),
            weight=weight,
            rates=rates,
            names=hashlib.blake2b(repr(sorted(flats)).encode(), digest_size=16).digest(),
        )
        gradient = _Gradient(contribution, lambda: flats)
        self.unsettled = [each for each in self.unsettled if each.contribution.base >= base]
        reply, _ = await self._submit(gradient, stage, deadline)
        if reply.verdict == RoundReply.COUNTED and terms.wait:
            reply = await self._await_close([*self.unsettled, gradient], stage, deadline)
            self.unsettled = []
            if reply.verdict == RoundReply.UNKNOWN:  # It was counted, and nothing since has said otherwise.
                return True
        elif reply.verdict == RoundReply.COUNTED:
            self.unsettled.append(_Gradient(contribution, _Spool(flats)))
        if reply.verdict in (RoundReply.COUNTED, RoundReply.APPLIED):
            return True
        message = f"the gradient of trainer {contribution.trainer!r} was not applied: its round had closed without it"
        if reply.times_late > 1:
            message += (
                "; it keeps missing rounds, so it is too slow for the quorum: raise grace_s, or give it less work"
            )
        self._group.session.fabric.warn(LateGradientWarning(f"{self._group.manifest}: {message}"))
        return False

    async def settle(self, stage: Stage, deadline: Deadline) -> None:
        """Waits for the round of the gradients that were not waited for."""
        await self._await_close(self.unsettled, stage, deadline)
        self.unsettled = []

    async def _submit(self, gradient: _Gradient, stage: Stage, deadline: Deadline) -> tuple[RoundReply, bool]:
        """The last answer, and whether the gradient had to be sent."""
        contribution, sent, pauses_s = gradient.contribution, False, pauses()
        while True:
            reply = await self._ask(RoundOp.ENTER, contribution, deadline)
            if reply.verdict == RoundReply.UPLOAD:
                renew = partial(self._renew, contribution, reply.lease_s)
                with self._group.session.fabric.repeating(reply.lease_s / 4, renew):
                    await stage(gradient.flats(), contribution)
                reply, sent = await self._ask(RoundOp.COUNT, contribution, deadline), True
            if reply.verdict not in (RoundReply.WAIT, RoundReply.VOID):
                return reply, sent
            if reply.verdict == RoundReply.VOID:  # Unlike WAIT, it comes at once.
                spare_s = max(deadline.remaining_s() - _LAST_MOMENT_S, 0)
                await self._group.session.fabric.pause(min(next(pauses_s), spare_s))
            self._check_time(reply, deadline)

    async def _await_close(
        self,
        gradients: Sequence[_Gradient],
        stage: Stage,
        deadline: Deadline,
    ) -> RoundReply:
        doubtful = len(gradients) > 1  # A restart may have voided the earlier ones.
        while True:
            while doubtful:
                outcomes = [await self._submit(each, stage, deadline) for each in gradients]
                doubtful = len(gradients) > 1 and any(sent for _, sent in outcomes)
                if (last := outcomes[-1][0]).verdict != RoundReply.COUNTED:
                    return last
            reply = await self._ask(RoundOp.AWAIT, gradients[-1].contribution, deadline)
            if reply.verdict not in (RoundReply.WAIT, RoundReply.VOID):
                return reply
            self._check_time(reply, deadline)
            doubtful = reply.verdict == RoundReply.VOID

    def _check_time(self, reply: RoundReply, deadline: Deadline) -> None:
        if deadline.remaining_s() < _LAST_MOMENT_S:
            state = Round.from_message(reply.state) if reply.HasField("state") else "a task keeps losing its part"
            lacks_trainers = isinstance(state, Round) and not state.trouble and len(state.arrived) < state.size
            advice = "; start the other trainers, or give the rounds a quorum" if lacks_trainers else ""
            raise DeadlineExceeded(
                f"{self._group.manifest} waited {deadline.timeout_s:g} s: {state}{advice}", "ROUND_TIMEOUT"
            )

    async def _renew(self, contribution: Contribution, lease_s: float) -> None:
        await self._ask(RoundOp.ENTER, contribution, Deadline(lease_s))

    async def _ask(self, action: RoundOp.Action, contribution: Contribution, deadline: Deadline) -> RoundReply:
        group: Handle = self._group
        exchange, op = group.new_op(group.manifest.shards[0].task, Op.ROUND)
        op.round.CopyFrom(
            RoundOp(action=action, contribution=contribution, cluster_def=group.session.message.cluster_def)
        )
        return (await group.run([exchange], deadline))[0].round
