"""One run's results as tables, for the terminal and the docs alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.links import TENSOR_COUNTS
from benchmarks.systems import SYSTEMS
from benchmarks.targets import DILOCO_TARGETS, MAIN_TARGETS, PEERS, Results, Target
from benchmarks.workloads import DENSE


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    is_published: bool = False  # The others are detail, or give what the targets already do.

    def markdown(self) -> str:
        rule = ["---"] + ["--:"] * (len(self.header) - 1)
        lines = ["| " + " | ".join(cells) + " |" for cells in (self.header, rule, *self.rows)]
        return "\n".join([f"### {self.title}", "", *lines])


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def tabulate(results: Results) -> list[Table]:
    return [*main_tables(results), *diloco_tables(results)]


def diloco_tables(results: Results) -> list[Table]:
    tables = (*_diloco(results.get("diloco", {})), _targets("DiLoCo's targets", DILOCO_TARGETS, results))
    return [table for table in tables if table.rows]


def main_tables(results: Results) -> list[Table]:
    tables = (
        _overview(results),
        *_steps(results),
        *_footprint(results),
        *_links(results),
        *_scaling(results),
        *_training(results),
        *_keys(results),
        _targets("Targets", MAIN_TARGETS, results),
    )
    return [table for table in tables if table.rows]


def _label(name: str) -> str:
    return "plain socket" if name == "socket" else SYSTEMS[name].label


def _overview(results: Results) -> Table:
    steps = results.get("steps", {})
    rows = [
        [system.label, *(figure(each[name][system.figure]) if name in each else "" for each in steps.values())]
        for name, system in SYSTEMS.items()
        if any(name in each for each in steps.values())
    ]
    return Table("Milliseconds a step: the mean where there is a disk, else the median", ["system", *steps], rows, True)


def _steps(results: Results) -> Iterator[Table]:
    for workload, systems in results.get("steps", {}).items():
        best_peer_ms = min((systems[name]["median_ms"] for name in PEERS if name in systems), default=None)
        rows = [
            [
                _label(name),
                figure(times["median_ms"]),
                figure(times["mean_ms"]) if SYSTEMS[name].figure == "mean_ms" else "",
                figure(times["p99_ms"]),
                f"{len(times['times_ms']):,}",
                f"{best_peer_ms / times[SYSTEMS[name].figure]:.2f}×" if best_peer_ms else "",
            ]
            for name, times in systems.items()
        ]
        header = ["system", "median ms", "mean ms", "p99 ms", "steps", "speed against the fastest peer"]
        yield Table(f"The {workload} workload", header, rows)
    rows = [
        [state, figure(time_ms), figure(DENSE.size_bytes / 1e3 / time_ms)]
        for state, time_ms in results.get("disk_ms", {}).items()
    ]
    yield Table("The disk alone, for the bytes of a dense step", ["until they are", "ms", "MB/s"], rows, True)


def _footprint(results: Results) -> Iterator[Table]:
    rows = [
        [_label(name), *(figure(memory[key]) for key in ("idle_mb", "peak_mb", "allowed_mb"))]
        for name, memory in results.get("memory", {}).items()
    ]
    header = ["system", "idle MB", "peak MB", "idle + state + 2 gradients"]
    yield Table("The daemon's memory in the dense workload", header, rows)
    rows = [[server, figure(size_mb)] for server, size_mb in results.get("tensorflow_idle_mb", {}).items()]
    yield Table("Idle memory after a TensorFlow session", ["server", "MB"], rows)
    rows = [[journal, figure(seconds)] for journal, seconds in results.get("recovery", {}).items()]
    yield Table("From a kill to an answer, with 1 GiB of state", ["journal of", "seconds"], rows)
    if kernel := results.get("kernel"):
        rows = [["momentum update", figure(kernel["kernel_ms"])], ["memory copy", figure(kernel["copy_ms"])]]
        yield Table("The CPU kernel", ["pass", "ms"], rows)
    if schedule := results.get("schedule"):
        rows = [["momentum", figure(schedule["momentum_us"])], ["Adam, changing rate", figure(schedule["adam_us"])]]
        yield Table("The daemon's time for a small step", ["rule", "µs"], rows)


def _links(results: Results) -> Iterator[Table]:
    if "links" not in results:
        return
    rows = [
        [
            f"{link}: {_label(name)}",
            figure(times["median_ms"]),
            figure(2 * DENSE.size_bytes / 1e3 / times["median_ms"]),
            f"{systems['socket']['median_ms'] / times['median_ms']:.0%}",
        ]
        for link, systems in results["links"]["dense"].items()
        for name, times in systems.items()
    ]
    yield Table("Dense steps over slow links", ["link and system", "median ms", "MB/s", "of a socket"], rows)
    rows = [[_label(name), *map(figure, trips.values())] for name, trips in results["links"]["round_trips"].items()]
    header = ["system", *(f"{count:,} tensors" for count in TENSOR_COUNTS), f"a round of {TENSOR_COUNTS[0]}"]
    yield Table("The time of a step, in round trips", header, rows)


def _scaling(results: Results) -> Iterator[Table]:
    rows = [
        [
            f"{transport}: {pair}",
            figure(times["base_ms"]),
            figure(times["tenfold_ms"]),
            f"{times['tenfold_ms'] / times['base_ms']:.1f}×",
        ]
        for transport, pairs in results.get("growth", {}).items()
        for pair, times in pairs.items()
    ]
    yield Table("Ten times the work", ["transport and change", "before, ms", "after, ms", "cost"], rows)
    if crowds := results.get("crowd"):
        rows = [[name, figure(crowd["1"]["daemon_us"])] for name, crowd in crowds.items()]
        yield Table("The daemon's CPU for a small push from one client", ["transport", "µs"], rows, True)
        rows = [
            [count, *(_crowd_cell(crowd[count]) for crowd in crowds.values())] for count in next(iter(crowds.values()))
        ]
        yield Table(
            "Pushes a second (slowest client against the mean; CPU for a push, in the daemon + the client)",
            ["clients", *crowds],
            rows,
        )
    rows = [
        [_label(name), figure(times["median_ms"]), figure(times["max_ms"])]
        for name, times in results.get("health", {}).items()
    ]
    yield Table("Health checks during dense steps", ["system", "median ms", "max ms"], rows)
    rows = [
        [transport, *(figure(times[key]) for key in ("one_ms", "all_ms", "added_ms", "added_cpu_ms"))]
        for transport, times in results.get("fan_out", {}).items()
    ]
    header = ["transport", "one task, ms", "four tasks, ms", "each more task, ms", "and in the client's CPU, ms"]
    yield Table("A small step on several tasks", header, rows)


def _training(results: Results) -> Iterator[Table]:
    rows = [[system, figure(median_ms)] for system, median_ms in results.get("federated", {}).items()]
    yield Table("A round of the dense workload, with four trainers", ["system", "median ms"], rows, True)
    if table := results.get("large_table"):
        row = [figure(table[key]) for key in ("large_ms", "tenth_ms", "client_mb")]
        yield Table("A table of 20 million × 64", ["step, ms", "on a tenth of it, ms", "client's peak MB"], [row])
    keys = ("seconds", "written_mb", "steps", "median_ms", "max_ms")
    rows = [
        [kind, *(figure(each[key]) if key in each else "" for key in keys)]
        for kind, each in results.get("snapshots", {}).items()
    ]
    header = ["snapshot", "seconds", "MB written", "steps", "median ms", "slowest ms"]
    yield Table("Steps on a journaled table of 20 million × 64", header, rows, True)
    if times := results.get("adapter"):
        row = [figure(times[key]) for key in ("adapter_ms", "by_hand_ms")]
        yield Table("The PyTorch adapter on ResNet-50's tensors", ["its step, ms", "one with no checks, ms"], [row])


def _keys(results: Results) -> Iterator[Table]:
    if not (found := results.get("keys")):
        return
    labels = {
        "keys_ms": "4,096 keys: momentumd, journal",
        "numbered_ms": "4,096 numbered rows: momentumd, journal",
        "torchrec_ms": "4,096 keys: TorchRec and FBGEMM, in the trainer",
        "bags_ms": "4,096 bags of 20 keys: momentumd, journal",
        "fbgemm_bags_ms": "4,096 bags of 20 numbered rows: FBGEMM, in the trainer",
    }
    rows = [[label, figure(found["steps"][key])] for key, label in labels.items() if key in found["steps"]]
    yield Table("A step on 10 million rows of 64, with row-wise Adagrad", ["work and system", "ms"], rows, True)
    passing = found["passing"]
    row = [
        f"{passing['steps']:,}",
        figure(passing["median_ms"]),
        str(passing["over_50_ms"]),
        figure(passing["peak_mb"]),
    ]
    header = ["steps", "median ms", "steps over 50 ms", "the daemon's peak MB"]
    yield Table("100 million new keys through a journaled table of 1 GiB", header, [row], True)


def _diloco(found: Results) -> Iterator[Table]:
    rows = [[system, figure(median_ms)] for system, median_ms in found.get("hold", {}).items()]
    yield Table("How long a round holds two trainers up, on loopback", ["system", "median ms"], rows, True)
    if sizes := found.get("bytes"):
        rows = [
            [
                name,
                *(f"{figure(each[name] / 1e6)} ({figure(each['float32'] / each[name])}×)" for each in sizes.values()),
            ]
            for name in next(iter(sizes.values()))
        ]
        header = ["compression", *(f"{count} trainers" for count in sizes)]
        yield Table("A trainer's MB in a round, up and down together (and float32's against them)", header, rows, True)
    if codecs := found.get("codecs"):
        rows = [[name, *map(figure, speeds.values())] for name, speeds in codecs.items()]
        header = ["compression", *next(iter(codecs.values()))]
        yield Table("The codecs, in MB of float32 a second on one core", header, rows, True)
    if share := found.get("share"):
        rows = [
            [
                case["label"],
                figure(case["pass_s"]),
                *(
                    f"{case[key]:.1%}" if key in case else ""
                    for key in ("computing", "while_present", "slow_computing")
                ),
            ]
            for case in share["cases"].values()
        ]
        link = f"{figure(share['link']['mbit_per_s'])} Mbit/s and {figure(share['link']['round_trip_ms'])} ms"
        header = ["case", "seconds a pass", "all trainers", "without the killed one's time away", "the slow one"]
        yield Table(f"Time in inner steps, over links measured at {link}", header, rows, True)


def _crowd_cell(window: dict[str, float]) -> str:
    costs = f"{window['daemon_us']:.0f} + {window['client_us']:.0f} µs"
    return f"{window['pushes_per_s']:,.0f} ({window['slowest_share']:.0%}; {costs})"


def _targets(title: str, targets: Sequence[Target], results: Results) -> Table:
    rows = [
        [
            target.claim,
            f"{target.comparison} {target.bound:g}{target.unit}",
            figure(value) + target.unit,
            target.verdict(results),
        ]
        for target in targets
        if (value := target.value(results)) is not None
    ]
    not_run = f" ({len(targets) - len(rows)} more were not run)" if len(rows) < len(targets) else ""
    return Table(title + not_run, ["claim", "target", "measured", "verdict"], rows, True)
