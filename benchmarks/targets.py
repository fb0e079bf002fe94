"""The project's speed and memory targets, judged against one run's results."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.growth import PAIRS
from benchmarks.links import LINKS, TENSOR_COUNTS
from benchmarks.systems import SYSTEMS, TRANSPORTS

Results = dict[str, Any]
Measure = Callable[[Results], float]

PEERS = tuple(name for name, system in SYSTEMS.items() if system.is_peer)
COMPARISONS = {"≥": operator.ge, ">": operator.gt, "≤": operator.le, "<": operator.lt}


@dataclass(frozen=True)
class Target:
    claim: str
    measure: Measure  # Raises KeyError if the run lacks what it needs.
    comparison: str
    bound: float
    unit: str = "×"

    def value(self, results: Results) -> float | None:
        try:
            return self.measure(results)
        except KeyError:
            return None

    def verdict(self, results: Results) -> str:
        value = self.value(results)
        if value is None:
            return "not run"
        return "met" if COMPARISONS[self.comparison](value, self.bound) else "MISSED"


def _speed_up(workload: str, system: str, rivals: tuple[str, ...], results: Results) -> float:
    steps = results["steps"][workload]
    return float(
        min(steps[each]["median_ms"] for each in rivals if workload in SYSTEMS[each].workloads)
        / steps[system][SYSTEMS[system].figure]
    )


def _at(results: Results, path: tuple[str, ...]) -> Any:
    for key in path:
        results = results[key]
    return results


def _reading(*path: str, scale: float = 1) -> Measure:
    return lambda results: scale * _at(results, path)


def _ratio(*path: str, of: str, to: str, scale: float = 1) -> Measure:
    return lambda results: scale * _at(results, path)[of] / _at(results, path)[to]


def _share_of_socket_rate(link: str, system: str, results: Results) -> float:
    times = results["links"]["dense"][link]
    return float(100 * times["socket"]["median_ms"] / times[system]["median_ms"])


def _added_round_trips(results: Results) -> float:
    few, many = (results["links"]["round_trips"]["tcp"][str(count)] for count in TENSOR_COUNTS)
    return float(many - few)


def _cost_of_a_crowd(transport: str, results: Results) -> float:
    windows = results["crowd"][transport]
    return float(windows["64"]["daemon_us"] / windows["1"]["daemon_us"])


def _slowest_recovery_s(results: Results) -> float:
    return float(max(results["recovery"].values()))


def _slowest_step_in_a_snapshot_ms(results: Results) -> float:
    return float(max(each["max_ms"] for kind, each in results["snapshots"].items() if kind != "none"))


def _journal_targets() -> Iterator[Target]:
    for workload, bound in (("small", 5), ("paced", 3), ("dense", 0.55), ("sparse", 2)):
        measure = partial(_speed_up, workload, "journal", PEERS)
        yield Target(f"{workload}: the defaults against the fastest peer", measure, "≥", bound)
    for workload, bound in (("small", 6), ("paced", 3), ("dense", 0.7), ("sparse", 1.6)):
        measure = partial(_speed_up, workload, "deployed", ("torch-tcp",))
        yield Target(f"{workload}: TLS and the journal against PyTorch RPC on TCP", measure, "≥", bound)
    measure = _ratio("steps", "dense", "journal", of="p99_ms", to="median_ms")
    yield Target("dense: the defaults' 99th percentile against their median", measure, "≤", 3)
    yield Target(
        "dense: the snapshots during those steps", _reading("steps", "dense", "journal", "snapshots"), "≥", 5, ""
    )


def _step_targets() -> Iterator[Target]:
    for workload, comparison, bound in (("small", ">", 1), ("dense", "≥", 1.4), ("sparse", ">", 1)):
        measure = partial(_speed_up, workload, "grpc", ("tensorflow", "tensorflow-worker"))
        yield Target(f"{workload}: gRPC against TensorFlow", measure, comparison, bound)
    for workload, bound in (("small", 8), ("paced", 3.5), ("dense", 1.5), ("sparse", 3.5)):
        measure = partial(_speed_up, workload, "shm", PEERS)
        yield Target(f"{workload}: shared memory against the fastest peer", measure, "≥", bound)
    measure = partial(_speed_up, "dense", "shm-in-place", PEERS)
    yield Target("dense: in-place buffers against the fastest peer", measure, "≥", 2.5)
    for workload, bound in (("small", 3), ("dense", 1.1), ("sparse", 2)):
        measure = partial(_speed_up, workload, "tcp", ("torch-tcp",))
        yield Target(f"{workload}: TCP lane against PyTorch RPC on TCP", measure, "≥", bound)
    for client, suffix in (("client", ""), ("worker", "-worker")):
        measure = partial(_speed_up, "dense", f"tensorflow-ps{suffix}", (f"tensorflow{suffix}",))
        yield Target(f"dense: a stock TensorFlow {client}, against TensorFlow's server", measure, "≥", 1)


def _daemon_targets() -> Iterator[Target]:
    yield Target("kernel's time against a memory copy's", _ratio("kernel", of="kernel_ms", to="copy_ms"), "≤", 2)
    measure = _ratio("schedule", of="adam_us", to="momentum_us")
    yield Target("in the daemon, Adam with a changing rate against constant momentum", measure, "≤", 1.5)
    yield Target("start to ready", _reading("start", "ready_s"), "<", 1, " s")
    yield Target("idle memory", _reading("start", "idle_mb"), "<", 200, " MB")
    measure = _ratio("tensorflow_idle_mb", of="momentumd", to="tensorflow", scale=100)
    yield Target("idle memory after a TensorFlow session, against TensorFlow's server", measure, "<", 100 / 3, "%")
    yield Target("1 GiB of state: from a kill to an answer", _slowest_recovery_s, "<", 5, " s")
    measure = _worst(max, lambda each: _ratio("memory", each, of="peak_mb", to="allowed_mb", scale=100))
    yield Target("any transport: peak memory against idle + state + 2 gradients", measure, "≤", 100, "%")


def _link_targets() -> Iterator[Target]:
    for link in LINKS:
        measure = partial(_share_of_socket_rate, link, "tcp")
        yield Target(f"{link}: TCP lane's rate against a socket's", measure, "≥", 90, "%")
        measure = partial(_share_of_socket_rate, link, "tcp-tls")
        yield Target(f"{link}: the same with TLS", measure, "≥", 90 if LINKS[link].rate else 80, "%")
    # Time is all that is measured, so an added round trip is told from added work by rounding.
    yield Target("round trips added by 100 times the tensors", _added_round_trips, "<", 0.5, "")
    measure = _reading("links", "round_trips", "tcp-tls", "round")
    yield Target("round trips in a round of small tensors, with TLS", measure, "<", 2.5, "")


def _cost_of_growth(pair: str, transport: str) -> Measure:
    return _ratio("growth", transport, pair, of="tenfold_ms", to="base_ms")


def _worst(choose: Callable[..., float], measure: Callable[[str], Measure]) -> Measure:
    """Over the transports."""
    return lambda results: choose(measure(transport)(results) for transport in TRANSPORTS)


def _scaling_targets() -> Iterator[Target]:
    for pair in PAIRS:
        measure = _worst(max, partial(_cost_of_growth, pair))
        yield Target(f"any transport: cost of {pair}", measure, "≤", 12)
    measure = _worst(max, lambda each: partial(_cost_of_a_crowd, each))
    yield Target("any transport: the daemon's CPU for a push, with 64 clients against one", measure, "≤", 1.25)
    measure = _worst(min, lambda each: _reading("crowd", each, "64", "slowest_share", scale=100))
    yield Target("any transport: slowest of 64 clients against their mean", measure, "≥", 50, "%")
    measure = _worst(max, lambda each: _reading("health", each, "max_ms"))
    yield Target("any transport: slowest health check in dense steps", measure, "≤", 100, " ms")
    for transport in TRANSPORTS:
        measure = _reading("fan_out", transport, "added_ms")
        yield Target(f"{transport}: what each more task adds to a small step", measure, "≤", 0.08, " ms")


def _training_targets() -> Iterator[Target]:
    yield Target("a round of four trainers against Flower's", _ratio("federated", of="flower", to="momentumd"), "≥", 5)
    yield Target("large table: a step against a tenth's", _ratio("large_table", of="large_ms", to="tenth_ms"), "≤", 2)
    yield Target("large table: the client's memory", _reading("large_table", "client_mb"), "<", 500, " MB")
    yield Target("large table: the slowest step during a snapshot", _slowest_step_in_a_snapshot_ms, "≤", 50, " ms")
    measure = _ratio("adapter", of="adapter_ms", to="by_hand_ms", scale=100)
    yield Target("the PyTorch adapter's step against one with no checks", measure, "≤", 105, "%")


def _key_targets() -> Iterator[Target]:
    for claim, of, to, comparison, bound in (
        ("a step's time against numbered rows'", "keys_ms", "numbered_ms", "≤", 1.5),
        ("a step's time against TorchRec's", "keys_ms", "torchrec_ms", "<", 1),
        ("a pooled step's time against FBGEMM's", "bags_ms", "fbgemm_bags_ms", "≤", 1.5),
    ):
        yield Target(f"keys: {claim}", _ratio("keys", "steps", of=of, to=to), comparison, bound)
    yield Target("keys: the daemon's memory for a row", _reading("keys", "memory", "row_bytes"), "≤", 320, " B")
    measure = _reading("keys", "passing", "growth", scale=100)
    yield Target("keys: a full table's memory, last quarter of the keys over the first", measure, "≤", 2, "%")
    yield Target("keys: the slowest step on that table", _reading("keys", "passing", "max_ms"), "≤", 50, " ms")
    for pace in ("paced", "flat out"):
        measure = _reading("keys", "follower", f"{pace}: lag_s")
        yield Target(f"follower, trainer {pace}: the latest that a change is seen", measure, "≤", 1, " s")
        measure = _reading("keys", "follower", f"{pace}: cost", scale=100)
        yield Target(f"follower, trainer {pace}: the steps that it costs", measure, "<", 10, "%")


def _diloco_targets() -> Iterator[Target]:
    for compression, bound in (("int8", 3.8), ("int4", 7), ("sparse", 100)):
        measure = _ratio("diloco", "bytes", "2", of="float32", to=compression)
        yield Target(f"{compression}: float32's bytes against a round's, with two trainers", measure, "≥", bound)
    for compression in ("int8", "int4", "sparse"):
        measure = partial(_slowest_coding_mb_per_s, compression)
        yield Target(f"{compression}: the slowest of its encoders and decoders", measure, "≥", 500, " MB/s")
    measure = _reading("diloco", "share", "cases", "streamed", "computing", scale=100)
    yield Target("100 Mbit/s, two trainers, int4: time in inner steps", measure, "≥", 95, "%")
    measure = _reading("diloco", "share", "cases", "uneven", "computing", scale=100)
    yield Target("100 Mbit/s, eight trainers, one slow and one killed: time in inner steps", measure, "≥", 90, "%")
    measure = _reading("diloco", "share", "cases", "uneven", "slow_counted")
    yield Target("the rounds that counted the slow trainer", measure, ">", 0, "")
    measure = _reading("diloco", "share", "cases", "uneven", "slow_weight", scale=100)
    yield Target("the slow trainer's part of the recent rounds' weight", measure, ">", 0, "%")


def _slowest_coding_mb_per_s(compression: str, results: Results) -> float:
    return float(min(results["diloco"]["codecs"][compression].values()))


DILOCO_TARGETS = tuple(_diloco_targets())
MAIN_TARGETS = (
    *_journal_targets(),
    *_step_targets(),
    *_daemon_targets(),
    *_link_targets(),
    *_scaling_targets(),
    *_training_targets(),
    *_key_targets(),
)
TARGETS = (*MAIN_TARGETS, *DILOCO_TARGETS)
