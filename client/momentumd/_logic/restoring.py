"""Restores a backup, onto the layout that it had or onto any other.

Each object is made again under a new id, out of sight, and then takes its name. So nobody sees half of it, and a
client of the old one can tell that its values were rolled back.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np
import xxhash

from momentumd._logic.deadline import Deadline
from momentumd._logic.fabric import Exchange, Job
from momentumd._logic.handle import create_object, settled_state
from momentumd._logic.session import Session
from momentumd_protos.dtypes import Array
from momentumd_protos.errors import DataLoss, FailedPrecondition, InvalidArgument, NotFound
from momentumd_protos.layout import DEVICE_TYPES_BY_PREFERENCE, Kind, Manifest
from momentumd_protos.layout_codec import decode_manifest, encode_manifest
from momentumd_protos.names import DeviceSpec, TaskName, parse_short_name
from momentumd_protos.saved_files import (
    CHUNK_BYTES,
    MANIFEST_SUFFIX,
    Chunk,
    checked_backup_name,
    chunks_of,
    encode_snapshot,
    publish,
    read_backup,
)
from momentumd_protos.v1.master_pb2 import ListDevicesRequest, OpenRequest, SaveRequest
from momentumd_protos.v1.request_pb2 import Op
from momentumd_protos.v1.storage_pb2 import NameEntry, SavedObject, Snapshot
from momentumd_protos.v1.worker_pb2 import BackupRequest, ReadBackupRequest

_WINDOW_BYTES = 32 << 20


@dataclass(frozen=True)
class _Part:
    snapshot: Snapshot
    read: Callable[[str, int, int], Job[bytes]]  # A file's name, an offset and a size.


async def save(session: Session, name: str | None, out: Path | None, deadline: Deadline) -> None:
    if out and (name is None or (out.exists() and (not out.is_dir() or any(out.iterdir())))):
        raise InvalidArgument(
            f"to copy a backup, give it a name, and a folder that is new or empty, not {out}", "BAD_OUT"
        )
    name = "" if name is None else checked_backup_name(name)
    await session.call("Save", SaveRequest(name=name, backup_id=os.urandom(12).hex()), deadline)
    if out:
        deadline.extend()
        parts = await _cluster_parts(session, name, deadline)
        try:
            out.mkdir(parents=True, exist_ok=True)
            for position, part in enumerate(parts):
                await _copy(part, out)
                publish(out / f"part-{position}{MANIFEST_SUFFIX}", encode_snapshot(part.snapshot))
        except OSError as error:
            raise InvalidArgument(
                f"the backup was taken, but not copied to {out}: {error.strerror}", "BAD_OUT"
            ) from None


async def _copy(part: _Part, folder: Path) -> None:
    for saved in part.snapshot.objects:
        with (folder / saved.file).open("wb") as file:
            for offset in range(0, saved.file_bytes, CHUNK_BYTES):
                file.write(await part.read(saved.file, offset, CHUNK_BYTES))
            file.flush()
            os.fsync(file.fileno())


async def restore(
    session: Session, name: str | None, source: Path | None, device: str, deadline: Deadline
) -> list[str]:
    """Every file is checked, and every device found, before anything is replaced."""
    if (name is None) == (source is None):
        raise InvalidArgument("give either a backup's name or the folder of a copy", "BAD_NAME")
    parts = _folder_parts(source) if source else await _cluster_parts(session, checked_backup_name(name), deadline)
    objects = _objects_of(parts, str(source or repr(name)))
    deadline.extend()
    same_tasks = set(parts[0].snapshot.backup_tasks) == session.names.keys() and not device
    requests = await _placements(session, [each.manifest for each in objects], same_tasks, device, deadline)
    for saved, request in zip(objects, requests, strict=True):
        state = await settled_state(session, request, deadline)
        manifest = decode_manifest(state.manifest)
        await create_object(
            session, manifest, state.lease_s, deadline, saved.load(session, manifest, deadline), saved.start
        )
    return [each.manifest.name for each in objects]


def _folder_parts(folder: Path) -> list[_Part]:
    """The parts may also lie one level down, as they do when each task's folder is copied whole."""

    def reader(where: Path) -> Callable[[str, int, int], Job[bytes]]:
        async def read(file: str, offset: int, size: int) -> bytes:
            with (where / file).open("rb") as opened:
                return os.pread(opened.fileno(), size, offset)

        return read

    folders = [folder, *sorted(path for path in folder.glob("*") if path.is_dir())]
    return [_Part(snapshot, reader(where)) for where in folders for snapshot in read_backup(where, check=True)]


