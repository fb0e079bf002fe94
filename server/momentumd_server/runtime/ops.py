"""Checks an op against the store, before its payload is read. Kernels check nothing, so all of it is here."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from momentumd_common import dtypes
from momentumd_common.codecs import Codec, codec_of
from momentumd_common.dtypes import Array, DType
from momentumd_common.errors import InvalidArgument, ResourceExhausted
from momentumd_common.layout import Kind
from momentumd_common.rules import checked_rate, trains
from momentumd_protos.v1.request_pb2 import Op, Span
from momentumd_protos.v1.tensor_pb2 import DT_BOOL
from momentumd_server.devices.xla import ROW_BYTES_MAX
from momentumd_server.runtime.store import Store, StoredObject, StoredShard

# Reading an enum from a protobuf class is slow.
READ, UPDATE, ASSIGN, RAW_MOMENTUM = Op.READ, Op.UPDATE, Op.ASSIGN, Op.RAW_MOMENTUM
LOAD, STAGE, REMOVE, EXPIRE = Op.LOAD, Op.STAGE, Op.REMOVE, Op.EXPIRE

SPANS_MAX = 200_000
NO_MEMORY: Array = np.empty(0, dtypes.BYTE)
_NO_WEIGHTS: Array = np.empty(0, np.float32)


@dataclass(slots=True)
class Access:
    """A checked span. `data` and `ids` are set when the request has memory."""

    span: Span
    shard: StoredShard
    start: int
    rows: int | None
    dtype: DType
    nbytes: int
    data: Array
    is_value: bool = False  # A copy of the span's field, which is slow to read.
    offset: int = 0  # In the daemon's own memory: the elements, then the row numbers.
    ids: Array | None = None  # Row numbers, or keys.
    id_dtype: DType = dtypes.INT64
    index_bytes: int = 0  # Of the row numbers, with the bags' ends and the weights that follow them.
    index: Array | None = None  # Those bytes.
    bags: int = 0
    codec: Codec | None = None  # If set, `data` is the payload that it has made of `span.count` elements.

    @property
    def is_trained(self) -> bool:
        """Whether it is a gradient for an optimizer, and not something to be averaged."""
        return not self.is_value and trains(self.shard.rule)

    def take_index(self, index: Array) -> None:
        assert self.rows is not None
        self.index, self.ids = index, np.frombuffer(index, self.id_dtype, self.rows)

    @property
    def spread_bytes(self) -> int:
        """Of the bags' gradients, with a row for each id."""
        return self.span.count * self.nbytes // self.bags

    @property
    def ends(self) -> Array:
        """Of the bags, among `ids`, after a zero."""
        assert self.index is not None and self.rows is not None
        ends = np.zeros(1 + self.bags, np.int64)
        ends[1:] = np.frombuffer(self.index, np.int32, self.bags, self.rows * self.id_dtype.itemsize)
        return ends

    @property
    def weights(self) -> Array:
        """Empty if there are none."""
        assert self.index is not None and self.rows is not None
        return self.index[self.index.size - 4 * self.rows :].view(np.float32) if self.span.is_weighted else _NO_WEIGHTS


