"""A task's objects with their retry record, and the one sequence that changes them: admit, journal, apply.

`admit` may refuse, and `apply` may not. Recovery calls `apply` alone.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeAlias

from momentumd_common.errors import DeadlineExceeded, FailedPrecondition
from momentumd_common.frames import CHANGING
from momentumd_protos.v1.request_pb2 import HeldReport, Reply, Request, UpdateId
from momentumd_server.concurrency import start, uninterrupted
from momentumd_server.devices.work import Progress
from momentumd_server.metrics.counters import Counters
from momentumd_server.runtime.admission import Admission
from momentumd_server.runtime.disk import Preserver
from momentumd_server.runtime.holds import Holds
from momentumd_server.runtime.ops import LOAD, READ, UPDATE, CheckedOp
from momentumd_server.runtime.retries import RetryRecord
from momentumd_server.runtime.samples import sample
from momentumd_server.runtime.stamps import History
from momentumd_server.runtime.step import Step
from momentumd_server.runtime.store import Store, StoredObject
from momentumd_server.runtime.transfer import ReplyData

Tell: TypeAlias = Callable[[Reply], None]


class Partition:
    def __init__(self, store: Store, clients_max: int, counters: Counters) -> None:
        self._store = store
        self._counters = counters
        self.retries = RetryRecord(clients_max)
        self.history = History()
        self.holds = Holds()
        self.admission = Admission(store.task, self.history, self.retries, counters)

    async def commit(
        self, request: Request, step: Step, timeout_s: float, data: ReplyData | None, tell: Tell | None
    ) -> Reply:
        """Once the step has its locks it runs to the end, whether its reader is slow or its caller is cancelled.

        `tell` may be given the reply before the kernels run, if nobody could notice that they have not.
        """
        while True:
            for at, stored in enumerate(step.objects):
                if not stored.lock.try_take():
                    await self._wait_for_lock(stored, step.objects[:at], timeout_s)
            if not (self.holds.active and step.changes and self.holds.blocks(request.update, step)):
                break
            _unlock(step.objects)
            await self.holds.wait_to_pass(request.update, step, timeout_s)
        outcome = start(self._commit_and_unlock(request, step, data.advance if data else None, tell))
        if not isinstance(outcome, asyncio.Future):
            return outcome
        try:
            if data:
                await data.send_while(outcome)
        finally:
            try:
                reply: Reply = await uninterrupted(outcome)
            finally:
                del outcome  # As in `uninterrupted`.
        return reply

    async def _commit_and_unlock(
        self, request: Request, step: Step, progress: Progress | None, tell: Tell | None
    ) -> Reply:
        try:
            if self.admission.admit(request.update, step):
                now_s = time.time()
                if step.writes and (step.tables or (step.is_kept and self._store.disk)):
                    await self._journal(request, step, now_s)
                if reply := await self.apply(request, step, now_s, progress, tell):
                    return reply
            else:
                await step.work.run_reads_only(None if step.tables else progress)
                if step.tables:
                    await step.tables.read()
            return step.reply()
        finally:
            if step.tables:
                step.tables.settle()
            _unlock(step.objects)

    async def _journal(self, request: Request, step: Step, now_s: float) -> None:
        """Writes by keys are planned first, which is the last that may refuse them."""
        self.holds.passing.append(step)
        try:
            if step.tables:
                await step.tables.plan()
            if step.is_kept and self._store.disk:
                await self._store.disk.record_step(request, step, now_s)
        finally:
            self.holds.passing.remove(step)
            if self.holds.active:
                self.holds.changed.wake()

    async def apply(
        self, request: Request, step: Step, time_s: float, progress: Progress | None = None, tell: Tell | None = None
    ) -> Reply | None:
        """It suspends only after the step is in the accounts, so a cut has all of those and the record, or none.

        Gives the reply, if it has told it.
        """
        preservers = self._preservers(step) if step.writes else ()
        step.work.begin()
        if step.writes:
            self._account_for(request.update, step, time_s)
        for op, preserve in preservers:
            await preserve(() if op.is_keyed else op.writes)
        if step.kind == UPDATE and time_s >= step.ops[0].stored.next_sample_s and not step.closes_round:
            await sample(step.ops[0], time_s, self._counters)
        if step.tables:
            await step.tables.write(preservers, self._counters)
            await step.work.run(None)
            await step.tables.read()
            return None
        reply = None
        if tell and step.work.is_quick():
            tell(reply := step.reply())
        await step.work.run(progress)
        return reply

    async def read_cut(self, step: Step, timeout_s: float) -> Reply:
        (op,), (stored,) = step.ops, step.objects
        lists_changes = op.message.HasField("changes")
        await self._wait_for_lock(stored, (), timeout_s)
        try:
            stored.check_usable()
            values = next((each for each in stored.frozen if each.cut == step.cut), None)
            if not op.reads and not lists_changes:
                stored.thaw(step.cut)
            elif values:
                await uninterrupted(values.read(op.reads))
            else:
                raise FailedPrecondition(f"{self._store.task} has restarted, or given up the cut", "CUT_LOST")
            reply = step.reply()
        finally:
            stored.lock.give_back()
        if values and lists_changes:
            reply.changes.CopyFrom(await values.list_changes(op.message.changes))
        return reply

    async def read_held(
        self, step: Step, read: Callable[[CheckedOp], Coroutine[Any, Any, HeldReport]], timeout_s: float
    ) -> Reply:
        (op,), (stored,) = step.ops, step.objects
        await self._wait_for_lock(stored, (), timeout_s)
        try:
            stored.check_usable()
            report = await uninterrupted(read(op))
            reply = step.reply()
        finally:
            stored.lock.give_back()
        reply.held.CopyFrom(report)
        return reply

    def _preservers(self, step: Step) -> list[tuple[CheckedOp, Preserver]]:
        """Gives what sets old values aside for the snapshot and the exports that must not see this step."""
        preservers = []
        for op in step.ops:
            for stored in op.objects if op.kind != READ else ():
                if self._store.disk and (preserver := self._store.disk.preserver(stored)):
                    preservers.append((op, preserver))
                for values in stored.frozen:
                    preservers.append((op, values.preserver()))
        return preservers

    def _account_for(self, update: UpdateId, step: Step, time_s: float) -> None:
        # What is never kept takes no stamp, since a replay would not. Nor does a round, which cannot be lost.
        if step.changes and step.is_kept and not step.closes_round:
            self.history.stamp += 1
            if update.client:
                self.retries.note(update, step.spread, self.history.stamp, time_s)
        for op in step.ops:
            if op.kind == LOAD:
                op.stored.note_unsaved()
            if op.kind not in CHANGING:
                continue
            self._counters.updates[op.stored.manifest.spec.kind] += 1
            if op.kind == UPDATE and op.seen_version:
                self._counters.staleness.observe(op.stored.version - op.seen_version)
            if op.closes_round:
                op.stored.note_round(op.message, op.writes)
            else:
                for stored in op.objects:
                    stored.note_update(self.history.stamp, () if op.is_keyed else op.writes)

    async def _wait_for_lock(self, stored: StoredObject, held: Sequence[StoredObject], timeout_s: float) -> None:
        started_s = time.monotonic()
        try:
            await stored.lock.take(1, timeout_s)
        except BaseException as error:
            _unlock(held)
            if isinstance(error, TimeoutError):
                message = f"{stored.manifest} on {self._store.task} stayed busy with other work"
                raise DeadlineExceeded(message, "OBJECT_BUSY") from None
            raise
        finally:
            self._counters.lock_waits.observe(time.monotonic() - started_s)


def _unlock(objects: Sequence[StoredObject]) -> None:
    for stored in objects:
        stored.lock.give_back()
