"""Polls for a client's next request, where the event loop would sleep.

Waking a sleeping core takes as long as a small request does, and on a virtual machine longer.
"""

import asyncio
import os
import select
from time import monotonic

from momentumd_server.runtime.runtime import Runtime

_TURN_S = 1e-4  # The longest that anything else on the loop is kept waiting.


class Spinner:
    def __init__(self, runtime: Runtime, spin_s: float) -> None:
        self.spin_s = spin_s if len(os.sched_getaffinity(0)) > 1 else 0
        self._runtime = runtime
        self._last: select.poll | None = None

    async def becomes_readable(self, connection: "select.poll") -> bool:
        """Gives up as soon as the daemon has other work, which needs the core more."""
        last, self._last = self._last, connection
        until_s = monotonic() + self.spin_s
        while last is connection:
            await asyncio.sleep(0)
            now_s = monotonic()
            if self._last is not connection or self._runtime.running or now_s > until_s:
                break
            while monotonic() < now_s + _TURN_S:
                if connection.poll(0):
                    return True
                os.sched_yield()
        return False
