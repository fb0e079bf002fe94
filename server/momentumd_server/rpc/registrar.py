"""The registrar's calls: it gives out names, and removes the shards of objects that have lost theirs."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from momentumd._logic.deadline import Deadline
from momentumd_protos.errors import Error, InvalidArgument
from momentumd_protos.layout import Manifest, checked_name
from momentumd_protos.layout_codec import decode_manifest, encode_manifest
from momentumd_protos.v1 import worker_pb2 as pb
from momentumd_protos.v1.request_pb2 import Op, Request
from momentumd_server.core.names import Answer, NameTable
from momentumd_server.durability.keeper import DiskKeeper
from momentumd_server.rpc.fanout import outcomes_of, results_of
from momentumd_server.rpc.grpc_server import Handler
from momentumd_server.rpc.peers import Peers
from momentumd_server.rpc.sessions import Sessions
from momentumd_server.waiting import uninterrupted

T = TypeVar("T")

_SWEEP_TIMEOUT_S = 2.0
_RECALL_TIMEOUT_S = 1.0


class Registrar:
    def __init__(
        self, identity: str, names: NameTable, sessions: Sessions, peers: Peers, keeper: DiskKeeper | None
    ) -> None:
        self._identity = identity
        self._names = names
        self._sessions = sessions
        self._peers = peers
        self._keeper = keeper
        self._deciding = asyncio.Lock()  # Nobody hears of a change before it is on the disk.
        self._recalled = bool(keeper and not keeper.is_new)

    def handlers(self) -> dict[str, Handler]:
        return {
            "ClaimName": self._claim,
            "SettleName": self._settle,
            "DeleteName": self._delete,
            "ListNames": self._list,
        }

    async def sweep(self) -> None:
        """Finishes what creators and deleters left undone."""
        if self._names.claimed:
            with suppress(Error):
                await self._decide(lambda: self._names.expire(time.monotonic()))
        doomed = random.sample(list(self._names.doomed.values()), min(len(self._names.doomed), 100))
        await outcomes_of(self._remove(each, Deadline(_SWEEP_TIMEOUT_S)) for each in doomed)

    async def _claim(self, request: pb.ClaimNameRequest, deadline: Deadline) -> pb.NameState:
        name, proposal = checked_name(request.name), None
        if request.HasField("manifest"):
            proposal = replace(decode_manifest(request.manifest), registrar=self._identity, created_ns=time.time_ns())
            if proposal.name != name:
                raise InvalidArgument("the manifest is for another name", "BAD_REQUEST")
            for key in proposal.shards_by_task:
                self._sessions.peer_for_key(key)
        answer, manifest = await self._decide(lambda: self._names.claim(name, proposal, time.monotonic()))
        if answer is Answer.CLAIMED and manifest and manifest.restored:
            for replaced in [each for each in self._names.doomed.values() if each.name == name]:
                await self._remove(replaced, deadline)
        return pb.NameState(
            state=answer.name,
            manifest=encode_manifest(manifest) if manifest else None,
            lease_s=self._names.lease_s if answer is Answer.CLAIMED else 0,
        )

    async def _settle(self, claim: pb.Claim, deadline: Deadline) -> pb.Done:
        if claim.action == pb.Claim.RENEW:
            await self._decide(lambda: self._names.renew(claim.name, claim.id, time.monotonic()))
        elif claim.action == pb.Claim.COMMIT:
            await self._decide(lambda: self._names.commit(claim.name, claim.id))
        elif claim.action == pb.Claim.REVISE:
            await self._decide(lambda: self._names.revise(decode_manifest(claim.revised)))
        else:
            await self._decide(lambda: self._names.abandon(claim.name, claim.id))
            if manifest := self._names.doomed.get(claim.id):
                with suppress(Error):
                    await self._remove(manifest, deadline)
        return pb.Done()

    async def _delete(self, request: pb.DeleteNameRequest, deadline: Deadline) -> pb.Done:
        if manifest := await self._decide(lambda: self._names.delete(checked_name(request.name), request.id)):
            await self._remove(manifest, deadline)
        return pb.Done()

    async def _list(self, request: pb.ListNamesRequest, _: Deadline) -> pb.Manifests:
        ready = await self._decide(lambda: sorted(self._names.ready.items()))
        return pb.Manifests(manifests=[encode_manifest(each) for _, each in ready])

    async def _decide(self, decision: Callable[[], T]) -> T:
        async def decide() -> T:
            async with self._deciding:
                if not self._recalled:
                    await self._recall()
                try:
                    outcome = decision()
                    if self._keeper:
                        await self._keeper.record_names(self._names.changes)
                    self._names.changes.clear()
                    return outcome
                finally:
                    self._names.undo()

        return await uninterrupted(decide())

    async def _recall(self) -> None:
        """Takes back the names that it gave out before a restart, or a new creator would replace trained values."""
        asked, brief = pb.GetTaskStatusRequest(want_manifests=True), Deadline(_RECALL_TIMEOUT_S)
        calls = (self._peers.call_once(peer, "GetTaskStatus", asked, brief) for peer in self._sessions.own_peers())
        held = [
            holding for each in await outcomes_of(calls) if not isinstance(each, Error) for holding in each.holdings
        ]
        for holding in sorted(held, key=lambda each: (-each.manifest.created_ns, -each.manifest.revision)):
            # Only an update shows that an object's creation was finished.
            if holding.updated and holding.manifest.registrar == self._identity:
                self._names.adopt(decode_manifest(holding.manifest))
        if self._keeper:
            await self._keeper.record_names(self._names.changes)
        self._names.changes.clear()
        self._recalled = True

    async def _remove(self, manifest: Manifest, deadline: Deadline) -> None:
        drop = pb.Frame(request=Request(ops=[Op(kind=Op.DROP, object_id=manifest.id)])).SerializeToString()
        peers = [self._sessions.peer_for_key(key) for key in manifest.shards_by_task]
        await results_of(self._peers.call(peer, "Execute", drop, deadline) for peer in peers)
        await self._decide(lambda: self._names.forget(manifest.id))
