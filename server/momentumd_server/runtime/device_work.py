"""Turns a step's ops into work for devices."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from momentumd_common.dtypes import Array
from momentumd_common.layout import Kind
from momentumd_server.devices.cpu import CpuBackend
from momentumd_server.devices.work import Backend, Call, Progress, RawMomentum, Read, Update, Work, Write
from momentumd_server.runtime.ops import UPDATE, Access, CheckedOp
from momentumd_server.runtime.update_counts import Tensors


class _RuleUpdate(NamedTuple):
    """An update, with where its rates and its step's number come from."""

    work: Update
    op: CheckedOp
    bucket: int
    tensor: int | None  # Its place among the update counts, if its rule needs them.


class DeviceWork:
    """The work of a step. It lasts while the step stays bound, and takes only new rates for each request.

    Use it under the objects' locks.
    """

    def __init__(self, ops: Sequence[CheckedOp], host: CpuBackend) -> None:
        self._ops = ops
        self._host = host
        self.forget()

    def forget(self) -> None:
        self._items: list[Work] | None = None  # What has an output comes last, in the order of the reply.
        self._calls: list[Call] | None = None  # The same, if it is fit to run on the event loop.
        self._updates: list[_RuleUpdate] = []
        self._counted: dict[CheckedOp, tuple[Tensors, int]] = {}  # What each op updates, and the counts' epoch.

    def begin(self) -> None:
        """Takes the request's rates, and counts one more update of its tensors."""
        for op, (_, epoch) in self._counted.items():
            if epoch != op.stored.update_counts.epoch:
                self._items = None
        if self._items is None:
            self._make()
        for work, op, bucket, tensor in self._updates:
            work.lr = op.lrs.get(bucket, work.rule.lr if op.lr is None else op.lr)
            work.scale = op.scales.get(bucket, 1.0)
            if tensor is not None:
                work.step = op.stored.update_counts.counts.item(tensor) + 1
                if op.step_max:
                    work.step = min(work.step, op.step_max)
        for op, (tensors, _) in self._counted.items():
            op.stored.update_counts.advance(tensors)

    def is_quick(self) -> bool:
        """Whether `run` will neither suspend nor fail. Call `begin` first."""
        assert self._items is not None
        if self._calls is None:
            self._calls = self._host.quick_calls(self._items)
        return self._calls is not None

    async def run(self, progress: Progress | None) -> None:
        """Call `begin` first."""
        assert self._items is not None
        if self._calls is None and not self.is_quick():
            await _run_on_backends(self._items, progress)
        for call in self._calls or ():
            call()
        for op in self._ops:
            if op.stored.accelerators:  # Their blocks move, when they are shut down.
                self.forget()

    async def run_reads_only(self, progress: Progress | None) -> None:
        self.forget()
        self._items = [_read(access) for op in self._ops for access in op.reads if not access.bags]
        await self.run(progress)
        self.forget()

    def _make(self) -> None:
        self.forget()
        silent: list[Work] = []
        with_output: list[Work] = []
        for op in self._ops:
            for at, write in enumerate(op.writes):
                if op.kind != UPDATE or write.is_value:
                    silent.append(_change(op, write))
                    with_output += [_read(op.reads[at])] if op.is_fused else []
                elif op.is_fused:
                    with_output += self._make_updates(op, write, op.reads[at].data)
                else:
                    silent += self._make_updates(op, write, None)
            if not op.is_fused:
                with_output += [_read(access) for access in op.reads if not access.bags]
            if op.kind == UPDATE and op.stored.manifest.spec.counts_steps:
                self._counted[op] = _updated_tensors(op), op.stored.update_counts.epoch
        self._items = silent + with_output

    def _make_updates(self, op: CheckedOp, write: Access, out: Array | None) -> list[Update]:
        """Gives one update for each run of tensors that have had as many as each other."""
        shard, rule = write.shard, write.shard.rule
        assert rule
        placed = op.stored.manifest.shards[shard.index]
        if not rule.counts_steps or op.stored.manifest.spec.kind is not Kind.GROUP:
            update = Update(shard.block, write.start, write.ids, write.data, rule, rule.lr, out)
            self._updates.append(_RuleUpdate(update, op, placed.bucket, 0 if rule.counts_steps else None))
            return [update]
        first, updates = placed.start + write.start, []
        for start, stop, tensor in op.stored.update_counts.runs(placed.bucket, first, first + write.data.size):
            part = slice(start - first, stop - first)
            part_out = None if out is None else out[part]
            updates.append(Update(shard.block, start - placed.start, None, write.data[part], rule, rule.lr, part_out))
            self._updates.append(_RuleUpdate(updates[-1], op, placed.bucket, tensor))
        return updates


def _read(access: Access) -> Read:
    return Read(access.shard.block, access.start, access.ids, access.data, access.span.plane)


def _change(op: CheckedOp, access: Access) -> Work:
    block = access.shard.block
    if not op.accum:
        return Write(block, access.start, access.ids, access.data, access.span.plane)
    raw, accum = op.message.raw, op.accum.shards[0].block
    lr, momentum = complex(raw.lr, raw.lr_imag), complex(raw.momentum, raw.momentum_imag)
    return RawMomentum(block, access.start, access.ids, access.data, accum, lr, momentum, raw.use_nesterov)


def _updated_tensors(op: CheckedOp) -> Tensors:
    """A table counts every push, whichever rows it names, as PyTorch's sparse optimizers do."""
    manifest = op.stored.manifest
    if manifest.spec.kind is Kind.TABLE:
        return ((0, 1),)
    ranges = []
    for write in op.writes:
        if not write.is_value:
            placed = manifest.shards[write.shard.index]
            start = placed.start + write.start
            ranges.append((placed.bucket, start, start + write.data.size))
    return op.stored.update_counts.tensors_in(ranges)


async def _run_on_backends(work: Sequence[Work], progress: Progress | None) -> None:
    by_backend: dict[Backend, list[Work]] = {}
    for each in work:
        by_backend.setdefault(each.block.backend, []).append(each)
    if len(by_backend) > 1:
        progress = None
    calls = (backend.run(its_work, progress) for backend, its_work in by_backend.items())
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if outcome is not None:
            raise outcome
