"""Executes requests, whichever door they came through: admit, check, apply, reply."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import Protocol

from momentumd_protos import frames
from momentumd_protos.dtypes import Array
from momentumd_protos.errors import (
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    ResourceExhausted,
    Unavailable,
)
from momentumd_protos.layout import checked_name
from momentumd_protos.layout_codec import decode_manifest
from momentumd_protos.v1.request_pb2 import Op, Request
from momentumd_server.config.limits import Limits
from momentumd_server.core.retries import RetryRecord
from momentumd_server.devices.inventory import Inventory
from momentumd_server.devices.work import Backend, Progress, Work
from momentumd_server.monitoring.counters import Counters
from momentumd_server.runtime import contents
from momentumd_server.runtime.accelerators import Accelerators
from momentumd_server.runtime.plan import CHANGING, LOAD, READ, Plan, Step
from momentumd_server.runtime.staging import Staging
from momentumd_server.runtime.store import Holding, Store, require_ready
from momentumd_server.waiting import Signal, uninterrupted

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT_S = 60.0
_CLIENT_ID_CHARS_MAX = 64
_WHOLE_OBJECT = frozenset({Op.CREATE, Op.DROP})


class Carrier(Protocol):
    """Moves one request's bytes. The views that it is given are valid only until its method returns."""

    transport: str
    region: Array | None  # If set, the payload is already there, and the reply's data go there.
    reply_bytes_max: float

    async def receive(self, parts: Sequence[memoryview]) -> None:
        """Fills `parts` with the whole payload, or raises."""

    async def send(self, parts: Sequence[memoryview]) -> None:
        """Sends some of the reply's data early."""

    async def finish(self, parts: Sequence[memoryview], versions: Sequence[int]) -> None:
        """Sends the rest of the data, then the reply."""


