"""What a variable, group, table or follower tells about itself. Both clients' classes start from these."""

import time
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

from momentumd._calls.cluster import RemoteCluster
from momentumd._connection import Connection
from momentumd._objects.buffers import Buffers
from momentumd._objects.group import GroupHandle
from momentumd._objects.handle import Handle
from momentumd._objects.table import TableHandle
from momentumd._objects.variable import VariableHandle, open_variable
from momentumd._serving.follower import LocalCopy
from momentumd_common.deadline import Deadline
from momentumd_common.dtypes import Array, DType
from momentumd_common.errors import InvalidArgument
from momentumd_common.rounds import Rounds
from momentumd_common.rules import Rule

T = TypeVar("T")
H = TypeVar("H", bound=Handle)


class Connected(Generic[T]):
    def __init__(self, connection: Connection, handle: T) -> None:
        self._connection = connection
        self._deadline = connection.deadline
        self._handle = handle


class Stored(Connected[H]):
    @property
    def name(self) -> str:
        """Its name in the cluster."""
        return self._handle.manifest.name

    def __repr__(self) -> str:
        return f"<momentumd {self._handle.manifest} on {', '.join(dict.fromkeys(self._handle.devices))}>"


class VariableBase(Stored[VariableHandle]):
    @property
    def device(self) -> str:
        """The full name of its device."""
        return self._handle.devices[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that every value and dense gradient must have."""
        return self._handle.shape

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of its value."""
        return self._handle.dtype


class GroupBase(Stored[GroupHandle]):
    @property
    def version(self) -> int:
        """The number of updates in the values last received."""
        return self._handle.version

    @property
    def devices(self) -> dict[str, list[str]]:
        """For each tensor, the devices that hold part of it."""
        return self._handle.devices_by_tensor()

    @property
    def tensors(self) -> dict[str, tuple[tuple[int, ...], DType, str]]:
        """For each tensor, its shape, its dtype and the pattern that chose its rule."""
        buckets = self._handle.manifest.spec.buckets
        return {tensor.name: (tensor.shape, each.dtype, each.pattern) for each in buckets for tensor in each.tensors}

    @property
    def applied(self) -> bool:
        """Whether the last gradient was applied. One that is too old for its round, or too stale, is not."""
        return self._handle.applied

    @property
    def rules(self) -> dict[str, Rule | None]:
        """By pattern; "" is the default rule."""
        return {bucket.pattern: bucket.rule for bucket in self._handle.manifest.spec.buckets}

    @property
    def rounds(self) -> Rounds | None:
        """None if each gradient is applied as it arrives."""
        return self._handle.manifest.spec.rounds

    @property
    def compression(self) -> str | None:
        """How gradients and their answers travel in rounds: "int8", "int4", "sparse", or None."""
        return self._handle.manifest.spec.compression

    def detach(self) -> None:
        """Has rounds with no size stop waiting for this trainer, until its next step."""
        self._handle.participant.detach()

    def buffers(self) -> Buffers:
        """New arrays for a step with no copy: `group.step(buffers.grads, out=buffers.values)`."""
        return Buffers(self._handle.layout)


class TableBase(Stored[TableHandle]):
    @property
    def rule(self) -> Rule | None:
        """What `push` applies."""
        return self._handle.manifest.spec.buckets[0].rule

    @property
    def rows(self) -> int:
        """The number of rows. With keys it is how many there are now, which takes a blocking call."""
        return self._handle.counts(self._deadline(None)).rows if self._handle.keys else self._handle.rows

    @property
    def keys(self) -> str | None:
        """The type of its keys, "int64" or "str"; or None if its rows are numbered."""
        return self._handle.keys.type if self._handle.keys else None

    @property
    def dim(self) -> int:
        """The length of a row."""
        return self._handle.dim

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of its rows."""
        return self._handle.dtype

    @property
    def devices(self) -> list[str]:
        """The device of each shard. Row `i` is on shard `i % len(devices)`; a key's hash picks its shard."""
        return self._handle.devices[: self._handle.manifest.row_shards]


class FollowerBase(Connected[LocalCopy]):
    def __repr__(self) -> str:
        return f"<momentumd copy of {self._handle.manifest} at version {self.version}>"

    @property
    def version(self) -> int:
        """The number of updates that it shows: the most on any one task."""
        return self._handle.version

    @property
    def age_s(self) -> float:
        """It has every change that is older than this."""
        return time.monotonic() - self._handle.refreshed_s

    @property
    def rows(self) -> int:
        """The number of rows, in the copy of a table."""
        return self._handle.rows

    @property
    def values(self) -> dict[str, Array]:
        """A group's tensors, read-only; or a copy of a table's `weight`, and of its `keys`. No refresh changes them."""
        return self._handle.values()

    def gather(self, ids: Any) -> Array:
        """As `table.gather`, with no call. `ids` may be `Bags`."""
        return self._handle.gather(ids)

    def contains(self, keys: Any) -> Array:
        """As `table.contains`, with no call."""
        return self._handle.contains(keys)

    def close(self) -> None:
        """Ends the refreshes in the background. It can still be read."""
        self._handle.is_closed = True


def with_handles(items: Iterable[Sequence[Any]], size: int) -> list[Any]:
    """Tuples that start with a table, each with its handle in the table's place."""
    listed = list(items)
    if not all(
        isinstance(each, tuple | list) and len(each) == size and isinstance(each[0], TableBase) for each in listed
    ):
        raise InvalidArgument(f"expected a list of (table, ids{', grads' * (size - 2)})", "KIND_MISMATCH")
    return [(table._handle, *rest) for table, *rest in listed]


def apply_momentum(
    cluster: RemoteCluster,
    var: VariableBase | str,
    accum: VariableBase | str,
    lr: Any,
    grad: Any,
    indices: Any | None,
    momentum: Any,
    use_nesterov: bool,
    deadline: Deadline,
) -> None:
    handle, accumulator = _handle_of(var, cluster, deadline), _handle_of(accum, cluster, deadline)
    handle.apply_momentum(accumulator, lr, grad, indices, momentum, use_nesterov, deadline)


def _handle_of(variable: object, cluster: RemoteCluster, deadline: Deadline) -> VariableHandle:
    if isinstance(variable, str):
        return open_variable(cluster, variable, None, "", deadline)
    if not isinstance(variable, VariableBase):
        raise InvalidArgument(f"var and accum must be variables or their names, not {variable!r:.60}", "KIND_MISMATCH")
    if variable._handle.cluster is cluster:
        return variable._handle
    return VariableHandle(cluster, variable._handle.manifest)
