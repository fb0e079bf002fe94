"""A request that reads or writes tensors: checked against the store, and laid out in memory."""

from collections.abc import Sequence

import numpy as np

from momentumd_common import frames
from momentumd_common.dtypes import BYTE, Array, DType
from momentumd_common.errors import InvalidArgument
from momentumd_common.frames import CHANGING
from momentumd_common.regions import aligned
from momentumd_protos.v1.request_pb2 import Reply, Request
from momentumd_server.runtime.device_work import DeviceWork
from momentumd_server.runtime.keyed_table import spare_bytes
from momentumd_server.runtime.ops import EXPIRE, LOAD, NO_MEMORY, READ, STAGE, UPDATE, Access, CheckedOp
from momentumd_server.runtime.retries import Spread
from momentumd_server.runtime.store import Store, StoredObject
from momentumd_server.runtime.table_work import TableWork


class Step:
    """One may serve many requests of one shape, in turn: see `PreparedSteps`."""

    def __init__(self, request: Request, store: Store) -> None:
        self.ops: list[CheckedOp] = []
        self.objects: list[StoredObject] = []  # In the order of their locks.
        self.changes = False  # It raises a version.
        self.writes = False  # It does that, loads initial values, or lets rows expire.
        self.draws = False  # It has random values made for it, and no payload.
        self.has_rows = False
        self.tables: TableWork | None = None
        self._ledger = store.inventory.host_ledger
        self.revisions = 0  # The sum of the objects' revisions when it was checked.
        self.spread: Spread = ()
        self.payload_bytes = self.reply_bytes = 0
        self.memory_bytes = 0  # What it takes in the daemon's own memory.
        for message in request.ops:
            self.ops.append(op := CheckedOp(message, store))
            self.objects += op.objects
            self._add(op)
        if self.has_rows and any(op.is_keyed or any(access.bags for access in op.reads) for op in self.ops):
            self.tables = TableWork(self.ops, store.inventory.host)
        first = request.ops[0]
        self.kind = first.kind
        self.closes_round = first.closes_round
        self.cut = first.cut
        self.is_held = self.ops[0].is_held
        self.reads_state = first.reads_state
        self.is_kept = self.objects[0].is_kept
        if len(self.objects) > 1:
            self.objects.sort(key=lambda stored: stored.manifest.id)
        self._check_whole(request)
        self.shape = b""  # Set if it is worth keeping for another request.
        self.work = DeviceWork([op for op in self.ops if not op.is_keyed], store.inventory.host)
        self.is_bound = False
        self.region: Array | None = None  # The shared memory that it is bound to.
        self.payload: Sequence[memoryview] = ()  # Its parts in order, if it is in the daemon's own memory.
        self.copies: list[tuple[Array, Array]] = []  # To and from, if that is filled from `region`.

    def bind(self, memory: Array | None, region: Array | None) -> None:
        """Gives each span its array: in the daemon's own `memory`, in the client's `region`, or in both.

        With both, the payload is to be copied from the region, and the reply goes straight there.
        """
        self.unbind()
        if memory is not None:
            self._bind_own(memory)
        if region is not None and memory is None:
            self._bind_shared(region)
        elif region is not None and not self.draws:
            self._bind_copies(region)
        self.is_bound, self.region = True, region

    def unbind(self) -> None:
        if not self.is_bound:
            return
        self.is_bound, self.region, self.payload, self.copies = False, None, (), []
        self.work.forget()
        for op in self.ops:
            for access in op.writes + op.reads:
                access.data, access.ids, access.index = NO_MEMORY, None, None

    def reply(self) -> Reply:
        """Call it under the objects' locks."""
        versions, stamps = [], []
        for op in self.ops:
            for stored in op.objects:
                versions.append(stored.version)
                stamps.append(stored.stamp)
        reply = Reply(versions=versions, stamps=stamps)
        if self.reads_state:
            reply.steps.extend(self.ops[0].stored.update_counts.counts.tolist())
            reply.keyed.extend(keyed.states() if (keyed := self.ops[0].stored.keyed) else ())
        if self.tables:
            reply.spare_bytes = spare_bytes(self._ledger)
        if self.revisions:
            reply.revisions.extend([op.stored.manifest.revision for op in self.ops])
        return reply

    def reply_arrays(self) -> list[Array]:
        return [access.data for op in self.ops for access in op.reads]

    def _add(self, op: CheckedOp) -> None:
        self.changes |= op.kind in CHANGING
        self.writes |= op.kind in CHANGING or op.kind in (LOAD, EXPIRE)
        self.draws |= op.draws
        self.has_rows |= op.message.by_rows
        if op.message.tasks:
            self.spread += ((op.stored.manifest.id, op.message.tasks),)
        for stored in op.objects:
            self.revisions += stored.manifest.revision
        for access in op.writes:
            self._place(access)
            self.payload_bytes += 0 if op.draws else access.nbytes
            if access.bags:
                self.memory_bytes += aligned(access.spread_bytes)
        for at, access in enumerate(op.reads):
            if op.is_fused:  # The values go back in the memory that their gradient came in.
                access.offset = op.writes[at].offset
            else:
                self._place(access)
            self.reply_bytes += access.nbytes

    def _place(self, access: Access) -> None:
        access.offset = self.memory_bytes
        self.memory_bytes += aligned(access.nbytes)
        if access.rows is not None:
            self.memory_bytes += aligned(access.index_bytes)
            self.payload_bytes += access.index_bytes

    def _check_whole(self, request: Request) -> None:
        is_alone = len(self.ops) == 1
        for op in self.ops:
            if (op.kind in (STAGE, EXPIRE) or op.is_held) and not is_alone:
                raise InvalidArgument("a STAGE or EXPIRE op, or a read of held values, comes alone", "BAD_REQUEST")
            if (op.closes_round or self.cut) and not (is_alone and op.kind == (READ if self.cut else UPDATE)):
                raise InvalidArgument("the close of a round, or a read of a cut, comes alone", "BAD_REQUEST")
        if len(set(self.objects)) < len(self.objects):
            raise InvalidArgument("a request names one object twice", "BAD_REQUEST")
        if self.draws and (self.payload_bytes or self.reply_bytes):
            raise InvalidArgument("a request that draws random values can do nothing else", "BAD_REQUEST")
        if self.payload_bytes != request.payload_bytes:
            raise InvalidArgument(
                f"the request declares {request.payload_bytes} bytes, but its spans have {self.payload_bytes}",
                "BAD_PAYLOAD",
            )

    def _bind_own(self, memory: Array) -> None:
        parts = []
        for op in self.ops:
            for accesses in (op.writes, op.reads):
                for access in accesses:
                    at = access.offset
                    access.data = memory[at : at + access.nbytes].view(access.dtype)
                    if access.rows is not None:
                        at += aligned(access.nbytes)
                        access.take_index(index := memory[at : at + access.index_bytes])
                        parts.append(index)
                    if accesses is op.writes and not self.draws:
                        parts.append(access.data)
        self.payload = frames.byte_views(parts)

    def _bind_copies(self, region: Array) -> None:
        for op in self.ops:
            for access in op.writes + op.reads:
                if access.index is not None:
                    self.copies.append((access.index, _shared(region, access.span.ids_at, access.index_bytes, BYTE)))
            for access in op.writes:
                self.copies.append((access.data, _shared(region, access.span.at, access.nbytes, access.dtype)))
            for access in op.reads:
                access.data = _shared(region, access.span.at, access.nbytes, access.dtype)

    def _bind_shared(self, region: Array) -> None:
        """The client can still write to its memory, so row numbers are copied."""
        for op in self.ops:
            for access in op.writes + op.reads:
                access.data = _shared(region, access.span.at, access.nbytes, access.dtype)
                if access.rows is not None:
                    access.take_index(_shared(region, access.span.ids_at, access.index_bytes, BYTE).copy())


def _shared(region: Array, at: int, size_bytes: int, dtype: DType) -> Array:
    if at + size_bytes > region.size or at % dtype.itemsize:
        raise InvalidArgument("a span lies outside the shared memory, or is not aligned", "BAD_REQUEST")
    return np.frombuffer(region, dtype, size_bytes // dtype.itemsize, at)
