"""Measure momentumd and its peers. A missed target is reported; a wrong result fails the command."""

import argparse
import importlib.util
import json
import shlex
import sys
import time
from pathlib import Path

from benchmarks import disk, footprint, growth, links, network, report, sandbox, steps
from benchmarks.processes import ChildFailed
from benchmarks.systems import SYSTEMS, TRANSPORTS
from benchmarks.targets import Results
from benchmarks.workloads import WORKLOADS, WrongResult

STARTED_S = time.monotonic()
DILOCO_PARTS = ("hold", "codecs", "bytes", "share")


def announce(message: str) -> None:
    print(f"[{time.monotonic() - STARTED_S:4.0f} s] {message}", file=sys.stderr, flush=True)


def run_steps(options: argparse.Namespace, results: Results) -> None:
    for workload in options.workloads:
        announce(f"steps: {workload}")
        times = steps.measure(workload, options.systems, quick=options.quick)
        results.setdefault("steps", {})[workload] = times
    if "journal" in options.systems and "dense" in options.workloads:
        results["disk_ms"] = disk.measure(quick=options.quick)
    own_systems = [
        name for name in options.systems if SYSTEMS[name].package == "momentumd" and not SYSTEMS[name].is_variant
    ]
    if {"tensorflow", "tensorflow-ps"} <= set(options.systems):
        results["tensorflow_idle_mb"] = footprint.measure_idle_beside_tensorflow()
    if own_systems and "dense" in options.workloads:
        announce("steps: the daemon's start and memory")
        results["start"] = footprint.measure_start(quick=options.quick)
        results["memory"] = {name: footprint.measure_peak(name, quick=options.quick) for name in own_systems}


def run_links(options: argparse.Namespace, results: Results) -> None:
    if not network.is_possible():
        announce("links: skipped, since it needs root, ip, tc, unshare and nsenter")
        return
    announce("links")
    results["links"] = links.measure(options.systems, quick=options.quick)


def run_scaling(options: argparse.Namespace, results: Results) -> None:
    transports = [name for name in TRANSPORTS if name in options.systems]
    if not transports:
        announce(f"scaling: skipped, since it needs one of {', '.join(TRANSPORTS)}")
        return
    from benchmarks import crowd, health  # Imported late, so that the peers run without momentumd.

    announce("scaling: ten times the work")
    results["growth"] = {name: growth.measure(name, quick=options.quick) for name in transports}
    announce("scaling: many clients")
    results["crowd"] = crowd.measure(transports, quick=options.quick)
    announce("scaling: health checks")
    results["health"] = {name: health.measure(name, quick=options.quick) for name in transports}


def run_tasks(options: argparse.Namespace, results: Results) -> None:
    from benchmarks import fan_out  # Imported late, so that the peers run without momentumd.

    announce("tasks: a small step on one, and on several")
    if transports := [name for name in TRANSPORTS if name in options.systems]:
        results["fan_out"] = fan_out.measure(transports, quick=options.quick)


def run_recovery(options: argparse.Namespace, results: Results) -> None:
    from benchmarks import recovery  # Imported late, so that the peers run without momentumd.

    announce("recovery")
    results["recovery"] = recovery.measure(quick=options.quick)


def run_training(options: argparse.Namespace, results: Results) -> None:
    from benchmarks import federated, large_table  # Imported late, so that the peers run without momentumd.

    announce("training: a round of four trainers")
    results["federated"] = federated.measure(options.quick)
    announce("training: a large table")
    results["large_table"] = large_table.measure(quick=options.quick)


def run_snapshots(options: argparse.Namespace, results: Results) -> None:
    from benchmarks import snapshot_stalls  # Imported late, so that the peers run without momentumd.

    announce("snapshots")
    results["snapshots"] = snapshot_stalls.measure(quick=options.quick)


def run_keys(options: argparse.Namespace, results: Results) -> None:
    from benchmarks import keys  # Imported late, so that the peers run without momentumd.

    announce("keys")
    results["keys"] = keys.measure(quick=options.quick)


def run_diloco(options: argparse.Namespace, results: Results) -> None:
    if importlib.util.find_spec("torch") is None:
        announce("diloco: skipped, since torch is not installed")
        return
    # Imported late, since they load PyTorch.
    from benchmarks import diloco_bytes, diloco_codecs, diloco_hold, diloco_share, forks

    parts = {"hold": diloco_hold, "codecs": diloco_codecs, "bytes": diloco_bytes, "share": diloco_share}
    for name in options.diloco_parts:
        announce(f"diloco: {name}")
        found = parts[name].measure(quick=options.quick)
        results.setdefault("diloco", {})[name] = found
    forks.stop_server()


def run_adapter(options: argparse.Namespace, results: Results) -> None:
    if importlib.util.find_spec("torch") is None:
        announce("adapter: skipped, since torch is not installed")
        return
    from benchmarks import adapter  # Imported late, since it loads PyTorch.

    announce("adapter")
    results["adapter"] = adapter.measure(options.quick)


def run_kernel(options: argparse.Namespace, results: Results) -> None:
    from benchmarks import kernel, schedule  # Imported late, since it loads Numba.

    announce("kernel")
    results["kernel"] = kernel.measure()
    announce("kernel: a schedule")
    results["schedule"] = schedule.measure(options.quick)


SECTIONS = {
    "steps": run_steps,
    "links": run_links,
    "scaling": run_scaling,
    "tasks": run_tasks,
    "recovery": run_recovery,
    "training": run_training,
    "snapshots": run_snapshots,
    "keys": run_keys,
    "diloco": run_diloco,
    "adapter": run_adapter,
    "kernel": run_kernel,
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; default: all")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--diloco-parts", nargs="+", choices=DILOCO_PARTS, default=list(DILOCO_PARTS))
    parser.add_argument("--quick", action="store_true", help="few steps: shows that it works, not how fast")
    parser.add_argument("--write-docs", action="store_true", help="put the results in docs/performance.md")
    parser.add_argument("--load", type=Path, metavar="JSON", help="report an earlier run; measure nothing")
    options = parser.parse_args()
    if unknown := [section for section in options.sections if section not in SECTIONS]:
        parser.error(f"no section is called {unknown[0]}; choose from {', '.join(SECTIONS)}")
    return options


def can_run(name: str) -> bool:
    system = SYSTEMS[name]
    if system.package != "momentumd" and not sandbox.is_inside():
        announce(f"{name}: skipped. {sandbox.PEERS_NEED_IT}")
        return False
    if importlib.util.find_spec(system.package) is None:
        announce(f"{name}: skipped, since {system.package} is not installed")
        return False
    return True


def measure(options: argparse.Namespace) -> Results:
    sandbox.enter("benchmarks")
    options.systems = [name for name in options.systems if can_run(name)]
    command = shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]])
    results: Results = {"command": command, "machine": report.describe_machine()}
    try:
        for section in options.sections or SECTIONS:
            SECTIONS[section](options, results)
    finally:  # A failure in one section does not cost the figures of those before it.
        report.show(results)
        announce(f"raw results: {report.save(results)}")
    return results


def main() -> None:
    options = parse_options()
    if options.load:
        results = json.loads(options.load.read_text())
        report.show(results)
    else:
        results = measure(options)
    if options.write_docs:
        report.write_docs(results)


if __name__ == "__main__":
    try:
        main()
    except (ChildFailed, WrongResult) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
