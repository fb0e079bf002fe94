"""Checks a large gradient for NaN while it arrives: its bytes are in the cache, and the receiver is partly idle."""

from collections import deque
from typing import Self

from momentumd_protos.dtypes import Array
from momentumd_server.devices.cpu import QUICK_BYTES_MAX, CpuBackend
from momentumd_server.runtime.plan import Plan


class EarlyCheck:
    """It only ever vouches for a payload. One that it has not vouched for gets the usual check, and its message."""

    def __init__(self, gradients: list[Array], host: CpuBackend) -> None:
        self._unchecked = deque(gradients)
        self._checked_bytes = 0
        self._host = host
        self._failed = False

    @classmethod
    def of(cls, plan: Plan, host: CpuBackend) -> Self | None:
        step = plan.steps[0]
        if plan.payload_bytes <= QUICK_BYTES_MAX or len(plan.steps) > 1 or step.op.by_rows or not step.must_be_finite:
            return None
        return cls([access.data for access in step.writes if access.data.size], host)

    @property
    def passed(self) -> bool:
        return not self._unchecked and not self._failed

    def advance(self, received_bytes: int) -> None:
        """Call it on the thread that receives."""
        while self._unchecked and not self._failed:
            data = self._unchecked[0]
            if not (count := min((received_bytes - self._checked_bytes) // data.itemsize, data.size)):
                return
            self._failed = not self._host.all_finite_now(data[:count])
            self._checked_bytes += count * data.itemsize
            self._unchecked[0] = data[count:]
            if count == data.size:
                self._unchecked.popleft()
