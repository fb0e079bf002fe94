"""The model and inner steps of the DiLoCo benchmarks, and a replay of their rounds. torchft's trainers use it too.

A trainer "trains" by subtracting a fixed Gaussian drift of its own from its weights.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchmarks.federated_work import TOLERANCE, sample
from benchmarks.resnet import Shapes, resnet50_shapes
from benchmarks.workloads import WrongResult

OUTER_LR, OUTER_MOMENTUM = 0.7, 0.9  # With Nesterov's rule: the defaults of `momentumd.torch.DiLoCo`.
WEIGHT_SCALE, DRIFT_SCALE = 0.1, 0.01
QUICK_DIVISOR = 16


def model_shapes(quick: bool, divisor: int = 1) -> Shapes:
    """ResNet-50's tensors, each cut to a part of its rows."""
    divisor = QUICK_DIVISOR if quick else divisor
    return {name: (shape[0] // divisor, *shape[1:]) for name, shape in resnet50_shapes().items()}


def count_of(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def initial(shapes: Shapes) -> list[torch.Tensor]:
    return _gaussian(shapes, WEIGHT_SCALE, seed=0)


def drift(shapes: Shapes, trainer: int) -> list[torch.Tensor]:
    return _gaussian(shapes, DRIFT_SCALE, seed=1 + trainer)


def _gaussian(shapes: Shapes, scale: float, seed: int) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.empty(shape).normal_(0, scale, generator=generator) for shape in shapes.values()]


def sample_of(tensors: Sequence[torch.Tensor]) -> np.ndarray:
    return np.concatenate([sample([each.detach().numpy()]) for each in tensors])


class Drifting(torch.optim.Optimizer):
    """An inner optimizer. A step moves the next of every tensor's `stripes`, and sleeps for the rest of `step_s`."""

    def __init__(self, model: torch.nn.Module, drifts: Sequence[torch.Tensor], stripes: int = 1, step_s: float = 0):
        super().__init__(model.parameters(), {})
        self.on_start: Callable[[float], None] = lambda started_s: None
        self.ended_s = math.nan
        self._drifts, self._stripes, self._step_s = drifts, stripes, step_s
        self._steps = 0

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        started_s = time.monotonic()
        self.on_start(started_s)
        stripe = self._steps % self._stripes
        for parameter, change in zip(self.param_groups[0]["params"], self._drifts, strict=True):
            start, stop = (parameter.numel() * edge // self._stripes for edge in (stripe, stripe + 1))
            parameter.view(-1)[start:stop].sub_(change.view(-1)[start:stop])
        self._steps += 1
        time.sleep(max(started_s + self._step_s - time.monotonic(), 0))
        self.ended_s = time.monotonic()


@dataclass(frozen=True)
class Hold:
    """When a trainer's last inner step ended, and when it could begin the next, by the machine's monotonic clock."""

    from_s: float
    until_s: float


class Trainer:
    """What both systems' trainers have. A subclass may put a wrapper of the inner optimizer in `optimizer`."""

    def __init__(self, shapes: Shapes, index: int, stripes: int = 1, step_s: float = 0):
        torch.set_num_threads(1)  # The trainers share the cores.
        self.model = torch.nn.ParameterList(initial(shapes))
        self.inner = Drifting(self.model, drift(shapes, index), stripes, step_s)
        self.optimizer: torch.optim.Optimizer = self.inner

    def round(self) -> Hold:
        """For a trainer whose rounds have one inner step."""
        self.optimizer.step()
        return Hold(self.inner.ended_s, time.monotonic())

    def sample(self) -> np.ndarray:
        return sample_of(list(self.model))


def call_all(trainers: Sequence[Any], method: str) -> list[Any]:
    """Calls it on every `Remote` or `Forked` at once, when all have been built."""
    for trainer in trainers:
        trainer.wait_until_built()
    for trainer in trainers:
        trainer.submit(method)
    return [trainer.result() for trainer in trainers]


class Replay:
    """A sample of the values that rounds of one inner step should give."""

    def __init__(self, shapes: Shapes, trainers: int, rounds: int):
        self._start = sample_of(initial(shapes))
        mean = np.mean([sample_of(drift(shapes, each)) for each in range(trainers)], axis=0, dtype=float)
        self._end, velocity = self._start.astype(float), np.zeros_like(mean)
        for _ in range(rounds):
            velocity = OUTER_MOMENTUM * velocity + mean
            self._end -= OUTER_LR * (mean + OUTER_MOMENTUM * velocity)

    def require_equal(self, system: str, samples: Sequence[np.ndarray]) -> None:
        for values in samples:
            if not (error := np.abs(values - self._end).max()) <= TOLERANCE:
                raise WrongResult(f"{system}'s values are up to {error:.3g} from those of the replay")

    def require_nearer(self, system: str, samples: Sequence[np.ndarray]) -> None:
        """For compressed rounds, which leave part of each change for later ones."""
        for values in samples:
            if not np.linalg.norm(values - self._end) < np.linalg.norm(self._start - self._end):
                raise WrongResult(f"{system}'s values are no nearer to those of the replay than at the start")
