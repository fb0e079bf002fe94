"""What variables, groups and tables have in common: finding or creating them, and the versions seen."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeAlias, TypeVar

from momentumd._calls.cluster import RemoteCluster
from momentumd._calls.threads import outcome_of
from momentumd._objects.custom_rules import with_definitions
from momentumd_common.deadline import Deadline
from momentumd_common.errors import (
    NO_VERDICT,
    DataLoss,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    reworded,
)
from momentumd_common.exchange import Exchange
from momentumd_common.layout import Kind, Manifest, ObjectSpec, checked_name
from momentumd_common.layout_codec import decode_manifest, encode_manifest, encode_spec
from momentumd_protos.v1.master_pb2 import DeleteRequest, OpenRequest, SettleRequest
from momentumd_protos.v1.request_pb2 import Op, Reply
from momentumd_protos.v1.worker_pb2 import Claim, NameState

T = TypeVar("T")

_LOAD_BYTES = 32 << 20  # Nobody sees an object until it is whole, so it can go up in pieces of a bounded size.
_BUSY_PAUSE_S = 0.02
_BRIEF_S = 2.0
_ABANDON_TRIES, _ABANDON_PAUSE_S = 300, 2.0
_FIXES = {
    "RULE_MISMATCH": "attach without it, then call configure()",
    "KEYS_MISMATCH": "attach without it, or make another table from this one with warm_start",
}

# Adds initial values to a LOAD op: (manifest, exchange, op, shard, start, stop), in elements of that shard.
Loader: TypeAlias = Callable[[Manifest, Exchange, Op, int, int, int], None]


class Origin(Protocol):
    """Where a new object gets more than its initial values from."""

    def prepare(self, target: Manifest) -> Op:
        """The counts that it starts with."""

    def load(self, target: Manifest) -> None:
        """Comes after the initial values."""


class Handle:
    def __init__(self, cluster: RemoteCluster, manifest: Manifest) -> None:
        self.cluster = cluster
        self.successor: Manifest | None = None  # What a restore has put in the object's place.
        self.bind(manifest)

    def bind(self, manifest: Manifest) -> None:
        self.devices = [self.cluster.device_name(shard) for shard in manifest.shards]
        # The newest stamp and version from each task. They never fall.
        self.seen = dict.fromkeys(manifest.shards_by_task, (0, 0))
        self.manifest = manifest

    def take_revision(self, manifest: Manifest) -> None:
        if manifest.id == self.manifest.id and manifest.revision > self.manifest.revision:
            self.manifest = manifest

    def new_op(self, task: str, kind: Op.Kind) -> tuple[Exchange, Op]:
        exchange = Exchange(task)
        return exchange, self.add_op(exchange, kind)

    def add_op(self, exchange: Exchange, kind: Op.Kind) -> Op:
        stamp, version = self.seen[exchange.task]
        manifest = self.manifest
        return exchange.add_op(
            kind=kind, object_id=manifest.id, revision=manifest.revision, seen_version=version, seen_stamp=stamp
        )

    def run(self, exchanges: Sequence[Exchange], deadline: Deadline, is_judged: bool = False) -> list[Reply]:
        region = exchanges[0].region if exchanges else None
        try:
            replies = self.cluster.run(exchanges, deadline, is_judged)
        except (NotFound, DataLoss) as error:
            self.explain(error, exchanges[0].op.object_id, deadline)
            raise
        finally:
            if region and region.borrowers:  # A task may yet act on a request that was given up.
                region.detach()
        for exchange, reply in zip(exchanges, replies, strict=True):
            if not self.absorb(exchange, reply, 0):
                self.reconcile(deadline)
        return replies

    def read_state(self, deadline: Deadline) -> list[Reply]:
        """Asks each task for its counts of steps and of keys."""
        exchanges = [self.new_op(task, Op.READ)[0] for task in self.seen]
        for exchange in exchanges:
            exchange.op.reads_state = True
        return self.run(exchanges, deadline)

    def absorb(self, exchange: Exchange, reply: Reply, op: int) -> bool:
        """Notes what a task answered to an op. False if it has a later revision of the rules than this handle."""
        manifest, seen = self.manifest, self.seen
        if self.successor and exchange.request.ops[op].object_id != manifest.id:  # Another thread has moved on.
            return True
        if (newest := (reply.stamps[op], reply.versions[op])) > seen[exchange.task]:
            seen[exchange.task] = newest
        return not reply.revisions or reply.revisions[op] <= manifest.revision

    def explain(self, error: Error, object_id: str, deadline: Deadline) -> None:
        """Raises a better error, if the object has gone for a restore, or may have."""
        if error.reason not in ("DELETED", "STATE_LOST"):
            return
        try:
            self._look_for_restore(object_id, deadline)
        except Error as found:
            doubt = f"{self.manifest} is gone from a task, and may have been restored: " * isinstance(found, NO_VERDICT)
            _, joint, standing = str(error).partition(". The update ")
            better = reworded(found, doubt, joint + standing)
            better.unfinished = error.unfinished
            raise better from None

    def refresh(self, deadline: Deadline) -> None:
        """Takes the object's present rules from the registrar."""
        found = live_manifest(self.cluster, self.manifest.name, deadline)
        if found.id != self.manifest.id:
            self._look_for_restore(self.manifest.id, deadline)
            raise NotFound(f"{self.manifest} has been deleted", "DELETED")
        self.take_revision(found)

    def reconcile(self, deadline: Deadline) -> None:
        """The call that noticed the difference has succeeded, so this must neither fail it nor hold it up."""
        with suppress(Error):
            self.refresh(Deadline(min(deadline.timeout_s, _BRIEF_S)))

    def follow_restore(self, deadline: Deadline) -> bool:
        """Moves on to a restored object, if there is one, with no read."""
        try:
            self._look_for_restore(self.manifest.id, deadline)
        except FailedPrecondition as error:
            if error.reason != "RESTORED":
                raise
            assert self.successor
            self.bind(self.successor)
            return True
        return False

    def _look_for_restore(self, object_id: str, deadline: Deadline) -> None:
        try:
            found = live_manifest(self.cluster, self.manifest.name, deadline)
        except NotFound:
            return
        if found.restored and found.id != object_id and found.spec.has_tensors_of(self.manifest.spec):
            self.successor = found
            raise FailedPrecondition(
                f"{found} has been restored from a backup, and takes no update until you have read its values",
                "RESTORED",
            )


