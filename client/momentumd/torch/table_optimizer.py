"""The optimizer of embeddings that live in tables."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import momentumd as md
from momentumd.torch.embedding import TableModule, client_of
from momentumd_protos.dtypes import Array


class TableOptimizer(torch.optim.Optimizer):
    """Pushes the gradients of every `Embedding` and `EmbeddingBag` in `model`, in one exchange.

    Each table applies its own rule. `lr` replaces their rates, and is what a scheduler changes.
    """

    def __init__(self, model: torch.nn.Module, lr: float | None = None) -> None:
        self._modules = [module for module in model.modules() if isinstance(module, TableModule)]
        if not self._modules:
            raise md.InvalidArgument("the model has no momentumd.torch.Embedding or EmbeddingBag", "BAD_SPEC")
        self._client = client_of(self._modules)
        super().__init__([{"params": []}], {"lr": lr})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Pushes the gradients and drops them, since the model's own `zero_grad` cannot reach them."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # Modules that share a table make one update, as tied weights do.
        by_table: dict[str, tuple[md.Table, list[tuple[Array, Array]]]] = {}
        for module in self._modules:
            if found := module.gradients():
                by_table.setdefault(module.table.name, (module.table, []))[1].append(found)
        pushes = [
            (table, np.concatenate([ids for ids, _ in parts]), np.concatenate([rows for _, rows in parts]))
            for table, parts in by_table.values()
        ]
        self.zero_grad()
        if pushes:
            lr = self.param_groups[0]["lr"]
            self._client.push(pushes, lr=None if lr is None else float(lr))
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for module in self._modules:
            module.zero_grad()
