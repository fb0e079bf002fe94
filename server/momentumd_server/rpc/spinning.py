"""Keeps the event loop from sleeping between requests that come close together.

Waking a sleeping core takes as long as a small request does, and on a virtual machine longer.
"""

import asyncio
import os
from time import monotonic

from momentumd_server.runtime.runtime import Runtime


class Spinner:
    def __init__(self, runtime: Runtime, spin_s: float) -> None:
        self.spin_s = spin_s if len(os.sched_getaffinity(0)) > 1 else 0
        self._runtime = runtime
        self._loop = asyncio.get_running_loop()
        self._until_s = 0.0
        self._spinning = False

    def expect_request(self, now_s: float) -> None:
        self._until_s = now_s + self.spin_s
        if not self._spinning:
            self._spinning = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        """The loop polls every socket between turns. It stops for long requests, whose threads need the core."""
        self._spinning = monotonic() < self._until_s and not self._runtime.running
        if self._spinning:
            os.sched_yield()
            self._loop.call_soon(self._turn)
