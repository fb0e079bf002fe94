"""What ten times the tensors, the bytes or the ids costs."""

import dataclasses
import statistics
from contextlib import ExitStack

from benchmarks.processes import Remote
from benchmarks.rounds import QUICK, Driver, Schedule, interleave
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import SPARSE, Workload, equal_tensors

SCHEDULE = Schedule(rounds=8, turn_s=0.2, warm_up_s=0.5)
PAIRS: dict[str, tuple[Workload, Workload]] = {
    "100 to 1,000 tensors": (equal_tensors(100), equal_tensors(1000)),
    "10 to 100 MB": (equal_tensors(1, 2_500_000), equal_tensors(1, 25_000_000)),
    "4,096 to 40,960 ids": (SPARSE, dataclasses.replace(SPARSE, ids_per_step=10 * SPARSE.ids_per_step)),
}


def measure(system: str, *, quick: bool) -> dict[str, dict[str, float]]:
    results = {}
    for name, pair in PAIRS.items():
        with ExitStack() as stack:
            drivers = {
                size: stack.enter_context(Remote(Driver, SYSTEMS[system], workload))
                for size, workload in zip(("base_ms", "tenfold_ms"), pair, strict=True)
            }
            times_ms = interleave(drivers, QUICK if quick else SCHEDULE)
        results[name] = {size: statistics.median(times) for size, times in times_ms.items()}
    return results
