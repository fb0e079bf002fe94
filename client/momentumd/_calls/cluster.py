"""One caller's view of a cluster: its calls and their retries, and the fan-out to tasks."""

import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

from google.protobuf.message import Message

from momentumd._calls.interrupts import release_stranded_lock
from momentumd._calls.threads import Threads, outcome_of
from momentumd._calls.updates import IN_DOUBT, SplitUpdate, Updates, account_of
from momentumd_common.backoff import Backoff
from momentumd_common.deadline import Deadline
from momentumd_common.errors import (
    NO_VERDICT,
    DataLoss,
    Error,
    FailedPrecondition,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
    reworded,
)
from momentumd_common.exchange import Exchange
from momentumd_common.frames import CHANGING
from momentumd_common.layout import Shard
from momentumd_common.names import TaskName
from momentumd_common.wire import TRANSIT_S_MAX
from momentumd_protos.v1.request_pb2 import Reply, UpdateId
from momentumd_protos.v1.worker_pb2 import Session

T = TypeVar("T")

log = logging.getLogger("momentumd")

_NOT_APPLIED = ("OVERLOADED", "OBJECT_BUSY", "RECONFIGURED", "TRY_ENDED")  # Though a later try may work.
_PATIENCE_S = 0.05  # After this long a thread costs little, and a silent task must not hold up another's retry.
_RETRY_S_LEAST = 0.05


class Transport(Protocol):
    def call(self, method: str, request: Message, deadline: Deadline) -> Any:
        """Makes one try at a Master RPC."""

    def send_ahead(self, exchange: Exchange, deadline: Deadline) -> None:
        """Sends a request and sets its `pending`, if that takes no waiting. Otherwise it sends nothing."""

    def exchange(self, exchange: Exchange, deadline: Deadline) -> Reply:
        """Makes one try at a request, or ends the try that is pending."""


def retrying(attempt: Callable[[], T], pause: Callable[[float], None], deadline: Deadline) -> T:
    backoff = Backoff(deadline)
    while True:
        try:
            return attempt()
        except Error as error:
            pause_s = backoff.pause_after(error)
        pause(pause_s)


def _in_doubt(refusal: Error) -> Error | None:
    """The error for an update that had an unanswered try, if the last one's refusal says nothing of that."""
    if isinstance(refusal, ResourceExhausted | Unauthenticated | PermissionDenied) and refusal.reason != "TOO_LARGE":
        doubt = "an earlier try had no answer, so the update may have been applied; the last was refused: "
        return Unavailable(doubt + str(refusal), "UNREACHABLE")
    return reworded(refusal, suffix=IN_DOUBT) if isinstance(refusal, NotFound | DataLoss) else None


