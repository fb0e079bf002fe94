"""The round of federated averaging that every system is asked for, and the replay that says whether it did it.

Each trainer "trains" by subtracting a fixed drift of its own from the global weights. The weighted mean of
`global − local` is then applied with momentum, and every trainer gets the result.
"""

import math
from dataclasses import dataclass

import numpy as np

from benchmarks.resnet import Shapes
from benchmarks.workloads import Arrays, WrongResult

TRAINER_WEIGHTS = (1, 2, 3, 4)
LR = 1.0
MOMENTUM = 0.9
CHECKED_STRIDE = 61  # A prime, so that the sample does not line up with shards or pages.
TOLERANCE = 1e-4  # Of values near 1. One trainer left out of one round moves them by a thousandth or more.


@dataclass(frozen=True)
class Work:
    shapes: Shapes
    rounds: int  # The first warms up.

    def initial(self) -> np.ndarray:
        return self._random(seed=0)

    def drift(self, trainer: int) -> np.ndarray:
        return self._random(seed=1 + trainer) * np.float32(0.02)

    def tensors(self, flat: np.ndarray) -> Arrays:
        """Views of `flat`."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        parts = np.split(flat, ends[:-1])
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def expected_sample(self) -> np.ndarray:
        drifts = [sample([self.drift(trainer)]) for trainer in range(len(TRAINER_WEIGHTS))]
        mean = np.average(drifts, axis=0, weights=TRAINER_WEIGHTS)
        values, velocity = sample([self.initial()]).astype(float), np.zeros_like(mean)
        for _ in range(self.rounds):
            velocity = MOMENTUM * velocity + mean
            values -= LR * velocity
        return values

    def _random(self, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).random(sum(map(math.prod, self.shapes.values())), np.float32)


@dataclass(frozen=True)
class Outcome:
    ends_s: list[float]  # When each round ended, by the machine's monotonic clock.
    sample: np.ndarray  # Of the last values.


def sample(tensors: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([each.ravel() for each in tensors])[::CHECKED_STRIDE].copy()


def checked_median_ms(system: str, outcomes: list[Outcome], expected: np.ndarray) -> float:
    """A round ends when its last trainer has the values."""
    for outcome in outcomes:
        if not (error := np.abs(outcome.sample - expected).max()) <= TOLERANCE:
            raise WrongResult(f"{system}'s values are up to {error:.3g} from those of the replay")
    return 1000 * float(np.median(np.diff(np.max([each.ends_s for each in outcomes], axis=0))))
