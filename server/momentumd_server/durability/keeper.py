"""Decides what is journaled, and when the journal is synced and a snapshot taken."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from momentumd_protos.errors import DeadlineExceeded, Error, FailedPrecondition, InvalidArgument
from momentumd_protos.layout_codec import encode_manifest
from momentumd_protos.v1.request_pb2 import Request
from momentumd_protos.v1.storage_pb2 import NameEntry, Record, Snapshot
from momentumd_server.core.names import Change, NameTable
from momentumd_server.devices.inventory import Device
from momentumd_server.durability.capture import Capture
from momentumd_server.durability.directory import StateDirectory
from momentumd_server.durability.journal import Journal, disk_error
from momentumd_server.durability.options import Durability, Mode
from momentumd_server.durability.recovery import recover
from momentumd_server.durability.snapshots import Snapshots
from momentumd_server.runtime.plan import LOAD, READ, Access, Plan
from momentumd_server.runtime.runtime import Runtime
from momentumd_server.runtime.store import Holding
from momentumd_server.waiting import Signal, uninterrupted

log = logging.getLogger(__name__)

# A snapshot starts when the journal is this large, or as large as the state, which bounds both the disk's use and
# the time to recover. Writers wait for it at twice the size.
_JOURNAL_BYTES_LEAST = 512 << 20
_BYTES_FOR_A_RECORD = 100_000  # Replaying a record, however small, takes about as long as replaying this many bytes.
_TICK_S = 0.05
_RETRY_S = 2.0


class DiskKeeper:
    def __init__(
        self, options: Durability, directory: StateDirectory, journal: Journal, runtime: Runtime, names: NameTable
    ) -> None:
        self.options = options
        self.directory = directory
        self.journal = journal
        self.snapshots = Snapshots(directory, journal, runtime, names)
        self.is_new = directory.is_new
        self.is_behind = False
        self.syncs_each = options.sync_s == 0
        self.unsaved_since_s: float | None = None  # When the oldest update that is only in memory was applied.
        self._runtime = runtime
        self._saving = asyncio.Lock()
        self._caught_up = Signal()
        self._inherited_bytes = sum(path.stat().st_size for path in directory.journal.iterdir())

    @classmethod
    async def open(
        cls, options: Durability, directory: StateDirectory, runtime: Runtime, names: NameTable
    ) -> "DiskKeeper":
        number, end = await recover(directory, runtime, names)
        try:
            journal = Journal(directory.journal, runtime.task, number, end)
            await journal.trim(directory.found.next_segment)
            directory.tidy()
            directory.drop_means(but_for=runtime.store.holdings)
        except OSError as error:
            raise FailedPrecondition(f"cannot write to {directory.root}: {error.strerror}", "BAD_STATE_DIR") from None
        history = runtime.applier.history
        history.start_run(history.run + 1)
        journal.first = Record(run=history.run, time_s=time.time())
        try:
            await journal.start()
        except Error as error:
            log.error("%s", error)
        runtime.store.keeper = keeper = cls(options, directory, journal, runtime, names)
        return keeper

    # What the runtime calls

    def journals(self, plan: Plan) -> bool:
        return self.options.mode is Mode.JOURNAL or not plan.changes

    async def catch_up(self, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                while self.is_behind:
                    await self._caught_up.wait()
        except TimeoutError:
            message = f"the disk of {self._runtime.task} cannot keep up with its updates; this one was not applied"
            raise DeadlineExceeded(message, "OVERLOADED") from None

    def record_if_quick(self, request: Request, plan: Plan) -> bool:
        if self.snapshots.pending and any(holding in self.snapshots.pending for holding in plan.holdings):
            return False
        if self.journals(plan):
            return self.journal.append_if_quick(
                Record(request=request, time_s=time.time()), plan.payload, plan.payload_bytes
            )
        if self.journal.first:
            return False
        self._note_unsaved(plan)
        return True

    async def record(self, request: Request, plan: Plan | None) -> None:
        if plan is None or self.journals(plan):
            await self.journal.append(Record(request=request, time_s=time.time()), plan.payload if plan else ())
        else:
            if self.journal.first:
                await self.journal.start()
            self._note_unsaved(plan)

    async def preserve(self, plan: Plan) -> None:
        pending = self.snapshots.pending
        for step in plan.steps:
            for holding in (step.holding, step.accum):
                if holding and step.kind != READ and self.snapshots.pending is pending:
                    await self.snapshots.help(holding, partial(_preserve_writes, step.writes))

    async def preserve_all(self, holding: Holding) -> None:
        await self.snapshots.help(holding, Capture.preserve_all)

    async def sync(self) -> None:
        await self.journal.sync()

    async def note_tpus(self, released: Sequence[Device]) -> None:
        if released:  # Or recovery would redo the TPU's updates on a CPU, which rounds differently.
            await self.save()
        try:
            tpus = [(each.ledger.limit_bytes, each.description) for each in released]
            await asyncio.to_thread(self.directory.note_released_tpus, tpus)
        except OSError as error:
            raise disk_error(error, f"{self._runtime.task} cannot record the state of its TPU system") from None

    # What the daemon calls

    async def record_names(self, changes: list[Change]) -> None:
        """Takes each change off the list once it is written."""
        if changes:
            while changes:
                entry = NameEntry(manifest=encode_manifest(changes[0].manifest), stage=changes[0].after.name)
                await self.journal.append(Record(name=entry, time_s=time.time()))
                del changes[0]
            await self.sync()

    async def save(self, backup_name: str = "", backup: Snapshot | None = None) -> Snapshot:
        """With a name, the snapshot is also kept as a backup, with the `backup_` fields of `backup`."""
        return await uninterrupted(self._save(backup_name, backup or Snapshot()))

    async def close(self) -> bool:
        """Takes a last snapshot, and says whether everything is on the disk."""
        try:
            await self.save()
        except Error as error:
            log.error("no last snapshot: %s", error)
            try:
                await self.sync()
            except Error:
                return False
        return self.unsaved_since_s is None

    async def run(self) -> None:
        await asyncio.gather(self._keep_syncing(), self._keep_saving())

    @property
    def journal_bytes(self) -> int:
        """Since the latest snapshot."""
        return self.journal.bytes - self.snapshots.covered[1] + (0 if self.snapshots.taken else self._inherited_bytes)

    async def _save(self, name: str, backup: Snapshot) -> Snapshot:
        async with self._saving:
            if name and (earlier := await asyncio.to_thread(self.directory.backup_parts, name)):
                if earlier[0].backup_id != backup.backup_id:
                    raise InvalidArgument(
                        f"there is a backup named {name!r}; choose another name, or delete it", "BACKUP_EXISTS"
                    )
                return earlier[0]
            started_s = time.monotonic()
            stamp = (snapshot := await self.snapshots.take()).stamp
            if self.unsaved_since_s is not None:
                self.unsaved_since_s = None if stamp == self._runtime.applier.history.stamp else started_s
            if name:
                backup.MergeFrom(
                    Snapshot(task=snapshot.task, time_s=snapshot.time_s, objects=snapshot.objects, names=snapshot.names)
                )
                try:
                    await asyncio.to_thread(self.directory.keep_backup, name, backup)
                except OSError as error:
                    raise disk_error(error, f"{self._runtime.task} cannot keep the backup") from None
            return backup

    def _note_unsaved(self, plan: Plan) -> None:
        if any(step.kind == LOAD for step in plan.steps):
            raise InvalidArgument("initial values and updates cannot share a request", "BAD_REQUEST")
        if self.unsaved_since_s is None:
            self.unsaved_since_s = time.monotonic()

    async def _keep_syncing(self) -> None:
        while True:
            await asyncio.sleep(self.options.sync_s or 1.0)
            with suppress(Error):  # The journal has logged it, and refuses updates.
                await self.sync()

    async def _keep_saving(self) -> None:
        saved_s = time.monotonic()
        while True:
            await asyncio.sleep(min(_TICK_S, self.options.snapshot_s))
            changed = self.unsaved_since_s is not None or self.journal.records > self.snapshots.covered[0]
            if self._fullness() < 1 and not (changed and time.monotonic() - saved_s >= self.options.snapshot_s):
                continue
            saved_s, saving = time.monotonic(), asyncio.ensure_future(self.save())
            while not saving.done():
                self.is_behind = self._fullness() >= 2
                await asyncio.wait([saving], timeout=_TICK_S)
            self.is_behind = False
            self._caught_up.wake()
            if error := saving.exception():
                log.error("%s", error)
                await asyncio.sleep(_RETRY_S)

    def _fullness(self) -> float:
        state_bytes = sum(device.used_bytes for device in self._runtime.store.inventory.devices)
        records = self.journal.records - self.snapshots.covered[0]
        return (self.journal_bytes + records * _BYTES_FOR_A_RECORD) / max(_JOURNAL_BYTES_LEAST, state_bytes)


async def _preserve_writes(writes: Sequence[Access], capture: Capture) -> None:
    capture.begin()
    for access in writes:
        await capture.preserve(access.shard.index, access.start, access.data.size, access.ids)
