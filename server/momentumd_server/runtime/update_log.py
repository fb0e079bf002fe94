"""A group's latest updates, for the status page and the alert on their norm. It does not outlive the process."""

import math
import statistics
import sys
from collections import deque

from momentumd_protos.v1.rounds_pb2 import UpdateReport

UPDATES_KEPT = 64
_LEAP_FACTOR = 5.0  # Times the median of the norms before it.
_NORMS_COMPARED, _NORMS_LEAST = 16, 5


class UpdateLog:
    def __init__(self) -> None:
        self.updates: deque[UpdateReport] = deque(maxlen=UPDATES_KEPT)
        self._norms: deque[float] = deque(maxlen=_NORMS_COMPARED)  # Without zeros, which empty rounds have.

    def note(self, update: UpdateReport, squared_norm: float) -> bool:
        """Fills in the norm. Returns whether it has leapt."""
        update.norm = norm = math.sqrt(squared_norm) if math.isfinite(squared_norm) else sys.float_info.max
        update.is_leap = len(self._norms) >= _NORMS_LEAST and norm > _LEAP_FACTOR * statistics.median(self._norms)
        if norm:
            self._norms.append(norm)
        self.updates.append(update)
        return update.is_leap
