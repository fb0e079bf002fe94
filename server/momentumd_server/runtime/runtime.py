"""Executes requests, whichever transport they came by: check, receive, commit, reply."""

import asyncio
import math
import time
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Protocol

import numpy as np

from momentumd_common.dtypes import BYTE, Array
from momentumd_common.errors import DataLoss, DeadlineExceeded, Error, InvalidArgument, ResourceExhausted, Unavailable
from momentumd_common.frames import Bytes, Cursor
from momentumd_common.layout import checked_name
from momentumd_common.layout_codec import decode_manifest
from momentumd_common.rule_definitions import Definition
from momentumd_protos.v1.request_pb2 import HeldReport, Op, Reply, Request, RetryHorizon
from momentumd_protos.v1.rounds_pb2 import RoundOp, RoundReply, RoundState
from momentumd_server.concurrency import Signal, uninterrupted
from momentumd_server.config.limits import Limits
from momentumd_server.devices.inventory import Inventory
from momentumd_server.devices.work import Progress
from momentumd_server.metrics.counters import Counters
from momentumd_server.runtime import payload
from momentumd_server.runtime.accelerators import Accelerators
from momentumd_server.runtime.disk import Disk, EarlyWrite
from momentumd_server.runtime.ops import READ, STAGE, CheckedOp
from momentumd_server.runtime.partition import Partition
from momentumd_server.runtime.prepared import PreparedSteps
from momentumd_server.runtime.request_memory import UNMETERED_BYTES_MAX, RequestMemory
from momentumd_server.runtime.revisions import configure
from momentumd_server.runtime.step import Step
from momentumd_server.runtime.store import OwnerOf, Store, StoredObject, require_ready
from momentumd_server.runtime.transfer import LocalTransfer, ReplyData, Transfer, WatchedCursor

DEFAULT_TIMEOUT_S = 60.0
_TIMEOUT_S_MAX = 1e6
_OBJECT_CHANGES = frozenset({Op.CREATE, Op.DROP, Op.CONFIGURE})
_WHOLE_OBJECT = _OBJECT_CHANGES | {Op.ROUND}


class RoundService(Protocol):
    async def handle(self, stored: StoredObject, op: RoundOp, revision: int, timeout_s: float) -> RoundReply: ...

    def stage(self, op: CheckedOp, memory: Array) -> None:
        """Takes over the memory that the op's gradient lies in."""

    async def read_held(self, op: CheckedOp) -> HeldReport:
        """Fills the op's reads. Call it under the object's lock."""

    def state_of(self, stored: StoredObject) -> RoundState | None: ...