def reading(handles: Sequence[Handle], read: Callable[[], T]) -> T:
    """Runs a read. It is what moves a handle on to a restored object, so that it can update again."""
    while True:
        try:
            return read()
        except FailedPrecondition as error:
            if error.reason != "RESTORED":
                raise
            for handle in handles:
                if handle.successor and handle.successor.id != handle.manifest.id:
                    handle.bind(handle.successor)


def open_object(
    cluster: RemoteCluster,
    kind: Kind,
    name: str,
    deadline: Deadline,
    spec: ObjectSpec | None = None,
    device: str = "",
    loader: Loader | None = None,
    origin: Origin | None = None,
) -> Manifest:
    """Finds `name`, or creates it from `spec` if that is given. Of several creators, one uploads."""
    request = OpenRequest(name=checked_name(name), device=device, id=os.urandom(12).hex())
    if spec:
        request.spec.CopyFrom(encode_spec(with_definitions(cluster, spec, deadline)))
    state = settled_state(cluster, request, deadline)
    manifest = _manifest_in(state)
    if manifest.spec.kind is not kind:
        raise InvalidArgument(f"{name!r} is a {manifest.spec.kind}, not a {kind}", "KIND_MISMATCH")
    if state.state == NameState.CLAIMED:
        _create(cluster, manifest, state.lease_s, loader, origin, deadline)
    elif spec and manifest.id not in cluster.attached:
        _say_if_trained(cluster, manifest, deadline)
    if spec:
        cluster.attached.add(manifest.id)
    return manifest


def live_manifest(cluster: RemoteCluster, name: str, deadline: Deadline) -> Manifest:
    return _manifest_in(settled_state(cluster, OpenRequest(name=checked_name(name)), deadline))


def _manifest_in(state: NameState) -> Manifest:
    if state.state == NameState.LOST:
        raise DataLoss(state.why, "STATE_LOST")
    return decode_manifest(state.manifest)


def _say_if_trained(cluster: RemoteCluster, manifest: Manifest, deadline: Deadline) -> None:
    """A run that was meant to be new would otherwise go on from an old one, unnoticed."""
    exchange = Exchange(manifest.shards[0].task)
    exchange.add_op(kind=Op.READ, object_id=manifest.id)
    cluster.task_name(exchange.task)
    with suppress(Error):
        reply = cluster.deliver(exchange, Deadline(min(_BRIEF_S, deadline.remaining_s() / 2)))
        if version := reply.versions[0]:
            cluster.inform(
                f"{manifest} exists, and has had {version} updates, so its values are used and not the initial ones; "
                "delete it, or choose another name, to start anew"
            )


