"""Runs a group's rounds, on the task that has its first shard.

Every task prepares its mean, on the disk if it has one. The round is closed at the moment that this task applies
its own; from then on, and after any restart, it brings the others to its version before it does anything else.
"""

import asyncio
import contextvars
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeAlias

from momentumd_protos.errors import DeadlineExceeded, Error, FailedPrecondition, InvalidArgument
from momentumd_protos.layout import checked_name
from momentumd_protos.rounds import Rounds
from momentumd_protos.rules import checked_rate, clip_scale
from momentumd_protos.v1.config_pb2 import ClusterDef
from momentumd_protos.v1.request_pb2 import Reply
from momentumd_protos.v1.rounds_pb2 import Contribution, Rate, RoundOp, RoundReply, RoundState
from momentumd_server.core.rounds import Entry, Round, Verdict
from momentumd_server.monitoring.counters import Counters
from momentumd_server.rounds.part import TURNS_MAX, Part
from momentumd_server.runtime.runtime import Runtime
from momentumd_server.runtime.store import Holding
from momentumd_server.waiting import uninterrupted

log = logging.getLogger(__name__)

# Sends a move to every task of the group, this one included, finding them by a session's ClusterDef.
TellAll: TypeAlias = Callable[[RoundOp, ClusterDef], Awaitable[list[Reply]]]

_RETRY_S = 0.2
_RETRY_S_MAX = 3.0
_LOOK_S = 5.0  # How long a look waits for a round that is closing.


