"""Runs a fuzzer's cases, and collects what went wrong."""

import itertools
import re
import time
from collections import Counter

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.fuzz.mutations import Dice

_BATCH = 100
_DICE = st.builds(
    Dice,
    st.randoms(use_true_random=True),
    st.binary(max_size=200),
    st.text(max_size=30),
    st.floats(),
    st.integers(-(2**63), 2**64 - 1),
)


class Campaign:
    """A number of cases, or a time. The same seed gives the same cases."""

    def __init__(self, *, cases=None, seconds=None, first_seed=0):
        self.outcomes = Counter()
        self.failures = {}  # The first input that gave each symptom.
        self._cases, self._seconds, self._first_seed = cases, seconds, first_seed

    def fail(self, symptom, evidence=""):
        self.failures.setdefault(re.sub(r"\d+", "N", symptom)[:200], f"{symptom}\n{str(evidence)[-3000:]}")

    def run(self, case, before_batch=lambda: None):
        """Nothing is shrunk: a daemon remembers earlier cases, so a second try is not the same case."""
        until_s = time.monotonic() + (self._seconds or 0)
        for number in range(self._cases // _BATCH) if self._cases else itertools.count():
            if self._seconds and time.monotonic() > until_s:
                return
            before_batch()

            @seed(self._first_seed + number)
            @settings(
                max_examples=_BATCH,
                database=None,
                deadline=None,
                derandomize=False,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(_DICE, st.integers(0, 2**32))
            def batch(dice, salt):
                dice.random.seed(repr((dice.random.random(), salt, dice.noise, dice.text, dice.real, dice.integer)))
                case(dice)

            batch()

    def report(self):
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self.outcomes.most_common())
        return "\n\n".join(
            [f"{self.outcomes.total()} cases: {counts}; {len(self.failures)} failures", *self.failures.values()]
        )
