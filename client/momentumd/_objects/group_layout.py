"""Where a group's tensors lie in its buckets and shards, and so what a step sends to each task."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from momentumd._objects.parts import Cover, Parts
from momentumd_common import dtypes
from momentumd_common.dtypes import Array, DType
from momentumd_common.exchange import Exchange
from momentumd_common.layout import Manifest, ObjectSpec, Shard
from momentumd_common.regions import Region, aligned
from momentumd_protos.v1.request_pb2 import Op, Request


class Place(NamedTuple):
    """A tensor in its bucket."""

    bucket: int
    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: DType


class Piece(NamedTuple):
    """Elements `start` to `stop` of a tensor, which lie at `offset` in their bucket."""

    name: str
    start: int
    stop: int
    offset: int


class GroupLayout:
    def __init__(self, spec: ObjectSpec) -> None:
        self.spec = spec
        self._starts = [[0, *accumulate(tensor.size for tensor in bucket.tensors)] for bucket in spec.buckets]
        self.places = {
            tensor.name: Place(index, start, start + tensor.size, tensor.shape, bucket.dtype)
            for index, bucket in enumerate(spec.buckets)
            for tensor, start in zip(bucket.tensors, self._starts[index], strict=False)
        }
        # Byte offsets of the buckets laid end to end, and then of that end.
        self.bucket_at = [0, *accumulate(aligned(each.size * each.dtype.itemsize) for each in spec.buckets)]

    def pieces(self, bucket: int, start: int, stop: int) -> Iterator[Piece]:
        starts, tensors = self._starts[bucket], self.spec.buckets[bucket].tensors
        index = bisect_right(starts, start) - 1
        while index < len(tensors) and starts[index] < stop:
            low, high = max(start, starts[index]), min(stop, starts[index + 1])
            if low < high:
                yield Piece(tensors[index].name, low - starts[index], high - starts[index], low)
            index += 1

    def whole(self, names: Iterable[str]) -> Cover:
        return Cover(frozenset((name, 0, self.places[name].stop - self.places[name].start) for name in names))

    def views(self, memory: Array) -> tuple[dict[str, Array], dict[str, Array]]:
        """Returns every tensor, shaped and flat, in `bucket_at[-1]` bytes of memory."""
        buckets, shaped, flats = [], {}, {}
        for bucket, at in zip(self.spec.buckets, self.bucket_at, strict=False):
            buckets.append(memory[at : at + bucket.size * bucket.dtype.itemsize].view(bucket.dtype))
        for name, place in self.places.items():
            flats[name] = buckets[place.bucket][place.start : place.stop]
            shaped[name] = flats[name].reshape(place.shape)
        return shaped, flats


class _TaskPlan(NamedTuple):
    task: str
    request: Request
    send: list[tuple[int, str, slice]]
    receive: list[tuple[int, str, slice]]
    extent: int
    request_bytes: int

    def new_exchange(self) -> Exchange:
        exchange = Exchange(self.task)
        exchange.request.MergeFrom(self.request)
        exchange.op, exchange.extent, exchange.request_bytes = exchange.request.ops[0], self.extent, self.request_bytes
        return exchange


class CallPlan:
    """The exchanges of one shape of call, worked out once and filled with arrays each time."""

    def __init__(self, tasks: list[_TaskPlan]) -> None:
        self._tasks = tasks
        self._spares: list[list[Exchange]] = []

    def exchanges(
        self,
        grads: Mapping[str, Array] | None,
        outs: Mapping[str, Array] | None,
        region: Region | None,
        seen: Mapping[str, tuple[int, int]],
    ) -> list[Exchange]:
        try:
            exchanges = self._spares.pop()
        except IndexError:
            exchanges = [each.new_exchange() for each in self._tasks]
        sent = grads.flats if type(grads) is Parts else grads or {}
        received = outs.flats if type(outs) is Parts else outs or {}
        for plan, exchange in zip(self._tasks, exchanges, strict=True):
            for at, name, part in plan.send:
                exchange.send.append((at, sent[name][part]))
            for at, name, part in plan.receive:
                exchange.receive.append((at, received[name][part]))
            exchange.region = region
            exchange.op.seen_stamp, exchange.op.seen_version = seen[plan.task]
        return exchanges

    def recycle(self, exchanges: list[Exchange]) -> None:
        """Takes back ones that were answered, and to which the caller added nothing."""
        for exchange in exchanges:
            if exchange.is_spent:
                return
            exchange.send, exchange.receive, exchange.region, exchange.reply = [], [], None, None
        self._spares.append(exchanges)


@dataclass
class Run:
    """Neighbouring elements of a shard, which travel as one span."""

    start: int
    dtype: DType
    is_value: bool
    count: int = 0
    pieces: list[tuple[int, str, slice]] = field(default_factory=list)  # Each with its byte offset.


def plan_call(
    manifest: Manifest, layout: GroupLayout, pushed: Cover | None, pulled: Cover | None, narrow: bool, in_place: bool
) -> CallPlan:
    """Every task gets an op even if none of its tensors is pushed, so that all count the same versions.

    With `in_place`, offsets are those of a `Buffers` region. Otherwise values come back where their gradients
    went, which halves the memory that a step touches.
    """
    plans, tasks = [], len(manifest.shards_by_task)
    writing, reading = (Runs(layout, cover, narrow) for cover in (pushed, pulled))
    for task, shards in manifest.shards_by_task.items():
        scratch = Exchange(task)
        request = scratch.request
        op = request.ops.add(kind=Op.READ if pushed is None else Op.UPDATE, object_id=manifest.id)
        op.revision, op.tasks = manifest.revision, tasks if tasks > 1 and pushed is not None else 0
        send: list[tuple[int, str, slice]] = []
        receive: list[tuple[int, str, slice]] = []
        for index in shards:
            shard = manifest.shards[index]
            reserved: dict[tuple[int, int], int] = {}
            for runs, spans, arrays, side in ((writing, op.writes, send, 0), (reading, op.reads, receive, 1)):
                for run in runs.of(shard):
                    size_bytes = run.count * run.dtype.itemsize
                    if in_place:
                        at = layout.bucket_at[shard.bucket] + (shard.start + run.start) * run.dtype.itemsize
                        at += side * layout.bucket_at[-1]
                    elif (at := reserved.get((run.start, size_bytes), -1)) < 0:
                        at = reserved[run.start, size_bytes] = scratch.reserve(size_bytes)
                    number = dtypes.NUMBER[run.dtype]
                    spans.add(shard=index, start=run.start, count=run.count, dtype=number, at=at, is_value=run.is_value)
                    arrays.extend((at + offset, name, part) for offset, name, part in run.pieces)
                    request.payload_bytes += 0 if side else size_bytes
        plans.append(_TaskPlan(task, request, send, receive, scratch.extent, _request_bytes(op)))
    return CallPlan(plans)


def narrowed(dtype: DType) -> DType:
    return dtypes.bfloat16() if dtype == dtypes.FLOAT32 else dtype


class Runs:
    def __init__(self, layout: GroupLayout, cover: Cover | None, narrow: bool) -> None:
        self._layout = layout
        self._ranges = {name: (start, stop) for name, start, stop in cover.ranges} if cover else {}
        self._values = cover.values if cover else frozenset()
        self._narrow = narrow

    def of(self, shard: Shard) -> list[Run]:
        runs: list[Run] = []
        dtype = self._layout.spec.buckets[shard.bucket].dtype
        for name, start, stop, offset in self._layout.pieces(shard.bucket, shard.start, shard.start + shard.size):
            first, last = self._ranges.get(name, (0, 0))
            low, high = max(start, first), min(stop, last)
            if low >= high:
                continue
            at, is_value = offset - shard.start + low - start, name in self._values
            if not runs or (runs[-1].start + runs[-1].count, runs[-1].is_value) != (at, is_value):
                runs.append(Run(at, narrowed(dtype) if self._narrow and not is_value else dtype, is_value))
            run = runs[-1]
            run.pieces.append((run.count * run.dtype.itemsize, name, slice(low - first, high - first)))
            run.count += high - low
        return runs


def _request_bytes(op: Op) -> int:
    """Values that go back in the memory that their gradients came in take no more."""
    writes, reads = (
        [(each.shard, each.start, each.count, each.dtype) for each in spans] for spans in (op.writes, op.reads)
    )
    spans = writes if reads == writes else writes + reads
    return sum(aligned(count * dtypes.from_number(number).itemsize) for _, _, count, number in spans)
