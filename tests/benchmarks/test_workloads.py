import numpy as np
import pytest

from benchmarks.resnet import resnet50_shapes
from benchmarks.workloads import (
    DENSE,
    LR,
    MOMENTUM,
    SMALL,
    Arrays,
    GroupTrainer,
    GroupWorkload,
    TableTrainer,
    TableWorkload,
    Trainer,
    WrongResult,
    equal_tensors,
)


class NumpyGroup:
    def __init__(self, workload: GroupWorkload, lost_step: int | None):
        self.values = workload.initial()
        self.velocities = {name: np.zeros_like(value) for name, value in self.values.items()}
        self.lost_step = lost_step
        self.steps = 0

    def push(self, gradients: Arrays) -> None:
        self.steps += 1
        if self.steps != self.lost_step:
            for name, gradient in gradients.items():
                self.velocities[name] = MOMENTUM * self.velocities[name] + gradient
                self.values[name] -= LR * self.velocities[name]

    def step(self, gradients: Arrays, out: Arrays) -> None:
        self.push(gradients)
        for name, value in self.values.items():
            out[name][...] = value

    def pull(self) -> Arrays:
        return self.values


class NumpyTable:
    def __init__(self, workload: TableWorkload, lost_step: int | None):
        self.values = workload.initial()
        self.velocities = np.zeros_like(self.values)
        self.lost_step = lost_step
        self.steps = 0

    def gather(self, ids: np.ndarray) -> np.ndarray:
        return self.values[ids]

    def push(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        self.steps += 1
        if self.steps != self.lost_step:
            self.velocities[ids] = MOMENTUM * self.velocities[ids] + gradients
            self.values[ids] -= LR * self.velocities[ids]


def trained(workload: GroupWorkload | TableWorkload, steps: int, lost_step: int | None = None) -> Trainer:
    trainer: Trainer
    if isinstance(workload, TableWorkload):
        trainer = TableTrainer(workload, NumpyTable(workload, lost_step))
    else:
        trainer = GroupTrainer(workload, NumpyGroup(workload, lost_step))
    for _ in range(steps):
        trainer.timed_step_ms()
    return trainer


RUNS = pytest.mark.parametrize(
    ("workload", "steps"),
    [(SMALL, 20_000), (equal_tensors(3), 500), (TableWorkload(rows=5000, dim=4, ids_per_step=1000), 50)],
    ids=["small", "dense", "sparse"],
)


def test_resnet50_has_its_known_size() -> None:
    assert len(resnet50_shapes()) == 161
    assert DENSE.size_bytes == 4 * 25_557_032


@RUNS
def test_check_accepts_a_correct_server(workload: GroupWorkload | TableWorkload, steps: int) -> None:
    trained(workload, steps).check()


@RUNS
def test_check_rejects_one_lost_step(workload: GroupWorkload | TableWorkload, steps: int) -> None:
    with pytest.raises(WrongResult):
        trained(workload, steps, lost_step=7).check()


def test_check_rejects_nan() -> None:
    values = SMALL.initial()
    values["w"][3] = np.nan
    with pytest.raises(WrongResult):
        SMALL.check(values, steps=0)
