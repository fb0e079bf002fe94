"""The server's state for the two peers that are only transports: PyTorch's fused SGD does the update."""

import torch

from benchmarks.workloads import LR, MOMENTUM, TableWorkload, Workload


class GroupState:
    def __init__(self, values: list[torch.Tensor]):
        self.values = values
        self._velocities = [torch.zeros_like(value) for value in values]

    def update(self, gradients: list[torch.Tensor]) -> None:
        _fused_sgd(self.values, gradients, self._velocities)


class TableState:
    """torch.optim.SGD has no lazy sparse momentum, so the rows are gathered, updated and put back."""

    def __init__(self, values: torch.Tensor):
        self._values = values
        self._velocities = torch.zeros_like(values)

    def gather(self, ids: torch.Tensor) -> torch.Tensor:
        return self._values.index_select(0, ids)

    def update(self, ids: torch.Tensor, gradients: torch.Tensor) -> None:
        velocities = self._velocities.index_select(0, ids)
        torch.add(gradients, velocities, alpha=MOMENTUM, out=velocities)
        # Indexed assignment was a little faster than index_copy_ and index_add_.
        self._velocities[ids] = velocities
        self._values[ids] = self._values.index_select(0, ids).add_(velocities, alpha=-LR)


def make_state(workload: Workload) -> GroupState | TableState:
    if isinstance(workload, TableWorkload):
        return TableState(torch.from_numpy(workload.initial()))
    return GroupState([torch.from_numpy(value) for value in workload.initial().values()])


def _fused_sgd(values: list[torch.Tensor], gradients: list[torch.Tensor], velocities: list[torch.Tensor]) -> None:
    # The kernel behind torch.optim.SGD(fused=True), without the optimizer's work in Python.
    torch._fused_sgd_(
        values,
        gradients,
        velocities,
        weight_decay=0.0,
        momentum=MOMENTUM,
        lr=LR,
        dampening=0.0,
        nesterov=False,
        maximize=False,
        is_first_step=False,
    )
