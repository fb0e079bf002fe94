"""Saving and backups: the Worker's calls, and the Master's."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from momentumd._logic.deadline import Deadline
from momentumd_protos.errors import Error, FailedPrecondition, InvalidArgument, Unavailable
from momentumd_protos.saved_files import checked_backup_name
from momentumd_protos.v1 import worker_pb2 as pb
from momentumd_protos.v1.master_pb2 import SaveRequest
from momentumd_protos.v1.request_pb2 import Op, Request
from momentumd_protos.v1.rounds_pb2 import RoundOp
from momentumd_protos.v1.storage_pb2 import NameEntry, Snapshot
from momentumd_server.durability.journal import disk_error
from momentumd_server.durability.keeper import DiskKeeper
from momentumd_server.rpc.fanout import outcomes_of, results_of
from momentumd_server.rpc.grpc_server import Handler
from momentumd_server.rpc.peers import Peers
from momentumd_server.rpc.sessions import Sessions, View

_CLEAN_UP_S = 2.0


class TaskBackups:
    def __init__(self, task: str, keeper: DiskKeeper | None) -> None:
        self._task = task
        self._keeper = keeper

    def handlers(self) -> dict[str, Handler]:
        return {
            "SaveTask": self._save,
            "ListBackupParts": self._list,
            "ReadBackupPart": self._read,
            "DeleteBackupParts": self._delete,
        }

    async def _save(self, request: pb.SaveTaskRequest, _: Deadline) -> pb.BackupPart:
        if request.name and (request.key not in request.tasks or not request.backup_id):
            raise InvalidArgument("a backup needs an id, and its tasks must include this one", "BAD_REQUEST")
        backup = Snapshot(backup_id=request.backup_id, backup_tasks=request.tasks, backup_key=request.key)
        name = request.name and checked_backup_name(request.name)
        return pb.BackupPart(name=name, snapshot=await self._required().save(name, backup))

    async def _list(self, request: pb.BackupRequest, _: Deadline) -> pb.BackupParts:
        found = pb.BackupParts()
        if self._keeper:
            directory = self._keeper.directory
            for name in [request.name] if request.name else await self._on_disk(directory.backup_names):
                for snapshot in await self._on_disk(directory.backup_parts, name, request.check):
                    found.parts.add(name=name, snapshot=snapshot)
        return found

    async def _read(self, request: pb.ReadBackupRequest, _: Deadline) -> pb.FileBytes:
        read = self._required().directory.read_backup_file
        return pb.FileBytes(data=await self._on_disk(read, request.name, request.file, request.offset, request.size))

    async def _delete(self, request: pb.BackupRequest, _: Deadline) -> pb.Done:
        if self._keeper:
            await self._on_disk(self._keeper.directory.delete_backup, request.name, request.backup_id)
        return pb.Done()

    def _required(self) -> DiskKeeper:
        if not self._keeper:
            raise FailedPrecondition(f"{self._task} keeps nothing on disk; start it with --state-dir", "NO_STATE_DIR")
        return self._keeper

    async def _on_disk(self, function: Any, *arguments: object) -> Any:
        try:
            return await asyncio.to_thread(function, *arguments)
        except OSError as error:
            raise disk_error(error, f"{self._task} cannot use its backups") from None


class ClusterBackups:
    def __init__(self, sessions: Sessions, peers: Peers) -> None:
        self._sessions = sessions
        self._peers = peers

    def handlers(self) -> dict[str, Handler]:
        return {"Save": self._save, "ListBackups": self._list, "ReadBackup": self._read, "DeleteBackup": self._delete}

    async def _save(self, request: SaveRequest, deadline: Deadline) -> pb.Done:
        view = await self._sessions.view(request.session, deadline)
        peers = [view.registrar, *(peer for peer in view.peers.values() if peer is not view.registrar)]
        backup_id, keys = request.backup_id or secrets.token_hex(12), [peer.key for peer in peers]

        def save(at: int) -> Any:
            order = pb.SaveTaskRequest(name=request.name, backup_id=backup_id, tasks=keys, key=keys[at])
            return self._peers.call(peers[at], "SaveTask", order, deadline)

        try:
            # The registrar goes first, so that every object that it lists is whole when the others are saved.
            async with self._rounds_held(view, request, deadline):
                parts = [await save(0), *await results_of(map(save, range(1, len(peers))))]
            _require_whole([part.snapshot for part in parts])
        except Error:
            if request.name:
                undo = pb.BackupRequest(name=request.name, backup_id=backup_id)
                await outcomes_of(
                    self._peers.call_once(each, "DeleteBackupParts", undo, Deadline(_CLEAN_UP_S)) for each in peers
                )
            raise
        return pb.Done()

    @asynccontextmanager
    async def _rounds_held(self, view: View, request: SaveRequest, deadline: Deadline) -> AsyncIterator[None]:
        """No round closes meanwhile, so all of a group's shards are saved at one version."""
        listed = (
            await self._peers.call(view.registrar, "ListNames", pb.ListNamesRequest(), deadline)
            if request.name
            else None
        )
        groups = [each for each in (listed.manifests if listed else ()) if each.spec.HasField("rounds")]

        async def tell(action: RoundOp.Action, group: Any, by: Deadline) -> None:
            op = Op(
                kind=Op.ROUND, object_id=group.id, round=RoundOp(action=action, cluster_def=request.session.cluster_def)
            )
            frame = pb.Frame(request=Request(ops=[op], timeout_s=by.for_peer_s()))
            await self._peers.call(view.peer(group.shards[0].task), "Execute", frame.SerializeToString(), by)

        try:
            await results_of(tell(RoundOp.HOLD, each, deadline) for each in groups)
            yield
        finally:
            await outcomes_of(tell(RoundOp.RELEASE, each, Deadline(_CLEAN_UP_S)) for each in groups)

    async def _list(self, request: pb.BackupRequest, deadline: Deadline) -> pb.BackupParts:
        peers = list((await self._sessions.view(request.session, deadline)).peers.values())
        lists = await results_of(self._peers.call(peer, "ListBackupParts", request, deadline) for peer in peers)
        found = pb.BackupParts()
        for peer, listed in zip(peers, lists, strict=True):
            for part in listed.parts:
                found.parts.add(name=part.name, snapshot=part.snapshot, holder=peer.key)
        return found

    async def _read(self, request: pb.ReadBackupRequest, deadline: Deadline) -> Any:
        view = await self._sessions.view(request.session, deadline)
        return await self._peers.call(view.peer(request.holder), "ReadBackupPart", request, deadline)

    async def _delete(self, request: pb.BackupRequest, deadline: Deadline) -> pb.Done:
        peers = (await self._sessions.view(request.session, deadline)).peers.values()
        await results_of(self._peers.call(peer, "DeleteBackupParts", request, deadline) for peer in peers)
        return pb.Done()


def _require_whole(parts: Sequence[Snapshot]) -> None:
    shards: dict[str, int] = defaultdict(int)
    versions: dict[str, int] = {}
    for part in parts:
        for saved in part.objects:
            if (
                saved.manifest.spec.HasField("rounds")
                and versions.setdefault(saved.manifest.id, saved.version) != saved.version
            ):
                raise Unavailable(f"a round of {saved.manifest.name!r} closed while it was saved", "BACKUP_INCOMPLETE")
            shards[saved.manifest.id] += len(saved.shards)
    for entry in parts[0].names:
        if entry.stage == NameEntry.READY and shards[entry.manifest.id] < len(entry.manifest.shards):
            raise Unavailable(
                f"part of {entry.manifest.name!r} is missing: it was being deleted, or a task has lost it",
                "BACKUP_INCOMPLETE",
            )
