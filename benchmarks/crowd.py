"""Many clients that push small gradients to one group.

Each client is a process: threads would queue for their interpreter's lock, not for the daemon.
"""

import dataclasses
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import psutil

import momentumd as md
from benchmarks.daemon import Daemon
from benchmarks.processes import Remote
from benchmarks.systems.momentumd_daemon import RULE, require_transport
from benchmarks.workloads import SMALL, WrongResult

CLIENT_COUNTS = (1, 2, 4, 8, 16, 32, 64)
START_DELAY_S = 0.1  # Time for every client to hear when the window opens.
# Every push is the same, so the result does not depend on their order.
WORKLOAD = dataclasses.replace(SMALL, distinct_gradients=1)


@dataclasses.dataclass(frozen=True)
class Window:
    pushes: list[int]  # By each client.
    daemon_cpu_s: float
    clients_cpu_s: float


class Pusher:
    def __init__(self) -> None:
        self._stack = ExitStack()
        (self._gradients,) = WORKLOAD.gradients()

    def connect(self, target: str, transport: str) -> None:
        self._client = self._stack.enter_context(md.connect(target, transport=transport))
        self._transport = transport
        self._group = self._client.parameters("crowd", WORKLOAD.initial(), rule=RULE)

    def push_between(self, start_s: float, end_s: float) -> tuple[int, float]:
        """The pushes made, and their CPU seconds. The times are on the monotonic clock, which processes share."""
        time.sleep(max(0, start_s - time.monotonic()))
        pushes, cpu_s = 0, time.process_time()
        while time.monotonic() < end_s:
            self._group.push(self._gradients)
            pushes += 1
        return pushes, time.process_time() - cpu_s

    def check_route(self) -> None:
        require_transport(self._client, self._transport)

    def check(self, pushes: int) -> None:
        WORKLOAD.check(self._group.pull(), pushes)
        if self._group.version != pushes:
            raise WrongResult(f"{pushes} pushes made {self._group.version} updates")

    def close(self) -> None:
        self._stack.close()


def measure(transports: Sequence[str], *, quick: bool) -> dict[str, Any]:
    with ExitStack() as stack:
        pushers = [stack.enter_context(Remote(Pusher)) for _ in range(max(CLIENT_COUNTS))]
        for pusher in pushers:
            pusher.wait_until_built()
        return {transport: _measure_one(pushers, transport, quick) for transport in transports}


def _measure_one(pushers: list[Remote], transport: str, quick: bool) -> dict[str, dict[str, float]]:
    rounds, window_s = (1, 0.3) if quick else (5, 0.5)
    windows: dict[int, list[Window]] = {count: [] for count in CLIENT_COUNTS}
    with Daemon() as daemon:
        for pusher in pushers:
            pusher.call("connect", daemon.address, transport)
        pushes = sum(_run_window(daemon, pushers, window_s).pushes)  # Warm-up.
        for _ in range(rounds):
            for count in CLIENT_COUNTS:
                windows[count].append(_run_window(daemon, pushers[:count], window_s))
                pushes += sum(windows[count][-1].pushes)
        pushers[0].call("check", pushes)
        for pusher in pushers:
            pusher.call("check_route")
            pusher.call("close")
    return {str(count): _summarise(tallies, window_s) for count, tallies in windows.items()}


def _run_window(daemon: Daemon, pushers: list[Remote], window_s: float) -> Window:
    process = psutil.Process(daemon.process.pid)
    start_s, cpu_s = time.monotonic() + START_DELAY_S, sum(process.cpu_times()[:2])
    for pusher in pushers:
        pusher.submit("push_between", start_s, start_s + window_s)
    pushes, clients_cpu_s = zip(*(pusher.result() for pusher in pushers), strict=True)
    return Window(list(pushes), sum(process.cpu_times()[:2]) - cpu_s, sum(clients_cpu_s))


def _summarise(windows: list[Window], window_s: float) -> dict[str, float]:
    per_client = [sum(pushes) for pushes in zip(*(window.pushes for window in windows), strict=True)]
    return {
        "pushes_per_s": statistics.median(sum(window.pushes) for window in windows) / window_s,
        "slowest_share": min(per_client) / statistics.mean(per_client),  # 1 when all are served alike.
        "daemon_us": 1e6 * sum(window.daemon_cpu_s for window in windows) / sum(per_client),
        "client_us": 1e6 * sum(window.clients_cpu_s for window in windows) / sum(per_client),
    }
