"""Embedding modules whose rows are in a table. A trainer holds only the rows of its batch."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch.nn import functional

import momentumd as md
from momentumd.torch._arrays import to_array, to_tensor
from momentumd_protos.dtypes import Array
from momentumd_protos.rules import Rule


class TableModule(torch.nn.Module):
    """Reads rows of the table `name`, and keeps their gradients for a `TableOptimizer`.

    The row `padding_idx` reads as zeros, and is never updated. With `freeze`, no row is. Other options go to
    `client.table`; `init` is "normal" unless it is given, and may be a tensor.
    """

    def __init__(
        self,
        client: md.Client,
        name: str,
        num_embeddings: int | None = None,
        embedding_dim: int | None = None,
        *,
        rule: Rule | None = None,
        padding_idx: int | None = None,
        freeze: bool = False,
        init: Any = "normal",
        dtype: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(init, torch.Tensor):
            init, dtype = to_array(init), dtype or init.dtype
        if isinstance(dtype, torch.dtype):
            dtype = str(dtype).removeprefix("torch.")
        self.client = client
        self.table = client.table(name, num_embeddings, embedding_dim, rule=rule, init=init, dtype=dtype, **options)
        self.num_embeddings, self.embedding_dim = self.table.rows, self.table.dim
        if padding_idx is not None and not -self.num_embeddings <= padding_idx < self.num_embeddings:
            raise md.InvalidArgument(
                f"padding_idx {padding_idx} is outside {name!r}, which has {self.num_embeddings} rows",
                "INDEX_OUT_OF_RANGE",
            )
        self.padding_idx = None if padding_idx is None else padding_idx % self.num_embeddings
        self.freeze = freeze
        self._gradients: list[tuple[Array, Array]] = []
        # Never read, but it follows `to()`, and so gives the output's device and dtype.
        self.register_buffer("_like", to_tensor(np.zeros(1, self.table.dtype)), persistent=False)

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.num_embeddings}, {self.embedding_dim}"

    def gradients(self) -> tuple[Array, Array] | None:
        """The ids and gradients of every backward pass since `zero_grad`. An id may repeat."""
        if not self._gradients:
            return None
        ids, gradients = zip(*self._gradients, strict=True)
        return np.concatenate(ids), np.concatenate(gradients)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._gradients.clear()

    def _track(self, ids: Array, rows: Array) -> torch.Tensor:
        """The gathered `rows` as a tensor whose gradient will be kept."""
        trained: Array | slice = slice(None)
        if self.padding_idx is not None:
            trained = ids != self.padding_idx
            rows[~trained] = 0
        tensor = to_tensor(rows)
        if torch.is_grad_enabled() and not self.freeze:

            def keep(gradient: torch.Tensor) -> None:
                self._gradients.append((ids[trained], to_array(gradient)[trained].copy()))

            tensor.requires_grad_().register_hook(keep)
        return tensor.to(self._like)


def _distinct(ids: torch.Tensor) -> tuple[Array, torch.Tensor]:
    """Each id once, so that no row travels twice; and where each of `ids` is among them."""
    distinct, positions = torch.unique(ids, return_inverse=True)
    return to_array(distinct), positions


class Embedding(TableModule):
    """`torch.nn.Embedding` over the table `name`. Other options go to `client.table`."""

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return embed([(self, ids)])[0]


class EmbeddingBag(TableModule):
    """`torch.nn.EmbeddingBag` over a table. Its other arguments are those of `Embedding`."""

    def __init__(
        self,
        *arguments: Any,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise md.InvalidArgument(f"mode is 'sum', 'mean' or 'max', not {mode!r}", "BAD_SPEC")
        super().__init__(*arguments, **options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self, ids: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        distinct, positions = _distinct(ids)
        rows = self._track(distinct, self.table.gather(distinct))
        padding_at = np.flatnonzero(distinct == self.padding_idx).tolist() if self.padding_idx is not None else []
        return functional.embedding_bag(
            positions.to(rows.device),
            rows,
            None if offsets is None else offsets.to(rows.device, positions.dtype),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding_at[0] if padding_at else None,
        )


def client_of(modules: Iterable[TableModule]) -> md.Client:
    clients = {module.client for module in modules}
    if len(clients) != 1:
        raise md.InvalidArgument(f"expected table modules of one client, but found {len(clients)} clients", "BAD_SPEC")
    return clients.pop()


def embed(lookups: Sequence[tuple[Embedding, torch.Tensor]]) -> list[torch.Tensor]:
    """`[module(ids) for module, ids in lookups]`, in one exchange."""
    if not lookups:
        return []
    client = client_of(module for module, _ in lookups)
    wanted = [(module, *_distinct(ids)) for module, ids in lookups]
    gathered = _gather(client, [(module.table, ids) for module, ids, _ in wanted])
    outputs = []
    for (module, ids, positions), rows in zip(wanted, gathered, strict=True):
        weight = module._track(ids, rows)
        outputs.append(functional.embedding(positions.to(weight.device), weight))
    return outputs


def _gather(client: md.Client, wanted: Sequence[tuple[md.Table, Array]]) -> list[Array]:
    """`client.gather`, but a table may come twice, as it does for positive and negative samples."""
    by_table: dict[str, tuple[md.Table, list[Array]]] = {}
    for table, ids in wanted:
        by_table.setdefault(table.name, (table, []))[1].append(ids)
    joined = client.gather([(table, np.concatenate(parts)) for table, parts in by_table.values()])
    pieces = {
        name: iter(np.split(rows, np.cumsum([len(ids) for ids in parts[:-1]], dtype=int)))
        for (name, (_, parts)), rows in zip(by_table.items(), joined, strict=True)
    }
    return [next(pieces[table.name]) for table, _ in wanted]
