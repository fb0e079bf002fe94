"""Brings a task's state back: the last snapshot, and then the journal."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from momentumd_common.dtypes import BYTE
from momentumd_common.errors import DataLoss, Error, FailedPrecondition
from momentumd_common.saved_files import Chunk, ObjectFile, damaged
from momentumd_protos.v1.request_pb2 import Op
from momentumd_protos.v1.storage_pb2 import Record, SavedObject, Snapshot
from momentumd_server.devices.host_memory import Planes
from momentumd_server.devices.work import Block, Write
from momentumd_server.durability.directory import StateDirectory
from momentumd_server.durability.journal import NamedPayload, Resumption
from momentumd_server.durability.names import StoredNames
from momentumd_server.durability.payload_files import payload_path
from momentumd_server.durability.row_patches import apply_patch
from momentumd_server.durability.segments import SegmentReader, segment_numbers, segment_path
from momentumd_server.durability.sync_mark import Position, read_mark
from momentumd_server.runtime.closed_rounds import ClosedRounds
from momentumd_server.runtime.runtime import Runtime

log = logging.getLogger(__name__)

_READERS = 4
_LISTED_MAX = 5


async def recover(directory: StateDirectory, runtime: Runtime, names: StoredNames) -> Resumption:
    snapshot, mark = directory.found, read_mark(directory.mark)
    numbers = [number for number in segment_numbers(directory.journal) if number >= snapshot.next_segment]
    for expected, number in enumerate(numbers or [-1], snapshot.next_segment):
        if number != expected:
            raise damaged(segment_path(directory.journal, expected), "it is missing")
    if mark and mark.segment > numbers[-1]:
        raise damaged(segment_path(directory.journal, numbers[-1] + 1), "it is missing")
    with runtime.store.rules.recovering():
        try:
            _load_accounts(snapshot, runtime, names)
            for saved in snapshot.objects:
                await _load_object(directory.snapshots, saved, runtime)
        except Error as error:
            raise _unusable(directory.manifest, error) from None
        records, found = await _replay_journal(directory.journal, numbers, mark, runtime, names)
    runtime.store.rules.require_rules_of(runtime.store.objects.values(), directory.root)
    runtime.store.clear_caches()  # Of the steps that were prepared for the replay.
    rest = [segment_path(directory.journal, number) for number in numbers if number >= found.segment]
    if torn_bytes := sum(path.stat().st_size for path in rest) - found.end:
        log.warning("dropping %d bytes that were not finished or not synced, at the end of %s", torn_bytes, rest[0])
    if not directory.is_new:
        log.info("recovered %s, replaying %d records", _summary(runtime), records)
    return found


async def _replay_journal(
    folder: Path, numbers: Sequence[int], mark: Position | None, runtime: Runtime, names: StoredNames
) -> tuple[int, Resumption]:
    """Also counts the records. The journal ends at its first tear, whichever segment that is in."""
    records, found = 0, Resumption(0, 0, {})
    for number in numbers:
        path = segment_path(folder, number)
        if mark:
            reader = SegmentReader(path, number >= mark.segment, mark.end if mark.segment == number else 0)
        else:
            reader = SegmentReader(path, not any(segment_path(folder, n).stat().st_size for n in numbers if n > number))
        for record, payload in reader:
            if record.previous_end and found.segment and record.previous_end != found.end:
                if not mark or found.segment < mark.segment:
                    raise damaged(segment_path(folder, found.segment), f"it had {record.previous_end} bytes")
                return records, found
            try:
                await _replay(record, payload, runtime, names)
            except Error as error:
                raise _unusable(path, error) from None
            records += 1
            if record.HasField("payload_file"):
                found.payloads[payload_path(folder, record.payload_file)] = NamedPayload(number, len(payload))
        found = Resumption(number, reader.end, found.payloads)
        if reader.is_torn:
            break
    return records, found


def _summary(runtime: Runtime) -> str:
    objects = list(runtime.store.objects.values())
    listed = [f"{each.manifest} at version {each.version}" for each in objects[:_LISTED_MAX]]
    listed += ["…"] if len(objects) > _LISTED_MAX else []
    return f"{len(objects)} objects" + (f" ({', '.join(listed)})" if listed else "")


def _unusable(path: Path, error: Error) -> Error:
    if error.reason == "DAMAGED_FILE":
        return error
    if error.reason in ("UNKNOWN_DEVICE", "OUT_OF_MEMORY", "TOO_LARGE", "TOO_MANY_NAMES", "DEVICE_LOST"):
        return FailedPrecondition(
            f"cannot load {path}: {error}; start with the devices and limits that it had", error.reason
        )
    return damaged(path, error)


def _load_accounts(snapshot: Snapshot, runtime: Runtime, names: StoredNames) -> None:
    history = runtime.partition.history
    history.stamp, history.run_ends = snapshot.stamp, dict(snapshot.run_ends)
    runtime.partition.retries.load(snapshot)
    names.load(snapshot)


async def _load_object(folder: Path, saved: SavedObject, runtime: Runtime) -> None:
    file, store = ObjectFile(folder, saved), runtime.store
    file.check_header()
    devices = store.devices_for(file.manifest, [shard.index for shard in saved.shards])
    stored = await store.create(file.manifest, devices, Op(version=saved.version, steps=saved.steps))
    stored.stamp = saved.stamp
    stored.closed = ClosedRounds(saved.rounds)
    chunks = iter(file.chunks)
    for placed, state in zip(saved.shards, saved.keyed, strict=False):
        assert stored.keyed
        stored.keyed.resize_for_recovery(stored.shards[placed.index], max(placed.rows, state.rows))

    async def load() -> None:
        for chunk in chunks:
            await _load_chunk(file, chunk, stored.shards[chunk.shard].block)

    await asyncio.gather(*(load() for _ in range(min(_READERS, len(file.chunks)))))
    for patch in saved.patches:
        await apply_patch(folder, patch, stored.shards[patch.shard], stored.keyed is not None)
    if stored.keyed:
        await stored.keyed.finish_recovery(saved.keyed)
    stored.note_saved()


async def _load_chunk(file: ObjectFile, chunk: Chunk, block: Block) -> None:
    on_host = isinstance(block.memory, Planes)
    data = (
        block.memory.planes[chunk.plane][chunk.start :][: chunk.count]
        if on_host
        else np.empty(chunk.count, chunk.dtype)
    )
    await asyncio.to_thread(file.read, chunk, data.view(BYTE).data)
    if not on_host:
        await block.backend.run([Write(block, chunk.start, None, data, chunk.plane)])


async def _replay(record: Record, payload: memoryview, runtime: Runtime, names: StoredNames) -> None:
    event = record.WhichOneof("event")
    if event == "request":
        await runtime.replay(record.request, payload, record.time_s)
    elif event in ("name", "registry", "list"):
        names.replay(record)
    elif event == "run" and record.run < 2**22:
        runtime.partition.history.start_run(record.run)
    else:
        raise DataLoss("it has a record of an unknown kind")
