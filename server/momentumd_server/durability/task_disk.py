"""Decides what is journaled, and when the journal is synced and a snapshot taken."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from momentumd_common.errors import DeadlineExceeded, Error, InvalidArgument, ResourceExhausted, Unavailable, reworded
from momentumd_common.layout_codec import decode_manifest
from momentumd_common.sizes import format_size
from momentumd_protos.v1.request_pb2 import Op, Request
from momentumd_protos.v1.storage_pb2 import Record, Snapshot
from momentumd_server.concurrency import Signal, uninterrupted
from momentumd_server.config.durability import Durability, Mode
from momentumd_server.devices.inventory import Device
from momentumd_server.durability.directory import StateDirectory
from momentumd_server.durability.journal import Journal, Resumption, disk_error
from momentumd_server.durability.names import StoredNames
from momentumd_server.durability.payload_files import PayloadWriter
from momentumd_server.durability.recovery import recover
from momentumd_server.durability.room import Room, free_bytes, saved_bytes
from momentumd_server.durability.snapshots import Snapshots
from momentumd_server.runtime.disk import Preserver
from momentumd_server.runtime.ops import LOAD
from momentumd_server.runtime.runtime import Runtime
from momentumd_server.runtime.step import Step
from momentumd_server.runtime.store import StoredObject

log = logging.getLogger(__name__)

# A snapshot starts when the journal is this large, or as large as the state, which bounds both the disk's use and
# the time to recover. Writers wait for it at twice the size.
_JOURNAL_BYTES_LEAST = 512 << 20
_BYTES_FOR_A_RECORD = 100_000  # Replaying a record, however small, takes about as long as replaying this many bytes.
# On a small disk it starts sooner: when the journal has this share of the room that two snapshots leave.
_SHARE_OF_DISK = 0.4
_RECORD_HEAD_BYTES = 4096  # What a record is taken to add to its payload.
_EARLY_WRITES_OF_ROOM = 4
_SPARE_S = 10.0
_MEASURE_S = 0.5
_TICK_S = 0.05
_RETRY_S = 2.0


class TaskDisk:
    def __init__(
        self, options: Durability, directory: StateDirectory, journal: Journal, runtime: Runtime, names: StoredNames
    ) -> None:
        self.options = options
        self.directory = directory
        self.journal = journal
        self._room = Room()
        self.snapshots = Snapshots(directory, journal, runtime, names, self._room)
        self._arriving: dict[Step, PayloadWriter] = {}
        self.is_behind = False
        self.syncs_each = options.sync_s == 0
        self.unsaved_since_s: float | None = None  # When the oldest update that is only in memory was applied.
        self._runtime = runtime
        self.saving = asyncio.Lock()  # Held for a snapshot, and for as long as its files are needed.
        self._caught_up = Signal()
        self._inherited_bytes = 0
        self._is_saving_in_background = self._has_failed_to_save = False
        self._wants_snapshot = False  # A record has found no room, and would after one.

    @classmethod
    async def open(
        cls, options: Durability, directory: StateDirectory, runtime: Runtime, names: StoredNames
    ) -> "TaskDisk":
        journal = Journal(directory, runtime.task)
        disk = cls(options, directory, journal, runtime, names)
        if directory.is_made:
            await disk._resume(await recover(directory, runtime, names))
        history = runtime.partition.history
        history.start_run(history.run + 1)
        journal.first = Record(run=history.run, time_s=time.time())
        if directory.is_made:
            try:
                await journal.start()
            except Error as error:
                log.error("%s", error)
        runtime.store.disk = disk
        return disk

    async def _resume(self, found: Resumption) -> None:
        directory, objects = self.directory, self._runtime.store.objects
        try:
            self.journal.resume(found)
            await self.journal.trim(directory.found.next_segment)
            directory.tidy()
            directory.drop_round_files(but_for=[stored.manifest for stored in objects.values()])
        except OSError as error:
            raise directory.unusable(error) from None
        self._inherited_bytes = sum(
            path.stat().st_size for path in [*directory.journal.glob("*.journal"), *found.payloads]
        )
        for object_id, stored in objects.items():
            self._room.resize(object_id, saved_bytes(stored.manifest, stored))
        await self.journal.payload_files.drop_spares()
        await self._measure_room()
        if self._room.left_bytes(0) + self._inherited_bytes < 0:
            log.warning("%s", self._no_room("takes no update"))

    # What the runtime calls

    def journals(self, step: Step) -> bool:
        is_always_journaled = step.closes_round or not step.changes  # Shards must never be rounds apart.
        return step.is_kept and (self.options.mode is Mode.JOURNAL or is_always_journaled)

    async def catch_up(self, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                while self.is_behind:
                    await self._caught_up.wait()
        except TimeoutError:
            message = f"the disk of {self._runtime.task} cannot keep up with its updates; this one was not applied"
            raise DeadlineExceeded(message, "OVERLOADED") from None

    @asynccontextmanager
    async def writing_early(self, step: Step) -> AsyncIterator[PayloadWriter | None]:
        """On a disk that is nearly full, only a step that has been admitted may take room."""
        room, size_bytes = self._room, step.payload_bytes + _RECORD_HEAD_BYTES
        has_room = room.left_bytes(self.journal.bytes) >= _EARLY_WRITES_OF_ROOM * size_bytes
        writer = self.journal.payload_files.begin(step.payload) if has_room and not self.journal.refusal else None
        if not writer:
            yield None
            return
        self._arriving[step] = writer
        room.promised_bytes += size_bytes
        try:
            yield writer
        finally:
            if self._arriving.pop(step, None):
                room.promised_bytes -= size_bytes
            if not writer.is_recorded:
                await uninterrupted(writer.discard())

    async def record_step(self, request: Request, step: Step, time_s: float) -> None:
        if step.tables:
            await self._make_room_to_grow(step.tables.growth_bytes)
        if not self.journals(step):
            if self.journal.first:
                await self.journal.start()
            self._note_unsaved(step)
            return
        room, size_bytes = self._room, step.payload_bytes + _RECORD_HEAD_BYTES
        record, early = Record(request=request, time_s=time_s), self._arriving.pop(step, None)
        if not early:
            if room.left_bytes(self.journal.bytes) < size_bytes:
                await self._require_room(size_bytes, 0)
            room.promised_bytes += size_bytes
        try:
            if early and early.written:
                await self.journal.append_naming(record, early)
            else:
                await self.journal.append(record, step.payload)
        finally:
            room.promised_bytes -= size_bytes
        if room.left_bytes(self.journal.bytes) < size_bytes and room.fits_snapshot(self.journal.bytes):
            self._hold_writers()

    async def record_object_change(self, op: Op) -> None:
        """A deletion needs no room: it is how room is made."""
        object_id = op.object_id if op.kind == Op.DROP else op.manifest.id
        stored, room = self._runtime.store.objects.get(object_id), self._room
        old_bytes = new_bytes = room.size_of(object_id)
        if stored and op.kind != Op.DROP:
            new_bytes = saved_bytes(decode_manifest(op.manifest), stored)
        if new_bytes > old_bytes:
            await self.journal.start()
            await self._require_room(0, new_bytes - old_bytes)
        room.resize(object_id, new_bytes)
        try:
            await self.journal.append(Record(request=Request(ops=[op]), time_s=time.time()))
        except Error:
            room.resize(object_id, old_bytes)
            raise
        if op.kind == Op.DROP:
            room.resize(object_id, 0)

    def preserver(self, stored: StoredObject) -> Preserver | None:
        return self.snapshots.preserver(stored) if self.snapshots.pending else None

    async def preserve_all(self, stored: StoredObject) -> None:
        await self.snapshots.preserve_all(stored)

    async def sync(self) -> None:
        await self.journal.sync()

    async def note_tpus(self, released: Sequence[Device]) -> None:
        if (
            released and self.directory.is_made
        ):  # Or recovery would redo the TPU's updates on a CPU, which rounds differently.
            await self.save()
        try:
            tpus = [(each.ledger.limit_bytes, each.description) for each in released]
            await asyncio.to_thread(self.directory.note_released_tpus, tpus)
        except OSError as error:
            raise disk_error(error, f"{self._runtime.task} cannot record the state of its TPU system") from None

    # What the daemon calls

    async def record_event(self, record: Record) -> None:
        """The caller goes on before any other record is written, or a snapshot begun."""
        record.time_s = time.time()
        await self.journal.append(record)

    async def save(self) -> None:
        async def save() -> None:
            async with self.saving:
                await self.take_snapshot(lambda: None, stands_alone=False)

        await uninterrupted(save())

    async def prepare_snapshot(self) -> None:
        """Does what would make its cut slow."""
        await self.journal.start()
        with suppress(OSError):  # The snapshot will say what is wrong.
            await self.journal.prepare_cut()

    async def take_snapshot(self, at_the_cut: Callable[[], None], stands_alone: bool) -> Snapshot:
        """Hold `saving`, and do not cancel it. One that `stands_alone` has no patches."""
        started_s = time.monotonic()
        snapshot = await self.snapshots.take(at_the_cut, stands_alone)
        if self.unsaved_since_s is not None:
            self.unsaved_since_s = None if snapshot.stamp == self._runtime.partition.history.stamp else started_s
        return snapshot

    def distrust_file_of(self, object_id: str) -> None:
        """The next snapshot, which starts soon, writes the object anew."""
        if stored := self._runtime.store.objects.get(object_id):
            stored.note_unsaved()
            self._wants_snapshot = True

    async def close(self) -> bool:
        """Takes a last snapshot, and says whether everything is on the disk."""
        if not self.directory.is_made:
            return True
        try:
            await self.save()
        except Error as error:
            log.error("no last snapshot: %s", error)
            try:
                await self.sync()
            except Error:
                return False
        await self.journal.payload_files.drop_spares()
        return self.unsaved_since_s is None

    async def run(self) -> None:
        """Syncs and takes snapshots for as long as it can. Once it has returned, every update is refused."""
        loops = [asyncio.create_task(self._keep_syncing()), asyncio.create_task(self._keep_saving())]
        try:
            ended, _ = await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for loop in loops:
                loop.cancel()
        refusal = self.journal.broken
        if not refusal:
            cause = ended.pop().exception()
            message = (
                f"{self._runtime.task} can no longer keep its state ({cause!r}), "
                "so it takes no update until it is restarted"
            )
            refusal = ResourceExhausted(message, "DISK_FAILED")
            log.error("%s", message, exc_info=cause)
        self.journal.refusal = refusal
        self._release_writers()

    @property
    def journal_bytes(self) -> int:
        """Since the latest snapshot."""
        return self.journal.bytes - self.snapshots.covered[1] + (0 if self.snapshots.taken else self._inherited_bytes)

    async def _make_room_to_grow(self, growth_bytes: dict[str, int]) -> None:
        """Tables with keys grow and shrink as they are used, and the next snapshot must still fit."""
        objects, room = self._runtime.store.objects, self._room
        sizes = {each: saved_bytes(objects[each].manifest, objects[each]) + more for each, more in growth_bytes.items()}
        more_bytes = sum(size_bytes - room.size_of(each) for each, size_bytes in sizes.items())
        if more_bytes > 0 and room.left_bytes(self.journal.bytes, more_bytes) < 0:
            await self._require_room(0, more_bytes)
        for object_id, size_bytes in sizes.items():
            room.resize(object_id, size_bytes)

    async def _require_room(self, record_bytes: int, growth_bytes: int) -> None:
        """It cannot wait for a snapshot, which needs the caller's locks. So it asks the client to come again."""
        await self._measure_room()
        if self._room.left_bytes(self.journal.bytes, growth_bytes) < record_bytes:
            await self.journal.payload_files.drop_spares()
            await self._measure_room()
        room, appended = self._room, self.journal.bytes
        missing_bytes = record_bytes - room.left_bytes(appended, growth_bytes)
        if missing_bytes <= 0:
            return
        if self.journal.refusal:
            raise reworded(self.journal.refusal)
        can_snapshot = self.snapshots.running or room.fits_snapshot(appended)
        freed_bytes = self.journal_bytes + room.promised_bytes + max(room.snapshot_bytes - room.state_bytes, 0)
        if can_snapshot and missing_bytes <= freed_bytes:
            self._hold_writers()
            raise Unavailable(f"{self._runtime.task} is making room on its disk", "OVERLOADED")
        raise self._no_room("cannot keep this object" if growth_bytes else "has not applied the update", growth_bytes)

    def _no_room(self, consequence: str, growth_bytes: int = 0) -> Error:
        size = format_size(self._room.state_bytes + growth_bytes)
        return ResourceExhausted(
            f"the disk is full, so {self._runtime.task} {consequence}: {self.directory.root} needs room for two "
            f"snapshots of {size} and for the journal; free some space. Reads still work",
            "DISK_FULL",
        )

    async def _measure_room(self) -> None:
        snapshots, appended = self.snapshots, self.journal.bytes
        attempts = snapshots.taken + snapshots.failures
        if snapshots.running or not self.directory.is_made:
            return
        with suppress(OSError):  # The next write will say what is wrong.
            free = await asyncio.to_thread(free_bytes, self.directory.root)
            if not snapshots.running and attempts == snapshots.taken + snapshots.failures:
                self._room.measured(free, appended)
                self._room.snapshot_bytes = sum(saved.file_bytes for saved in snapshots.latest.objects)

    def _hold_writers(self) -> None:
        if not self.journal.refusal:  # Or no snapshot is coming.
            self._wants_snapshot = self.is_behind = True

    def _release_writers(self) -> None:
        self._wants_snapshot = self.is_behind = False
        self._caught_up.wake()

    def _note_unsaved(self, step: Step) -> None:
        if self.journal.refusal:
            raise reworded(self.journal.refusal)
        if len(step.ops) > 1 and any(op.kind == LOAD for op in step.ops):
            raise InvalidArgument("initial values and updates cannot share a request", "BAD_REQUEST")
        if self.unsaved_since_s is None:
            self.unsaved_since_s = time.monotonic()

    async def _keep_syncing(self) -> None:
        interval_s = self.options.sync_s or 1.0
        while True:
            await asyncio.sleep(max(interval_s - self._unsynced_s(), min(_TICK_S, interval_s)))
            if self._unsynced_s() >= interval_s and not self._leaves_sync_to_snapshot():
                await self.journal.sync_in_passing()
            await self.journal.sync_mark()

    def _unsynced_s(self) -> float:
        return 0.0 if (since_s := self.journal.unsynced_since_s) is None else time.monotonic() - since_s

    def _leaves_sync_to_snapshot(self) -> bool:
        """Payloads that outweigh the state are made safe sooner by a snapshot, and then need never reach the disk."""
        has_backup = self.saving.locked() and not self._is_saving_in_background
        is_cheaper = self.journal.unsynced_payload_bytes > self._room.state_bytes
        return is_cheaper and not has_backup and not self._has_failed_to_save and not self.syncs_each

    async def _keep_saving(self) -> None:
        saved_s = measured_s = time.monotonic()
        while not self.journal.broken:
            await asyncio.sleep(min(_TICK_S, self.options.snapshot_s))
            changed = self.unsaved_since_s is not None or self.journal.records > self.snapshots.covered[0]
            if changed and time.monotonic() - measured_s >= _MEASURE_S:  # Others use the disk too.
                measured_s = time.monotonic()
                await self._measure_room()
            is_due = changed and time.monotonic() - saved_s >= self.options.snapshot_s
            is_due |= self._unsynced_s() >= self.options.sync_s and self._leaves_sync_to_snapshot()
            if is_due or self._wants_snapshot or self._fullness() >= 1:
                saved_s = time.monotonic()
                await self._save_in_background()
            await self.journal.payload_files.drop_spares(_SPARE_S)

    async def _save_in_background(self) -> None:
        saving, self._is_saving_in_background = asyncio.ensure_future(self.save()), not self.saving.locked()
        while not saving.done():
            self.is_behind = self._wants_snapshot or self._fullness() >= 2
            await asyncio.wait([saving], timeout=_TICK_S)
        self._is_saving_in_background, self._has_failed_to_save = False, saving.exception() is not None
        await self._measure_room()
        self._release_writers()
        try:
            saving.result()
        except Error as error:  # Anything else is a fault of ours, and ends the loop.
            log.error("%s", error)
            await asyncio.sleep(_RETRY_S)

    def _fullness(self) -> float:
        room, journal_bytes = self._room, self.journal_bytes
        records = self.journal.records - self.snapshots.covered[0]
        fullness = (journal_bytes + records * _BYTES_FOR_A_RECORD) / max(_JOURNAL_BYTES_LEAST, room.state_bytes)
        disk_bytes = journal_bytes + room.left_bytes(self.journal.bytes)
        if disk_bytes > 0 and room.fits_snapshot(self.journal.bytes):
            return max(fullness, journal_bytes / (_SHARE_OF_DISK * disk_bytes))
        return fullness