class Runtime:
    def __init__(self, task: str, inventory: Inventory, limits: Limits, counters: Counters) -> None:
        self.task = task
        self.limits = limits
        self.store = Store(task, inventory, limits.names)
        self.accelerators = Accelerators(self.store)
        self.staging = Staging(task, limits, inventory.host_ledger)
        self.retries = RetryRecord(limits.clients)
        self.running = 0
        self._host = inventory.host
        self._counters = counters
        self._draining = False
        self._idle = Signal()

    async def drain(self) -> None:
        """Refuses new requests, and returns when the others have finished."""
        self._draining = True
        for holding in self.store.holdings.values():
            holding.changed.wake()
        while self.running:
            await self._idle.wait()

    async def execute(self, request: Request, carrier: Carrier) -> None:
        """Ends by `carrier.finish`, or raises. It may be cancelled at any time: an update is whole or absent."""
        started_s = time.monotonic()
        counts = self._counters.transports[carrier.transport]
        self.running += 1
        try:
            self._refuse_if_draining()
            ops, timeout_s = request.ops, request.timeout_s
            timeout_s = min(timeout_s, 1e6) if timeout_s > 0 else DEFAULT_TIMEOUT_S
            if not ops:
                raise InvalidArgument("the request has no ops", "BAD_REQUEST")
            if ops[0].kind in _WHOLE_OBJECT:
                if len(ops) > 1 or request.payload_bytes:
                    raise InvalidArgument("CREATE and DROP come alone, and with no payload", "BAD_REQUEST")
                await carrier.finish([], [await uninterrupted(self._create_or_drop(ops[0]))])
            else:
                plan = Plan(request, self.store, self.limits.request_bytes)
                await self._run(request, plan, carrier, timeout_s)
                counts.received_bytes += plan.payload_bytes
                counts.sent_bytes += plan.reply_bytes
        except BaseException as error:
            counts.outcomes[error.code_name if isinstance(error, Error) else "CANCELLED"] += 1
            raise
        else:
            counts.outcomes["OK"] += 1
            counts.seconds.observe(time.monotonic() - started_s)
        finally:
            self.running -= 1
            self._idle.wake()

    def _refuse_if_draining(self) -> None:
        if self._draining:
            raise Unavailable(f"{self.task} is stopping", "STOPPING")

    async def _create_or_drop(self, op: Op) -> int:
        if op.kind == Op.DROP:
            await self.store.drop(checked_name(op.object_id, "an object's id"))
            return 0
        manifest = decode_manifest(op.manifest)
        devices = self.store.devices_for(manifest, [span.shard for span in op.writes])
        await self.accelerators.restart_if_crashed(each.accelerator for each in devices.values() if each.accelerator)
        return (await self.store.create(manifest, devices)).version

    async def _run(self, request: Request, plan: Plan, carrier: Carrier, timeout_s: float) -> None:
        if plan.reply_bytes > carrier.reply_bytes_max:
            raise ResourceExhausted(f"a reply of {plan.reply_bytes} bytes needs ExecuteStream", "TOO_LARGE")
        for step in plan.steps:
            if step.kind == READ and step.op.HasField("newer_than"):
                await self._await_version(step, timeout_s)
        if carrier.region is not None and not plan.draws:
            plan.bind_shared(carrier.region)
            await contents.prepare(plan, self._host)
            await carrier.finish([], await self._apply(request, plan, timeout_s, None))
            return
        memory = await self.staging.take(plan.staging_bytes, timeout_s)
        try:
            await carrier.receive(frames.byte_views(plan.bind_staged(memory)))
            await contents.prepare(plan, self._host)
            reply = _ReplyData(carrier, plan) if plan.reply_bytes else None
            versions = await self._apply(request, plan, timeout_s, reply)
            await carrier.finish(reply.rest() if reply else [], versions)
        finally:
            self.staging.give_back(memory)

    async def _await_version(self, step: Step, timeout_s: float) -> None:
        holding = step.holding
        try:
            async with asyncio.timeout(timeout_s):
                while holding.version <= step.op.newer_than:
                    await holding.changed.wait()
                    holding.check_usable()
                    self._refuse_if_draining()
        except TimeoutError:
            raise DeadlineExceeded(
                f"{holding.manifest} on {self.task} is still at version {holding.version}", "NO_NEWER_VERSION"
            ) from None

    async def _apply(self, request: Request, plan: Plan, timeout_s: float, reply: "_ReplyData | None") -> list[int]:
        for at, holding in enumerate(plan.holdings):
            if not holding.lock.try_take():
                await self._wait_for_lock(holding, plan.holdings[:at], timeout_s)
        try:
            repeat = self._is_repeat(request, plan)
            work = contents.work_for(plan, repeat)
            if self._host.run_if_quick(work):
                versions = self._commit(request, plan, repeat)
                _unlock(plan.holdings)
                return versions
        except BaseException:
            _unlock(plan.holdings)
            raise

        async def run_and_unlock() -> list[int]:
            try:
                await _run_on_backends(work, reply.advance if reply else None)
                return self._commit(request, plan, repeat)
            finally:
                _unlock(plan.holdings)

        # A task of its own, so that neither a slow reader nor a cancellation holds the locks or stops it half-way.
        running = asyncio.ensure_future(run_and_unlock())
        try:
            if reply:
                await reply.send_while(running)
        finally:
            versions = await uninterrupted(running)
        return versions

    async def _wait_for_lock(self, holding: Holding, held: Sequence[Holding], timeout_s: float) -> None:
        try:
            await holding.lock.take(1, timeout_s)
        except BaseException as error:
            _unlock(held)
            if isinstance(error, TimeoutError):
                raise DeadlineExceeded(
                    f"{holding.manifest} on {self.task} stayed busy with other work", "OBJECT_BUSY"
                ) from None
            raise

    def _is_repeat(self, request: Request, plan: Plan) -> bool:
        """The last checks, under the locks. A repeat has waited there for any earlier try that was still running."""
        for holding in plan.holdings:
            if holding.trouble:
                holding.check_usable()
        if plan.changes and (client := (update := request.update).client):
            if len(client) > _CLIENT_ID_CHARS_MAX:
                raise InvalidArgument(f"a client's id may have {_CLIENT_ID_CHARS_MAX} characters", "BAD_REQUEST")
            if self.retries.is_applied(client, update.number, update.oldest_unfinished, update.age_s, time.time()):
                self._counters.repeats += 1
                return True
        for step in plan.steps:
            if step.kind == LOAD and step.holding.version:
                raise FailedPrecondition(f"{step.holding.manifest} is past its initial values", "ALREADY_UPDATED")
            if step.kind != READ:
                for accelerator in step.holding.accelerators:
                    require_ready(accelerator, self.task, step.holding.manifest)
        return False

    def _commit(self, request: Request, plan: Plan, repeat: bool) -> list[int]:
        versions = []
        for step in plan.steps:
            raises_version = step.kind in CHANGING and not repeat
            if raises_version:
                self._counters.updates[step.holding.manifest.spec.kind] += 1
            for holding in (step.holding, step.accum) if step.accum else (step.holding,):
                if raises_version:
                    holding.version += 1
                    holding.changed.wake()
                versions.append(holding.version)
        if plan.changes and not repeat and (client := (update := request.update).client):
            self.retries.note(client, update.number, update.oldest_unfinished, time.time())
        return versions


def _unlock(holdings: Sequence[Holding]) -> None:
    for holding in holdings:
        holding.lock.give_back()


async def _run_on_backends(work: Sequence[Work], progress: Progress | None) -> None:
    by_backend: dict[Backend, list[Work]] = {}
    for each in work:
        by_backend.setdefault(each.block.backend, []).append(each)
    if len(by_backend) > 1:
        progress = None
    calls = (backend.run(its_work, progress) for backend, its_work in by_backend.items())
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if outcome is not None:
            raise outcome


class _ReplyData:
    """Sends the start of a large reply while the rest is being computed."""

    def __init__(self, carrier: Carrier, plan: Plan) -> None:
        self._carrier = carrier
        self._cursor = frames.Cursor(frames.byte_views(plan.reply_arrays()))
        self._unready_bytes = self._total_bytes = plan.reply_bytes
        self._moved = Signal()

    def advance(self, ready_bytes: int) -> None:
        self._unready_bytes = self._total_bytes - ready_bytes
        self._moved.wake()

    async def send_while(self, running: "asyncio.Future[list[int]]") -> None:
        running.add_done_callback(lambda _: self._moved.wake())
        while not running.done():
            if self._unready_bytes and (size_bytes := self._cursor.remaining - self._unready_bytes) > 0:
                await self._carrier.send(next(self._cursor.chunks(size_bytes)))
            else:
                await self._moved.wait()

    def rest(self) -> list[memoryview]:
        return [view for chunk in self._cursor.chunks(self._total_bytes) for view in chunk]
