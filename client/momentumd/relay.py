"""Clients that act for callers who have none, over a transport that their host supplies. The Master's ops use them."""

from collections.abc import Callable, Mapping
from typing import Any

from momentumd._calls.cluster import RemoteCluster, Transport
from momentumd._calls.threads import Threads
from momentumd._calls.updates import Updates
from momentumd._connection import Connection
from momentumd.client import Client, Group, Table
from momentumd_common.deadline import Deadline
from momentumd_common.layout import Manifest
from momentumd_common.names import TaskName

__all__ = ["Relay", "Transport", "manifest_of"]


class Relay:
    """Outlives the calls, so that it can finish a step that one of them has left on only some tasks."""

    def __init__(self) -> None:
        self._threads = Threads()
        self._updates = Updates()

    def client_for(
        self, request: Any, names: Mapping[str, TaskName], transport: Transport, deadline: Deadline
    ) -> Client:
        """Returns a client for one of the Master's requests: it has that one's session, update id and deadline."""
        cluster = _Unattended(transport, self._threads, self._updates, request.session)
        cluster.names.update(names)
        if (update := getattr(request, "update", None)) and update.client:
            cluster.relayed_id = update
        return Client(_OneCall(cluster, deadline))


def manifest_of(stored: Group | Table) -> Manifest:
    return stored._handle.manifest


class _Unattended(RemoteCluster):
    has_memory = False

    def warn(self, warning: Warning) -> None:
        """The caller reads it from the reply."""

    def inform(self, message: str) -> None:
        """Nobody reads a master's log for what one caller should know."""

    def keep_attached(self, owner: object, renew: Callable[[Deadline], None]) -> Callable[[], None]:
        """A caller with no client is not there between its calls."""
        return lambda: None


class _OneCall(Connection):
    def __init__(self, cluster: RemoteCluster, deadline: Deadline) -> None:
        super().__init__(cluster, deadline.timeout_s)
        self._shared = deadline

    def deadline(self, timeout_s: float | Deadline | None) -> Deadline:
        return self._shared
