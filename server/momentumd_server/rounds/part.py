"""One task's part in a group's rounds: staged gradients, their running mean, and that mean on the disk."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from momentumd_common import frames
from momentumd_common.dtypes import Array
from momentumd_common.errors import DataLoss, FailedPrecondition, InvalidArgument
from momentumd_common.norms import rough_squared_norm, squared_norm
from momentumd_common.rules import checked_rate, trains
from momentumd_protos.v1.request_pb2 import Op, Request
from momentumd_protos.v1.rounds_pb2 import Contribution, MoveReply, RoundMove, RoundOp
from momentumd_protos.v1.storage_pb2 import Record
from momentumd_server.devices.cpu import QUICK_BYTES_MAX
from momentumd_server.durability.journal import disk_error
from momentumd_server.durability.task_disk import TaskDisk
from momentumd_server.rounds.decider import TURNLESS_MAX, TURNS_MAX
from momentumd_server.rounds.mean import Mean
from momentumd_server.runtime.ops import Access
from momentumd_server.runtime.runtime import Runtime
from momentumd_server.runtime.store import StoredObject
from momentumd_server.runtime.transfer import LocalTransfer

_STAGED_MAX = 2 * TURNS_MAX  # Trainers that died, or came late, leave theirs behind.
_STAGED_S = 600.0


@dataclass
class _Staged:
    base: int
    at_s: float
    has_turn: bool = True
    shares: dict[int, tuple[Sequence[Access], Array]] = field(default_factory=dict)  # Each with its memory.

    @property
    def writes(self) -> list[Access]:
        return [access for accesses, _ in self.shares.values() for access in accesses if access.data.size]


class Part:
    """Hold `lock` for every coroutine."""

    def __init__(self, stored: StoredObject, runtime: Runtime, disk: TaskDisk | None) -> None:
        self.lock = asyncio.Lock()
        self._stored = stored
        self._runtime = runtime
        self._disk = disk
        self._staged: dict[str, _Staged] = {}  # By ticket, oldest first.
        self._mean = Mean(stored, runtime.store.inventory)
        self._newest = (0, 0)  # The highest base and attempt that a move has had. One that was delayed has less.
        self._progress = (0, 0, 0)  # The mean's base and attempt, and its number of gradients.
        self._folded_bytes = 0
        self._prepared: tuple[Request, LocalTransfer] | None = None  # The update that applies a whole mean.

    def stage(self, contribution: Contribution, writes: Sequence[Access], memory: Array, has_turn: bool) -> None:
        if not has_turn:
            self._require_room_without_turn(contribution.ticket, memory.size)
        staged = self._staged.pop(contribution.ticket, None) or _Staged(contribution.base, 0)
        if earlier := staged.shares.get(contribution.share):
            self._runtime.memory.recycle(earlier[1])
        staged.shares[contribution.share], staged.at_s = (writes, memory), time.monotonic()
        staged.has_turn, self._staged[contribution.ticket] = has_turn, staged
        self.sweep()

    def sweep(self) -> None:
        surplus = sum(staged.has_turn for staged in self._staged.values()) - _STAGED_MAX
        rounds = self._stored.manifest.spec.rounds
        oldest = self._stored.version - (rounds.max_lateness if rounds else 0)
        for ticket, staged in list(self._staged.items()):
            is_stale = staged.base < oldest or time.monotonic() - staged.at_s > _STAGED_S
            if is_stale or (staged.has_turn and surplus > 0):
                surplus -= staged.has_turn
                self._recycle(self._staged.pop(ticket))

    def close(self) -> None:
        self._staged.clear()
        self._progress, self._prepared = (0, 0, 0), None
        self._mean.free()

    async def fold(self, move: RoundMove) -> None:
        base = move.contribution.base
        self._require_newest(move)
        if self._progress[:2] == (base, move.attempt) and self._progress[2] > move.folded:
            return
        if not 0 <= move.share <= 1:
            raise InvalidArgument("a share must be from 0 to 1", "BAD_REQUEST")
        self._require_mean(move)
        scale = checked_rate(move.scale, "a scale") if move.HasField("scale") else 1.0
        staged = self._take_staged(move.contribution)
        try:
            writes = staged.writes
            self._progress, self._prepared = (0, 0, 0), None  # If this fails, the mean is of no use.
            if move.folded:
                await self._mean.add(writes, move.share, scale, move.contribution.zero_fill)
            else:
                await self._mean.start(writes, scale, move.contribution.zero_fill)
            self._progress = base, move.attempt, move.folded + 1
            self._folded_bytes = sum(each.nbytes for each in writes) + (self._folded_bytes if move.folded else 0)
        finally:
            self._recycle(staged)

    async def weigh(self, move: RoundMove) -> float:
        self._require_newest(move)
        staged = self._take_staged(move.contribution)  # Or a sweep could give its memory away meanwhile.
        try:
            return await asyncio.to_thread(squared_norm, _trained_in(staged.writes))
        finally:
            if self._staged.setdefault(move.contribution.ticket, staged) is not staged:
                self._recycle(staged)

    async def measure(self, move: RoundMove) -> float:
        self._require_newest(move)
        self._require_mean(move)
        clipped = []
        for span, mean in zip(self._mean.spans, self._mean.arrays, strict=True):
            rule = self._stored.shards[span.shard].rule
            if rule and rule.clip_norm is not None and not span.is_value:
                clipped.append(mean)
        return await asyncio.to_thread(squared_norm, clipped)

    async def prepare(self, move: RoundMove) -> MoveReply:
        self._require_newest(move)
        self._require_mean(move)
        spans, means = (self._mean.spans, self._mean.arrays) if move.folded else ([], [])
        request = self._closing(self._stored.version + 1)
        closing = RoundOp(attempt=move.attempt, counted=move.counted, fragments=move.contribution.fragments)
        request.ops[0].MergeFrom(Op(writes=spans, rates=move.contribution.rates, round=closing))
        request.payload_bytes = sum(mean.nbytes for mean in means)
        if self._disk:
            keep, payload = self._disk.directory.keep_mean, frames.byte_views(means)
            try:
                await asyncio.to_thread(keep, self._stored.manifest.id, Record(request=request), payload)
            except OSError as error:
                raise disk_error(error, f"{self._runtime.task} cannot close the round") from None
            self._stored.check_usable()  # It may have been deleted or replaced meanwhile.
        self._prepared = request, LocalTransfer(region=self._mean.memory if means else None)
        return await self._account_of(move)

    async def _account_of(self, move: RoundMove) -> MoveReply:
        reply = MoveReply(sent_bytes=self._stored.sent_bytes)
        self._stored.sent_bytes = 0
        if move.folded:
            spans, shards = zip(self._mean.spans, self._mean.arrays, strict=True), self._stored.shards
            trained = [mean for span, mean in spans if not span.is_value and trains(shards[span.shard].rule)]
            if sum(mean.nbytes for mean in trained) > QUICK_BYTES_MAX:
                reply.squared_norm = await asyncio.to_thread(rough_squared_norm, trained)
            else:
                reply.squared_norm = rough_squared_norm(trained)
            reply.received_bytes = self._folded_bytes
        return reply

    async def commit(self, version: int, attempt: int) -> None:
        if self._stored.version < version:
            prepared = await self._prepared_mean()
            closing = prepared[0].ops[0] if prepared else Op()
            if prepared and (closing.version, closing.round.attempt) == (version, attempt):
                await self._runtime.execute(*prepared)
            elif attempt:
                raise DataLoss(
                    f"{self._runtime.task} has lost its mean of round {version} of {self._stored.manifest}; "
                    "bring the group back with `momentumd restore --from COPY`",
                    "STATE_LOST",
                )
            else:
                await self._runtime.execute(self._closing(version), LocalTransfer())
        if self._disk:
            await self._disk.sync()  # The next PREPARE overwrites the mean, and other tasks rely on this commit.
        self.sweep()

    async def _prepared_mean(self) -> tuple[Request, LocalTransfer] | None:
        if self._prepared or not self._disk:
            return self._prepared
        found = await asyncio.to_thread(self._disk.directory.mean, self._stored.manifest.id)
        return (found[0].request, LocalTransfer(found[1])) if found else None

    def _take_staged(self, contribution: Contribution) -> _Staged:
        ticket = contribution.ticket
        if ticket not in self._staged or len(self._staged[ticket].shares) != (contribution.shares or 1):
            raise self._lost()
        return self._staged.pop(ticket)

    def _closing(self, version: int) -> Request:
        return Request(ops=[Op(kind=Op.UPDATE, object_id=self._stored.manifest.id, closes_round=True, version=version)])

    def _require_room_without_turn(self, ticket: str, size_bytes: int) -> None:
        """There may be more trainers than a round's size, which is all that the decider goes by."""
        self.sweep()
        others = [staged for key, staged in self._staged.items() if key != ticket and not staged.has_turn]
        size_bytes += sum(memory.size for staged in others for _, memory in staged.shares.values())
        if len(others) >= TURNLESS_MAX or 2 * size_bytes > self._runtime.limits.in_flight_bytes:
            raise FailedPrecondition(f"{self._runtime.task} has no room for a gradient that has no turn", "NO_TURN")

    def _require_newest(self, move: RoundMove) -> None:
        """A move that was delayed past a newer attempt must not touch that attempt's mean."""
        moment = move.contribution.base, move.attempt
        if move.contribution.base != self._stored.version or moment < self._newest:
            raise self._lost()
        self._newest = moment

    def _require_mean(self, move: RoundMove) -> None:
        if move.folded and self._progress != (move.contribution.base, move.attempt, move.folded):
            raise self._lost()

    def _lost(self) -> FailedPrecondition:
        return FailedPrecondition(f"{self._runtime.task} no longer has its part of the round", "ROUND_LOST")

    def _recycle(self, staged: _Staged) -> None:
        for _, memory in staged.shares.values():
            self._runtime.memory.recycle(memory)


def _trained_in(writes: Sequence[Access]) -> Iterator[Array]:
    for access in writes:
        if access.is_trained and access.codec:
            yield from (piece for _, piece in access.codec.decoded(access.data, access.span.count))
        elif access.is_trained:
            yield access.data
