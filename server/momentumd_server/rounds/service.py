"""Hands each question about a round to the group's decider, and each move to this task's part in it."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import Message

from momentumd_common.deadline import Deadline
from momentumd_common.dtypes import Array
from momentumd_common.errors import Error, FailedPrecondition, InvalidArgument, NotFound, Unavailable
from momentumd_common.layout import checked_name
from momentumd_common.layout_codec import decode_manifest
from momentumd_protos.v1.config_pb2 import ClusterDef
from momentumd_protos.v1.request_pb2 import HeldReport
from momentumd_protos.v1.rounds_pb2 import MoveReply, RoundMove, RoundOp, RoundReply, RoundState
from momentumd_protos.v1.worker_pb2 import Session
from momentumd_server.cluster.handlers import Handler
from momentumd_server.cluster.peers import Peers
from momentumd_server.cluster.sessions import Sessions
from momentumd_server.concurrency import uninterrupted
from momentumd_server.durability.task_disk import TaskDisk
from momentumd_server.machine.driver import Driver
from momentumd_server.machine.events import Tick
from momentumd_server.metrics.counters import Counters
from momentumd_server.rounds.decider import Decider, Terms
from momentumd_server.rounds.held import Held
from momentumd_server.rounds.held_changes import HeldFile
from momentumd_server.rounds.observer import RoundObserver
from momentumd_server.rounds.part import Part
from momentumd_server.rounds.round import Entry
from momentumd_server.runtime.ops import CheckedOp
from momentumd_server.runtime.runtime import Runtime
from momentumd_server.runtime.store import StoredObject, require_ready

_LOOK_S = 5.0  # How long a look waits for a round that is closing.


@dataclass
class _Deciding:
    machine: Decider
    driver: Driver
    observer: RoundObserver
    session: Session = field(default_factory=Session)  # The last that brought a ClusterDef.


class Rounds:
    def __init__(
        self, runtime: Runtime, disk: TaskDisk | None, sessions: Sessions, peers: Peers, counters: Counters
    ) -> None:
        self._runtime = runtime
        self._disk = disk
        self._sessions = sessions
        self._peers = peers
        self._counters = counters
        self._parts: dict[StoredObject, Part] = {}
        self._held: dict[StoredObject, Held] = {}
        self._deciding: dict[StoredObject, _Deciding] = {}

    def handlers(self) -> dict[str, Handler]:
        return {"MoveRound": self._move}

    def stage(self, op: CheckedOp, memory: Array) -> None:
        self._require_rounds(op.stored, op.message.revision)
        self._require_devices(op.stored)
        Entry.of(contribution := op.message.round.contribution)
        self._part(op.stored).stage(contribution, op.writes, memory, not op.message.round.has_no_turn)

    async def read_held(self, op: CheckedOp) -> HeldReport:
        stored = op.stored
        self._require_rounds(stored, op.message.revision)
        if not stored.manifest.spec.compression:
            raise FailedPrecondition(f"{stored.manifest} has no compression", "WRONG_MODE")
        return await self._held_of(stored).answer(op)

    def _held_of(self, stored: StoredObject) -> Held:
        if stored not in self._held:
            file = HeldFile(self._disk.directory, stored.manifest.id) if self._disk else None
            self._held[stored] = Held(stored, self._runtime.store.inventory.devices[0], file)
        return self._held[stored]

    async def _settle_held(self, stored: StoredObject) -> None:
        """Then the held values do not depend on when they were read, or on whether this task has restarted."""
        async with stored.lock:
            if stored.manifest.spec.compression and not stored.failure:
                with suppress(Error):  # The round can close without them. Whoever reads them is told why.
                    await self._held_of(stored).catch_up()

    async def handle(self, stored: StoredObject, op: RoundOp, revision: int, timeout_s: float) -> RoundReply:
        if op.action not in RoundOp.Action.values():
            raise InvalidArgument("that is no question about a round", "BAD_REQUEST")
        self._require_revision(stored, revision)
        deciding = self._decider(stored, op.cluster_def)
        longest_s = {RoundOp.LOOK: _LOOK_S, RoundOp.ATTACH: self._runtime.limits.lease_s / 2}.get(op.action, timeout_s)
        reply: RoundReply = await deciding.driver.ask(op, Deadline(min(timeout_s, longest_s)))
        if op.action == RoundOp.LOOK:
            reply.state.trainers.extend(deciding.observer.attendance.reports())
        return reply

    def resume(self, cluster_def: ClusterDef | None = None, object_id: str = "") -> None:
        """Has a round that closed before a restart reach its other shards, with no trainer there to ask for it."""
        for stored in self._runtime.store.in_rounds(object_id):
            can_find_the_others = 0 in stored.shards and (
                stored.manifest.shards[0].task.startswith("/") or (cluster_def and cluster_def.job)
            )
            if can_find_the_others and stored not in self._deciding:
                self._decider(stored, cluster_def or ClusterDef()).driver.feed(Tick())

    def state_of(self, stored: StoredObject) -> RoundState | None:
        rounds, deciding = stored.manifest.spec.rounds, self._deciding.get(stored)
        if not rounds or 0 not in stored.shards:
            return None
        if deciding:
            state = deciding.machine.state(time.monotonic())
            state.trainers.extend(deciding.observer.attendance.reports())
            return state
        return RoundState(version=stored.version, size=rounds.size)

    def states(self) -> list[RoundState]:
        """Of the rounds that this task is deciding. Any thread may ask."""
        deciding = list(self._deciding.items())
        return [each.machine.state(time.monotonic()) for stored, each in deciding if stored.manifest.spec.rounds]

    def sweep(self) -> None:
        for stored in [each for each in self._deciding if each.failure]:
            self._deciding.pop(stored).driver.end(stored.failure or NotFound("it has been deleted", "DELETED"))
        for stored, part in list(self._parts.items()):
            if (stored.failure or not stored.manifest.spec.rounds) and not part.lock.locked():
                self._parts.pop(stored).close()
                self._drop_files()
            else:
                part.sweep()
        for stored in list(self._held):
            spec = stored.manifest.spec
            if (stored.failure or not (spec.rounds and spec.compression)) and stored.lock.try_take():
                self._held.pop(stored).close()
                stored.lock.give_back()
                self._drop_files()

    def _drop_files(self) -> None:
        if self._disk:
            manifests = [stored.manifest for stored in self._runtime.store.objects.values()]
            with suppress(OSError):
                self._disk.directory.drop_round_files(but_for=manifests)

    def stop(self) -> None:
        for deciding in self._deciding.values():
            deciding.driver.end(Unavailable(f"{self._runtime.task} is stopping", "STOPPING"))

    def _decider(self, stored: StoredObject, cluster_def: ClusterDef) -> _Deciding:
        if 0 not in stored.shards:
            raise InvalidArgument("this task does not decide the group's rounds", "BAD_REQUEST")
        if stored not in self._deciding:
            self._deciding[stored] = self._new_decider(stored)
        if cluster_def.job:
            self._sessions.tasks(
                session := Session(cluster_def=cluster_def)
            )  # Its addresses, with this caller's rights.
            self._deciding[stored].session = session
        return self._deciding[stored]

    def _new_decider(self, stored: StoredObject) -> _Deciding:
        runtime, own_task = self._runtime, stored.manifest.shards[0].task

        async def send(task: str, method: str, message: Message, deadline: Deadline) -> Any:
            if task == own_task:
                peer = self._sessions.itself
            else:
                peer = await self._sessions.peer_in(deciding.session, task, deadline)
            return await self._peers.send(peer, method, message, deadline)

        def check() -> None:
            runtime.refuse_if_draining()
            stored.check_usable()

        terms = Terms(runtime.partition.history.run, runtime.limits.lease_s, runtime.limits.in_flight_bytes)
        observer = RoundObserver(stored, self._counters)
        machine = Decider(stored, terms, observer, time.monotonic())
        deciding = _Deciding(machine, Driver(machine, send, changed=stored.changed, check=check), observer)
        return deciding

    async def _move(self, move: RoundMove, deadline: Deadline) -> MoveReply:
        self._runtime.refuse_if_draining()
        stored = self._runtime.store.find(checked_name(move.object_id, "an object's id"))
        if move.action != RoundMove.REVISE:
            return await uninterrupted(self._obey(stored, move))
        if not stored.manifest.is_layout_of(decode_manifest(move.revised)):
            raise InvalidArgument(f"only the rules and rounds of {stored.manifest} can be changed", "BAD_REQUEST")
        reply: MoveReply = await self._decider(stored, move.cluster_def).driver.ask(move, deadline)
        return reply

    async def _obey(self, stored: StoredObject, move: RoundMove) -> MoveReply:
        part, reply = self._part(stored), MoveReply()
        async with part.lock:
            stored.check_usable()
            self._require_rounds(stored, move.revision)
            if move.action == RoundMove.FOLD:
                await part.fold(move)
            elif move.action == RoundMove.WEIGH:
                reply.squared_norm = await part.weigh(move)
            elif move.action == RoundMove.MEASURE:
                reply.squared_norm = await part.measure(move)
            elif move.action == RoundMove.PREPARE:
                self._require_devices(stored)  # Or the others would apply their means, and nobody could read.
                if stored.manifest.spec.compression:
                    await self._settle_held(stored)
                    stored.check_usable()
                reply = await part.prepare(move)
            elif move.action == RoundMove.COMMIT:
                await part.commit(move.version, move.attempt)
            else:
                raise InvalidArgument("that is no move in a round", "BAD_REQUEST")
        reply.version = stored.version
        return reply

    def _require_revision(self, stored: StoredObject, revision: int) -> None:
        if stored.manifest.revision < revision:
            raise Unavailable(f"{stored.manifest} is still being configured on {self._runtime.task}", "RECONFIGURED")

    def _require_rounds(self, stored: StoredObject, revision: int) -> None:
        self._require_revision(stored, revision)
        if not stored.manifest.spec.rounds:
            raise FailedPrecondition(f"{stored.manifest} does not take gradients in rounds", "WRONG_MODE")

    def _require_devices(self, stored: StoredObject) -> None:
        for accelerator in stored.accelerators:
            require_ready(accelerator, self._runtime.task, stored.manifest)

    def _part(self, stored: StoredObject) -> Part:
        if stored not in self._parts:
            self._parts[stored] = Part(stored, self._runtime, self._disk)
        return self._parts[stored]
