"""Tables: rows sharded over devices, read and updated by id."""

import hashlib
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from momentumd._logic import arrays
from momentumd._logic.deadline import Deadline
from momentumd._logic.fabric import Exchange
from momentumd._logic.handle import Handle, Loader, open_object, require_same
from momentumd._logic.session import Session
from momentumd_protos import dtypes
from momentumd_protos.dtypes import Array, DType
from momentumd_protos.errors import InvalidArgument
from momentumd_protos.layout import Bucket, Kind, Manifest, ObjectSpec, TensorSpec
from momentumd_protos.rules import Rule, checked_rate, checked_rule
from momentumd_protos.v1.request_pb2 import Fill, Op, UpdateId


class TableHandle(Handle):
    def __init__(self, session: Session, manifest: Manifest) -> None:
        super().__init__(session, manifest)
        self.rows, self.dim = manifest.spec.shape
        self.dtype = manifest.spec.buckets[0].dtype
        self._label = f"the rows for {manifest}"

    async def gather(self, ids: Any, deadline: Deadline) -> Array:
        return await self.reading(lambda: self._gather(ids, deadline))

    async def _gather(self, ids: Any, deadline: Deadline) -> Array:
        ids = arrays.row_ids(ids, self.rows, self.manifest)
        rows = np.empty((ids.size, self.dim), self.dtype)
        order, parts = self._split(ids.ravel())
        ops: dict[str, tuple[Exchange, Op]] = {}
        for shard, part, local_ids in parts:
            exchange, op = self._op_for(ops, shard, Op.READ, None)
            exchange.read(op, shard, rows[part].ravel(), local_ids)
        await self.run([exchange for exchange, _ in ops.values()], deadline)
        if order is not None:
            by_shard, rows = rows, np.empty_like(rows)
            rows[order] = by_shard
        return rows.reshape(*ids.shape, self.dim)

    async def write(
        self,
        kind: Op.Kind,
        ids: Any,
        data: Any,
        lr: float | None,
        deadline: Deadline,
        update: UpdateId | None = None,
    ) -> None:
        """Applies gradients (UPDATE) or overwrites rows (ASSIGN)."""
        ids = arrays.row_ids(ids, self.rows, self.manifest)
        flat = arrays.flat_input(data, (*ids.shape, self.dim), self.dtype, self._label)
        if kind == Op.UPDATE and len(self.seen) > 1 and not self.manifest.spec.allow_nonfinite:
            arrays.require_finite(flat, f"the gradient for {self.manifest}")
        order, parts = self._split(ids.ravel())
        rows = flat.reshape(ids.size, self.dim)
        if order is not None:
            rows = rows.take(order, axis=0)
        ops: dict[str, tuple[Exchange, Op]] = {}
        for shard, part, local_ids in parts:
            exchange, op = self._op_for(ops, shard, kind, update)
            if lr is not None:
                op.lr = checked_rate(lr, "lr")
            exchange.write(op, shard, [rows[part].ravel()], ids=local_ids)
        await self.run([exchange for exchange, _ in ops.values()], deadline)

    def _op_for(
        self, ops: dict[str, tuple[Exchange, Op]], shard: int, kind: Op.Kind, update: UpdateId | None
    ) -> tuple[Exchange, Op]:
        task = self.manifest.shards[shard].task
        if task not in ops:
            ops[task] = self.new_op(task, kind, update)
            ops[task][1].by_rows = True
        return ops[task]

    def _split(self, ids: Array) -> tuple[Array | None, Iterator[tuple[int, slice, Array]]]:
        """The order that sorts ids by shard, if one is needed; and each shard's part of it, with local row numbers."""
        count = len(self.manifest.shards)
        if count == 1:
            return None, iter([(0, slice(None), ids)] if ids.size else [])
        local_ids = ids // count
        # Small integers get NumPy's radix sort. It is stable, so the last of a repeated id stays last.
        shards = (ids - local_ids * count).astype(np.min_scalar_type(count))
        order = np.argsort(shards, kind="stable")
        local_ids = local_ids[order]
        ends = np.cumsum(np.bincount(shards, minlength=count)).tolist()
        parts = map(slice, [0, *ends], ends)
        return order, ((shard, part, local_ids[part]) for shard, part in enumerate(parts) if part.stop > part.start)


