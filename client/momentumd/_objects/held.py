"""A handle's copy of the values that the trainers of a group with compression hold, kept up by their changes."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from momentumd._objects.group_layout import Runs
from momentumd._objects.parts import Parts, cover_of
from momentumd_common import dtypes, ranges
from momentumd_common.codecs import codec_of, span_bytes
from momentumd_common.deadline import Deadline
from momentumd_common.dtypes import Array
from momentumd_common.errors import DeadlineExceeded, FailedPrecondition
from momentumd_common.exchange import Exchange
from momentumd_common.ranges import Range
from momentumd_protos.v1.request_pb2 import Op, Reply, Span

if TYPE_CHECKING:
    from momentumd._objects.group import GroupHandle


@dataclass
class _Copy:
    """Of one task's part."""

    mark: int = 0
    version: int = 0
    ranges: list[Range] = field(default_factory=list)  # Those that it has.


class _Fetch(NamedTuple):
    exchange: Exchange
    listing: Reply
    changes: list[tuple[Span, Array]]  # In order, each with its bytes.
    new: list[Range]  # Those that come whole.


class HeldValues:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._compressed: list[bool] = []  # By bucket, as it was when `_buckets` were made.
        self._buckets: list[Array] = []  # Pages that are never used are free.
        self._copies: dict[str, _Copy] = {}

    def read(self, group: "GroupHandle", outs: Mapping[str, Array], newer_than: int | None, deadline: Deadline) -> int:
        """Fills flat arrays with the values of one round, and returns its version."""
        cover = outs.cover if isinstance(outs, Parts) else cover_of(outs, {})
        runs = Runs(group.layout, cover, narrow=False)
        wanted = [
            Range(index, run.start, run.start + run.count)
            for index, shard in enumerate(group.manifest.shards)
            for run in runs.of(shard)
        ]
        while True:
            if newer_than is not None:  # Without the lock, which other threads may need to close that round.
                _await_version(group, newer_than, deadline)
            with self._lock:
                is_level = self._catch_up(group, wanted, deadline)
                versions = {copy.version for copy in self._copies.values()}
                if is_level and len(versions) == 1:
                    for name, start, stop in cover.ranges:
                        place = group.layout.places[name]
                        outs[name][...] = self._buckets[place.bucket][place.start + start : place.start + stop]
                    return min(versions)
            if not deadline.remaining_s():
                raise DeadlineExceeded(f"{group.manifest} changes faster than this trainer can follow", "ROUND_TIMEOUT")
            newer_than = max(versions) - 1 if len(versions) > 1 else None
            group.participant.look_if_in_rounds(deadline)  # After a restart, it makes the decider finish its round.

    def _query(self, group: "GroupHandle", task: str) -> Exchange:
        exchange, op = group.new_op(task, Op.READ)
        op.held.mark = self._copies[task].mark if task in self._copies else 0
        return exchange

    def _catch_up(self, group: "GroupHandle", wanted: list[Range], deadline: Deadline) -> bool:
        """Returns whether every task's copy now has all that is wanted."""
        listings = group.run([self._query(group, task) for task in group.seen], deadline)
        self._allocate(group)
        fetches = [self._plan(group, task, each, wanted) for task, each in zip(group.seen, listings, strict=True)]
        reading = [fetch.exchange for fetch in fetches if fetch.exchange.op.reads]
        try:
            group.run(reading, deadline)
        except FailedPrecondition as error:
            if error.reason != "CHANGE_GONE":
                raise
            return False
        are_whole = [self._take(group, fetch) for fetch in fetches]
        return all(are_whole)

    def _allocate(self, group: "GroupHandle") -> None:
        spec = group.manifest.spec
        if (compressed := [spec.compresses(index) for index in range(len(spec.buckets))]) != self._compressed:
            self._buckets = [
                np.empty(bucket.size, dtypes.FLOAT32 if is_compressed else bucket.dtype)
                for bucket, is_compressed in zip(spec.buckets, compressed, strict=True)
            ]
            self._compressed, self._copies = compressed, {task: _Copy() for task in group.seen}

    def _plan(self, group: "GroupHandle", task: str, listing: Reply, wanted: list[Range]) -> _Fetch:
        copy, report = self._copies[task], listing.held
        if copy.mark != report.mark and not report.changes:
            copy = self._copies[task] = _Copy()
        shards = set(group.manifest.shards_by_task[task])
        new = ranges.without([each for each in wanted if each.shard in shards], copy.ranges)
        fetch = _Fetch(self._query(group, task), listing, [], new)
        for change in report.changes:
            for whole in change.spans:
                for span in _blocks_within(whole, copy.ranges):
                    span.change = change.number
                    fetch.changes.append((span, data := np.empty(span_bytes(span, span.count), dtypes.BYTE)))
                    fetch.exchange.read_span(fetch.exchange.op, span, data)
        for each in new:
            values = self._at(group, each)
            span = Span(shard=each.shard, start=each.start, count=each.size, dtype=dtypes.NUMBER[values.dtype])
            fetch.exchange.read_span(fetch.exchange.op, span, values)
        return fetch

    def _take(self, group: "GroupHandle", fetch: _Fetch) -> bool:
        task, listing = fetch.exchange.task, fetch.listing
        had, self._copies[task] = self._copies[task].ranges, _Copy()  # In case this is interrupted.
        if not had and fetch.exchange.reply:
            listing = fetch.exchange.reply
        for span, data in fetch.changes:
            # A block may reach past what this copy has, and into what has just come whole.
            changed = Range(span.shard, span.start, span.start + span.count)
            values = codec_of(span.coding).decode(data, span.count) if span.coding else None
            for part in ranges.within([changed], had):
                window = slice(part.start - span.start, part.stop - span.start)
                if values is None:
                    self._at(group, part)[...] = data.view(dtypes.from_number(span.dtype))[window]
                else:
                    self._at(group, part)[...] += values[window]
        is_whole = not fetch.new or (fetch.exchange.reply or listing).held.mark == listing.held.mark
        has = ranges.joined([*had, *fetch.new]) if is_whole else had
        self._copies[task] = _Copy(listing.held.mark, listing.versions[0], has)
        return is_whole

    def _at(self, group: "GroupHandle", part: Range) -> Array:
        shard = group.manifest.shards[part.shard]
        return self._buckets[shard.bucket][shard.start + part.start : shard.start + part.stop]


def _await_version(group: "GroupHandle", newer_than: int, deadline: Deadline) -> None:
    exchanges = [group.new_op(task, Op.READ)[0] for task in group.seen]
    for exchange in exchanges:
        exchange.op.newer_than = newer_than
    group.run(exchanges, deadline)


def _blocks_within(whole: Span, had: Sequence[Range]) -> list[Span]:
    """Returns the fewest blocks of a change's span that cover what a copy has of it."""
    block, stop = codec_of(whole.coding).block if whole.coding else 1, whole.start + whole.count
    blocks = [
        Range(shard, first - (first - whole.start) % block, min(last + (whole.start - last) % block, stop))
        for shard, first, last, _ in ranges.within([Range(whole.shard, whole.start, stop)], had)
    ]
    return [
        Span(shard=each.shard, start=each.start, count=each.size, dtype=whole.dtype, coding=whole.coding)
        for each in ranges.joined(blocks)
    ]