class CheckedOp:
    """What a request does to one object. Its fields copy the message's, which are slow to read."""

    def __init__(self, op: Op, store: Store) -> None:
        self.kind = op.kind
        self.stored = store.find(op.object_id)
        self.accum = store.find(op.raw.accum_id) if op.kind == RAW_MOMENTUM else None
        self.objects = (self.stored, self.accum) if self.accum else (self.stored,)
        self.closes_round = op.closes_round
        # A tensor that lies in several fragments is updated in the round of each, and that is one step of it.
        self.step_max = -(-op.version // op.round.fragments) if op.closes_round and op.round.fragments else 0
        self.is_held = op.HasField("held")
        self.draws = op.kind == LOAD and op.HasField("fill")
        if len(op.writes) + len(op.reads) > SPANS_MAX:
            raise ResourceExhausted(f"an op may have {SPANS_MAX} spans", "TOO_LARGE")
        self.is_keyed = op.by_rows and self.stored.keyed is not None
        if self.is_keyed:
            self.writes = [_keys(self.stored, span, op.kind) for span in op.writes]
            self.reads = [_keys(self.stored, span, READ) for span in op.reads]
        else:
            self.writes = _accesses(self.stored, op.writes, op.by_rows, op.kind == LOAD or op.closes_round)
            self.reads = _accesses(self.stored, op.reads, op.by_rows, op.reads_state or self.is_held)
        is_gradient = op.kind in (UPDATE, STAGE) and not op.closes_round
        self.must_be_finite = is_gradient and not self.stored.manifest.spec.allow_nonfinite
        # The reads are the very spans of a dense update, which can write them in its own pass.
        self.is_fused = op.kind == UPDATE and _are_same_ranges(self.reads, self.writes)
        self.renew(op)
        self._check_kind()

    def renew(self, op: Op) -> None:
        """Takes the fields that differ between steps of one shape."""
        self.message = op
        self.seen_version = op.seen_version
        self.seen_stamp = op.seen_stamp
        self.lr = checked_rate(op.lr, "lr") if op.HasField("lr") else None
        self.lrs: dict[int, float] = {}  # By bucket, as are the scales.
        self.scales: dict[int, float] = {}
        for rate in op.rates:
            if rate.HasField("lr"):
                self.lrs[rate.bucket] = checked_rate(rate.lr, "lr")
            if rate.HasField("scale"):
                self.scales[rate.bucket] = checked_rate(rate.scale, "a scale")

    def _check_kind(self) -> None:
        op = self.message
        _require_apart(self.writes)
        if op.reads_state and (op.kind != READ or op.by_rows or op.cut):
            raise InvalidArgument("only a plain READ of ranges can read slots", "BAD_REQUEST")
        if op.kind == STAGE and (self.reads or op.by_rows):
            raise InvalidArgument("a STAGE op comes alone, and reads nothing", "BAD_REQUEST")
        _check_table_use(self)
        _check_compression(self)
        if op.kind in (UPDATE, STAGE):
            _require_rules(self)
        elif op.kind in (REMOVE, EXPIRE) and self.is_keyed:
            return
        elif self.accum:
            _check_raw(op, self.stored, self.accum)
        elif self.draws:
            _check_fill(self)
        elif op.kind not in (LOAD, ASSIGN, READ) or (op.kind == READ and self.writes):
            raise InvalidArgument(f"an op of kind {op.kind} cannot be used like this", "BAD_REQUEST")


def _accesses(stored: StoredObject, spans: Iterable[Span], by_rows: bool, loads: bool) -> list[Access]:
    """With `loads`, spans may reach the slots, and may be in the stored dtype."""
    accesses = []
    for span in spans:
        shard = stored.shards.get(span.shard) or _absent(stored, span)
        if span.part and not by_rows:  # The cut checks its bounds.
            accesses.append(Access(span, shard, span.start, None, dtypes.BYTE, span.count, NO_MEMORY))
            continue
        dtype = shard.dtype if span.dtype == dtypes.NUMBER[shard.dtype] else _other_dtype(stored, shard, span, loads)
        if span.plane and not (loads and span.plane < shard.block.planes):
            raise InvalidArgument(f"plane {span.plane} of {stored.manifest} cannot be used here", "BAD_REQUEST")
        if by_rows:
            accesses.append(_rows(stored, shard, span, dtype))
        elif span.coding and span.start + span.count <= shard.block.size:
            codec = codec_of(span.coding)
            size_bytes = codec.size_bytes(span.count)
            accesses.append(Access(span, shard, span.start, None, dtypes.BYTE, size_bytes, NO_MEMORY, codec=codec))
        elif span.start + span.count <= shard.block.plane_size(span.plane) or stored.keyed:  # That may have shrunk.
            size_bytes = span.count * dtype.itemsize
            accesses.append(Access(span, shard, span.start, None, dtype, size_bytes, NO_MEMORY, span.is_value))
        else:
            raise InvalidArgument(f"a span reaches past the end of {stored.manifest}", "SHAPE_MISMATCH")
    return accesses


def _absent(stored: StoredObject, span: Span) -> NoReturn:
    raise InvalidArgument(f"shard {span.shard} of {stored.manifest} is not on this task", "BAD_REQUEST")


def _other_dtype(stored: StoredObject, shard: StoredShard, span: Span, loads: bool) -> DType:
    dtype = dtypes.from_number(span.dtype)
    is_narrowed = span.dtype == dtypes.BFLOAT16_NUMBER and shard.dtype == dtypes.FLOAT32
    if (is_narrowed and stored.manifest.spec.kind is not Kind.VARIABLE) or (loads and dtype == shard.block.dtype):
        return dtype
    raise InvalidArgument(f"{stored.manifest} is {shard.dtype}, not {dtype}", "DTYPE_MISMATCH")


def _rows(stored: StoredObject, shard: StoredShard, span: Span, dtype: DType) -> Access:
    row_bytes = shard.block.width * dtype.itemsize
    if span.is_value:
        raise InvalidArgument("rows are overwritten by ASSIGN, not within an update", "BAD_REQUEST")
    if shard.device.accelerator and row_bytes > ROW_BYTES_MAX:
        raise ResourceExhausted(f"on {shard.device}, a row may have {ROW_BYTES_MAX} bytes", "TOO_LARGE")
    if span.count and not shard.rows:
        raise InvalidArgument(f"{stored.manifest} has no rows", "INDEX_OUT_OF_RANGE")
    if stored.manifest.spec.kind is Kind.GROUP or not dtypes.is_trainable(dtype):
        raise InvalidArgument(f"{stored.manifest} ({dtype}) cannot be used by rows", "KIND_MISMATCH")
    if span.plane and shard.block.has_row_slots:
        raise InvalidArgument("row-wise slots are loaded by ranges", "BAD_REQUEST")
    return _listed(span, shard, dtype, row_bytes, dtypes.INT64)


def _keys(stored: StoredObject, span: Span, kind: int) -> Access:
    shard, spec = stored.shards.get(span.shard) or _absent(stored, span), stored.manifest.spec
    assert spec.keys
    if span.is_value or span.plane or (kind != LOAD and span.shard >= stored.manifest.row_shards):
        raise InvalidArgument(f"{stored.manifest} has no such span", "BAD_REQUEST")
    if kind == LOAD:
        return _listed(span, shard, dtypes.BYTE, shard.block.width, spec.keys.dtype)
    if kind == READ and span.dtype == DT_BOOL:
        return _listed(span, shard, dtypes.from_number(DT_BOOL), 1, spec.keys.dtype)
    dtype = shard.dtype if span.dtype == dtypes.NUMBER[shard.dtype] else _other_dtype(stored, shard, span, False)
    row_bytes = 0 if kind in (REMOVE, EXPIRE) else spec.row_width * dtype.itemsize
    return _listed(span, shard, dtype, row_bytes, spec.keys.dtype)


def _listed(span: Span, shard: StoredShard, dtype: DType, row_bytes: int, id_dtype: DType) -> Access:
    count, bags = span.count, span.bags
    access = Access(span, shard, 0, count, dtype, (bags or count) * row_bytes, NO_MEMORY)
    access.id_dtype, access.index_bytes = id_dtype, count * id_dtype.itemsize
    if bags:
        if not dtype == shard.dtype == dtypes.FLOAT32 or shard.device.accelerator or span.plane:
            raise InvalidArgument("bags are pooled only in float32, on a CPU", "BAD_REQUEST")
        access.bags = bags
        access.index_bytes += 4 * bags + 4 * count * span.is_weighted
    return access


def _check_table_use(op: CheckedOp) -> None:
    message, stored = op.message, op.stored
    if (
        not op.is_keyed
        and stored.keyed
        and (op.kind != READ or (op.reads and not (message.reads_state or message.cut)))
    ):
        raise InvalidArgument(f"{stored.manifest} is used by its keys", "KIND_MISMATCH")
    if op.is_keyed and (op.closes_round or op.draws):
        raise InvalidArgument(f"{stored.manifest} has keys, and so neither rounds nor a fill", "BAD_REQUEST")
    for access in op.writes:
        is_dense_step = op.kind in (UPDATE, STAGE) and access.rows is None
        if (
            access.span.part
            or (access.bags and op.kind != UPDATE)
            or (is_dense_step and access.shard.block.has_row_slots)
        ):
            raise InvalidArgument(f"{stored.manifest} cannot be written like this", "BAD_REQUEST")
    for access in () if message.cut else op.reads:
        if access.span.part:
            raise InvalidArgument("only a cut has lists of changes", "BAD_REQUEST")


def _check_compression(op: CheckedOp) -> None:
    message = op.message
    if op.is_held and (op.kind != READ or message.by_rows or message.cut or message.reads_state):
        raise InvalidArgument("only a plain READ can read held values", "BAD_REQUEST")
    for accesses, is_allowed in ((op.writes, op.kind == STAGE), (op.reads, op.is_held)):
        for access in accesses:
            span = access.span
            if span.coding and not (is_allowed and not span.is_value and access.shard.block.dtype == dtypes.FLOAT32):
                raise InvalidArgument("only a round's gradient, or its answer, can be compressed", "BAD_REQUEST")
            if span.plane and op.is_held:
                raise InvalidArgument("trainers hold no slots", "BAD_REQUEST")


def _are_same_ranges(reads: list[Access], writes: list[Access]) -> bool:
    return len(reads) == len(writes) and all(
        (read.shard, read.start, read.nbytes, read.dtype, read.rows)
        == (write.shard, write.start, write.nbytes, write.dtype, None)
        for read, write in zip(reads, writes, strict=True)
    )


def _require_apart(writes: list[Access]) -> None:
    last_shard, end = -1, 0.0
    for access in writes:
        if (access.shard.index, access.start) < (last_shard, end):
            raise InvalidArgument("the spans that an op writes must be in order, and not overlap", "BAD_REQUEST")
        last_shard = access.shard.index
        end = access.start + access.span.count if access.rows is None else math.inf


def _require_rules(op: CheckedOp) -> None:
    for access in op.writes:
        if access.shard.rule is None and not access.is_value:
            raise InvalidArgument(
                f"{op.stored.manifest} has no rule for this gradient; give one when creating it", "NO_RULE"
            )


def _check_raw(op: Op, var: StoredObject, accum: StoredObject) -> None:
    if var is accum:
        raise InvalidArgument(f"var and accum are both {var.manifest}; they must be two variables", "SAME_VARIABLE")
    if any(each.manifest.spec.kind is not Kind.VARIABLE or not each.shards for each in (var, accum)):
        raise InvalidArgument("var and accum must be variables", "KIND_MISMATCH")
    dtype = var.shards[0].block.dtype
    for what, ours, theirs, reason in (
        ("device", var.shards[0].device, accum.shards[0].device, "DEVICE_MISMATCH"),
        ("shape", var.manifest.spec.shape, accum.manifest.spec.shape, "SHAPE_MISMATCH"),
        ("dtype", dtype, accum.shards[0].block.dtype, "DTYPE_MISMATCH"),
    ):
        if ours != theirs:
            raise InvalidArgument(
                f"the {what} of {var.manifest} is {ours}, but that of {accum.manifest} is {theirs}", reason
            )
    if not dtypes.is_trainable(dtype):
        raise InvalidArgument(f"{var.manifest} is {dtype}, which cannot be trained; use floats", "BAD_DTYPE")
    if (op.raw.lr_imag or op.raw.momentum_imag) and dtype.kind != "c":
        raise InvalidArgument(f"lr and momentum must be real, as {var.manifest} is", "DTYPE_MISMATCH")


def _check_fill(op: CheckedOp) -> None:
    checked_rate(op.message.fill.scale, "the scale of random values")
    if op.stored.manifest.spec.kind is not Kind.TABLE or op.message.by_rows:
        raise InvalidArgument("only ranges of a table can be filled with random values", "BAD_REQUEST")
    for access in op.writes:
        block, count = access.shard.block, access.span.count
        if access.start % block.width or count % block.width or access.span.plane:
            raise InvalidArgument("random values are drawn for whole rows", "BAD_REQUEST")
        access.dtype, access.nbytes = block.dtype, count * block.dtype.itemsize
