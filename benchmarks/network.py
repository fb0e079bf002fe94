"""Two network namespaces joined by a veth pair. They have no names, so they end with their processes."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from benchmarks.processes import Remote

CLIENT_IP = "10.77.0.1"
SERVER_IP = "10.77.0.2"


@dataclass(frozen=True)
class Ends:
    """Command prefixes that run a program at either end of the link."""

    client: list[str]
    server: list[str]


def is_possible() -> bool:
    if os.geteuid() != 0 or not all(shutil.which(tool) for tool in ("ip", "tc", "unshare", "nsenter")):
        return False
    return subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


@contextmanager
def linked_namespaces(rate: str | None) -> Iterator[Ends]:
    """`rate` is in tc's units, and holds for each direction."""
    unshare = ["unshare", "--net"]
    with Remote(object, prefix=unshare) as client, Remote(object, prefix=unshare) as server:
        ends = Ends(_entry_to(client), _entry_to(server))
        _run(ends.client, f"ip link add wire type veth peer name wire netns {server.process.pid}")
        for end, ip in ((ends.client, CLIENT_IP), (ends.server, SERVER_IP)):
            _run(end, f"ip address add {ip}/24 dev wire")
            _run(end, "ip link set wire up")
            _run(end, "ip link set lo up")
            if rate:
                _run(end, f"tc qdisc add dev wire root tbf rate {rate} burst 512kb latency 20ms")
        yield ends


def _entry_to(holder: Remote) -> list[str]:
    holder.wait_until_built()  # Before that, it may still be in our own namespace.
    return ["nsenter", f"--net=/proc/{holder.process.pid}/ns/net"]


def _run(prefix: list[str], command: str) -> None:
    subprocess.run([*prefix, *command.split()], check=True)
