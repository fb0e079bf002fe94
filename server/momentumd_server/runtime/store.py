"""The objects that have shards on this task."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Protocol, TypeAlias
from weakref import WeakSet

from momentumd_common.dtypes import NOT_ON_TPU, DType
from momentumd_common.errors import (
    DataLoss,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    reworded,
)
from momentumd_common.layout import Kind, Manifest, Shard
from momentumd_common.rule_definitions import Definition
from momentumd_common.rules import Rule
from momentumd_protos.v1.request_pb2 import Op
from momentumd_server.concurrency import Allowance, Signal
from momentumd_server.devices.inventory import Accelerator, Device, Inventory
from momentumd_server.devices.keyed import KeyedBackend
from momentumd_server.devices.lifecycle import State
from momentumd_server.devices.work import Block
from momentumd_server.runtime.change_log import ChangeLog
from momentumd_server.runtime.changed_rows import ChangedRows
from momentumd_server.runtime.closed_rounds import ClosedRounds
from momentumd_server.runtime.disk import Disk
from momentumd_server.runtime.frozen import FrozenValues
from momentumd_server.runtime.keyed_table import KeyedTable
from momentumd_server.runtime.rule_book import RuleBook
from momentumd_server.runtime.update_counts import UpdateCounts
from momentumd_server.runtime.update_log import UpdateLog

if TYPE_CHECKING:
    from momentumd_server.runtime.ops import Access

_TOMBSTONES_MAX = 10_000


@dataclass(slots=True, eq=False)
class StoredShard:
    index: int
    device: Device
    block: Block  # On `device`, or in host memory while that is shut down.
    rule: Rule | None
    rows: int  # Zero if it cannot be addressed by rows. With keys, how many it has now.
    dtype: DType  # As clients see it.
    charged_bytes: int  # To the memory's accounts.

    def uncharged_bytes(self, manifest: Manifest, rows: int) -> int:
        """How much more it would count for, under that revision and with so many rows. It may be negative."""
        return manifest.shard_bytes(manifest.shards[self.index], rows) - self.charged_bytes


class Cache(Protocol):
    """Something that refers to blocks, and would keep their memory after they have been freed or replaced."""

    def clear(self) -> None: ...


class Owner(Protocol):
    """A service in the daemon that makes objects of its own, which others may only read."""

    is_kept: bool  # Its objects are journaled and saved.

    def require_writer(self, transport: str) -> None: ...


OwnerOf: TypeAlias = Callable[[Manifest], Owner | None]


class StoredObject:
    """This task's part of one object."""

    def __init__(self, manifest: Manifest, accelerators: Iterable[Accelerator], owner: Owner | None) -> None:
        self.manifest = manifest
        self.accelerators = tuple(accelerators)
        self.owner = owner
        self.is_kept = owner is None or owner.is_kept
        self.lock = Allowance()  # Held to read or change any of the fields below, or a block's contents.
        self.shards: dict[int, StoredShard] = {}
        self.version = 0
        self.update_counts = UpdateCounts(manifest.spec)  # Kept only if a rule counts steps.
        self.stamp = 0  # Of its last update that could be lost, which the close of a round cannot.
        self.closed = ClosedRounds()
        self.frozen: tuple[FrozenValues, ...] = ()  # For the exports that are reading it. Replaced without the lock.
        self.unsaved = True  # It differs from what the last snapshot has.
        self.changed_rows: ChangedRows | None = None  # If set, it differs only in those.
        self.change_log: ChangeLog | None = None
        self.keyed = KeyedTable(self, manifest.spec.keys) if manifest.spec.keys else None
        self.on_writes: Callable[[Sequence[Access], bool], None] | None = None  # Also told whether it is a round.
        self.next_sample_s = 0.0 if manifest.spec.kind is Kind.GROUP else math.inf
        self.sent_bytes = 0  # Since its last round.
        self.changed = Signal()
        self.failure: Error | None = None  # Why it can no longer be used. Once set, it has no shards.

    @cached_property
    def update_log(self) -> UpdateLog:
        return UpdateLog()

    @property
    def is_updated(self) -> bool:
        """Since it was created or restored."""
        return bool(self.stamp or self.closed.version)

    def shards_with_values(self) -> list[StoredShard]:
        """All but the counters."""
        return [shard for shard in self.shards.values() if shard.index < self.manifest.row_shards]

    def note_saved(self) -> None:
        self.unsaved, self.changed_rows = False, ChangedRows.if_useful(self.shards.values(), self.keyed is not None)

    def note_unsaved(self) -> None:
        """The next snapshot writes all of it."""
        self.unsaved, self.changed_rows = True, None

    def note_update(self, stamp: int, writes: Sequence["Access"]) -> None:
        self.version += self.manifest.spec.rounds is None
        self.stamp = stamp
        self.note_writes(writes)
        if self.on_writes:
            self.on_writes(writes, False)
        self.changed.wake()

    def note_writes(self, writes: Sequence["Access"]) -> None:
        self.unsaved = True
        if self.changed_rows and not self.changed_rows.note(writes):
            self.changed_rows = None
        if self.change_log:
            self.change_log.note(writes)

    def note_round(self, closing: Op, writes: Sequence["Access"]) -> None:
        self.version = closing.version
        self.closed.note(closing.version, closing.round)
        self.note_unsaved()
        self.note_writes(writes)
        if self.on_writes:
            self.on_writes(writes, True)
        self.changed.wake()

    def thaw(self, cut: str) -> None:
        self.frozen = tuple(each for each in self.frozen if each.cut != cut)

    def check_usable(self) -> None:
        if self.failure:
            raise reworded(self.failure)