class Runtime:
    def __init__(
        self,
        task: str,
        inventory: Inventory,
        limits: Limits,
        counters: Counters,
        owner_of: OwnerOf | None = None,
        rules: Mapping[str, Definition] | None = None,
    ) -> None:
        self.task = task
        self.limits = limits
        self.store = Store(task, inventory, limits.names, owner_of, rules or {})
        self.accelerators = Accelerators(self.store)
        self.memory = RequestMemory(task, limits, inventory.host_ledger)
        self.partition = Partition(self.store, limits.clients, counters)
        self.rounds: RoundService | None = None  # Set once this task can reach the others.
        self.running = 0
        self._prepared = PreparedSteps(self.store)
        self._host = inventory.host
        self._counters = counters
        self._draining = False
        self._idle = Signal()

    async def drain(self) -> None:
        """Refuses new requests, and returns when the others have finished."""
        self._draining = True
        for stored in self.store.objects.values():
            stored.changed.wake()
        while self.running:
            await self._idle.wait()

    def refuse_if_draining(self) -> None:
        if self._draining:
            raise Unavailable(f"{self.task} is stopping", "STOPPING")

    async def execute(self, request: Request, transfer: Transfer, prepared: PreparedSteps | None = None) -> None:
        """Ends by `transfer.finish`, or raises. It may be cancelled at any time: an update is whole or absent.

        A caller whose shared memory is always the same gives `prepared` steps of its own.
        """
        started_s = time.monotonic()
        counts = self._counters.transports[transfer.transport]
        timeout_s = min(request.timeout_s, _TIMEOUT_S_MAX) if request.timeout_s > 0 else DEFAULT_TIMEOUT_S
        self.running += 1
        try:
            self.refuse_if_draining()
            kind = _kind_of(request)
            if request.check_only:
                await transfer.finish([], self._check_limits(request))
            elif kind in _WHOLE_OBJECT:
                await transfer.finish([], await self._on_whole_object(request.ops[0], timeout_s))
            else:
                prepared = prepared or self._prepared
                step = prepared.take(request)
                await self._run(request, step, transfer, timeout_s)
                counts.received_bytes += step.payload_bytes
                counts.sent_bytes += step.reply_bytes
                step.objects[0].sent_bytes += step.reply_bytes
                prepared.give_back(step)
        except BaseException as error:
            counts.outcomes[error.code_name if isinstance(error, Error) else "CANCELLED"] += 1
            if isinstance(error, Error):
                self.partition.retries.note_refused(request.update)
            if self.store.disk and isinstance(error, DataLoss) and error.reason == "DEVICE_LOST":
                raise Unavailable(f"{self.task} is reloading its state after a device crashed", "STOPPING") from None
            raise
        else:
            counts.outcomes["OK"] += 1
            counts.seconds.observe(time.monotonic() - started_s)
        finally:
            self.running -= 1
            if self._draining:
                self._idle.wake()

    async def run_own(self, request: Request, payload: Bytes) -> None:
        """Executes a step that the task has thought of itself. It is not counted as traffic."""
        self.refuse_if_draining()
        await self._run(request, Step(request, self.store), LocalTransfer(payload), DEFAULT_TIMEOUT_S)

    async def replay(self, request: Request, recorded: Bytes, time_s: float) -> None:
        """Applies a journal's record, before anything else runs."""
        if _kind_of(request) in _OBJECT_CHANGES:
            await self._change_object(request.ops[0])
            return
        step = self._prepared.take(request)
        if not step.writes:
            raise InvalidArgument("such a request is never journaled", "BAD_REQUEST")
        step.is_kept = True  # It was when it was journaled, and took a stamp.
        async with self.memory.loan(step.memory_bytes, DEFAULT_TIMEOUT_S) as memory:
            if not step.is_bound:
                step.bind(memory, None)
            Cursor(step.payload).fill(recorded)
            await payload.complete(step, self._host)
            if step.tables:
                await step.tables.plan(is_recovery=True)
            await self.partition.apply(request, step, time_s)
            if step.tables:
                step.tables.settle()
        self.store.rules.note_replayed(step)
        self._prepared.give_back(step)

    # Steps

    async def _run(self, request: Request, step: Step, transfer: Transfer, timeout_s: float) -> None:
        """Refuses the step or has it wait, if it must, before it takes any memory."""
        if step.reply_bytes > transfer.reply_bytes_max:
            raise ResourceExhausted(f"a reply of {step.reply_bytes} bytes needs ExecuteStream", "TOO_LARGE")
        if step.memory_bytes > self.limits.request_bytes:
            raise self.memory.too_large(step.memory_bytes)
        self.partition.admission.check_sender(step, transfer.transport)
        for op in step.ops:
            if op.kind == READ and op.message.HasField("newer_than"):
                await self._await_version(op.stored, op.message.newer_than, timeout_s)
        if step.writes and self.store.disk and self.store.disk.is_behind:
            await self.store.disk.catch_up(timeout_s)

        if step.kind == STAGE:
            await self._stage(step, transfer, timeout_s)
        elif step.memory_bytes > UNMETERED_BYTES_MAX:
            await self._run_large(request, step, transfer, timeout_s)
        else:
            if not step.is_bound or step.region is not transfer.region:
                is_in_place = self._is_in_place(step, transfer)
                step.bind(None if is_in_place else np.empty(step.memory_bytes, BYTE), transfer.region)
            await self._run_bound(request, step, transfer, timeout_s)

    async def _run_large(self, request: Request, step: Step, transfer: Transfer, timeout_s: float) -> None:
        is_in_place = self._is_in_place(step, transfer)
        with self.partition.holds.expecting(request.update.client if step.payload_bytes > UNMETERED_BYTES_MAX else ""):
            async with self.memory.loan(step.memory_bytes, timeout_s, is_in_place) as memory:
                if not step.is_bound or step.region is not transfer.region:
                    step.bind(memory, transfer.region)
                async with disk.writing_early(step) if (disk := self._journal_of(step)) else nullcontext() as early:
                    await self._run_bound(request, step, transfer, timeout_s, early)

    async def _run_bound(
        self, request: Request, step: Step, transfer: Transfer, timeout_s: float, early: EarlyWrite | None = None
    ) -> None:
        await self._receive(step, transfer, early.advance if early else None)
        if early:
            await early.finish()
        data = ReplyData(transfer, step) if transfer.region is None and step.reply_bytes else None
        disk = self.store.disk
        # An object's creation is committed on the word that its initial values are kept.
        must_sync = disk and step.writes and (disk.syncs_each or not step.changes)
        if step.cut:
            reply = await self.partition.read_cut(step, timeout_s)
        elif step.is_held:
            assert self.rounds
            reply = await self.partition.read_held(step, self.rounds.read_held, timeout_s)
        else:
            is_done_with_caller = step.payload and not step.reply_bytes and not must_sync
            tell = transfer.begin_reply if is_done_with_caller else None
            reply = await self.partition.commit(request, step, timeout_s, data, tell)
        if disk and must_sync:
            await disk.sync()
        await transfer.finish(data.rest() if data else [], reply)

    async def _stage(self, step: Step, transfer: Transfer, timeout_s: float) -> None:
        """Hands a gradient to its round, with the memory that it came in."""
        assert self.rounds
        memory = await self.memory.take(step.memory_bytes, timeout_s)
        try:
            step.bind(memory, transfer.region)
            await self._receive(step, transfer)
            await payload.require_well_formed(step.ops[0])
            self.rounds.stage(step.ops[0], memory)
        except BaseException:
            self.memory.give_back(memory)
            raise
        self.memory.detach(memory)
        await transfer.finish([], step.reply())

    def _is_in_place(self, step: Step, transfer: Transfer) -> bool:
        """Shared memory is used where it lies, unless the bytes must match the journal's, or the task makes them."""
        return transfer.region is not None and not self._journal_of(step) and not step.draws

    def _journal_of(self, step: Step) -> Disk | None:
        disk = self.store.disk
        return disk if step.writes and disk and disk.journals(step) else None

    async def _receive(self, step: Step, transfer: Transfer, arrived: Progress | None = None) -> None:
        """Brings the payload to where the kernels will read it, and checks it."""
        if transfer.region is None:
            await transfer.receive(WatchedCursor(step.payload, arrived) if arrived else Cursor(step.payload))
        elif step.copies:
            await self._host.copy(step.copies, None if step.has_rows else arrived)  # Ids are copied out of order.
        await payload.require_finite(step, self._host)
        if step.has_rows or step.draws:
            await payload.complete(step, self._host)

    async def _await_version(self, stored: StoredObject, newer_than: int, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                while stored.version <= newer_than:
                    await stored.changed.wait()
                    stored.check_usable()
                    self.refuse_if_draining()
        except TimeoutError:
            raise DeadlineExceeded(
                f"{stored.manifest} on {self.task} is still at version {stored.version}", "NO_NEWER_VERSION"
            ) from None

    def _check_limits(self, request: Request) -> Reply:
        step = Step(request, self.store)
        if step.memory_bytes > self.limits.request_bytes:
            raise self.memory.too_large(step.memory_bytes)
        self.memory.require_room(step.memory_bytes)
        for op in step.ops:
            self.partition.admission.check_seen(op.stored, op.seen_version, op.seen_stamp)
        retries, stamp = self.partition.retries, self.partition.history.stamp
        ago_s = math.inf if retries.forgotten_s is None else time.time() - retries.forgotten_s
        return Reply(horizon=RetryHorizon(stamp=stamp, forgotten_stamp=retries.forgotten_stamp, forgotten_ago_s=ago_s))

    # Whole objects

    async def _on_whole_object(self, op: Op, timeout_s: float) -> Reply:
        if op.kind != Op.ROUND:
            return await uninterrupted(self._commit_object_change(op))
        assert self.rounds
        stored = self.store.find(op.object_id)
        self.partition.admission.check_seen(stored, op.seen_version, op.seen_stamp)
        answer = await self.rounds.handle(stored, op.round, op.revision, timeout_s)
        revisions = [stored.manifest.revision]
        return Reply(round=answer, versions=[stored.version], stamps=[stored.stamp], revisions=revisions)

    async def _commit_object_change(self, op: Op) -> Reply:
        if op.kind == Op.CREATE:
            await self._prepare_devices(op)
        await self._change_object(op)
        if self.store.disk:
            await self.store.disk.sync()  # They are rare, and the registrar goes on to rely on them.
        return Reply(versions=[op.version], stamps=[0])

    async def _prepare_devices(self, creation: Op) -> None:
        manifest = decode_manifest(creation.manifest)
        devices = self.store.devices_for(manifest, [span.shard for span in creation.writes])
        accelerators = [each.accelerator for each in devices.values() if each.accelerator]
        if not self.store.disk:
            await self.accelerators.restart_if_crashed(accelerators)
        for accelerator in accelerators:
            require_ready(accelerator, self.task, manifest)
        await self.store.rules.prepare(manifest, devices)

    async def _change_object(self, op: Op) -> None:
        """Each change is journaled by the store, once it has the memory for it."""
        if op.kind == Op.DROP:
            await self.store.drop(checked_name(op.object_id, "an object's id"))
            return
        manifest = decode_manifest(op.manifest)
        if op.kind == Op.CONFIGURE:
            await configure(self.store, manifest, op)
        else:
            await self.store.create(manifest, self.store.devices_for(manifest, [span.shard for span in op.writes]), op)


def _kind_of(request: Request) -> int:
    if not (ops := request.ops):
        raise InvalidArgument("the request has no ops", "BAD_REQUEST")
    kind = ops[0].kind
    if kind in _WHOLE_OBJECT and (len(ops) > 1 or request.payload_bytes):
        raise InvalidArgument("an op of that kind comes alone, and with no payload", "BAD_REQUEST")
    return kind