class RemoteCluster:
    has_memory = True  # Its handles last from one call to the next, as compression needs.

    def __init__(
        self, transport: Transport, threads: Threads, updates: Updates, session: Session, trainer_id: str = ""
    ) -> None:
        self.transport = transport
        self.threads = threads
        self.updates = updates
        self.session = session
        self.trainer_id = trainer_id
        self.names: dict[str, TaskName] = {}  # What the session calls each task, by its key in manifests.
        self.attached: set[str] = set()  # The ids of the objects that it has created, or attached to with values.
        self.relayed_id: UpdateId | None = None  # An update through the Master keeps the id that its sender gave it.
        self.before_close: dict[object, Callable[[Deadline], None]] = {}  # For gradients in open rounds.
        self.prefetches: WeakSet[Any] = WeakSet()  # Each is told of the rows that this client writes.
        self.why_closed = ""

    def check_usable(self) -> None:
        if self.why_closed:
            raise FailedPrecondition(self.why_closed, "CLIENT_CLOSED")

    def finish_for_good(self, deadline: Deadline) -> None:
        """The client is closing."""
        jobs: list[Callable[[Deadline], None]] = [partial(self.updates.finish, None), *self.before_close.values()]
        for finish in jobs:
            try:
                finish(deadline)
            except Error as error:
                log.error("the client is closing, and cannot finish a step: %s", error)
        self.updates.unfinished.clear()
        self.before_close.clear()

    def warn(self, warning: Warning) -> None:
        warnings.warn(warning, stacklevel=2)

    def inform(self, message: str) -> None:
        log.warning("%s", message)

    def keep_attached(self, owner: object, renew: Callable[[Deadline], None]) -> Callable[[], None]:
        return self.threads.keep_attached(owner, renew)

    def task_name(self, key: str) -> TaskName:
        if key not in self.names:
            raise FailedPrecondition(
                f"the object has a shard on {key}, which is outside this session's cluster or device filters",
                "OUTSIDE_SESSION",
            )
        return self.names[key]

    def device_name(self, shard: Shard) -> str:
        return self.task_name(shard.task).device(shard.device_type, shard.device_index)

    def call(self, method: str, request: Any, deadline: Deadline) -> Any:
        def attempt() -> Any:
            self.check_usable()
            return self.transport.call(method, request, deadline)

        request.session.CopyFrom(self.session)
        return retrying(attempt, self.threads.pause, deadline)

    def run(self, exchanges: Sequence[Exchange], deadline: Deadline, is_judged: bool = False) -> list[Reply]:
        """Makes the exchanges at once, retrying each until it is answered.

        If they change anything they are one update. With `is_judged` the first task may refuse it for all.
        """
        if self.updates.unfinished and exchanges:
            self.updates.finish_before(exchanges, deadline)
        changes = bool(exchanges) and exchanges[0].op.kind in CHANGING
        if len(exchanges) == 1:
            sender = self.updates.number(exchanges, self.relayed_id) if changes else None
            try:
                return [self.deliver(exchanges[0], deadline)]
            except Error as error:
                if changes and exchanges[0].unanswered_s is not None and (doubt := _in_doubt(error)):
                    raise doubt from None
                raise
            finally:
                if sender:
                    self.updates.idle_senders.append(sender)
        if changes:
            return SplitUpdate(self, exchanges, is_judged).run(deadline)
        outcomes = self.deliver_all(exchanges, deadline)
        if errors := [outcome for outcome in outcomes if isinstance(outcome, Error)]:
            raise account_of(errors)
        return [outcome for outcome in outcomes if not isinstance(outcome, Error)]

    def deliver_all(self, exchanges: Sequence[Exchange], deadline: Deadline) -> list[Reply | Error]:
        """Sends to every task from this thread, and then collects. What is large, slow or retried gets a thread."""
        try:
            is_sent = len(exchanges) > 1 and self.send_ahead(exchanges, deadline)
            outcomes = self._collect(exchanges, deadline) if is_sent else {}
            if left := [each for each in exchanges if each not in outcomes]:
                jobs = [partial(self.deliver, each, deadline) for each in left]
                outcomes.update(zip(left, self.threads.together(jobs, deadline), strict=True))
        except BaseException as interruption:
            release_stranded_lock(interruption)
            for exchange in exchanges:
                exchange.abandon_pending()
            raise
        return [outcomes[each] for each in exchanges]

    def send_ahead(self, exchanges: Sequence[Exchange], deadline: Deadline) -> bool:
        """Returns whether all were sent. It stops at the first that cannot be."""
        self.check_usable()
        for exchange in exchanges:
            if exchange.pending:
                continue
            exchange.begin_try(deadline)
            self.transport.send_ahead(exchange, deadline)
            if not exchange.pending:
                exchange.unanswered_s = exchange.earlier_s
                return False
        return True

    def _collect(self, exchanges: Sequence[Exchange], deadline: Deadline) -> dict[Exchange, Reply | Error]:
        """Returns the outcomes that come soon and need no retry."""
        outcomes = {}
        patience = Deadline(min(_PATIENCE_S, deadline.remaining_s()))
        for exchange in exchanges:
            if exchange.pending.wait(patience):
                outcome = outcome_of(partial(self._try, exchange, deadline))
                if not isinstance(outcome, Unavailable) or deadline.remaining_s() <= _RETRY_S_LEAST:
                    outcomes[exchange] = outcome
        return outcomes

    def deliver(self, exchange: Exchange, deadline: Deadline) -> Reply:
        try:
            return self._try(exchange, deadline)
        except Unavailable:
            if deadline.remaining_s() <= _RETRY_S_LEAST:
                raise
        return retrying(lambda: self._try(exchange, deadline), self.threads.pause, deadline)

    def _try(self, exchange: Exchange, deadline: Deadline) -> Reply:
        while True:
            if not exchange.pending:
                self.check_usable()
                exchange.begin_try(deadline)
            try:
                exchange.reply = reply = self.transport.exchange(exchange, deadline)
            except Error as error:
                exchange.is_spent = True
                if not isinstance(error, NO_VERDICT) or error.reason in _NOT_APPLIED or not exchange.was_sent:
                    exchange.unanswered_s = exchange.earlier_s
                if error.reason != "SENDER_UNKNOWN":
                    raise
            else:
                exchange.unanswered_s = exchange.earlier_s
                return reply
            self._vouch_for(exchange, deadline)

    def _vouch_for(self, exchange: Exchange, deadline: Deadline) -> None:
        """Tells a task that has forgotten senders that no try of this update is among them, if that is so."""
        horizon = (self.deliver(exchange.as_check(), deadline)).horizon
        since_s, update = exchange.unanswered_s, exchange.update
        if update.age_s:
            since_s = (since_s or monotonic()) - update.age_s - TRANSIT_S_MAX
        if since_s is not None and monotonic() - since_s >= horizon.forgotten_ago_s:
            raise FailedPrecondition(
                "this is a retry, and the record of its first try may have been dropped, so it is not sent again; "
                "raise --max-clients",
                "RETRY_RECORD_EXPIRED",
            )
        if not deadline.remaining_s():
            raise Unavailable("the task forgets clients faster than they come; raise --max-clients", "OVERLOADED")
        update.after_stamp = horizon.stamp if since_s is None else horizon.forgotten_stamp
        if exchange.sender:
            exchange.sender.after_stamps[exchange.task] = update.after_stamp