def require_ready(accelerator: Accelerator, task: str, what: object) -> None:
    if accelerator.state is State.CRASHED:
        raise DataLoss(f"the process that held the {accelerator.type} of {task} has crashed", "DEVICE_LOST")
    if accelerator.state is not State.READY:
        raise FailedPrecondition(
            f"the TPU system of {task} is {accelerator.state.value}, so {what} takes no update; "
            "call initialize_tpu_system() to go on",
            "TPU_SHUT_DOWN",
        )


class Store:
    def __init__(
        self, task: str, inventory: Inventory, names_max: int, owner_of: OwnerOf | None, rules: Mapping[str, Definition]
    ) -> None:
        self.task = task
        self.rules = RuleBook(task, rules, inventory.host)
        self.inventory = inventory
        self.disk: Disk | None = None  # Set once recovery is over, if there is a state directory.
        self.caches: WeakSet[Cache] = WeakSet()
        self._names_max = names_max
        self._owner_of = owner_of
        self.objects: dict[str, StoredObject] = {}  # By id.
        self.expiring: dict[str, StoredObject] = {}  # Those whose rows do.
        self._deleted: OrderedDict[str, str] = OrderedDict()  # What each recently deleted id was.

    def find(self, object_id: str) -> StoredObject:
        stored = self.objects.get(object_id)
        if stored is None:
            if object_id in self._deleted:
                raise NotFound(f"{self._deleted[object_id]} has been deleted", "DELETED")
            raise DataLoss(
                f"{self.task} no longer has its part of this object: it has restarted without it. "
                "Bring it back with `momentumd restore --from COPY`, or delete it and create it again",
                "STATE_LOST",
            )
        if stored.failure:
            stored.check_usable()
        return stored

    def in_rounds(self, object_id: str = "") -> list[StoredObject]:
        """All the groups that are, or only that one."""
        objects = filter(None, [self.objects.get(object_id)]) if object_id else self.objects.values()
        return [stored for stored in objects if stored.manifest.spec.rounds and not stored.failure]

    def devices_for(self, manifest: Manifest, indices: Sequence[int]) -> dict[int, Device]:
        if not indices or len(set(indices)) < len(indices) or max(indices) >= len(manifest.shards):
            raise InvalidArgument(f"those are not shards of {manifest}", "BAD_REQUEST")
        devices = {}
        for index in indices:
            shard = manifest.shards[index]
            if manifest.spec.keys and (
                set(range(index % manifest.row_shards, len(manifest.shards), manifest.row_shards)) - set(indices)
            ):
                raise InvalidArgument(f"the rows and the counters of {manifest} lie together", "BAD_REQUEST")
            devices[index] = device = self.inventory.find(shard.device_type, shard.device_index)
            dtype = manifest.spec.buckets[shard.bucket].dtype
            if device.type == "TPU" and dtype in NOT_ON_TPU:
                raise InvalidArgument(f"{manifest} is {dtype}, which a TPU does not have: {device}", "BAD_DTYPE")
        return devices

    async def create(self, manifest: Manifest, devices: dict[int, Device], op: Op) -> StoredObject:
        """Makes zeroed shards: all of them, or none."""
        if op.version >= 2**62:
            raise InvalidArgument(f"{manifest} cannot start at version {op.version}", "BAD_REQUEST")
        if manifest.id in self.objects or manifest.id in self._deleted:
            stored = self.find(manifest.id)
            async with stored.lock:  # An earlier try may still be running.
                stored.check_usable()
            return stored
        if len(self.objects) >= self._names_max * (1 + manifest.restored):  # A restore loads beside what is live.
            raise ResourceExhausted(f"{self.task} has its limit of {self._names_max} objects", "TOO_MANY_NAMES")
        accelerators = dict.fromkeys(each.accelerator for each in devices.values() if each.accelerator)
        stored = StoredObject(manifest, accelerators, self._owner_of(manifest) if self._owner_of else None)
        for accelerator in stored.accelerators:
            if accelerator.state is not State.RELEASED or self.disk:  # Only recovery makes shards that are parked.
                require_ready(accelerator, self.task, manifest)
        stored.version, stored.update_counts = op.version, UpdateCounts(manifest.spec, op.steps)
        self.objects[manifest.id] = stored
        stored.lock.try_take()
        try:
            await self._allocate(stored, devices)
            if self.disk and stored.is_kept:
                await self.disk.record_object_change(op)
        except Error as error:
            self._forget(stored, error)
            raise
        finally:
            stored.lock.give_back()
        if manifest.spec.keys and manifest.spec.keys.expire_after_s:
            self.expiring[manifest.id] = stored
        return stored

    async def drop(self, object_id: str) -> None:
        stored = self.objects.get(object_id)
        if stored:
            async with stored.lock:
                if self.disk and stored.is_kept:
                    await self.disk.record_object_change(Op(kind=Op.DROP, object_id=object_id))
                    await self.disk.preserve_all(stored)
                self._forget(stored, NotFound(f"{stored.manifest} has been deleted", "DELETED"))
        self._deleted.setdefault(object_id, str(stored.manifest) if stored else "the object")
        if len(self._deleted) > _TOMBSTONES_MAX:
            self._deleted.popitem(last=False)

    def end(self, stored: StoredObject, failure: Error) -> None:
        """Frees its shards. It stays known, so that those who ask are told why it is gone."""
        stored.failure = failure
        for shard in stored.shards.values():
            self.release(shard)
        stored.shards, stored.frozen, stored.changed_rows, stored.change_log = {}, (), None, None
        self.expiring.pop(stored.manifest.id, None)
        self.clear_caches()
        stored.changed.wake()

    def clear_caches(self) -> None:
        for cache in self.caches:
            cache.clear()

    def release(self, shard: StoredShard) -> None:
        parked = shard.device.accelerator and shard.block.backend is self.inventory.host
        (self.inventory.devices[0] if parked else shard.device).refund(shard.charged_bytes)
        shard.block.backend.free(shard.block)

    def _forget(self, stored: StoredObject, failure: Error) -> None:
        self.end(stored, failure)
        self.objects.pop(stored.manifest.id, None)

    async def _allocate(self, stored: StoredObject, devices: dict[int, Device]) -> None:
        manifest, spec = stored.manifest, stored.manifest.spec
        for index, device in devices.items():
            shard = manifest.shards[index]
            bucket, size_bytes = spec.buckets[shard.bucket], manifest.shard_bytes(shard)
            parked = device.state is State.RELEASED
            account = self.inventory.devices[0] if parked else device
            account.charge(size_bytes, manifest)
            try:
                block = await self._new_block(manifest, shard, account.accelerator, device.unit)
            except Error:
                account.refund(size_bytes)
                raise
            rows, rule = _rows_of(manifest, shard.size), self.rules.runnable(bucket.rule)
            stored.shards[index] = StoredShard(index, device, block, rule, rows, bucket.dtype, size_bytes)

    async def _new_block(self, manifest: Manifest, shard: Shard, accelerator: Accelerator | None, unit: int) -> Block:
        spec, extent, host = manifest.spec, manifest.extent(shard), self.inventory.host
        if spec.keys:
            backend = KeyedBackend(host, spec.keys, spec.record_dtype(shard.is_counters))
            await backend.warm_up()
            return backend.block
        shape = unit, extent.dtype, extent.size, extent.width, extent.planes
        return await (
            accelerator.backend.allocate(*shape) if accelerator else host.allocate(*shape, extent.has_row_slots)
        )


def _rows_of(manifest: Manifest, shard_size: int) -> int:
    spec = manifest.spec
    if spec.kind is Kind.TABLE:
        return shard_size // spec.row_width
    return spec.shape[0] if spec.kind is Kind.VARIABLE and spec.shape else 0
