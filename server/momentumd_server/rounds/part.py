"""One task's part in a group's rounds: staged gradients, their running mean, and that mean on the disk."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from momentumd_protos import dtypes, frames
from momentumd_protos.dtypes import Array
from momentumd_protos.errors import FailedPrecondition, InvalidArgument
from momentumd_protos.norms import squared_norm
from momentumd_protos.regions import aligned
from momentumd_protos.v1.request_pb2 import Op, Request, Span
from momentumd_protos.v1.rounds_pb2 import RoundOp
from momentumd_protos.v1.storage_pb2 import Record
from momentumd_server.devices.host_memory import zeroed_bytes
from momentumd_server.durability.journal import disk_error
from momentumd_server.durability.keeper import DiskKeeper
from momentumd_server.runtime.plan import Access
from momentumd_server.runtime.replies import OwnCarrier
from momentumd_server.runtime.runtime import Runtime
from momentumd_server.runtime.store import Holding

TURNS_MAX = 8
_STAGED_MAX = 2 * TURNS_MAX  # Trainers that died, or came late, leave theirs behind.
_STAGED_S = 600.0


@dataclass
class _Staged:
    base: int
    writes: Sequence[Access]
    memory: Array
    at_s: float


class Part:
    """Hold `lock` for every coroutine."""

    def __init__(self, holding: Holding, runtime: Runtime, keeper: DiskKeeper | None) -> None:
        self.lock = asyncio.Lock()
        self._holding = holding
        self._runtime = runtime
        self._keeper = keeper
        self._staged: dict[str, _Staged] = {}  # By ticket, oldest first.
        self._memory: Array | None = None  # Holds the mean, and is charged to the host.
        self._spans: list[Span] = []
        self._means: list[Array] = []
        self._progress = ("", 0, "")  # The attempt that the mean belongs to, its number of gradients, the last ticket.
        self._prepared: tuple[Request, OwnCarrier] | None = None  # The update that applies a whole mean.

    def stage(self, ticket: str, base: int, writes: Sequence[Access], memory: Array) -> None:
        self._discard(ticket)
        self._staged[ticket] = _Staged(base, writes, memory, time.monotonic())
        self.sweep()

    def sweep(self) -> None:
        for ticket, staged in list(self._staged.items()):
            stale = staged.base < self._holding.version or time.monotonic() - staged.at_s > _STAGED_S
            if stale or len(self._staged) > _STAGED_MAX:
                self._discard(ticket)

    def close(self) -> None:
        self._staged.clear()
        self._free_mean()

    def _free_mean(self) -> None:
        self._progress, self._means, self._prepared = ("", 0, ""), [], None
        if self._memory is not None:
            self._runtime.store.inventory.devices[0].refund(self._memory.size)
            self._memory = None

    async def fold(self, op: RoundOp) -> None:
        ticket = op.contribution.ticket
        if self._progress == (op.attempt, op.folded + 1, ticket):
            return
        if not 0 <= op.share <= 1:
            raise InvalidArgument("a share must be from 0 to 1", "BAD_REQUEST")
        if op.folded:
            self._require_mean(op)
        if ticket not in self._staged or op.contribution.base != self._holding.version:
            raise self._lost()
        staged = self._staged.pop(ticket)
        try:
            if not op.folded:
                self._lay_out(staged.writes)
            elif [_place(each.span) for each in staged.writes] != list(map(_place, self._spans)):
                raise self._lost()
            pairs = [(mean, access.data) for mean, access in zip(self._means, staged.writes, strict=True)]
            await self._runtime.store.inventory.host.blend(pairs, op.share if op.folded else 1)
            self._progress = op.attempt, op.folded + 1, ticket
        finally:
            self._runtime.staging.recycle(staged.memory)

    async def measure(self, op: RoundOp) -> float:
        self._require_mean(op)
        rules = [self._holding.shards[span.shard].rule for span in self._spans]
        clipped = [mean for mean, rule in zip(self._means, rules, strict=True) if rule and rule.clip_norm is not None]
        return await asyncio.to_thread(squared_norm, clipped)

    async def prepare(self, op: RoundOp) -> None:
        self._require_mean(op)
        request = self._closing(self._holding.version + 1)
        request.ops[0].MergeFrom(Op(writes=self._spans, rates=op.contribution.rates, round=RoundOp(tickets=op.tickets)))
        request.payload_bytes = sum(mean.nbytes for mean in self._means)
        if self._keeper:
            keep, payload = self._keeper.directory.keep_mean, frames.byte_views(self._means)
            try:
                await asyncio.to_thread(keep, self._holding.manifest.id, Record(request=request), payload)
            except OSError as error:
                raise disk_error(error, f"{self._runtime.task} cannot close the round") from None
        self._prepared = request, OwnCarrier(region=self._memory)

    async def commit(self, version: int) -> None:
        """The deciding task comes to a version only after every task has prepared it, so the mean here is right."""
        if self._holding.version < version:
            prepared = await self.prepared()
            if prepared and prepared[0].ops[0].version == version == self._holding.version + 1:
                await self._runtime.execute(*prepared)
            else:  # Shards of a group that had no rounds, or that lost updates, may differ in version.
                await self._runtime.execute(self._closing(version), OwnCarrier())
        if self._keeper:
            await self._keeper.sync()  # The next PREPARE overwrites the mean, and other tasks rely on this commit.
        self.sweep()

    async def prepared(self) -> tuple[Request, OwnCarrier] | None:
        if self._prepared or not self._keeper:
            return self._prepared
        found = await asyncio.to_thread(self._keeper.directory.mean, self._holding.manifest.id)
        return (found[0].request, OwnCarrier(found[1])) if found else None

    def _closing(self, version: int) -> Request:
        return Request(
            ops=[Op(kind=Op.UPDATE, object_id=self._holding.manifest.id, closes_round=True, version=version)]
        )

    def _lay_out(self, writes: Sequence[Access]) -> None:
        spans, end = [], 0
        for access in writes:
            dtype = access.shard.block.dtype
            spans.append(
                Span(
                    shard=access.shard.index,
                    start=access.start,
                    count=access.data.size,
                    dtype=dtypes.NUMBER[dtype],
                    at=end,
                )
            )
            end = aligned(end + access.data.size * dtype.itemsize)
        if self._memory is None or self._memory.size < end:
            self._free_mean()
            memory = zeroed_bytes(end)
            self._runtime.store.inventory.devices[0].charge(end, f"the mean of a round of {self._holding.manifest}")
            self._memory = memory
        self._spans, self._prepared = spans, None
        self._means = [
            self._memory[span.at :][: span.count * each.shard.block.dtype.itemsize].view(each.shard.block.dtype)
            for span, each in zip(spans, writes, strict=True)
        ]

    def _require_mean(self, op: RoundOp) -> None:
        if (
            not op.folded
            or self._progress[:2] != (op.attempt, op.folded)
            or op.contribution.base != self._holding.version
        ):
            raise self._lost()

    def _lost(self) -> FailedPrecondition:
        return FailedPrecondition(f"{self._runtime.task} no longer has its part of the round", "ROUND_LOST")

    def _discard(self, ticket: str) -> None:
        if staged := self._staged.pop(ticket, None):
            self._runtime.staging.recycle(staged.memory)


def _place(span: Span) -> tuple[int, int, int]:
    return span.shard, span.start, span.count