async def open_table(
    session: Session,
    name: str,
    rows: int | None,
    dim: int | None,
    deadline: Deadline,
    *,
    rule: Rule | None = None,
    init: Any = "zeros",
    init_scale: float = 0.05,
    seed: int = 0,
    dtype: Any = None,
    device: str = "",
    allow_nonfinite: bool | None = None,
) -> TableHandle:
    rule = checked_rule(rule)
    given_dtype = None if dtype is None else dtypes.supported(dtype, f"table {name!r}")
    element = given_dtype or dtypes.FLOAT32
    if isinstance(init, str):
        loader = _random_loader(init, checked_rate(init_scale, "init_scale"), _whole(seed, "seed"), name)
    else:
        initial = arrays.initial_array(init, "`init`")
        if initial.ndim != 2 or (rows or initial.shape[0], dim or initial.shape[1]) != initial.shape:
            raise InvalidArgument(f"`init` has shape {initial.shape}; expected ({rows}, {dim})", "SHAPE_MISMATCH")
        if initial.dtype.kind == "c" and element.kind != "c":
            raise InvalidArgument(f"`init` is {initial.dtype}, but the table's dtype is {element}", "DTYPE_MISMATCH")
        rows, dim = initial.shape
        loader = _array_loader(initial, element)
    spec = None
    if rows is not None and dim is not None:
        tensor = TensorSpec("", (_whole(rows, "rows"), _whole(dim, "dim")))
        spec = ObjectSpec(Kind.TABLE, (Bucket(element, rule, (tensor,)),), bool(allow_nonfinite))
    table = TableHandle(session, await open_object(session, Kind.TABLE, name, deadline, spec, device, loader))
    stored = table.manifest.spec
    for what, held, given, reason in (
        ("its number of rows", table.rows, rows, "SHAPE_MISMATCH"),
        ("its dim", table.dim, dim, "SHAPE_MISMATCH"),
        ("its dtype", table.dtype, given_dtype, "DTYPE_MISMATCH"),
        ("its rule", stored.buckets[0].rule, rule, "RULE_MISMATCH"),
        ("allow_nonfinite", stored.allow_nonfinite, allow_nonfinite, "RULE_MISMATCH"),
    ):
        if given is not None:
            require_same(table.manifest, what, held, given, reason)
    return table


def _whole(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{what} must be an integer, not {value!r:.60}", "BAD_SPEC") from None


def _random_loader(init: str, scale: float, seed: int, name: str) -> Loader | None:
    if init not in ("zeros", "normal", "uniform"):
        raise InvalidArgument(f"init must be 'zeros', 'normal', 'uniform' or an array, not {init!r:.60}", "BAD_SPEC")
    if init == "zeros":
        return None
    digest = hashlib.blake2b(f"{seed}/{name}".encode(errors="replace"), digest_size=8).digest()
    fill = Fill(kind=init.upper(), scale=scale, key=int.from_bytes(digest, "little"))

    def load(manifest: Manifest, _: Exchange, op: Op, shard: int, start: int, stop: int) -> None:
        op.fill.CopyFrom(fill)
        op.writes.add(shard=shard, start=start, count=stop - start, dtype=dtypes.NUMBER[manifest.spec.buckets[0].dtype])

    return load


def _array_loader(initial: Array, dtype: DType) -> Loader:
    def load(manifest: Manifest, exchange: Exchange, op: Op, shard: int, start: int, stop: int) -> None:
        dim = initial.shape[1]
        rows = initial[shard :: len(manifest.shards)][start // dim : stop // dim]
        exchange.write(op, shard, [np.ascontiguousarray(rows, dtype).ravel()], start)

    return load