def delete_object(cluster: RemoteCluster, name: str, deadline: Deadline) -> None:
    # By id, so that a retry cannot remove an object that has been made under the same name meanwhile.
    state = settled_state(cluster, OpenRequest(name=checked_name(name)), deadline)
    cluster.call("Delete", DeleteRequest(name=name, id=state.manifest.id), deadline)


def settled_state(cluster: RemoteCluster, request: OpenRequest, deadline: Deadline) -> NameState:
    while True:
        state: NameState = cluster.call("Open", request, deadline)
        if state.state == NameState.ABSENT:
            advice = "`momentumd variables` lists them, and initial values or a size would create it"
            raise NotFound(f"there is no variable, group or table named {request.name!r}; {advice}", "UNKNOWN_NAME")
        if state.state != NameState.BUSY:
            return state
        if deadline.remaining_s() < 5 * _BUSY_PAUSE_S:
            raise DeadlineExceeded(f"another client is still creating or restoring {request.name!r}", "NAME_BUSY")
        cluster.threads.pause(_BUSY_PAUSE_S)


def _create(
    cluster: RemoteCluster,
    manifest: Manifest,
    lease_s: float,
    loader: Loader | None,
    origin: Origin | None,
    deadline: Deadline,
) -> None:
    """Makes the shards of a claimed object, loads them, and commits."""

    def settle(action: Claim.Action, deadline: Deadline) -> None:
        claim = Claim(name=manifest.name, id=manifest.id, action=action)
        if action == Claim.ABANDON:
            claim.made.append(encode_manifest(manifest))
        cluster.call("Settle", SettleRequest(claim=claim), deadline)

    try:
        with cluster.threads.repeating(lease_s / 4, lambda: settle(Claim.RENEW, Deadline(lease_s))):
            start = origin.prepare(manifest) if origin else Op()
            cluster.run(allocations(manifest, start), deadline)
            if loader:
                _load_all(cluster, manifest, loader, deadline)
            if origin:
                origin.load(manifest)
        settle(Claim.COMMIT, deadline)
    except Error:
        abandon(cluster, partial(settle, Claim.ABANDON), min(_BRIEF_S, deadline.timeout_s))
        raise


def abandon(cluster: RemoteCluster, tell: Callable[[Deadline], None], timeout_s: float) -> None:
    """Tells the registrar, and goes on trying in the background if it must.

    It would clean up by itself when the lease ends, but not if it has lost its disk, and the claim with it.
    """

    def has_told() -> bool:
        return outcome_of(lambda: tell(Deadline(timeout_s))) is None

    def keep_trying() -> None:
        for _ in range(_ABANDON_TRIES):
            cluster.threads.pause(_ABANDON_PAUSE_S)
            if cluster.why_closed or has_told():
                return

    if not has_told():
        cluster.threads.in_background(keep_trying)


def allocations(manifest: Manifest, start: Op) -> list[Exchange]:
    """The requests that make an object's shards. `start` has a restored one's counts."""
    message, exchanges = encode_manifest(manifest), []
    for task, shards in manifest.shards_by_task.items():
        exchanges.append(exchange := Exchange(task))
        op = exchange.add_op(kind=Op.CREATE, object_id=manifest.id, manifest=message)
        op.MergeFrom(start)
        for shard in shards:
            op.writes.add(shard=shard)
    return exchanges


def _load_all(cluster: RemoteCluster, manifest: Manifest, loader: Loader, deadline: Deadline) -> None:
    jobs = [partial(_load, cluster, manifest, task, loader, deadline) for task in manifest.shards_by_task]
    for outcome in cluster.threads.together(jobs, deadline):
        if outcome:
            raise outcome


def _load(cluster: RemoteCluster, manifest: Manifest, task: str, loader: Loader, deadline: Deadline) -> None:
    spec = manifest.spec
    unit = spec.row_width if spec.kind is Kind.TABLE else 1
    for index in manifest.shards_by_task[task]:
        shard = manifest.shards[index]
        piece = max(_LOAD_BYTES // spec.buckets[shard.bucket].dtype.itemsize // unit, 1) * unit
        for start in range(0, shard.size, piece):
            exchange = Exchange(task)
            op = exchange.add_op(kind=Op.LOAD, object_id=manifest.id)
            loader(manifest, exchange, op, index, start, min(start + piece, shard.size))
            cluster.run([exchange], deadline)
            cluster.updates.note_accepted(exchange)
            deadline.extend()


def require_same(manifest: Manifest, what: str, stored: object, given: object, reason: str) -> None:
    if stored != given:
        fix = _FIXES.get(reason, "delete it or choose another name")
        raise InvalidArgument(
            f"{manifest} exists, and {what} is {stored}, not {given}; {fix}",
            reason,
        )
