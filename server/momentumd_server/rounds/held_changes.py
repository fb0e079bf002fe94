"""The changes of a group's held values, and the file that keeps them."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise

import numpy as np
import xxhash

from momentumd_common import frames
from momentumd_common.codecs import codec_of, span_bytes
from momentumd_common.dtypes import BYTE, Array
from momentumd_common.errors import Error, InvalidArgument
from momentumd_common.saved_files import make_folder, publish
from momentumd_protos.v1.request_pb2 import HeldChange, Op, Span
from momentumd_protos.v1.storage_pb2 import Record
from momentumd_server.durability.directory import StateDirectory
from momentumd_server.durability.segments import FIRST_LINE, SegmentReader, encode_record


def mark_of(before: int, head: HeldChange, arrays: Sequence[Array]) -> int:
    digest = xxhash.xxh3_64(head.SerializeToString(), seed=before)
    for view in frames.byte_views(arrays):
        digest.update(view)
    return digest.intdigest() or 1


class Change:
    def __init__(self, head: HeldChange, parts: Sequence[Array]) -> None:
        self.head = head
        self.parts = parts  # The bytes of each span.
        self.nbytes = sum(part.size for part in parts)
        self._starts = [(span.shard, span.start) for span in head.spans]

    def apply_to(self, values: Mapping[int, Array]) -> None:
        """`values` are by shard. Spans of other shards are passed over."""
        for span, part in zip(self.head.spans, self.parts, strict=True):
            if span.shard not in values:
                continue
            target = values[span.shard][span.start :][: span.count]
            if span.coding:
                codec_of(span.coding).add_to(target, part)
            else:
                target.view(BYTE)[...] = part

    def part(self, wanted: Span) -> Array:
        """Returns the bytes of some of one span."""
        if (at := bisect_right(self._starts, (wanted.shard, wanted.start)) - 1) >= 0:
            span = self.head.spans[at]
            offset, block = wanted.start - span.start, codec_of(span.coding).block if span.coding else 1
            left = span.count - offset - wanted.count
            is_alike = (span.shard, span.coding, span.dtype) == (wanted.shard, wanted.coding, wanted.dtype)
            if is_alike and left >= 0 and not offset % block and not (left and wanted.count % block):
                return self.parts[at][span_bytes(span, offset) :][: span_bytes(span, wanted.count)]
        raise InvalidArgument("that span is not whole blocks of one of the change's", "BAD_REQUEST")


class HeldFile:
    """A journal segment: the whole values, and then their changes. Every method but `forget` blocks."""

    def __init__(self, directory: StateDirectory, object_id: str) -> None:
        self._directory, self._object_id = directory, object_id
        self._path = directory.held_path(object_id)
        self._end = 0  # Of its sound records, if they lead to the present values.

    def forget(self) -> None:
        self._end = 0

    def read(self) -> Iterator[Change]:
        """Stops at any damage, since the exact values can always stand in."""
        reader = SegmentReader(self._path, may_be_torn=True, synced_bytes=0)
        with suppress(Error):
            for record, payload in reader:
                ends = [0, *accumulate(span_bytes(span, span.count) for span in record.held.spans)]
                data = np.frombuffer(payload, BYTE)
                yield Change(record.held, [data[start:stop] for start, stop in pairwise(ends)])
        self._end = reader.end

    def last_closing(self) -> Op | None:
        """Returns the update of the last round that was prepared. It says what that round wrote."""
        with suppress(Error):
            if found := self._directory.mean(self._object_id):
                return found[0].request.ops[0]
        return None

    def write(self, change: Change, whole: Change) -> None:
        """Adds the change, or starts afresh with its result once the changes would take as much room as that."""
        try:
            self._write(change, whole)
        except OSError:
            with suppress(OSError):  # It may have the change after all, and nobody will be given that.
                self._path.unlink()
            raise

    def _write(self, change: Change, whole: Change) -> None:
        end, self._end = self._end, 0
        if not end or end + change.nbytes > 2 * whole.nbytes:
            make_folder(self._path.parent)
            publish(self._path, FIRST_LINE, *_encoded(whole))
            self._end = self._path.stat().st_size
            return
        with self._path.open("r+b") as file:
            file.truncate(file.seek(end))
            file.writelines(_encoded(change))
            file.flush()
            os.fsync(file.fileno())
            self._end = file.tell()


def _encoded(change: Change) -> list[bytes | memoryview]:
    payload = frames.byte_views(change.parts)
    return [encode_record(Record(held=change.head).SerializeToString(), payload), *payload]
