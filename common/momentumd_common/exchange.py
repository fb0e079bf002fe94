"""One request to one task, as a client or a master holds it until it has been answered."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import numpy as np

from momentumd_common import dtypes
from momentumd_common.deadline import Deadline
from momentumd_common.dtypes import Array
from momentumd_common.errors import Error
from momentumd_common.regions import Region, aligned
from momentumd_protos.v1.request_pb2 import Op, Reply, Request, Span

_NO_OP = Op()


@dataclass(eq=False)
class Sender:
    """The client of an UpdateId. It has one step under way at a time."""

    id: str
    number: int = 0  # Of its last step.
    after_stamps: dict[str, int] = field(default_factory=dict)  # By task, for those that have asked for one.


class Exchange:
    """A request to one task, with the arrays that it sends and those that its reply fills."""

    def __init__(self, task: str) -> None:
        self.task = task
        self.request = Request()
        self.update = self.request.update
        self.op = _NO_OP  # The request's first.
        # Flat, contiguous arrays in the payload's or the reply's order, each with its offset in shared memory.
        self.send: list[tuple[int, Array]] = []
        self.receive: list[tuple[int, Array]] = []
        self.extent = 0  # The end of the last of those offsets.
        self.request_bytes = 0  # What an update's task counts against --max-request.
        self.region: Region | None = None  # If set, the arrays already lie at their offsets in it.
        self.sender: Sender | None = None
        self.reply: Reply | None = None
        self.was_sent = False  # Its last try may have left this process.
        self.unanswered_s: float | None = None  # When the first try began that may have been applied, or may yet be.
        self.earlier_s: float | None = None  # What `unanswered_s` was before the last try.
        # While it has been sent ahead: what its reply comes on, with `wait` and `close`, and the link that has that.
        self.pending: Any = None
        self.link: Any = None
        self.is_spent = False  # Its request is not fit to be used for another step.
        # Of a step's first exchange: told when a step that was kept has ended, and why if it failed.
        self.on_finish: Callable[[Error | None], None] | None = None
        # Called if a task refuses it for its revision, while others have taken their part of the step.
        self.on_outdated: Callable[[Deadline], None] | None = None

    def begin_try(self, deadline: Deadline) -> None:
        """Comes before anything is sent, so that `unanswered_s` is true whatever interrupts the try."""
        self.earlier_s = self.unanswered_s
        self.unanswered_s = self.earlier_s or monotonic()
        self.request.timeout_s = deadline.for_peer_s()
        self.was_sent = True
        if self.sender:
            self.update.attempt += 1

    def abandon_pending(self) -> None:
        pending, self.pending = self.pending, None
        if pending:
            pending.close()

    def as_check(self) -> "Exchange":
        """Asks only whether the request is within the task's limits."""
        check = Exchange(self.task)
        check.request.MergeFrom(
            Request(ops=self.request.ops, payload_bytes=self.request.payload_bytes, check_only=True)
        )
        return check

    def keep_own_copy(self, with_payload: bool) -> None:
        """Lets go of the caller's arrays, and asks for no values."""
        self.send = [(at, array.copy()) for at, array in self.send] if with_payload else []
        self.receive, self.region, self.on_outdated = [], None, None
        self.extent = max((at + array.nbytes for at, array in self.send), default=0)
        for op in self.request.ops:
            del op.reads[:]

    def drop_ops(self, object_ids: Collection[str]) -> None:
        """For ops that write rows."""
        ops = self.request.ops
        for at in reversed([at for at, op in enumerate(ops) if op.object_id in object_ids]):
            offsets = {offset for span in ops[at].writes for offset in (span.at, span.ids_at)}
            self.send = [each for each in self.send if each[0] not in offsets]
            del ops[at]
        self.op, self.request.payload_bytes = ops[0], sum(array.nbytes for _, array in self.send)

    def add_op(self, **fields: Any) -> Op:
        op = self.request.ops.add(**fields)
        if self.op is _NO_OP:
            self.op = op
        return op

    def reserve(self, size_bytes: int) -> int:
        at = aligned(self.extent)
        self.extent = at + size_bytes
        return at

    def write(self, op: Op, shard: int, arrays: Sequence[Array], start: int = 0, ids: Array | None = None) -> None:
        ids_at = 0 if ids is None else self._attach([ids])
        count = sum(array.size for array in arrays) if ids is None else ids.size
        dtype = dtypes.NUMBER[arrays[0].dtype]
        op.writes.add(shard=shard, start=start, count=count, dtype=dtype, at=self._attach(arrays), ids_at=ids_at)

    def read(self, op: Op, shard: int, out: Array, ids: Array | None = None) -> None:
        ids_at = 0 if ids is None else self._attach([ids])
        at = self.reserve(out.nbytes)
        count = out.size if ids is None else ids.size
        op.reads.add(shard=shard, count=count, dtype=dtypes.NUMBER[out.dtype], at=at, ids_at=ids_at)
        self.receive.append((at, out))

    def write_span(self, op: Op, span: Span, data: Array) -> None:
        op.writes.append(span)
        op.writes[-1].at = self._attach([data])

    def read_span(self, op: Op, span: Span, out: Array) -> None:
        op.reads.append(span)
        op.reads[-1].at = at = self.reserve(out.nbytes)
        self.receive.append((at, out))

    def pool(self, op: Op, shard: int, sums: Array, ids: Array, ends: Array, weights: Array | None) -> None:
        """Reads `sums` if the op is a READ, and otherwise writes them. They have one row for each of `ends`."""
        index = np.concatenate([each.view(dtypes.BYTE) for each in (ids, ends, weights) if each is not None])
        span = Span(shard=shard, count=ids.size, dtype=dtypes.NUMBER[sums.dtype], ids_at=self._attach([index]))
        span.bags, span.is_weighted = ends.size, weights is not None
        if op.kind == Op.READ:
            span.at = self.reserve(sums.nbytes)
            self.receive.append((span.at, sums))
            op.reads.append(span)
        else:
            span.at = self._attach([sums])
            op.writes.append(span)
            self.request_bytes += aligned(ids.size * sums.nbytes // ends.size)  # The task spreads them over the rows.

    def _attach(self, arrays: Sequence[Array]) -> int:
        first = at = aligned(self.extent)
        for array in arrays:
            self.send.append((at, array))
            at += array.nbytes
        self.extent = at
        self.request.payload_bytes += at - first
        self.request_bytes += aligned(at - first)
        return first
