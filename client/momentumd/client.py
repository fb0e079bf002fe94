"""The blocking client."""

import os
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future
from concurrent.futures import wait as wait_for
from pathlib import Path
from typing import Any, Literal, Self
from weakref import WeakValueDictionary

from momentumd._backups.export import export
from momentumd._backups.progress import Progress
from momentumd._backups.restore import restore
from momentumd._backups.save import save
from momentumd._connection import Connection, NetworkConnection
from momentumd._devices import Device, device_text
from momentumd._objects.bags import Bags
from momentumd._objects.group import Values
from momentumd._objects.group_setup import open_group
from momentumd._objects.handle import delete_object
from momentumd._objects.parts import Share
from momentumd._objects.prefetch import PendingRows
from momentumd._objects.rates import Lr
from momentumd._objects.revisions import configure
from momentumd._objects.rounds import Round, Terms
from momentumd._objects.table_calls import gather_rows, have_rows, write_rows
from momentumd._objects.table_setup import open_table
from momentumd._objects.variable import open_variable
from momentumd._properties import (
    Connected,
    FollowerBase,
    GroupBase,
    TableBase,
    VariableBase,
    apply_momentum,
    with_handles,
)
from momentumd._serving.follower import LocalCopy
from momentumd._transport.links import Route
from momentumd_common.credentials import TLS, FilePath
from momentumd_common.dtypes import Array
from momentumd_common.key_counts import KeyCounts
from momentumd_common.rounds import Rounds
from momentumd_common.rules import Rule, checked_rate
from momentumd_protos.v1.master_pb2 import ClusterRequest, ListDevicesRequest, ShutdownTPUSystemRequest
from momentumd_protos.v1.request_pb2 import Op


class Variable(VariableBase):
    """One tensor on one device."""

    def read(self, *, timeout_s: float | None = None) -> Array:
        """Its value, in a new array."""
        return self._handle.read(self._deadline(timeout_s))

    def assign(self, value: Any, *, timeout_s: float | None = None) -> None:
        """Overwrites it with a value of the same shape and dtype."""
        self._handle.assign(value, self._deadline(timeout_s))


