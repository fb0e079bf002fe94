"""What a daemon counts. Only the event loop writes here, so a count costs no lock; a scrape reads copies."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from momentumd_protos.layout import Kind

LANES = ("shm", "tcp")
TRANSPORTS = (*LANES, "grpc", "master", "tensorflow")
SECONDS_BOUNDS = (5e-5, 1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Distribution:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...] = SECONDS_BOUNDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass(slots=True)
class TransportCounts:
    outcomes: Counter[str] = field(default_factory=lambda: Counter(OK=0))  # By status code.
    seconds: Distribution = field(default_factory=Distribution)
    received_bytes: int = 0
    sent_bytes: int = 0


class Counters:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.transports = {name: TransportCounts() for name in TRANSPORTS}
        self.updates = dict.fromkeys(Kind, 0)
        self.repeats = self.stale_gradients = self.late_gradients = self.closed_rounds = self.voided_rounds = 0
        self.open_lanes = dict.fromkeys(LANES, 0)
        self.fallbacks: Counter[tuple[str, str]] = Counter()  # By lane and reason.