class Decider:
    def __init__(self, holding: Holding, part: Part, tell_all: TellAll, runtime: Runtime, counters: Counters) -> None:
        self._holding = holding
        self._part = part
        self._tell_all = tell_all
        self._runtime = runtime
        self._counters = counters
        self._round = Round(holding.version)
        self._attempt = secrets.token_hex(8)
        self._cluster_def = ClusterDef()
        self._lock = asyncio.Lock()  # Held while the tasks' means or versions are being changed.
        self._aligned = False  # Every task is known to be at the open round's base.
        self._held_until_s = 0.0
        self._trouble = ""
        self._was_short = False
        # It outlives the call that started it, and must not act with that caller's rights.
        self.driver = asyncio.create_task(self._drive(), context=contextvars.Context())

    def state(self) -> RoundState:
        rounds = self._holding.manifest.spec.rounds
        return RoundState(
            version=self._round.base,
            arrived=list(self._round.arrived),
            missing=self._round.missing,
            size=rounds.size if rounds else 0,
            open_s=self._round.open_s(time.monotonic()),
            trouble=self._trouble,
        )

    async def handle(self, op: RoundOp, timeout_s: float) -> RoundReply:
        if op.cluster_def.job:
            self._cluster_def = op.cluster_def
        until_s = time.monotonic() + timeout_s
        if op.action == RoundOp.LOOK:
            await self._wait(
                lambda: bool(self._trouble) or (self._aligned and not self._is_due()),
                min(until_s, time.monotonic() + _LOOK_S),
            )
            return RoundReply(state=self.state())
        if op.action in (RoundOp.HOLD, RoundOp.RELEASE):
            return await self._hold(until_s if op.action == RoundOp.HOLD else 0)
        entry = _entry_of(op.contribution, self._holding)
        if op.action == RoundOp.AWAIT:
            settled = await self._wait(
                lambda: self._aligned and self._round.standing(entry) is not Verdict.COUNTED, until_s
            )
            verdict = self._round.standing(entry) if settled else Verdict.WAIT
        else:
            verdict = await self._admit(entry, op, until_s)
        reply = RoundReply(verdict=verdict.name, lease_s=self._runtime.limits.lease_s)
        if verdict is Verdict.LATE or (verdict is Verdict.UNKNOWN and op.action != RoundOp.AWAIT):
            reply.times_late, is_new = self._round.note_late(entry)
            self._counters.late_gradients += is_new
        if verdict in (Verdict.WAIT, Verdict.LATE, Verdict.UNKNOWN):
            reply.state.CopyFrom(self.state())
        return reply

    async def _admit(self, entry: Entry, op: RoundOp, until_s: float) -> Verdict:
        def can_say() -> bool:
            return self._aligned and (self._round.standing(entry) is not Verdict.VOID or not self._is_due())

        while await self._wait(can_say, until_s):
            if (verdict := self._round.standing(entry)) is not Verdict.VOID:
                return verdict
            if op.action == RoundOp.COUNT:
                verdict = await uninterrupted(self._count(entry, op.contribution))
            else:
                now_s = time.monotonic()
                verdict = self._round.enter(entry, self._turns(), now_s + self._runtime.limits.lease_s, now_s)
            if verdict is not Verdict.WAIT or time.monotonic() >= until_s:
                return verdict
            await self._pause(min(until_s, time.monotonic() + _RETRY_S))
        return Verdict.WAIT

    def _turns(self) -> int:
        manifest = self._holding.manifest
        largest_bytes = max(
            sum(
                manifest.shards[i].size * manifest.spec.buckets[manifest.shards[i].bucket].dtype.itemsize
                for i in shards
            )
            for shards in manifest.shards_by_task.values()
        )
        return min(max(self._runtime.limits.in_flight_bytes // (2 * largest_bytes + 1), 1), TURNS_MAX)

    async def _count(self, entry: Entry, contribution: Contribution) -> Verdict:
        async with self._lock:
            if not self._aligned or self._is_due() or self._round.standing(entry) is not Verdict.VOID:
                return Verdict.WAIT
            try:
                self._round.check_fits(entry)
                move = self._move(RoundOp.FOLD, contribution)
                move.share = self._round.share_of(entry)
                try:
                    await self._tell_all(move, self._cluster_def)
                except Error as error:
                    self._void(error)  # Some means may have it, and others not.
                    if error.reason == "ROUND_LOST" or error.code_name in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
                        return Verdict.VOID
                    raise
                self._round.count(entry, time.monotonic())
                return Verdict.COUNTED
            finally:
                self._round.end_turn(entry)
                self._holding.changed.wake()

    async def _hold(self, until_s: float) -> RoundReply:
        self._held_until_s = until_s
        self._holding.changed.wake()
        if until_s and not await self._wait(lambda: self._aligned and not self._lock.locked(), until_s):
            raise DeadlineExceeded(f"a round of {self._holding.manifest} is stuck: {self._trouble}", "ROUND_STUCK")
        return RoundReply()

    async def _drive(self) -> None:
        pause_s = _RETRY_S / 2
        while not self._holding.trouble and (rounds := self._holding.manifest.spec.rounds):
            closes_at_s = max(self._round.closes_at_s(rounds), self._held_until_s)
            if self._aligned and time.monotonic() < closes_at_s:
                await self._pause(closes_at_s)
                continue
            try:
                async with self._lock:
                    if self._aligned and self._is_due():
                        await self._close()
                    await self._align()
                self._trouble, pause_s = "", _RETRY_S / 2
                self._holding.changed.wake()
            except Error as error:
                if str(error) != self._trouble:
                    manifest = self._holding.manifest
                    log.warning("the rounds of %s are held up: %s", manifest, error, extra={"event": "round_held_up"})
                self._trouble = str(error)
                self._holding.changed.wake()
                await asyncio.sleep(pause_s := min(2 * pause_s, _RETRY_S_MAX))

    async def _close(self) -> None:
        first, waited_s = next(iter(self._round.arrived.values())), self._round.open_s(time.monotonic())
        terms = Contribution(base=first.base, rates=[Rate(bucket=bucket, lr=lr) for bucket, lr in first.rates])
        spec = self._holding.manifest.spec
        try:
            if spec.clips:
                parts = await self._tell_all(self._move(RoundOp.MEASURE, terms), self._cluster_def)
                for rate in terms.rates:
                    rate.scale = clip_scale(
                        spec.buckets[rate.bucket].rule, sum(each.round.squared_norm for each in parts)
                    )
            move = self._move(RoundOp.PREPARE, terms)
            move.tickets.extend(entry.ticket for entry in self._round.arrived.values())
            await self._tell_all(move, self._cluster_def)
        except FailedPrecondition as error:
            if error.reason != "ROUND_LOST":
                raise
            self._void(error)
            return
        self._aligned = False
        async with self._part.lock:
            await self._part.commit(first.base + 1)
        self._counters.closed_rounds += 1
        self._note_stragglers(waited_s)

    def _note_stragglers(self, waited_s: float) -> None:
        rounds, arrived = self._holding.manifest.spec.rounds, len(self._round.arrived)
        self._counters.round_seconds.observe(waited_s)
        is_short = rounds is not None and arrived < rounds.size
        self._counters.short_rounds += is_short
        if is_short and not self._was_short:  # Once for a run of them: rounds may close many times a second.
            log.warning(
                "round %d of %s closed with only %d trainers, without %s",
                self._round.base + 1,
                self._holding.manifest,
                arrived,
                ", ".join(self._round.missing[:20]) or "some that it has never seen",
                extra={"event": "round_short"},
            )
        elif self._was_short and not is_short:
            log.info("the rounds of %s are full again", self._holding.manifest, extra={"event": "round_full"})
        self._was_short = is_short

    async def _align(self) -> None:
        while not self._aligned:
            version = self._holding.version
            replies = await self._tell_all(RoundOp(action=RoundOp.COMMIT, version=version), self._cluster_def)
            async with self._part.lock:
                if (newest := max(reply.versions[0] for reply in replies)) > version:
                    await self._part.commit(newest)
                    continue
                prepared = await self._part.prepared()
            if prepared and (closing := prepared[0].ops[0]).version <= version:
                self._round.remember(closing.version - 1, closing.round.tickets)
            if version != self._round.base:
                self._round.advance(version)
                self._attempt = secrets.token_hex(8)
            self._aligned = True

    def _void(self, cause: Error) -> None:
        if self._round.arrived:
            number, manifest = self._round.base + 1, self._holding.manifest
            log.warning("round %d of %s starts again: %s", number, manifest, cause, extra={"event": "round_voided"})
            self._counters.voided_rounds += 1
        self._round.void()
        self._attempt = secrets.token_hex(8)

    def _move(self, action: RoundOp.Action, contribution: Contribution) -> RoundOp:
        return RoundOp(action=action, contribution=contribution, attempt=self._attempt, folded=len(self._round.arrived))

    def _is_due(self) -> bool:
        return time.monotonic() >= self._round.closes_at_s(rounds_of(self._holding))

    async def _wait(self, condition: Callable[[], bool], until_s: float) -> bool:
        while True:
            self._runtime.refuse_if_draining()
            rounds_of(self._holding)
            if (met := condition()) or time.monotonic() >= until_s:
                return met
            await self._pause(until_s)

    async def _pause(self, until_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(min(max(until_s - time.monotonic(), 1e-3), 3600)):
                await self._holding.changed.wait()


def rounds_of(holding: Holding) -> Rounds:
    holding.check_usable()
    if not holding.manifest.spec.rounds:
        raise FailedPrecondition(f"{holding.manifest} does not take gradients in rounds", "WRONG_MODE")
    return holding.manifest.spec.rounds


def _entry_of(contribution: Contribution, holding: Holding) -> Entry:
    if not 0 < contribution.weight < math.inf or len(contribution.names) > 64:
        raise InvalidArgument(f"a weight must be finite and above zero, not {contribution.weight}", "BAD_WEIGHT")
    given = {rate.bucket: checked_rate(rate.lr, "lr") for rate in contribution.rates if rate.HasField("lr")}
    buckets = enumerate(holding.manifest.spec.buckets)
    rates = tuple(
        (index, given.get(index, bucket.rule.lr)) for index, bucket in buckets if bucket.rule and bucket.rule.slots
    )
    trainer, ticket = checked_name(contribution.trainer, "trainer_id"), checked_name(contribution.ticket, "a ticket")
    return Entry(trainer, ticket, contribution.base, contribution.weight, rates, contribution.names)
