"""How long a daemon takes to start, and its memory when idle and at the peak of the dense workload."""

import importlib
import statistics
import time

from benchmarks.daemon import Daemon
from benchmarks.processes import Remote
from benchmarks.rounds import Driver
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import DENSE

SETTLE_S = 1.0  # Counts whatever a daemon goes on loading after its ready line.


def measure_start(*, quick: bool) -> dict[str, float]:
    with Daemon() as daemon:  # Fills the kernel cache.
        time.sleep(SETTLE_S)
    ready_s = []
    for _ in range(1 if quick else 5):
        with Daemon() as daemon:
            ready_s.append(daemon.ready_s)
    with Daemon() as daemon:
        time.sleep(SETTLE_S)
        return {"ready_s": statistics.median(ready_s), "idle_mb": daemon.memory_mb("VmRSS")}


def _idle_memory() -> object:
    return importlib.import_module("benchmarks.systems.tensorflow_server").IdleMemory()


def measure_idle_beside_tensorflow() -> dict[str, float]:
    with Remote(_idle_memory) as client:
        return {"momentumd": client.call("measure_mb", True), "tensorflow": client.call("measure_mb", False)}


def measure_peak(system: str, *, quick: bool) -> dict[str, float]:
    with Daemon(SYSTEMS[system].options.get("serve_flags", ())) as daemon:
        time.sleep(SETTLE_S)
        idle_mb = daemon.memory_mb("VmRSS")
        with Remote(Driver, SYSTEMS[system], DENSE, {"target": daemon.address}) as driver:
            driver.call("run", 0.5 if quick else 2.0)
            driver.call("check")
            peak_mb = daemon.memory_mb("VmHWM")
    gradient_mb = DENSE.size_bytes / 1e6
    state_mb = 2 * gradient_mb  # Values and velocities.
    return {"idle_mb": idle_mb, "peak_mb": peak_mb, "allowed_mb": idle_mb + state_mb + 2 * gradient_mb}
