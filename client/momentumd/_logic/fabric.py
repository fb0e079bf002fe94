"""What the shared logic needs from its surroundings.

The logic is written as coroutines. On the master they really suspend. A client's fabric blocks instead, so there
they run to their end in one step, with no event loop.
"""

from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias, TypeVar

from google.protobuf.message import Message

from momentumd._logic.deadline import Deadline
from momentumd_protos import dtypes
from momentumd_protos.dtypes import Array
from momentumd_protos.errors import Error
from momentumd_protos.regions import Region, aligned
from momentumd_protos.v1.request_pb2 import Op, Reply, Request, UpdateId

T = TypeVar("T")
Job: TypeAlias = Coroutine[Any, Any, T]

_NO_OP = Op()


class Exchange:
    """A request to one task, with the arrays that it sends and those that its reply fills."""

    __slots__ = ("extent", "is_relayed", "op", "receive", "region", "request", "send", "task", "update")

    def __init__(self, task: str) -> None:
        self.task = task
        self.request = Request()
        self.update = self.request.update
        self.op = _NO_OP  # The request's first.
        self.is_relayed = False  # It came through the master's own RPCs, and keeps the id that its sender gave it.
        # Flat, contiguous arrays in the payload's or the reply's order, each with its offset in shared memory.
        self.send: list[tuple[int, Array]] = []
        self.receive: list[tuple[int, Array]] = []
        self.extent = 0  # The end of the last of those offsets.
        self.region: Region | None = None  # If set, the arrays already lie at their offsets in it.

    def add_op(self, **fields: Any) -> Op:
        op = self.request.ops.add(**fields)
        if self.op is _NO_OP:
            self.op = op
        return op

    def relay(self, update: UpdateId | None) -> None:
        if update and update.client:
            self.update.CopyFrom(update)
            self.is_relayed = True

    def reserve(self, size_bytes: int) -> int:
        at = aligned(self.extent)
        self.extent = at + size_bytes
        return at

    def write(self, op: Op, shard: int, arrays: Sequence[Array], start: int = 0, ids: Array | None = None) -> None:
        ids_at = 0 if ids is None else self._attach([ids])
        count = sum(array.size for array in arrays) if ids is None else ids.size
        dtype = dtypes.NUMBER[arrays[0].dtype]
        op.writes.add(shard=shard, start=start, count=count, dtype=dtype, at=self._attach(arrays), ids_at=ids_at)

    def read(self, op: Op, shard: int, out: Array, ids: Array | None = None) -> None:
        ids_at = 0 if ids is None else self._attach([ids])
        at = self.reserve(out.nbytes)
        count = out.size if ids is None else ids.size
        op.reads.add(shard=shard, count=count, dtype=dtypes.NUMBER[out.dtype], at=at, ids_at=ids_at)
        self.receive.append((at, out))

    def _attach(self, arrays: Sequence[Array]) -> int:
        first = at = aligned(self.extent)
        for array in arrays:
            self.send.append((at, array))
            at += array.nbytes
        self.extent = at
        self.request.payload_bytes += at - first
        return first


class Fabric(Protocol):
    async def call(self, method: str, request: Message, deadline: Deadline) -> Any:
        """One try at a Master RPC."""

    async def exchange(self, exchange: Exchange, deadline: Deadline) -> Reply:
        """One try at a request."""

    async def together(self, jobs: Sequence[Job[T]], deadline: Deadline) -> list[T | Error]:
        """Runs jobs at once, and gives each one's result or error."""

    async def pause(self, seconds: float) -> None: ...

    def warn(self, warning: Warning) -> None: ...

    def repeating(self, interval_s: float, make_job: Callable[[], Job[None]]) -> AbstractContextManager[None]:
        """Runs a job in the background, again and again, while the context is open. Its errors are dropped."""
