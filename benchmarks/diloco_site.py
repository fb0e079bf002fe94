"""A daemon, and for each trainer a link of its own to it, all on loopback.

The daemon listens on 127.0.0.1. A trainer's relay listens on the same two ports of another loopback address, and a
client opens the TCP lane on the host that gRPC reached. So one that is held to that lane sends all through its relay.
"""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.daemon import Daemon, make_credentials, state_directory
from benchmarks.diloco_trainer import Route
from benchmarks.plain_socket import PlainClient, PlainServer
from benchmarks.processes import Remote, reserve_port
from benchmarks.relay import Relay, Relays
from benchmarks.workloads import WrongResult

DAEMON_HOST = "127.0.0.1"
PROBE_S = 0.5  # How long the bytes that measure a link's rate should take, each way.
PROBE_TRIPS_S = 0.25


@dataclass(frozen=True)
class Link:
    round_trip_s: float = 0
    bytes_per_s: float | None = None  # Each way.


class Site:
    """It lasts until `stack` closes. With `links`, it starts that many relays in one process."""

    def __init__(self, stack: ExitStack, *, secure: bool, journal: bool, links: Sequence[Link] = ()):
        self._hosts = [f"127.0.1.{1 + index}" for index in range(len(links))]
        self._port, lane_port = reserve_port(stack), reserve_port(stack)
        self._keys = Path(stack.enter_context(tempfile.TemporaryDirectory())) if secure else None
        flags = ["--lane-port", str(lane_port)]
        if self._keys:
            flags += make_credentials(self._keys, DAEMON_HOST, *self._hosts)
        if journal:
            flags += ["--state-dir", stack.enter_context(state_directory())]
        daemon = stack.enter_context(Daemon(flags, address=f"{DAEMON_HOST}:{self._port}"))
        stack.callback(daemon.process.kill)  # Nobody needs a last snapshot.
        if links:
            settings = [
                (
                    [((host, port), (DAEMON_HOST, port)) for port in (self._port, lane_port)],
                    each.round_trip_s,
                    each.bytes_per_s,
                )
                for host, each in zip(self._hosts, links, strict=True)
            ]
            self._relays = stack.enter_context(Remote(Relays, settings))
            self._relays.wait_until_built()

    def direct(self, transport: str) -> Route:
        return Route(f"{DAEMON_HOST}:{self._port}", transport, self._keys)

    def relayed(self, trainer: int) -> Route:
        return Route(f"{self._hosts[trainer]}:{self._port}", "tcp", self._keys)

    def carried_bytes(self) -> list[int]:
        """So far on each link, up and down together."""
        return list(self._relays.call("carried_bytes"))

    def require_carried(self, size_bytes: int) -> None:
        """Notices a trainer that has got the model by another way than its link."""
        if (least_bytes := min(self.carried_bytes())) < size_bytes:
            raise WrongResult(f"a trainer's link carried {least_bytes} bytes, but the model alone has {size_bytes}")


def probe(link: Link) -> dict[str, float]:
    """What a plain socket gets from such a link. One that is faster than it was asked to be is a wrong result."""
    assert link.bytes_per_s
    size_bytes = round(link.bytes_per_s * PROBE_S)
    round_trip_s = _echo_s(link, 1, PROBE_TRIPS_S)
    echo_s = _echo_s(link, size_bytes, 0)
    if round_trip_s < link.round_trip_s or echo_s < 2 * size_bytes / link.bytes_per_s + link.round_trip_s:
        raise WrongResult(f"{link} echoed a byte in {round_trip_s:.3f} s, and {size_bytes} in {echo_s:.3f} s")
    return {"mbit_per_s": 2 * size_bytes * 8 / 1e6 / (echo_s - round_trip_s), "round_trip_ms": 1e3 * round_trip_s}


def _echo_s(link: Link, size_bytes: int, duration_s: float) -> float:
    with ExitStack() as stack:
        address = (DAEMON_HOST, reserve_port(stack))
        PlainServer(address, size_bytes)
        relay = Relay([((DAEMON_HOST, 0), address)], link.round_trip_s, link.bytes_per_s)
        stack.callback(relay.close)
        client = PlainClient(relay.addresses()[0], size_bytes)
        stack.callback(client.close)
        times_ms = client.run(duration_s)
        client.check()
        return median(times_ms) / 1e3
