"""What variables, groups and tables have in common: finding or creating them, and the versions seen."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias, TypeVar

from momentumd._logic.deadline import Deadline
from momentumd._logic.fabric import Exchange, Job
from momentumd._logic.session import Session
from momentumd_protos.errors import DataLoss, DeadlineExceeded, Error, FailedPrecondition, InvalidArgument, NotFound
from momentumd_protos.layout import Kind, Manifest, ObjectSpec, checked_name
from momentumd_protos.layout_codec import decode_manifest, encode_manifest, encode_spec
from momentumd_protos.v1.master_pb2 import DeleteRequest, OpenRequest, SettleRequest
from momentumd_protos.v1.request_pb2 import Op, Reply, UpdateId
from momentumd_protos.v1.worker_pb2 import Claim, NameState

T = TypeVar("T")

_LOAD_BYTES = 32 << 20  # Nobody sees an object until it is whole, so it can go up in pieces of a bounded size.
_BUSY_PAUSE_S = 0.02
_BRIEF_S = 2.0

# Adds initial values to a LOAD op: (manifest, exchange, op, shard, start, stop), in elements of that shard.
Loader: TypeAlias = Callable[[Manifest, Exchange, Op, int, int, int], None]


class Handle:
    def __init__(self, session: Session, manifest: Manifest) -> None:
        self.session = session
        self.successor: Manifest | None = None  # What a restore has put in the object's place.
        self.bind(manifest)

    def bind(self, manifest: Manifest) -> None:
        self.devices = [self.session.device_name(shard) for shard in manifest.shards]
        # The newest stamp and version from each task. They never fall.
        self.seen = dict.fromkeys(manifest.shards_by_task, (0, 0))
        self.manifest = manifest

    def new_op(self, task: str, kind: Op.Kind, update: UpdateId | None = None) -> tuple[Exchange, Op]:
        exchange = Exchange(task)
        exchange.relay(update)
        return exchange, self.add_op(exchange, kind)

    def add_op(self, exchange: Exchange, kind: Op.Kind) -> Op:
        stamp, version = self.seen[exchange.task]
        return exchange.add_op(kind=kind, object_id=self.manifest.id, seen_version=version, seen_stamp=stamp)

    async def run(self, exchanges: Sequence[Exchange], deadline: Deadline) -> list[Reply]:
        try:
            replies = await self.session.run(exchanges, deadline)
        except (NotFound, DataLoss) as error:
            await self.explain(error, exchanges[0].op.object_id, deadline)
            raise
        for exchange, reply in zip(exchanges, replies, strict=True):
            if not self.absorb(exchange, reply, 0):
                await self.reconcile(deadline)
        return replies

    def absorb(self, exchange: Exchange, reply: Reply, op: int) -> bool:
        """Notes what a task answered to an op. False if it and this handle have different revisions of the rules."""
        manifest, seen = self.manifest, self.seen
        if self.successor and exchange.request.ops[op].object_id != manifest.id:  # Another thread has moved on.
            return True
        if (newest := (reply.stamps[op], reply.versions[op])) > seen[exchange.task]:
            seen[exchange.task] = newest
        return (reply.revisions[op] if reply.revisions else 0) == manifest.revision

    async def explain(self, error: Error, object_id: str, deadline: Deadline) -> None:
        """Raises a better error, if the object has gone because a backup took its place."""
        if error.reason in ("DELETED", "STATE_LOST"):
            await self._look_for_restore(object_id, deadline)

    async def refresh(self, deadline: Deadline) -> None:
        """Takes the object's present rules from the registrar."""
        found = decode_manifest(
            (await settled_state(self.session, OpenRequest(name=self.manifest.name), deadline)).manifest
        )
        if found.id != self.manifest.id:
            await self._look_for_restore(self.manifest.id, deadline)
            raise NotFound(f"{self.manifest} has been deleted", "DELETED")
        self.manifest = found

    async def reconcile(self, deadline: Deadline) -> None:
        """The call that noticed the difference has succeeded, so this must neither fail it nor hold it up."""
        with suppress(Error):
            brief = Deadline(min(deadline.timeout_s, _BRIEF_S))
            await self.refresh(brief)
            await self.tell_tasks(self.manifest, brief)

    async def tell_tasks(self, manifest: Manifest, deadline: Deadline, check_only: bool = False) -> None:
        message, exchanges = encode_manifest(manifest), [Exchange(task) for task in manifest.shards_by_task]
        for exchange in exchanges:
            exchange.add_op(kind=Op.CONFIGURE, object_id=manifest.id, manifest=message, check_only=check_only)
        await self.session.run(exchanges, deadline)

    async def follow_restore(self, deadline: Deadline) -> bool:
        """Moves on to a restored object, if there is one, with no read."""
        try:
            await self._look_for_restore(self.manifest.id, deadline)
        except FailedPrecondition:
            assert self.successor
            self.bind(self.successor)
            return True
        return False

    async def _look_for_restore(self, object_id: str, deadline: Deadline) -> None:
        try:
            state = await settled_state(self.session, OpenRequest(name=self.manifest.name), deadline)
        except Error:
            return
        found = decode_manifest(state.manifest)
        if found.restored and found.id != object_id and found.spec.has_tensors_of(self.manifest.spec):
            self.successor = found
            raise FailedPrecondition(
                f"{found} has been restored from a backup, so this update was refused; read its values first",
                "RESTORED",
            )


