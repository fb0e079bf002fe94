"""What a daemon counts. Only the event loop writes here, so a count costs no lock; a scrape reads copies."""

from collections import Counter
from dataclasses import dataclass, field

from momentumd_common.layout import Kind
from momentumd_server.metrics.distribution import Distribution
from momentumd_server.metrics.grpc_counts import GrpcCounts

LANES = ("shm", "tcp")
TRANSPORTS = (*LANES, "grpc", "master", "tensorflow")
_STALENESS_BOUNDS = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)
_ROUND_SECONDS_BOUNDS = (0.01, 0.05, 0.25, 1, 2.5, 10, 30, 60, 150, 300, 600, 1800, 3600)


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
        self.late_counted_gradients = self.clipped_gradients = self.norm_leaps = 0
        self.admitted_rows = self.evicted_rows = self.expired_rows = 0
        self.open_lanes = dict.fromkeys(LANES, 0)
        self.masters_lanes = 0  # Those of `open_lanes` that masters opened, and keep after their clients have gone.
        self.fallbacks: Counter[tuple[str, str]] = Counter()  # By lane and reason.
        self.short_rounds = 0  # Closed by their quorum, with fewer trainers than their size.
        self.round_seconds = Distribution(_ROUND_SECONDS_BOUNDS)
        self.staleness = Distribution(_STALENESS_BOUNDS)
        self.lock_waits = Distribution()
        self.grpc = GrpcCounts()
