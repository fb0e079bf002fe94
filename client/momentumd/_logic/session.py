"""One caller's view of a cluster: retries, fan-out, and the numbers that make a retried update safe."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import Any, TypeVar

from momentumd._logic.deadline import Deadline
from momentumd._logic.fabric import Exchange, Fabric, Job
from momentumd_protos.errors import DeadlineExceeded, Error, FailedPrecondition, Unavailable
from momentumd_protos.frames import CHANGING
from momentumd_protos.layout import Shard
from momentumd_protos.names import TaskName
from momentumd_protos.v1 import worker_pb2
from momentumd_protos.v1.request_pb2 import Reply, UpdateId

T = TypeVar("T")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.005, 0.5
_HURRIED_S = 1.0  # If a try had less time than this, its silence says less than the failure before it.


def pauses() -> Iterator[float]:
    pause_s = _FIRST_PAUSE_S
    while True:
        yield pause_s
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


async def retrying(attempt: Callable[[], Job[T]], pause: Callable[[float], Job[None]], deadline: Deadline) -> T:
    """Repeats `attempt` while it is Unavailable, and raises its last error when time runs out."""
    pauses_s, cause = pauses(), None
    while True:
        is_hurried = deadline.remaining_s() < _HURRIED_S
        try:
            return await attempt()
        except DeadlineExceeded as error:
            if cause and is_hurried and error.reason == "NO_ANSWER":
                raise Unavailable(*cause) from None
            raise
        except Unavailable as error:
            cause, spare_s = (str(error), error.reason), deadline.remaining_s() - 0.05
            if spare_s <= 0:
                raise
        await pause(min(next(pauses_s), spare_s))


class UpdateNumbers:
    """Numbers each task's updates apart, so that one that is stuck on one task holds no record on the others."""

    def __init__(self) -> None:
        self._client = os.urandom(12).hex()
        self._lock = threading.Lock()
        self._last: dict[str, int] = {}
        self._unfinished: dict[str, dict[int, None]] = defaultdict(dict)  # In rising order.

    def start(self, task: str, update: UpdateId) -> int:
        with self._lock:
            number = self._last[task] = self._last.get(task, 0) + 1
            unfinished = self._unfinished[task]
            unfinished[number] = None
            update.oldest_unfinished = next(iter(unfinished))
        if not update.number:  # A message that is used again keeps every string that it was ever given.
            update.client = self._client
        update.number = number
        return number

    def finish(self, task: str, number: int) -> None:
        with self._lock:
            del self._unfinished[task][number]


class Session:
    def __init__(
        self,
        fabric: Fabric,
        message: worker_pb2.Session,
        names: dict[str, TaskName],
        numbers: UpdateNumbers,
        trainer_id: str = "",
    ) -> None:
        self.fabric = fabric
        self.message = message
        self.names = names  # What this session calls each task, by its key in manifests.
        self.trainer_id = trainer_id
        self._numbers = numbers

    def task_name(self, key: str) -> TaskName:
        if key not in self.names:
            raise FailedPrecondition(
                f"the object has a shard on {key}, which is outside this session's cluster or device filters",
                "OUTSIDE_SESSION",
            )
        return self.names[key]

    def device_name(self, shard: Shard) -> str:
        return self.task_name(shard.task).device(shard.device_type, shard.device_index)

    async def call(self, method: str, request: Any, deadline: Deadline) -> Any:
        request.session.CopyFrom(self.message)
        return await retrying(lambda: self.fabric.call(method, request, deadline), self.fabric.pause, deadline)

    async def run(self, exchanges: Sequence[Exchange], deadline: Deadline) -> list[Reply]:
        """Makes the exchanges at once, retrying each until it is answered."""
        if len(exchanges) == 1:
            return [await self._deliver(exchanges[0], deadline)]
        outcomes = await self.fabric.together([self._deliver(each, deadline) for each in exchanges], deadline)
        replies = [outcome for outcome in outcomes if not isinstance(outcome, Error)]
        if len(replies) < len(outcomes):
            raise self._account_of(exchanges, outcomes)
        return replies

    async def _deliver(self, exchange: Exchange, deadline: Deadline) -> Reply:
        request, update, number = exchange.request, exchange.update, 0
        if exchange.op.kind in CHANGING and not exchange.is_relayed:
            number = self._numbers.start(exchange.task, update)
        started_s = monotonic()
        try:
            request.timeout_s = deadline.for_peer_s()
            try:
                return await self.fabric.exchange(exchange, deadline)
            except Unavailable:
                if deadline.remaining_s() <= 0.05:
                    raise
            started_s -= update.age_s

            async def again() -> Reply:
                request.timeout_s = deadline.for_peer_s()
                update.age_s = monotonic() - started_s
                return await self.fabric.exchange(exchange, deadline)

            return await retrying(again, self.fabric.pause, deadline)
        finally:
            if number:
                self._numbers.finish(exchange.task, number)

    def _account_of(self, exchanges: Sequence[Exchange], outcomes: Sequence[Reply | Error]) -> Error:
        """One error for a fan-out that failed in part, which says where the update stands."""
        errors = [outcome for outcome in outcomes if isinstance(outcome, Error)]
        unsure = (Unavailable, DeadlineExceeded)
        first = min(errors, key=lambda error: isinstance(error, unsure))
        message = "; ".join(list(dict.fromkeys(map(str, [first, *errors])))[:8])
        reason = first.reason
        if exchanges[0].op.kind in CHANGING:
            if reason == "WRONG_MODE" and any(getattr(each, "reason", "") != reason for each in outcomes):
                reason = "PARTLY_APPLIED"  # It must not be sent again in the other mode.
            tasks: dict[str, list[str]] = {}
            for exchange, outcome in zip(exchanges, outcomes, strict=True):
                if isinstance(outcome, Error):
                    verdict = "may or may not be applied" if isinstance(outcome, unsure) else "was not applied"
                else:
                    verdict = "was applied"
                tasks.setdefault(verdict, []).append(str(self.task_name(exchange.task)))
            verdicts = (f"{verdict} on {', '.join(names)}" for verdict, names in sorted(tasks.items(), reverse=True))
            message += f". The update {' and '.join(verdicts)}"
        return type(first)(message, reason)
