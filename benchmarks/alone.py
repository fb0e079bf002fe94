"""One system on one workload, with the client in this process: the thing to run under a profiler.

python -m cProfile -s tottime -m benchmarks.alone shm dense --seconds 5
"""

import argparse
import contextlib
import sys
import time

from benchmarks import sandbox
from benchmarks.rounds import Driver, summarise
from benchmarks.systems import SYSTEMS
from benchmarks.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=3.0)
    parser.add_argument("--target", help="a momentumd daemon that is already running")
    arguments = parser.parse_args()
    system = SYSTEMS[arguments.system]
    if arguments.workload not in system.workloads:
        parser.error(f"{arguments.system} runs only {', '.join(system.workloads)}")
    if system.is_peer:
        if arguments.target:
            parser.error("--target is for momentumd")
        sandbox.enter("benchmarks.alone")
        if not sandbox.is_inside():
            sys.exit(sandbox.PEERS_NEED_IT)

    options = {"target": arguments.target} if arguments.target else {}
    with contextlib.closing(Driver(system, WORKLOADS[arguments.workload], options)) as driver:
        driver.run(0)
        driver.run(arguments.seconds / 4)
        end_s = time.monotonic() + arguments.seconds
        times_ms = driver.run(arguments.seconds)
        while (left_s := end_s - time.monotonic()) > 0:
            times_ms += driver.run(left_s)
        driver.check()
    summary = summarise(times_ms)
    print(
        f"{system.label}, {arguments.workload}: median {summary['median_ms']:.4g} ms, "
        f"p99 {summary['p99_ms']:.4g} ms, {len(times_ms)} steps, result correct"
    )


if __name__ == "__main__":
    main()