async def reading(handles: Sequence[Handle], read: Callable[[], Job[T]]) -> T:
    """Runs a read. It is what moves a handle on to a restored object, so that it can update again."""
    while True:
        try:
            return await read()
        except FailedPrecondition as error:
            if error.reason != "RESTORED":
                raise
            for handle in handles:
                if handle.successor and handle.successor.id != handle.manifest.id:
                    handle.bind(handle.successor)


async def open_object(
    session: Session,
    kind: Kind,
    name: str,
    deadline: Deadline,
    spec: ObjectSpec | None = None,
    device: str = "",
    loader: Loader | None = None,
) -> Manifest:
    """Finds `name`, or creates it from `spec` if that is given. Of several creators, one uploads."""
    request = OpenRequest(name=checked_name(name), device=device, id=os.urandom(12).hex())
    if spec:
        request.spec.CopyFrom(encode_spec(spec))
    state = await settled_state(session, request, deadline)
    manifest = decode_manifest(state.manifest)
    if manifest.spec.kind is not kind:
        raise InvalidArgument(f"{name!r} is a {manifest.spec.kind}, not a {kind}", "KIND_MISMATCH")
    if state.state == NameState.CLAIMED:
        await create_object(session, manifest, state.lease_s, deadline, _load_all(session, manifest, loader, deadline))
    return manifest


async def delete_object(session: Session, name: str, deadline: Deadline) -> None:
    # By id, so that a retry cannot remove an object that has been made under the same name meanwhile.
    state = await settled_state(session, OpenRequest(name=checked_name(name)), deadline)
    await session.call("Delete", DeleteRequest(name=name, id=state.manifest.id), deadline)


async def settled_state(session: Session, request: OpenRequest, deadline: Deadline) -> NameState:
    while True:
        state: NameState = await session.call("Open", request, deadline)
        if state.state == NameState.ABSENT:
            advice = "`momentumd variables` lists them, and initial values or a size would create it"
            raise NotFound(f"there is no variable, group or table named {request.name!r}; {advice}", "UNKNOWN_NAME")
        if state.state != NameState.BUSY:
            return state
        if deadline.remaining_s() < 5 * _BUSY_PAUSE_S:
            raise DeadlineExceeded(f"another client is still creating or deleting {request.name!r}", "NAME_BUSY")
        await session.fabric.pause(_BUSY_PAUSE_S)


async def create_object(
    session: Session, manifest: Manifest, lease_s: float, deadline: Deadline, load: Job[None], start: Op | None = None
) -> None:
    """Makes the shards of a claimed object, runs `load`, and commits. `start` has a restored one's counts."""

    async def settle(action: Claim.Action, deadline: Deadline) -> None:
        claim = Claim(name=manifest.name, id=manifest.id, action=action)
        await session.call("Settle", SettleRequest(claim=claim), deadline)

    try:
        with session.fabric.repeating(lease_s / 4, lambda: settle(Claim.RENEW, Deadline(lease_s))):
            await session.run(_allocations(manifest, start or Op()), deadline)
            await load
        await settle(Claim.COMMIT, deadline)
    except Error:
        with suppress(Error):  # If the registrar is not told, it cleans up when the lease ends.
            await settle(Claim.ABANDON, Deadline(min(_BRIEF_S, deadline.timeout_s)))
        raise
    finally:
        load.close()


def _allocations(manifest: Manifest, start: Op) -> list[Exchange]:
    message, exchanges = encode_manifest(manifest), []
    for task, shards in manifest.shards_by_task.items():
        exchanges.append(exchange := Exchange(task))
        op = exchange.add_op(kind=Op.CREATE, object_id=manifest.id, manifest=message)
        op.MergeFrom(start)
        for shard in shards:
            op.writes.add(shard=shard)
    return exchanges


async def _load_all(session: Session, manifest: Manifest, loader: Loader | None, deadline: Deadline) -> None:
    jobs = [_load(session, manifest, task, loader, deadline) for task in manifest.shards_by_task] if loader else []
    for outcome in await session.fabric.together(jobs, deadline):
        if outcome:
            raise outcome


async def _load(session: Session, manifest: Manifest, task: str, loader: Loader, deadline: Deadline) -> None:
    spec = manifest.spec
    unit = spec.row_width if spec.kind is Kind.TABLE else 1
    for index in manifest.shards_by_task[task]:
        shard = manifest.shards[index]
        piece = max(_LOAD_BYTES // spec.buckets[shard.bucket].dtype.itemsize // unit, 1) * unit
        for start in range(0, shard.size, piece):
            exchange = Exchange(task)
            op = exchange.add_op(kind=Op.LOAD, object_id=manifest.id)
            loader(manifest, exchange, op, index, start, min(start + piece, shard.size))
            await session.run([exchange], deadline)
            deadline.extend()


def require_same(manifest: Manifest, what: str, stored: object, given: object, reason: str) -> None:
    if stored != given:
        fix = (
            "attach without it, then call configure()"
            if reason == "RULE_MISMATCH"
            else "delete it or choose another name"
        )
        raise InvalidArgument(
            f"{manifest} exists, and {what} is {stored}, not {given}; {fix}",
            reason,
        )
