"""One task's running mean of a round's gradients, and of the values that come with them."""

import asyncio
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from momentumd_common import dtypes
from momentumd_common.dtypes import Array
from momentumd_common.errors import InvalidArgument
from momentumd_common.ranges import Range, joined, without
from momentumd_common.regions import aligned
from momentumd_protos.v1.request_pb2 import Span
from momentumd_server.concurrency import uninterrupted
from momentumd_server.devices.host_memory import zeroed_bytes
from momentumd_server.devices.inventory import Inventory
from momentumd_server.runtime.ops import Access
from momentumd_server.runtime.store import StoredObject


class Mean:
    """`arrays` lie in `memory` as `spans` say, so that they can be the payload of the update that closes the round."""

    def __init__(self, stored: StoredObject, inventory: Inventory) -> None:
        self._stored = stored
        self._inventory = inventory
        self.memory: Array | None = None  # It is charged to the host.
        self.spans: list[Span] = []
        self.arrays: list[Array] = []
        self._ranges: list[Range] = []
        self._zero_fills = False  # One of its gradients has allowed the others to cover other elements.
        self._remainders: dict[int, Array] = {}  # By shard: what rounding has taken from each integer's mean.

    def free(self) -> None:
        self.spans, self.arrays, self._ranges = [], [], []
        if self.memory is not None:
            self._inventory.devices[0].refund(self.memory.size)
            self.memory = None

    async def start(self, writes: Sequence[Access], scale: float, zero_fills: bool) -> None:
        self._lay_out(_covered(writes))
        self._zero_fills, self._remainders = zero_fills, {}
        await self._blend(writes, 1, scale, known=[])

    async def add(self, writes: Sequence[Access], share: float, scale: float, zero_fills: bool) -> None:
        """A gradient that is left out counts as zero. A value that is left out does not count."""
        ours, theirs = self._ranges, _covered(writes)
        self._zero_fills |= zero_fills
        if theirs != ours:
            if not self._zero_fills:
                raise InvalidArgument("this gradient covers other elements than the round's others", "ROUND_MISMATCH")
            await self._widen(_either(ours, theirs))
            left_out = [self._at(each) for each in without(ours, theirs) if not each.is_value]
            await uninterrupted(asyncio.to_thread(_scale, left_out, 1 - share))
        await self._blend(writes, share, scale, known=ours)

    async def _blend(self, writes: Sequence[Access], share: float, scale: float, known: list[Range]) -> None:
        """`scale` is for what is trained."""
        host, plain = self._inventory.host, dict[float, list[tuple[Array, Array]]]()
        for each in writes:
            mean, its_scale = self._at(_range_of(each)), scale if each.is_trained else 1.0
            if each.codec:
                await host.call("cpu.blend_coded", None, mean.nbytes, mean, each.codec, each.data, share, its_scale)
            elif not each.is_value:
                plain.setdefault(its_scale, []).append((mean, each.data))
        for its_scale, pairs in plain.items():
            await host.blend(pairs, share, its_scale)
        if values := [each for each in writes if each.span.is_value]:
            await uninterrupted(asyncio.to_thread(self._blend_values, values, share, known))

    def _blend_values(self, writes: Sequence[Access], share: float, known: list[Range]) -> None:
        """Where trainers agree, the mean is their value bit for bit, whether it is an integer or infinite."""
        for access in writes:
            whole = _range_of(access)
            mean = self._at(whole)
            value = access.data.astype(mean.dtype, copy=False)
            for new in without([whole], known):
                part = slice(new.start - whole.start, new.stop - whole.start)
                mean[part] = value[part]
            if dtypes.is_trainable(mean.dtype):
                at = np.flatnonzero(mean != value)
                mean[at] = _between(mean[at], value[at], share)
            elif whole.shard in self._remainders or not np.array_equal(mean, value):
                if whole.shard not in self._remainders:
                    self._remainders[whole.shard] = np.zeros(access.shard.block.size, np.float32)
                _blend_integers(mean, self._remainders[whole.shard][whole.start : whole.stop], value, share)

    async def _widen(self, ranges: list[Range]) -> None:
        if ranges == self._ranges:
            return
        old = list(zip(self._ranges, self.arrays, strict=True))
        self.free()
        self._lay_out(ranges)

        def copy() -> None:
            for where, array in old:
                self._at(where)[...] = array

        await uninterrupted(asyncio.to_thread(copy))

    def _lay_out(self, ranges: list[Range]) -> None:
        spans, end = [], 0
        for shard, start, stop, is_value in ranges:
            dtype = self._stored.shards[shard].block.dtype
            number = dtypes.NUMBER[dtype]
            spans.append(Span(shard=shard, start=start, count=stop - start, dtype=number, at=end, is_value=is_value))
            end = aligned(end + (stop - start) * dtype.itemsize)
        if self.memory is None or self.memory.size < end:
            self.free()
            memory = zeroed_bytes(end)
            self._inventory.devices[0].charge(end, f"the mean of a round of {self._stored.manifest}")
            self.memory = memory
        self._ranges, self.spans, self.arrays = ranges, spans, []
        for span in spans:
            dtype = self._stored.shards[span.shard].block.dtype
            self.arrays.append(self.memory[span.at :][: span.count * dtype.itemsize].view(dtype))

    def _at(self, where: Range) -> Array:
        index = bisect_right(self._ranges, where[:2], key=lambda each: each[:2]) - 1
        offset = self._ranges[index].start
        return self.arrays[index][where.start - offset : where.stop - offset]


