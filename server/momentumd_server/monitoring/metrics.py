"""The Prometheus metrics. Their names are API. No label holds a user's text, so every label set is bounded."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from momentumd_protos import __version__
from momentumd_server.core.lifecycle import State
from momentumd_server.monitoring.counters import Counters, Distribution
from momentumd_server.runtime.runtime import Runtime


def family(name: str, help_text: str, labels: Sequence[str], rows: Iterable[tuple[object, ...]]) -> Metric:
    """Each row is the labels' values and then the sample. A name that ends in `_total` is a counter."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = kind(f"momentumd_{name}", help_text, labels=labels)
    for *values, sample in rows:
        metric.add_metric([str(value) for value in values], float(sample))  # type: ignore[arg-type]
    return metric


def histogram(
    name: str, help_text: str, labels: Sequence[str], rows: Iterable[tuple[Sequence[str], Distribution]]
) -> Metric:
    metric = HistogramMetricFamily(f"momentumd_{name}", help_text, labels=labels)
    for values, distribution in rows:
        bounds = [*(str(float(bound)) for bound in distribution.bounds), "+Inf"]
        metric.add_metric(values, list(zip(bounds, accumulate(distribution.counts), strict=True)), distribution.total)
    return metric


class RuntimeCollector(Collector):
    def __init__(self, runtime: Runtime, counters: Counters) -> None:
        self._runtime = runtime
        self._counters = counters

    def collect(self) -> Iterator[Metric]:
        yield family(
            "build_info", "The release and the task.", ["version", "task"], [(__version__, self._runtime.task, 1)]
        )
        yield from self._traffic()
        yield from self._memory()

    def _traffic(self) -> Iterator[Metric]:
        counters, transports = self._counters, self._counters.transports.items()
        yield family(
            "requests_total",
            "Reads and writes that have ended.",
            ["transport", "code"],
            [(name, *outcome) for name, counts in transports for outcome in list(counts.outcomes.items())],
        )
        yield histogram(
            "request_seconds",
            "From a request's first byte to the last of its reply, if it succeeded.",
            ["transport"],
            [([name], counts.seconds) for name, counts in transports],
        )
        yield family(
            "tensor_bytes_total",
            "Payloads received and reply data sent.",
            ["transport", "direction"],
            [
                row
                for name, counts in transports
                for row in ((name, "received", counts.received_bytes), (name, "sent", counts.sent_bytes))
            ],
        )
        yield family("requests_running", "Requests that have begun and not ended.", [], [(self._runtime.running,)])
        yield family("updates_total", "Updates applied, by the kind of object.", ["kind"], counters.updates.items())
        yield family("repeated_updates_total", "Retries that were not applied again.", [], [(counters.repeats,)])
        for name, help_text, count in (
            ("rounds_total", "Rounds that this task decided and closed.", counters.closed_rounds),
            ("voided_rounds_total", "Rounds that started again because a task had restarted.", counters.voided_rounds),
            ("late_gradients_total", "Gradients whose round had closed without them.", counters.late_gradients),
            ("stale_gradients_total", "Gradients that were over a group's max_staleness.", counters.stale_gradients),
        ):
            yield family(name, help_text, [], [(count,)])
        yield family("lane_connections", "Open connections.", ["lane"], counters.open_lanes.items())
        yield family(
            "lane_fallbacks_total",
            "Times that a client could not use a lane.",
            ["lane", "reason"],
            [(*key, count) for key, count in list(counters.fallbacks.items())],
        )

    def _memory(self) -> Iterator[Metric]:
        store, allowance = self._runtime.store, self._runtime.staging.allowance
        devices = [(f"{each.type}:{each.index}", each) for each in store.inventory.devices]
        yield family("objects", "Variables, groups and tables with a shard here.", [], [(len(store.holdings),)])
        yield family(
            "device_memory_used_bytes",
            "Values and slots. The CPUs share one account.",
            ["device"],
            [(label, device.ledger.used_bytes) for label, device in devices],
        )
        yield family(
            "device_memory_limit_bytes",
            "The limit on values and slots.",
            ["device"],
            [(label, device.ledger.limit_bytes) for label, device in devices],
        )
        yield family(
            "device_state",
            "1 for the state that a device is in.",
            ["device", "emulated", "state"],
            [
                (label, str(device.emulated).lower(), state.name.lower(), device.state is state)
                for label, device in devices
                for state in (State if device.accelerator else [State.READY])
            ],
        )
        yield family("in_flight_bytes", "Memory reserved for payloads and replies.", [], [(allowance.lent,)])
        yield family("in_flight_limit_bytes", "The limit on that memory.", [], [(allowance.limit,)])
        yield family("requests_queued", "Requests that wait for that memory.", [], [(allowance.waiting,)])


def make_registry(runtime: Runtime, counters: Counters, *more: Collector) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    for collector in (RuntimeCollector(runtime, counters), *more):
        registry.register(collector)
    return registry