async def _cluster_parts(session: Session, name: str, deadline: Deadline) -> list[_Part]:
    def reader(holder: str) -> Callable[[str, int, int], Job[bytes]]:
        async def read(file: str, offset: int, size: int) -> bytes:
            request = ReadBackupRequest(holder=holder, name=name, file=file, offset=offset, size=size)
            data: bytes = (await session.call("ReadBackup", request, deadline)).data
            deadline.extend()
            return data

        return read

    listed = await session.call("ListBackups", BackupRequest(name=name, check=True), deadline)
    return [_Part(part.snapshot, reader(part.holder)) for part in listed.parts]


class _SavedShard:
    def __init__(self, part: _Part, saved: SavedObject, chunks: Sequence[Chunk]) -> None:
        self._part = part
        self._saved = saved
        self._chunks = {(chunk.plane, chunk.start): chunk for chunk in chunks}
        self._kept: tuple[Chunk, Array] | None = None

    async def read(self, plane: int, start: int, out: Array) -> None:
        """Reads go forwards, so keeping one chunk is enough to fetch each once."""
        step, done = self._saved.chunk_bytes // out.itemsize, 0
        while done < out.size:
            chunk = self._chunks[plane, (start + done) // step * step]
            if not self._kept or self._kept[0] is not chunk:
                data = await self._part.read(self._saved.file, chunk.offset, chunk.nbytes)
                if xxhash.xxh3_64_intdigest(data) != self._saved.checksums[chunk.number]:
                    raise DataLoss(f"{self._saved.file} of the backup changed while it was read", "DAMAGED_FILE")
                self._kept = chunk, np.frombuffer(data, chunk.dtype)
            found = self._kept[1][start + done - chunk.start :][: out.size - done]
            out[done : done + found.size] = found
            done += found.size


@dataclass
class _SavedObject:
    manifest: Manifest
    shards: dict[int, _SavedShard]
    start: Op  # Its version, and its counts of steps.

    async def load(self, session: Session, target: Manifest, deadline: Deadline) -> None:
        spec = self.manifest.spec
        unit = spec.row_width if spec.kind is Kind.TABLE else 1
        for index, bucket in enumerate(spec.buckets):
            dtype = spec.stored_dtype(bucket)
            step = max(_WINDOW_BYTES // dtype.itemsize // unit, 1) * unit
            for plane in range(bucket.planes):
                for start in range(0, bucket.size, step):
                    window = np.empty(min(step, bucket.size - start), dtype)
                    for shard, at, view in _shard_views(self.manifest, index, start, window):
                        await self.shards[shard].read(plane, at, flat := np.empty(view.size, dtype))
                        view[...] = flat.reshape(view.shape)
                    exchanges = []
                    for shard, at, view in _shard_views(target, index, start, window):
                        exchanges.append(exchange := Exchange(target.shards[shard].task))
                        op = exchange.add_op(kind=Op.LOAD, object_id=target.id)
                        exchange.write(op, shard, [view.ravel()], at)
                        op.writes[0].plane = plane
                    await session.run(exchanges, deadline)
                    deadline.extend()
        self.shards.clear()


def _shard_views(manifest: Manifest, bucket: int, start: int, window: Array) -> Iterator[tuple[int, int, Array]]:
    """For a window on a bucket's flat array: each shard that it meets, where in that shard, and that part of it."""
    count, dim = len(manifest.shards), manifest.spec.row_width
    for index, shard in enumerate(manifest.shards):
        if manifest.spec.kind is Kind.TABLE:
            skipped = (index - start // dim) % count
            view, at = window.reshape(-1, dim)[skipped::count], (start // dim + skipped) // count * dim
        else:
            low = max(shard.start, start)
            view, at = window[low - start : max(shard.start + shard.size - start, 0)], low - shard.start
        if shard.bucket == bucket and view.size:
            yield index, at, view


def _objects_of(parts: Sequence[_Part], what: str) -> list[_SavedObject]:
    if not parts or not parts[0].snapshot.backup_tasks:
        raise NotFound(f"there is no backup {what}; `momentumd backups` lists those there are", "UNKNOWN_BACKUP")
    if len({part.snapshot.backup_id for part in parts}) > 1:
        raise DataLoss(f"{what} has parts of different backups", "BACKUP_INCOMPLETE")
    by_task, tasks = {part.snapshot.backup_key: part for part in parts}, parts[0].snapshot.backup_tasks
    if missing := [task for task in tasks if task not in by_task]:
        raise DataLoss(f"the backup {what} lacks the part that was saved by {', '.join(missing)}", "BACKUP_INCOMPLETE")
    pieces: dict[str, list[tuple[_Part, SavedObject]]] = defaultdict(list)
    for part in by_task.values():
        for saved in part.snapshot.objects:
            pieces[saved.manifest.id].append((part, saved))
    objects = []
    for entry in by_task[tasks[0]].snapshot.names:
        if entry.stage == NameEntry.READY:
            objects.append(_assembled(entry, pieces[entry.manifest.id], what))
    return objects


def _assembled(entry: NameEntry, pieces: Sequence[tuple[_Part, SavedObject]], what: str) -> _SavedObject:
    manifest, shards = decode_manifest(entry.manifest), {}
    for part, saved in pieces:
        if saved.manifest == entry.manifest:
            chunks = list(chunks_of(manifest, saved))
            for shard in saved.shards:
                shards[shard.index] = _SavedShard(part, saved, [each for each in chunks if each.shard == shard.index])
    if len(shards) < len(manifest.shards):
        raise DataLoss(f"the backup {what} lacks part of {manifest}", "BACKUP_INCOMPLETE")
    steps = map(max, zip_longest(*(saved.steps for _, saved in pieces), [], fillvalue=0))
    return _SavedObject(manifest, shards, Op(version=min(saved.version for _, saved in pieces), steps=steps))


async def _placements(
    session: Session, manifests: Sequence[Manifest], same_tasks: bool, device: str, deadline: Deadline
) -> list[OpenRequest]:
    """Objects keep their type of device. Variables that shared a device still do, as raw ops need."""
    names: dict[str, list[str]] = {}
    shut_down: set[str] = set()
    for device_type in DEVICE_TYPES_BY_PREFERENCE:
        listed = await session.call("ListDevices", ListDevicesRequest(device_type=device_type), deadline)
        names[device_type] = [each.name for each in listed.devices]
        shut_down |= {each.name for each in listed.devices if each.state not in ("ready", "crashed")}
    moved: dict[tuple[str, str, int], str] = {}
    requests = []
    for manifest in manifests:
        message, first = encode_manifest(manifest), manifest.shards[0]
        request = OpenRequest(name=manifest.name, spec=message.spec, id=os.urandom(12).hex(), restores=True)
        choices = _devices_matching(device or f"/device:{first.device_type}:*", names)
        if not choices:
            raise NotFound(
                f"{manifest} needs a device like {device or first.device_type}, and there is none; give `device`",
                "UNKNOWN_DEVICE",
            )
        if shut_down.issuperset(choices):  # The master would refuse too, but only after other objects were restored.
            raise FailedPrecondition(
                f"{manifest} needs a TPU, so nothing was restored; call initialize_tpu_system(), or give `device`",
                "TPU_SHUT_DOWN",
            )
        if same_tasks and all(session.device_name(each) in names[each.device_type] for each in manifest.shards):
            request.shards.extend(message.shards)
        elif manifest.spec.kind is Kind.VARIABLE:
            request.device = moved.setdefault(
                (first.task, first.device_type, first.device_index), choices[len(moved) % len(choices)]
            )
        else:
            request.device = device or f"/device:{first.device_type}:*"
        requests.append(request)
    return requests


def _devices_matching(device: str, names: dict[str, list[str]]) -> list[str]:
    """Full names, of one type; those of the `ps` job if it has any."""
    if short := parse_short_name(device):
        return names[short[0]][short[1] : short[1] + 1]
    wanted = DeviceSpec.parse(device)
    for device_type in DEVICE_TYPES_BY_PREFERENCE:
        specs = {name: DeviceSpec.parse(name) for name in names[device_type]}
        found = [
            name
            for name, each in specs.items()
            if wanted.matches(TaskName(each.job or "", each.task or 0), device_type, each.index or 0)
        ]
        if found:
            return [name for name in found if specs[name].job == "ps"] or found
    return []
