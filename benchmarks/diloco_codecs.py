"""The speed of each codec on one core, for a whole model's Gaussian change."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.processes import Remote
from benchmarks.workloads import WrongResult

REPEATS, QUICK_REPEATS = 5, 1


class Coder:
    """It holds its process to one core. Threads that start later inherit that."""

    def __init__(self, count: int, repeats: int):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        self._values = np.random.default_rng(0).standard_normal(count, np.float32)
        self._repeats = repeats

    def speeds(self) -> dict[str, dict[str, float]]:
        from momentumd_common.codecs import ANSWER_CODECS, GRADIENT_CODECS  # After the process is held to its core.

        values = self._values
        speeds: dict[str, dict[str, float]] = {}
        for kind, codecs in (("a gradient", GRADIENT_CODECS), ("an answer", ANSWER_CODECS)):
            for name, codec in codecs.items():
                payload = codec.encode(values)  # The check also warms both up.
                if not np.linalg.norm(codec.decode(payload, values.size) - values) < np.linalg.norm(values):
                    raise WrongResult(f"{name} gives back {kind} that is no nearer to it than zeros are")
                found = speeds.setdefault(name, {})
                found[f"encode {kind}"] = self._mb_per_s(partial(codec.encode, values))
                found[f"decode {kind}"] = self._mb_per_s(partial(codec.decode, payload, values.size))
        return speeds

    def _mb_per_s(self, work: Callable[[], object]) -> float:
        times_s = []
        for _ in range(self._repeats):
            started_s = time.perf_counter()
            work()
            times_s.append(time.perf_counter() - started_s)
        return self._values.nbytes / 1e6 / statistics.median(times_s)


def measure(*, quick: bool) -> dict[str, dict[str, float]]:
    from benchmarks.diloco_work import count_of, model_shapes  # Only here, so that the coder starts without PyTorch.

    with Remote(Coder, count_of(model_shapes(quick)), QUICK_REPEATS if quick else REPEATS) as coder:
        return dict(coder.call("speeds"))
