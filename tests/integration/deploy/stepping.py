"""The test's end of `stepper.py`."""

import json
import sys
from pathlib import Path

import pytest


class Stepper:
    def __init__(self, machine, *transports, **options):
        self._process = machine.spawn(sys.executable, Path(__file__).with_name("stepper.py"), *transports, **options)
        self._transports = len(transports)
        self._steps = 0

    def begin(self):
        self._process.popen.stdin.write(b"step\n")
        self._steps += self._transports

    def finish(self):
        """Checks that every step so far was applied once on every task, with its momentum kept."""
        report = json.loads(self._process.read_line())
        expected = 1 - sum(0.1 * (1 - 0.9**step) / (1 - 0.9) for step in range(1, self._steps + 1))
        assert (report["version"], report["values"]) == (self._steps, [pytest.approx(expected, abs=1e-5)])
        return report

    def step(self):
        self.begin()
        return self.finish()