def _range_of(access: Access) -> Range:
    return Range(access.shard.index, access.start, access.start + access.span.count, access.is_value)


def _covered(writes: Sequence[Access]) -> list[Range]:
    """The same however a gradient was cut into shares."""
    parts = [_range_of(access) for access in writes]
    if _overlap(parts):
        raise InvalidArgument("two shares of one gradient cover the same elements", "ROUND_MISMATCH")
    return joined(parts)


def _either(ours: list[Range], theirs: list[Range]) -> list[Range]:
    ranges = joined([*ours, *theirs])
    if _overlap(ranges):
        raise InvalidArgument("one trainer sends a value where another sends a gradient", "ROUND_MISMATCH")
    return ranges


def _overlap(ranges: list[Range]) -> bool:
    return any(first.shard == then.shard and then.start < first.stop for first, then in pairwise(sorted(ranges)))


def _scale(arrays: Iterable[Array], factor: float) -> None:
    for array in arrays:
        array *= factor


def _between(mean: Array, value: Array, share: float) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        mixed = (1 - share) * mean + share * value
    if mean.dtype.kind != "c":  # Rounding must not take it past either.
        mixed = np.clip(mixed, np.minimum(mean, value), np.maximum(mean, value))
    between: Array = np.where(np.isnan(mixed), mean, mixed)  # As of opposite infinities.
    return between


def _blend_integers(mean: Array, remainder: Array, value: Array, share: float) -> None:
    """`mean + remainder` is the mean before rounding. Only distances are floats, so large numbers keep their digits."""
    ours, theirs = (each.astype(np.int64).view(np.uint64) for each in (mean, value))  # These wrap around.
    is_above = value > mean
    distance = np.where(is_above, theirs - ours, ours - theirs)
    move = remainder + share * (np.where(is_above, 1.0, -1.0) * distance - remainder)
    whole = np.minimum(np.minimum(np.rint(np.abs(move)), 2.0**63).astype(np.uint64), distance)
    rounded = np.where(is_above, ours + whole, ours - whole).view(np.int64)
    left = np.clip(move - np.where(is_above, 1.0, -1.0) * whole, -0.5, 0.5)
    to_even = np.where(rounded % 2 == 1, np.trunc(2 * left), 0).astype(np.int64)  # Or the order would decide a tie.
    mean[...], remainder[...] = rounded + to_even, left - to_even
