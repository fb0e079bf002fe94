"""Checks a step's payload, and makes it ready for the kernels. None of it needs a lock."""

import asyncio
from bisect import bisect_right
from itertools import accumulate

from momentumd_common import dtypes, gradients
from momentumd_common.errors import InvalidArgument
from momentumd_common.layout import Kind, Manifest
from momentumd_protos.v1.request_pb2 import Fill
from momentumd_server.concurrency import uninterrupted
from momentumd_server.devices.cpu import CpuBackend
from momentumd_server.runtime.ops import RAW_MOMENTUM, UPDATE, Access, CheckedOp
from momentumd_server.runtime.step import Step


async def require_finite(step: Step, host: CpuBackend) -> None:
    for op in step.ops:
        for access in op.writes if op.must_be_finite else ():
            if access.codec:
                continue
            if access.bags:
                await _require_safe_to_spread(access, op.stored.manifest, host)
            elif not (access.is_value or await host.is_moderate(access.data)):
                await _require_no_refused(access, op.stored.manifest)


async def require_well_formed(op: CheckedOp) -> None:
    """A compressed gradient that passes is finite too."""

    def check() -> None:
        for access in op.writes:
            if access.codec:
                access.codec.check(access.data, access.span.count)

    if any(access.codec for access in op.writes):
        await uninterrupted(asyncio.to_thread(check))


async def _require_safe_to_spread(access: Access, manifest: Manifest, host: CpuBackend) -> None:
    """A client sends what fails this quick test as rows, which are judged exactly."""
    if not (await host.is_moderate(access.data) and gradients.can_be_spread(access.weights, access.span.count)):
        raise gradients.refusal(f"the pooled gradient for {manifest}")


async def _require_no_refused(access: Access, manifest: Manifest) -> None:
    at = await uninterrupted(asyncio.to_thread(gradients.first_refused, access.data, access.ids))
    if at is not None:
        raise gradients.refusal(f"the gradient for {_tensor_at(at, access, manifest)}")


async def complete(step: Step, host: CpuBackend) -> None:
    """Checks row numbers and merges repeated rows, or draws random values. Other steps need not call it."""
    for op in step.ops:
        for access in op.reads + op.writes:
            if access.rows and not op.is_keyed:
                _check_ids(access, op.stored.manifest)
            if access.bags:
                _check_ends(access)
        for access in op.writes:
            if op.draws:
                await _draw(op, access, host)
            elif access.bags:
                bags = access.ids, access.ends, access.weights, access.data
                access.ids, access.data = await host.call("cpu.spread_bags", None, access.spread_bytes, *bags)
            elif access.ids is not None and access.ids.size > 1 and access.nbytes and op.kind != RAW_MOMENTUM:
                stored_dtype = dtypes.FLOAT32 if op.is_keyed else access.shard.block.dtype
                sum_as = stored_dtype if op.kind == UPDATE else None
                access.ids, access.data = await host.merge_rows(access.ids, access.data, sum_as)


def _check_ids(access: Access, manifest: Manifest) -> None:
    assert access.ids is not None
    if (at := dtypes.first_outside(access.ids, access.shard.rows)) is not None:
        raise InvalidArgument(
            f"row {access.ids[at]} is outside this shard of {manifest}, which has {access.shard.rows}",
            "INDEX_OUT_OF_RANGE",
        )


def _check_ends(access: Access) -> None:
    ends = access.ends
    if ends[-1] != access.rows or (ends[1:] < ends[:-1]).any():
        raise InvalidArgument("the ends of bags must rise, from zero to the number of rows", "BAD_REQUEST")


async def _draw(op: CheckedOp, access: Access, host: CpuBackend) -> None:
    fill, width, shards = op.message.fill, access.shard.block.width, len(op.stored.manifest.shards)
    first_row = access.shard.index + access.start // width * shards
    await host.draw(access.data, fill.kind == Fill.NORMAL, fill.scale, fill.key, width, first_row, shards)


def _tensor_at(at: int, access: Access, manifest: Manifest) -> str:
    if manifest.spec.kind is not Kind.GROUP:
        return str(manifest)
    shard = manifest.shards[access.shard.index]
    tensors = manifest.spec.buckets[shard.bucket].tensors
    ends = list(accumulate(each.size for each in tensors))
    return f"{tensors[bisect_right(ends, shard.start + access.start + at)].name!r} of {manifest}"