class Group(GroupBase):
    """Named arrays with their optimizer slots, spread over devices."""

    _last_future: Future[Values] | None = None

    def step(
        self,
        grads: Mapping[str, Any],
        *,
        lr: Lr = None,
        weight: float = 1.0,
        out: Mapping[str, Any] | None = None,
        partial: bool = False,
        trainer_id: str | None = None,
        base_version: int | None = None,
        as_values: Collection[str] = (),
        zero_fill: bool = False,
        share: Share | None = None,
        timeout_s: float | None = None,
    ) -> Values:
        """Applies gradients and returns the new values, in one exchange with each task.

        A name that is left out of `grads` is not updated. `lr` holds for this step only. The arrays are those of
        `out` if it is given; after an error, what they hold is undefined.

        In rounds it waits for the round to close, and `weight` is the gradient's in the mean. With a weight of
        zero the trainer is counted, and adds nothing. With `zero_fill`, other trainers may send other names: one that
        is left out counts as zero. With a `share`, several processes are one trainer. `trainer_id` and
        `base_version` are as for `push`.

        The arrays that `as_values` names are new values, not gradients: they overwrite their tensors, or in rounds
        their mean does. With `partial`, only what `out` names comes back. A `Slice` can stand for any array.
        """
        terms = Terms(weight, trainer_id, base_version, True, as_values, zero_fill, share)
        return self._handle.step(grads, lr, terms, out, self._deadline(timeout_s), partial)

    def step_future(
        self,
        grads: Mapping[str, Any],
        *,
        lr: Lr = None,
        weight: float = 1.0,
        out: Mapping[str, Array] | None = None,
        timeout_s: float | None = None,
    ) -> Future[Values]:
        """Starts `step` in the background, after any that this handle started before it.

        Leave the arrays of `grads` and `out` alone until the future is done.
        """
        self._handle.cluster.check_usable()
        earlier = [self._last_future] if self._last_future else []

        def step_in_turn() -> Values:
            wait_for(earlier)
            return self.step(grads, lr=lr, weight=weight, out=out, timeout_s=timeout_s)

        self._last_future = self._handle.cluster.threads.pool.submit(step_in_turn)
        return self._last_future

    def push(
        self,
        grads: Mapping[str, Any],
        *,
        lr: Lr = None,
        weight: float = 1.0,
        trainer_id: str | None = None,
        base_version: int | None = None,
        wait: bool = True,
        as_values: Collection[str] = (),
        zero_fill: bool = False,
        share: Share | None = None,
        timeout_s: float | None = None,
    ) -> None:
        """The first half of `step`: it returns when the gradients have been applied.

        In rounds, `trainer_id`, `base_version` and `wait=False` let one process act for many trainers.
        """
        terms = Terms(weight, trainer_id, base_version, wait, as_values, zero_fill, share)
        self._handle.push(grads, lr, terms, self._deadline(timeout_s))

    def pull(
        self,
        *,
        out: Mapping[str, Any] | None = None,
        partial: bool = False,
        newer_than: int | None = None,
        held: bool = False,
        timeout_s: float | None = None,
    ) -> Values:
        """The second half of `step`. With `newer_than`, it first waits for a later version.

        The values are exact. With `held`, those of a group with compression are the ones that `step` gives trainers.
        """
        return self._handle.pull(out, newer_than, self._deadline(timeout_s), partial, held)

    def assign(
        self, values: Mapping[str, Any], *, if_version: int | None = None, timeout_s: float | None = None
    ) -> None:
        """Overwrites those tensors, and leaves their slots. Outside rounds it counts as an update.

        With `if_version`, it is refused as `STALE` unless the group is at that version.
        """
        self._handle.assign(values, if_version, self._deadline(timeout_s))

    def refresh(self, *, timeout_s: float | None = None) -> None:
        """Brings `rules` and `rounds` up to date. Any other call does too, once it has been answered."""
        self._handle.refresh(self._deadline(timeout_s))

    def round(self, *, timeout_s: float | None = None) -> Round:
        """How the open round stands: its `version`, and who has `arrived` or is `missing`."""
        return self._handle.participant.look(self._deadline(timeout_s))

    def attach(self, *, timeout_s: float | None = None) -> None:
        """Has rounds with no size wait for this trainer, until it detaches, closes or dies. A first step does too."""
        self._handle.participant.attach(self._deadline(timeout_s))

    def configure(
        self,
        *,
        rule: Rule | None = None,
        rules: Mapping[str, Rule] | None = None,
        rounds: Rounds | Literal[False] | None = None,
        max_staleness: int | Literal[False] | None = None,
        compression: str | Literal[False] | None = None,
        reset_slots: bool = False,
        timeout_s: float | None = None,
    ) -> None:
        """Changes what is given, between updates; False turns it off. A rule of another kind starts with new slots."""
        configure(self._handle, self._deadline(timeout_s), rule, rules, rounds, max_staleness, reset_slots, compression)


class Table(TableBase):
    """Rows that are sharded over devices, and named by numbers or by keys."""

    def gather(self, ids: Any, *, timeout_s: float | None = None) -> Array:
        """The rows that `ids` name, with the shape `(*ids.shape, dim)`. A key with no row reads as its initial one."""
        return gather_rows(self._handle.cluster, [(self._handle, ids)], self._deadline(timeout_s))[0]

    def push(self, ids: Any, grads: Any, *, lr: float | None = None, timeout_s: float | None = None) -> None:
        """Updates only those rows. The gradients of a repeated id are summed first."""
        write_rows(self._handle.cluster, Op.UPDATE, [(self._handle, ids, grads)], lr, self._deadline(timeout_s))

    def assign(self, ids: Any, values: Any, *, timeout_s: float | None = None) -> None:
        """Overwrites those rows, and leaves their slots. Of a repeated id, the last counts."""
        write_rows(self._handle.cluster, Op.ASSIGN, [(self._handle, ids, values)], None, self._deadline(timeout_s))

    def pool(
        self,
        keys: Any,
        offsets: Any,
        *,
        mode: Literal["sum", "mean"] = "sum",
        weights: Any = None,
        timeout_s: float | None = None,
    ) -> Array:
        """One row for each bag: the sum or the mean of its rows. The arguments are those of `Bags`."""
        bags = Bags(keys, offsets, mode=mode, weights=weights)
        return gather_rows(self._handle.cluster, [(self._handle, bags)], self._deadline(timeout_s))[0]

    def push_pooled(
        self,
        keys: Any,
        offsets: Any,
        grads: Any,
        *,
        mode: Literal["sum", "mean"] = "sum",
        weights: Any = None,
        lr: float | None = None,
        timeout_s: float | None = None,
    ) -> None:
        """Applies the gradients of what `pool` gave."""
        given = self._handle, Bags(keys, offsets, mode=mode, weights=weights), grads
        write_rows(self._handle.cluster, Op.UPDATE, [given], lr, self._deadline(timeout_s))

    def contains(self, keys: Any, *, timeout_s: float | None = None) -> Array:
        """For each key, whether it has a row."""
        return have_rows(self._handle.cluster, [(self._handle, keys)], self._deadline(timeout_s))[0]

    def remove(self, keys: Any, *, timeout_s: float | None = None) -> None:
        """Forgets those keys: their rows, their slots and their counts of pushes."""
        self._handle.require_keys("remove")
        write_rows(self._handle.cluster, Op.REMOVE, [(self._handle, keys, None)], None, self._deadline(timeout_s))

    def counts(self, *, timeout_s: float | None = None) -> KeyCounts:
        """How many keys have rows, wait for one, and have been admitted, evicted and expired."""
        return self._handle.counts(self._deadline(timeout_s))

    def configure(self, *, rule: Rule | None = None, reset_slots: bool = False, timeout_s: float | None = None) -> None:
        """Changes its rule, between updates. A rule of another kind starts with new slots."""
        configure(self._handle, self._deadline(timeout_s), rule, reset_slots=reset_slots)


