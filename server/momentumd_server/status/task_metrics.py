"""The Prometheus metrics. Their names are API. No label holds a user's text, so every label set is bounded."""

from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from momentumd_server.devices.lifecycle import State
from momentumd_server.metrics.counters import Counters
from momentumd_server.metrics.families import family, histogram
from momentumd_server.runtime.runtime import Runtime


class RuntimeCollector(Collector):
    def __init__(self, runtime: Runtime, counters: Counters) -> None:
        self._runtime = runtime
        self._counters = counters

    def collect(self) -> Iterator[Metric]:
        yield from self._traffic()
        yield from self._memory()
        yield from self._keys()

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
        yield family(
            "stale_gradients_total", "Gradients over a group's max_staleness.", [], [(counters.stale_gradients,)]
        )
        yield family(
            "norm_leaps_total", "Updates of a group with five times the usual norm.", [], [(counters.norm_leaps,)]
        )
        yield histogram(
            "update_staleness",
            "Updates by others between a client's last exchange with an object here and its own update.",
            [],
            [([], counters.staleness)],
        )
        yield family("lane_connections", "Open connections.", ["lane"], counters.open_lanes.items())
        yield family(
            "lane_fallbacks_total",
            "Times that a client could not use a lane.",
            ["lane", "reason"],
            [(*key, count) for key, count in list(counters.fallbacks.items())],
        )

    def _keys(self) -> Iterator[Metric]:
        counters = self._counters
        totals = [each.keyed.totals() for each in list(self._runtime.store.objects.values()) if each.keyed]
        yield family("keyed_rows", "Rows of tables with keys.", [], [(sum(each.rows for each in totals),)])
        yield family(
            "waiting_keys",
            "Keys that have been pushed, and have no row yet.",
            [],
            [(sum(each.waiting for each in totals),)],
        )
        yield family("admitted_rows_total", "Keys that have got a row.", [], [(counters.admitted_rows,)])
        yield family(
            "evicted_rows_total",
            "Rows that have gone for max_rows, or by age.",
            ["reason"],
            [("max_rows", counters.evicted_rows), ("age", counters.expired_rows)],
        )

    def _memory(self) -> Iterator[Metric]:
        store, allowance = self._runtime.store, self._runtime.memory.allowance
        devices = [(f"{each.type}:{each.index}", each) for each in store.inventory.devices]
        yield family("objects", "Variables, groups and tables with a shard here.", [], [(len(store.objects),)])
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
        yield histogram(
            "queue_wait_seconds",
            "Waits of requests, for that memory or for an object that another request holds.",
            ["resource"],
            [(["memory"], self._runtime.memory.waits), (["object"], self._counters.lock_waits)],
        )
