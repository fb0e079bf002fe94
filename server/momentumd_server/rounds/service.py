"""Hands each move in a round to the group's decider, or to this task's part in it."""

from contextlib import suppress
from functools import partial

from momentumd._logic.deadline import Deadline
from momentumd_protos import frames
from momentumd_protos.dtypes import Array
from momentumd_protos.errors import InvalidArgument
from momentumd_protos.layout import checked_name
from momentumd_protos.v1.config_pb2 import ClusterDef
from momentumd_protos.v1.request_pb2 import Op, Reply, Request
from momentumd_protos.v1.rounds_pb2 import RoundOp, RoundReply, RoundState
from momentumd_protos.v1.worker_pb2 import Frame, Session
from momentumd_server.durability.keeper import DiskKeeper
from momentumd_server.monitoring.counters import Counters
from momentumd_server.rounds.decider import Decider, rounds_of
from momentumd_server.rounds.part import Part
from momentumd_server.rpc.fanout import results_of
from momentumd_server.rpc.peers import Peers
from momentumd_server.rpc.sessions import Sessions
from momentumd_server.runtime.plan import Step
from momentumd_server.runtime.runtime import Runtime
from momentumd_server.runtime.store import Holding, require_ready
from momentumd_server.waiting import uninterrupted

_TELL_TIMEOUT_S = 120.0  # Long enough to put a large mean on a slow disk.


class Rounds:
    def __init__(
        self, runtime: Runtime, keeper: DiskKeeper | None, sessions: Sessions, peers: Peers, counters: Counters
    ) -> None:
        self._runtime = runtime
        self._keeper = keeper
        self._sessions = sessions
        self._peers = peers
        self._counters = counters
        self._parts: dict[Holding, Part] = {}
        self._deciders: dict[Holding, Decider] = {}

    def stage(self, step: Step, memory: Array) -> None:
        rounds_of(step.holding)
        self._require_devices(step.holding)
        contribution = step.op.round.contribution
        self._part(step.holding).stage(
            checked_name(contribution.ticket, "a ticket"), contribution.base, step.writes, memory
        )

    async def handle(self, holding: Holding, op: RoundOp, timeout_s: float) -> RoundReply:
        if op.action != RoundOp.COMMIT:  # A round that has closed is finished even if rounds have been turned off.
            rounds_of(holding)
        if op.action in (RoundOp.FOLD, RoundOp.MEASURE, RoundOp.PREPARE, RoundOp.COMMIT):
            return await uninterrupted(self._obey(holding, op))
        if op.action not in RoundOp.Action.values() or 0 not in holding.shards:
            raise InvalidArgument("that is no move, or this task does not decide the group's rounds", "BAD_REQUEST")
        if holding not in self._deciders or self._deciders[holding].driver.done():
            tell_all = partial(self._tell_all, holding)
            self._deciders[holding] = Decider(holding, self._part(holding), tell_all, self._runtime, self._counters)
        return await self._deciders[holding].handle(op, timeout_s)

    def state_of(self, holding: Holding) -> RoundState | None:
        rounds, decider = holding.manifest.spec.rounds, self._deciders.get(holding)
        if not rounds or 0 not in holding.shards:
            return None
        return decider.state() if decider else RoundState(version=holding.version, size=rounds.size)

    def states(self) -> list[RoundState]:
        """Of the rounds that this task is deciding. Any thread may ask."""
        return [decider.state() for decider in list(self._deciders.values())]

    def sweep(self) -> None:
        for holding, part in list(self._parts.items()):
            if (holding.trouble or not holding.manifest.spec.rounds) and not part.lock.locked():
                self._parts.pop(holding).close()
                self._deciders.pop(holding, None)
                if self._keeper:
                    with suppress(OSError):
                        self._keeper.directory.drop_means(but_for=self._runtime.store.holdings)
            else:
                part.sweep()

    def _require_devices(self, holding: Holding) -> None:
        for accelerator in holding.accelerators:
            require_ready(accelerator, self._runtime.task, holding.manifest)

    def _part(self, holding: Holding) -> Part:
        if holding not in self._parts:
            self._parts[holding] = Part(holding, self._runtime, self._keeper)
        return self._parts[holding]

    async def _obey(self, holding: Holding, op: RoundOp) -> RoundReply:
        part = self._part(holding)
        async with part.lock:
            holding.check_usable()
            if op.action == RoundOp.MEASURE:
                return RoundReply(squared_norm=await part.measure(op))
            if op.action == RoundOp.FOLD:
                await part.fold(op)
            elif op.action == RoundOp.PREPARE:
                self._require_devices(holding)  # Or the others would apply their means, and nobody could read.
                await part.prepare(op)
            else:
                await part.commit(op.version)
            return RoundReply()

    async def _tell_all(self, holding: Holding, op: RoundOp, cluster_def: ClusterDef) -> list[Reply]:
        """Every move can be repeated, so a task that is restarting, or cut off, is waited for."""
        manifest, deadline = holding.manifest, Deadline(_TELL_TIMEOUT_S)
        request = Request(ops=[Op(kind=Op.ROUND, object_id=manifest.id, round=op)])
        message = Frame(request=request).SerializeToString()

        async def tell(key: str) -> Reply:
            if key == manifest.shards[0].task:
                self._runtime.refuse_if_draining()
                return Reply(round=await self.handle(holding, op, _TELL_TIMEOUT_S), versions=[holding.version])
            peer = await self._sessions.peer_in(Session(cluster_def=cluster_def), key, deadline)
            return frames.decode_frame(await self._peers.call(peer, "Execute", message, deadline))[0].reply

        return await results_of(map(tell, manifest.shards_by_task))
