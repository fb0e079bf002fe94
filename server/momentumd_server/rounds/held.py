"""The values that the trainers of a group with compression hold, as far as they lie on this task.

They follow the exact ones by changes, each of which is the compressed difference between the two. So what one change
leaves out is in the next, and all who have the same mark have the same bits. Each round has one change, which is made
when it is first asked for, or else before the next round closes. It is on the disk before anyone gets it. Where there
is no record, the held values start again as the exact ones.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np

from momentumd_common import dtypes, ranges
from momentumd_common.codecs import ANSWER_CODECS, Codec
from momentumd_common.dtypes import Array
from momentumd_common.errors import FailedPrecondition, InvalidArgument
from momentumd_common.gradients import is_moderate
from momentumd_common.ranges import Range
from momentumd_protos.v1.request_pb2 import HeldChange, HeldReport, Span
from momentumd_server.devices.host_memory import zeroed_bytes
from momentumd_server.devices.inventory import Device
from momentumd_server.devices.work import Read
from momentumd_server.rounds.held_changes import Change, HeldFile, mark_of
from momentumd_server.runtime.ops import SPANS_MAX, Access, CheckedOp
from momentumd_server.runtime.store import StoredObject, StoredShard

log = logging.getLogger(__name__)

_CHANGES_KEPT = 64
_PIECE_ELEMENTS = 1 << 22  # A multiple of every codec's block.


class Held:
    """Hold the object's lock for every coroutine."""

    def __init__(self, stored: StoredObject, host: Device, file: HeldFile | None) -> None:
        self._stored = stored
        self._host = host
        self._file = file
        self._values: dict[int, Array] = {}  # Of the shards that are compressed. The others' are the exact ones.
        self._charged_bytes = 0  # For those, and half as much again for `_changes`.
        self._last = HeldChange()  # Without its spans. With no mark, the values are still to be made.
        self._changes: deque[tuple[int, Change]] = deque()  # The latest, each with the mark before it.
        self._unsent: set[Range] = set()  # Written since the last. Those that are values are sent exactly.

    def close(self) -> None:
        self._host.refund(self._charged_bytes)
        self._stored.on_writes = None
        self._values, self._charged_bytes, self._last = {}, 0, HeldChange()
        self._changes.clear()
        self._unsent.clear()

    async def catch_up(self) -> None:
        try:
            await self._catch_up()
        except BaseException:
            self.close()
            raise

    async def answer(self, op: CheckedOp) -> HeldReport:
        await self.catch_up()
        marks = [before for before, _ in self._changes]
        at = marks.index(mark) if (mark := op.message.held.mark) in marks else len(marks)
        changes = {change.head.number: change for _, change in list(self._changes)[at:]}
        copies = []
        for access in op.reads:
            if not (number := access.span.change):
                copies += await self._present(access)
            elif number in changes:
                copies.append((access.data, changes[number].part(access.span)))
            else:
                raise FailedPrecondition("the task no longer has that change of the held values", "CHANGE_GONE")
        if copies:
            await asyncio.to_thread(_copy, copies)
        return HeldReport(mark=self._last.mark, changes=() if op.reads else [each.head for each in changes.values()])

    async def _present(self, access: Access) -> list[tuple[Array, Array]]:
        """Fills it, or returns the copy that would."""
        if access.codec:
            raise InvalidArgument("only a change can be read compressed", "BAD_REQUEST")
        if access.shard.index in self._values:
            return [(access.data, self._values[access.shard.index][access.start :][: access.data.size])]
        await self._read_exact(access.shard.index, access.start, access.data)
        return []

    async def _read_exact(self, shard: int, start: int, out: Array) -> Array:
        block = self._shard(shard).block
        await block.backend.run([Read(block, start, None, out)])
        return out

    def _shard(self, index: int) -> StoredShard:
        self._stored.check_usable()  # A device's crash ends an object without waiting for its lock.
        return self._stored.shards[index]

    def _note_writes(self, writes: Sequence[Access], is_round: bool) -> None:
        self._note_spans((each.span for each in writes), is_round)
        if len(self._unsent) > SPANS_MAX:  # Nobody is reading.
            self.close()

    def _note_spans(self, spans: Iterable[Span], is_round: bool) -> None:
        for each in spans:
            is_exact = each.is_value or not is_round or each.shard not in self._values
            self._unsent.add(Range(each.shard, each.start, each.start + each.count, is_exact))

    async def _catch_up(self) -> None:
        manifest = self._stored.manifest
        shards = {index for index in self._stored.shards if manifest.spec.compresses(manifest.shards[index].bucket)}
        if not self._last.mark or shards != self._values.keys():
            self._allocate(shards)
            if self._file is None or not await asyncio.to_thread(self._load, self._file):
                await self._start_again()
                await self._keep(None)
            self._stored.on_writes = self._note_writes
        if (self._last.version, self._last.stamp) != (self._stored.version, self._stored.stamp):
            change = await self._next_change(ANSWER_CODECS[manifest.spec.compression or ""])
            await asyncio.to_thread(self._take, change)
            await self._keep(change)

    def _allocate(self, shards: set[int]) -> None:
        self.close()
        sizes = {index: 4 * self._stored.shards[index].block.size for index in sorted(shards)}
        size_bytes = sum(sizes.values()) * 3 // 2
        self._host.charge(size_bytes, f"the values that the trainers of {self._stored.manifest} hold")
        self._charged_bytes = size_bytes
        self._values = {index: zeroed_bytes(size).view(np.float32) for index, size in sizes.items()}

    def _load(self, file: HeldFile) -> bool:
        """Returns whether the file has the held values of this moment, or from just before the last round."""
        changes = file.read()
        first = next(changes, None)
        if not first or list(first.head.spans) != self._whole_spans():
            return False
        self._take(first)
        self._changes.clear()
        for change in changes:
            self._take(change)
        if self._last.stamp != self._stored.stamp:
            return False
        if self._last.version == self._stored.version - 1 and (closing := file.last_closing()):
            is_applied = (closing.version, closing.round.attempt) == (self._stored.version, self._stored.closed.attempt)
            self._note_spans(closing.writes if is_applied else (), is_round=True)
            return is_applied
        return self._last.version == self._stored.version

    async def _start_again(self) -> None:
        for index, values in self._values.items():
            await self._read_exact(index, 0, values)
        self._last = HeldChange(version=self._stored.version, stamp=self._stored.stamp)
        self._last.mark = await asyncio.to_thread(mark_of, 0, self._last, list(self._values.values()))
        self._changes.clear()
        if self._file:
            self._file.forget()

    async def _next_change(self, codec: Codec) -> Change:
        unsent, self._unsent = self._unsent, set()
        exact = ranges.joined(each for each in unsent if each.is_value)
        stepped = ranges.without(ranges.joined(each for each in unsent if not each.is_value), exact)
        head = HeldChange(number=self._last.number + 1, version=self._stored.version, stamp=self._stored.stamp)
        parts = []
        for shard, first, last, is_exact in sorted([*exact, *stepped]):
            dtype = dtypes.FLOAT32 if shard in self._values else self._shard(shard).dtype
            for start in range(first, last, _PIECE_ELEMENTS):
                values = await self._read_exact(shard, start, np.empty(min(_PIECE_ELEMENTS, last - start), dtype))
                span = head.spans.add(shard=shard, start=start, count=values.size, dtype=dtypes.NUMBER[dtype])
                coded = None
                if not is_exact and codec.is_worthwhile(values.size):
                    coded = await asyncio.to_thread(_coded, codec, values, self._values[shard][start:][: values.size])
                if coded is not None:
                    span.coding = codec.coding
                parts.append(values.view(dtypes.BYTE) if coded is None else coded)
        head.mark = await asyncio.to_thread(mark_of, self._last.mark, head, parts)
        return Change(head, parts)

    def _take(self, change: Change) -> None:
        change.apply_to(self._values)
        self._changes.append((self._last.mark, change))
        self._last = HeldChange()
        self._last.CopyFrom(change.head)
        self._last.ClearField("spans")
        # Past that, a whole copy is hardly larger.
        while len(self._changes) > 1 and (
            len(self._changes) > _CHANGES_KEPT
            or sum(each.nbytes for _, each in self._changes) > self._charged_bytes // 3
        ):
            self._changes.popleft()

    async def _keep(self, change: Change | None) -> None:
        """None is for values that have just started again."""
        if not self._file:
            return
        whole = Change(
            HeldChange(spans=self._whole_spans()), [each.view(dtypes.BYTE) for each in self._values.values()]
        )
        whole.head.MergeFrom(self._last)
        try:
            await asyncio.to_thread(self._file.write, change or whole, whole)
        except OSError as error:  # The exact values need no record to be the same after a restart.
            log.warning("the trainers of %s get a whole copy: %s", self._stored.manifest, error)
            await self._start_again()

    def _whole_spans(self) -> list[Span]:
        number = dtypes.NUMBER[dtypes.FLOAT32]
        return [Span(shard=index, count=values.size, dtype=number) for index, values in self._values.items()]


def _coded(codec: Codec, exact: Array, held: Array) -> Array | None:
    """None if the difference is not fit to be compressed."""
    with np.errstate(invalid="ignore", over="ignore"):
        difference = exact - held
        if not is_moderate(difference):
            difference[exact == held] = 0  # Equal infinities, as in a mask.
            if not is_moderate(difference):
                return None
    return codec.encode(difference)


def _copy(pairs: Sequence[tuple[Array, Array]]) -> None:
    for target, source in pairs:
        if source.dtype == dtypes.BYTE:
            target = target.view(dtypes.BYTE)
        target[...] = source
