"""The metrics of what a task does with others: its rounds and its peers."""

from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from momentumd_server.metrics.families import family, histogram
from momentumd_server.status.sources import Sources


class ClusterCollector(Collector):
    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    def collect(self) -> Iterator[Metric]:
        yield from self._rounds()
        others, silent = len(self._sources.roll.others), self._sources.roll.silent_tasks
        counts = (0, 0, others) if silent is None else (others - silent, silent, 0)
        rows = zip(("up", "down", "unknown"), counts, strict=True)
        yield family("peers", "The other daemons, as the last roll call found them.", ["state"], rows)

    def _rounds(self) -> Iterator[Metric]:
        counters, states = self._sources.counters, self._sources.rounds.states()
        begun = [each for each in states if each.arrived]
        for name, help_text, value in (
            ("rounds_total", "Rounds that this task decided and closed.", counters.closed_rounds),
            ("short_rounds_total", "Rounds that closed with fewer trainers than their size.", counters.short_rounds),
            ("voided_rounds_total", "Rounds that started again because a task had restarted.", counters.voided_rounds),
            ("late_gradients_total", "Gradients whose round had closed without them.", counters.late_gradients),
            (
                "late_counted_gradients_total",
                "Gradients in a later round than theirs.",
                counters.late_counted_gradients,
            ),
            ("clipped_gradients_total", "Gradients that clip_each scaled down.", counters.clipped_gradients),
            ("rounds_open", "Rounds that have a gradient, and have not closed.", len(begun)),
            ("rounds_held_up", "Rounds that a fault keeps from closing.", sum(bool(each.trouble) for each in states)),
            (
                "round_open_seconds",
                "The age of the oldest open round.",
                max((each.open_s for each in begun), default=0),
            ),
            (
                "round_missing_trainers",
                "Gradients that the open rounds still lack.",
                sum(max(each.size - len(each.arrived), 0) for each in begun),
            ),
        ):
            yield family(name, help_text, [], [(value,)])
        yield histogram(
            "round_seconds",
            "From a round's first gradient until it could close: the wait for stragglers.",
            [],
            [([], counters.round_seconds)],
        )
