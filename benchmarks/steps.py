"""The time of a step, for each system on each workload."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from benchmarks.processes import Remote
from benchmarks.rounds import QUICK, Driver, Schedule, interleave, summarise
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import WORKLOADS

SCHEDULES = {
    "small": Schedule(rounds=8, turn_s=0.15, warm_up_s=0.5),
    "dense": Schedule(rounds=8, turn_s=0.6, warm_up_s=1.0),
    "sparse": Schedule(rounds=8, turn_s=0.25, warm_up_s=1.0),
}


def measure(workload: str, systems: Sequence[str], *, quick: bool) -> dict[str, Any]:
    with ExitStack() as stack:
        drivers = {
            name: stack.enter_context(Remote(Driver, SYSTEMS[name], WORKLOADS[workload]))
            for name in systems
            if workload in SYSTEMS[name].workloads
        }
        times_ms = interleave(drivers, QUICK if quick else SCHEDULES[workload])
    return {name: summarise(times) for name, times in times_ms.items()}