class Follower(FollowerBase):
    """A local copy of a group or table, for serving. It always shows one moment, and threads may share it."""

    def refresh(self, *, timeout_s: float | None = None) -> bool:
        """Fetches what has changed. True if it had to start afresh. After an error it still shows one moment."""
        return self._handle.refresh(self._deadline(timeout_s))


class Prefetch(Connected[PendingRows]):
    """Rows that are being gathered in the background."""

    def result(self, *, timeout_s: float | None = None) -> list[Array]:
        """What `client.gather` gives. Rows that this client has written meanwhile are gathered again first."""
        return self._handle.result(self._deadline(timeout_s))


class Client:
    """A session with a cluster. One client serves many threads."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._cluster = connection.cluster
        self._deadline = connection.deadline

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends its connections. What it created stays on the cluster.

        It first finishes any step that is on only some of its tasks, waiting up to ten seconds for them.
        """
        self._connection.close()

    def list_devices(self, device_type: str | None = None, *, timeout_s: float | None = None) -> list[Device]:
        """The cluster's devices of one type. With none: GPUs if there are any, else TPUs, else CPUs."""
        request = ListDevicesRequest(device_type=str(device_type or ""))
        listed = self._cluster.call("ListDevices", request, self._deadline(timeout_s))
        return [Device.from_message(each) for each in listed.devices]

    def transports(self, *, timeout_s: float | None = None) -> dict[str, Route]:
        """How this client reaches each task, and why."""
        return self._connection.routes(self._deadline(timeout_s))

    def shutdown_tpu_system(self, *, timeout_s: float | None = None) -> bool:
        """True only if every task confirms that it holds no TPU. The others' reasons are logged as warnings."""
        outcome = self._cluster.call("ShutdownTPUSystem", ShutdownTPUSystemRequest(), self._deadline(timeout_s))
        for task, reason in sorted(outcome.reasons.items()):
            self._cluster.inform(f"{task} did not shut its TPU down: {reason}")
        return bool(outcome.success)

    def initialize_tpu_system(self, *, timeout_s: float | None = None) -> None:
        """Takes the TPUs again and puts their variables back."""
        self._cluster.call("InitializeTPUSystem", ClusterRequest(), self._deadline(timeout_s))

    def delete(self, name: str, *, timeout_s: float | None = None) -> None:
        """Removes a variable, group or table."""
        delete_object(self._cluster, name, self._deadline(timeout_s))

    def save(
        self,
        name: str | None = None,
        *,
        out: FilePath | None = None,
        progress: Progress | None = None,
        timeout_s: float | None = None,
    ) -> None:
        """Takes a snapshot of one moment on every task. With a name it is kept as a backup, which `out` also copies
        to a folder, or to a URL of fsspec's such as `s3://bucket/copy`.

        `progress(activity, done_bytes, total_bytes)` is called as it goes. `timeout_s` bounds a wait with no progress.
        """
        save(self._cluster, name, out, progress, self._deadline(timeout_s))

    def restore(
        self,
        name: str | None = None,
        *,
        source: FilePath | None = None,
        device: Device | str | None = None,
        in_place: bool = False,
        progress: Progress | None = None,
        timeout_s: float | None = None,
    ) -> list[str]:
        """Rolls objects back to a backup, or to a copy of one at the folder or URL `source`, and gives their names.

        All are restored, or none. They are loaded beside the live ones; if there is no room for both, `in_place`
        lets it remove those first. Objects that are not in the backup are left alone. Updates from a client of a
        restored object are refused until it has read the restored values.
        """
        try:
            deadline = self._deadline(timeout_s)
            return restore(self._cluster, name, source, device_text(device), in_place, progress, deadline)
        finally:
            for prefetch in list(self._cluster.prefetches):
                prefetch.note_restore()

    def export(
        self,
        name: str,
        path: FilePath,
        since: str | None = None,
        *,
        progress: Progress | None = None,
        timeout_s: float | None = None,
    ) -> str:
        """Writes the values of a group, table or variable, as they are at one moment, to one safetensors file.

        It returns that moment's mark. With an earlier mark as `since`, it writes only what has changed or gone.
        """
        return export(self._cluster, name, Path(path), progress, self._deadline(timeout_s), since)

    def follow(self, name: str, *, every_s: float | None = None, timeout_s: float | None = None) -> Follower:
        """Makes a local copy of a group or table. With `every_s`, it refreshes itself that often, in the background."""
        copy, deadline = LocalCopy(self._cluster, name), self._deadline(timeout_s)
        every_s = None if every_s is None else max(checked_rate(every_s, "every_s"), 0.01)
        copy.refresh(deadline)
        if every_s is not None:
            copy.keep_refreshing(every_s, deadline.timeout_s)
        return Follower(self._connection, copy)

    def variable(
        self,
        name: str,
        initial: Any = None,
        *,
        device: Device | str | None = None,
        timeout_s: float | None = None,
    ) -> Variable:
        """Creates a variable, or attaches to the one that exists and leaves its value alone."""
        handle = open_variable(self._cluster, name, initial, device_text(device), self._deadline(timeout_s))
        return Variable(self._connection, handle)

    def resource_apply_momentum(
        self,
        var: VariableBase | str,
        accum: VariableBase | str,
        lr: Any,
        grad: Any,
        momentum: Any,
        use_locking: bool = False,
        use_nesterov: bool = False,
        *,
        timeout_s: float | None = None,
    ) -> None:
        """TensorFlow's ResourceApplyMomentum. It is made under a lock, whatever `use_locking` says."""
        apply_momentum(self._cluster, var, accum, lr, grad, None, momentum, use_nesterov, self._deadline(timeout_s))

    def resource_sparse_apply_momentum(
        self,
        var: VariableBase | str,
        accum: VariableBase | str,
        lr: Any,
        grad: Any,
        indices: Any,
        momentum: Any,
        use_locking: bool = False,
        use_nesterov: bool = False,
        *,
        timeout_s: float | None = None,
    ) -> None:
        """TensorFlow's ResourceSparseApplyMomentum. A repeated row is updated once for each time it is named."""
        apply_momentum(self._cluster, var, accum, lr, grad, indices, momentum, use_nesterov, self._deadline(timeout_s))

    def gather(self, wanted: Iterable[tuple[TableBase, Any]], *, timeout_s: float | None = None) -> list[Array]:
        """`table.gather(ids)` for each `(table, ids)`, in one exchange with each task. `ids` may be `Bags`."""
        return gather_rows(self._cluster, with_handles(wanted, 2), self._deadline(timeout_s))

    def prefetch(self, wanted: Iterable[tuple[TableBase, Any]], *, timeout_s: float | None = None) -> Prefetch:
        """Starts `gather` in the background, as for the next batch."""
        return Prefetch(
            self._connection, PendingRows(self._cluster, with_handles(wanted, 2), self._deadline(timeout_s))
        )

    def push(
        self, given: Iterable[tuple[TableBase, Any, Any]], *, lr: float | None = None, timeout_s: float | None = None
    ) -> None:
        """`table.push(ids, grads)` for each `(table, ids, grads)`, in one exchange with each task. It takes `Bags`."""
        write_rows(self._cluster, Op.UPDATE, with_handles(given, 3), lr, self._deadline(timeout_s))

    def parameters(
        self,
        name: str,
        initial: Mapping[str, Any] | None = None,
        *,
        rule: Rule | None = None,
        rules: Mapping[str, Rule | None] | None = None,
        device: Device | str | None = None,
        rounds: Rounds | None = None,
        max_staleness: int | None = None,
        allow_nonfinite: bool | None = None,
        wire_dtype: str | None = None,
        compression: str | None = None,
        aliases: Mapping[str, str] | None = None,
        warm_start: str | None = None,
        timeout_s: float | None = None,
    ) -> Group:
        """Creates a parameter group, or attaches to it. What is left out is taken as stored.

        `rules` maps shell-style patterns to rules; the first that matches a name replaces `rule` for it.
        Gradients with NaN or infinity are refused unless the group was made with `allow_nonfinite`.
        With `wire_dtype="bfloat16"`, this handle's steps and pushes move float32 tensors in half the bytes.
        In rounds, a `compression` of "int8", "int4" or "sparse" shrinks all trainers' gradients and their answers.
        `aliases` maps further names to tensors' own, and an export has both. With `warm_start`, a new group takes
        the values, slots and counts of steps of the tensors that it shares with that one.
        """
        handle = open_group(
            self._cluster,
            name,
            initial,
            self._deadline(timeout_s),
            rule=rule,
            rules=rules,
            device=device_text(device),
            allow_nonfinite=allow_nonfinite,
            wire_dtype=wire_dtype,
            compression=compression,
            rounds=rounds,
            max_staleness=max_staleness,
            aliases=aliases,
            warm_start=warm_start,
        )
        return Group(self._connection, handle)

    def table(
        self,
        name: str,
        rows: int | None = None,
        dim: int | None = None,
        *,
        rule: Rule | None = None,
        init: Any = "zeros",
        init_scale: float = 0.05,
        seed: int = 0,
        dtype: Any = None,
        device: Device | str | None = None,
        allow_nonfinite: bool | None = None,
        warm_start: str | None = None,
        keys: Literal["int64", "str"] | None = None,
        max_rows: int | None = None,
        admit_after: int | None = None,
        expire_after_s: float | None = None,
        storage_dtype: Any = None,
        timeout_s: float | None = None,
    ) -> Table:
        """Creates a table, or attaches to it. What is left out is taken as stored; a new table is float32.

        `init` is "zeros", "normal" (with deviation `init_scale`), "uniform" (within ±`init_scale`), or an array.
        Random rows are drawn where they live, from `seed` and the name. With `warm_start`, a new table takes the
        rows that it shares with that one, their slots, and its count of steps.

        With `keys` in place of `rows`, any 64-bit integer or any string names a row. A key gets one at its
        `admit_after`th push, by default its first. Past `max_rows` the least used go, and so does any that has had no
        push for `expire_after_s`. `storage_dtype` may be "float16" or "bfloat16".
        """
        handle = open_table(
            self._cluster,
            name,
            rows,
            dim,
            self._deadline(timeout_s),
            rule=rule,
            init=init,
            init_scale=init_scale,
            seed=seed,
            dtype=dtype,
            device=device_text(device),
            allow_nonfinite=allow_nonfinite,
            warm_start=warm_start,
            keys=keys,
            max_rows=max_rows,
            admit_after=admit_after,
            expire_after_s=expire_after_s,
            storage_dtype=storage_dtype,
        )
        return Table(self._connection, handle)


# By target, so that a model that is loaded from a file can use the credentials that its process has.
NEWEST_CLIENTS: WeakValueDictionary[str, Client] = WeakValueDictionary()


def connect(
    target: str | None = None,
    *,
    cluster: Any = None,
    timeout_s: float = 60,
    token: str | os.PathLike[str] | None = None,
    tls: TLS | None = None,
    transport: str = "auto",
    trainer_id: str | None = None,
) -> Client:
    """Connects to any task of a cluster, waiting for it to start if need be.

    `target` is `host:port`; without it, `MOMENTUMD_TARGET` and then `TF_CONFIG` are read. `cluster` is this
    session's own ClusterDef. `timeout_s` bounds each call, retries included, but not a transfer that is making
    progress. `transport` is "auto", or one of "shm", "tcp", "grpc" and "master" to insist on it. `token` is the
    token itself, or the `Path` of its file, which is read again when it is renewed.
    """
    connection = NetworkConnection(target, cluster, timeout_s, token, tls, transport, trainer_id)
    connection.open(connection.deadline(None))
    client = NEWEST_CLIENTS[str(connection.target)] = Client(connection)
    return client
