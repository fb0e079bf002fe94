"""Gives a live object other rules."""

from momentumd_common.errors import InvalidArgument
from momentumd_common.layout import Manifest
from momentumd_protos.v1.request_pb2 import Op
from momentumd_server.runtime.keyed_table import backend_of
from momentumd_server.runtime.store import Store, StoredObject, StoredShard, require_ready


async def configure(store: Store, revised: Manifest, op: Op) -> None:
    """Slots are zeroed if that is asked for, or if the new rule would misread them."""
    stored = store.find(revised.id)
    if revised.revision > stored.manifest.revision and stored.manifest.is_layout_of(revised):
        # Before the lock, so that steps go on while a kernel is compiled.
        await store.rules.prepare(revised, {index: shard.device for index, shard in stored.shards.items()})
    async with stored.lock:
        stored.check_usable()
        if revised.revision > stored.manifest.revision:
            await _configure(store, stored, revised, op)


async def _configure(store: Store, stored: StoredObject, revised: Manifest, op: Op) -> None:
    old = stored.manifest
    if not old.is_layout_of(revised):
        raise InvalidArgument(f"only the rules and rounds of {old} can be changed", "BAD_REQUEST")
    for accelerator in stored.accelerators:
        require_ready(accelerator, store.task, old)
    growth = {shard: shard.uncharged_bytes(revised, shard.rows) for shard in stored.shards.values()}
    charged = []
    try:
        for shard, size_bytes in growth.items():
            shard.device.charge(size_bytes, f"the new slots of {old}")
            charged.append(shard)
        if op.check_only:
            return
        if store.disk and stored.is_kept:
            await store.disk.record_object_change(op)
            await store.disk.preserve_all(stored)
        stored.manifest = revised
        stored.note_unsaved()
        store.clear_caches()
        for index, (before, after) in enumerate(zip(old.spec.buckets, revised.spec.buckets, strict=True)):
            kernels = {each.rule.kernel if each.rule else None for each in (before, after)}
            resets = revised.slots_revision > old.revision or len(kernels) > 1
            if resets:
                stored.update_counts.reset(index)
            for shard in [each for each in growth if revised.shards[each.index].bucket == index]:
                if resets:
                    await _renew_slots(store, shard, revised)
                shard.rule = store.rules.runnable(after.rule)
                shard.charged_bytes += growth[shard]
                charged.remove(shard)
        stored.changed.wake()
    finally:
        for shard in charged:
            shard.device.refund(growth[shard])


async def _renew_slots(store: Store, shard: StoredShard, revised: Manifest) -> None:
    placed, accelerator, host = revised.shards[shard.index], shard.device.accelerator, store.inventory.host
    extent = revised.extent(placed)
    if revised.spec.keys:
        if not placed.is_counters:
            await backend_of(shard).renew_slots(revised.spec.record_dtype())
    elif accelerator and shard.block.backend is not host:
        shard.block = await accelerator.backend.with_new_slots(shard.block, extent.planes)
    else:
        shard.block = await host.with_new_slots(shard.block, extent.planes, extent.has_row_slots)
