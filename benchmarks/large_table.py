"""A table far larger than its client, over two tasks, against one a tenth of its size."""

import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import momentumd as md
from benchmarks.processes import Remote
from benchmarks.workloads import WrongResult

ROWS, DIM, BATCH = 20_000_000, 64, 4096
RULE = md.Momentum(lr=0.1, momentum=0.9)
_TIMEOUT_S = 600


class Trainer:
    """It has a process of its own, so that the peak memory is that of a client alone."""

    def run(self, rows: int, steps: int) -> dict[str, float]:
        random = np.random.default_rng(0)
        with ExitStack() as stack:
            cluster = stack.enter_context(md.LocalCluster({"ps": 2}))
            client = stack.enter_context(md.connect(cluster.target, timeout_s=_TIMEOUT_S))
            sizes = {"large_ms": rows, "tenth_ms": rows // 10}
            tables = {key: client.table(key, size, DIM, rule=RULE, init="uniform") for key, size in sizes.items()}
            times_ms: dict[str, list[float]] = {key: [] for key in tables}
            for _ in range(steps):
                for key, table in tables.items():
                    ids = random.integers(1, table.rows, BATCH)
                    started_s = time.perf_counter()
                    table.push(ids, table.gather(ids))
                    times_ms[key].append((time.perf_counter() - started_s) * 1e3)
            for table in tables.values():  # No step has named row 0.
                table.push([0], start := table.gather([0]))
                if not np.allclose(table.gather([0]), (1 - RULE.lr) * start) or not start.any():
                    raise WrongResult(f"row 0 of {table.name} did not follow its rule")
        peak_kib = next(
            int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line
        )
        peak_mb = peak_kib * 1024 / 1e6
        return {key: statistics.median(each[steps // 4 :]) for key, each in times_ms.items()} | {"client_mb": peak_mb}


def measure(*, quick: bool) -> dict[str, float]:
    with Remote(Trainer) as trainer:
        trainer.wait_until_built()
        found: dict[str, float] = trainer.call("run", *((ROWS // 100, 20) if quick else (ROWS, 400)))
        return found
