"""Embedding modules whose rows are in a table. A trainer holds only the rows of its batch."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch.nn import functional

import momentumd as md
from momentumd._adapter_core.table_link import TableLink
from momentumd.torch._arrays import to_array, to_tensor
from momentumd.torch._row_gradients import RowGradients
from momentumd_common import dtypes
from momentumd_common.dtypes import Array
from momentumd_common.rules import Rule

_ROWS = "rows"  # The name of a module's parameter, which it has only while that has a gradient.
_PYTORCH_ONLY = {"max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False}  # With the values that do nothing.

Wanted: TypeAlias = list[tuple[md.Table, Array]]  # Each table once, with distinct ids in order.

# What `embed` has gathered, by table: ids in order, and their rows.
_gathered: ContextVar[Mapping[str, tuple[Array, Array]]] = ContextVar("gathered")


class TableModule(torch.nn.Module):
    """Reads rows of the table `name`, and keeps their gradients for a `TableOptimizer`.

    The row `padding_idx` reads as zeros, and is never updated. With `freeze`, no row is. Other options go to
    `client.table`; `init` is "normal" unless it is given, and may be a tensor. With `keys` among them, leave
    `num_embeddings` out, and give it a tensor of int64 or uint64, or a list or NumPy array of strings.
    """

    def __init__(
        self,
        client: md.Client,
        name: str,
        num_embeddings: int | None = None,
        embedding_dim: int | None = None,
        *,
        rule: Rule | None = None,
        padding_idx: int | str | None = None,
        freeze: bool = False,
        init: Any = "normal",
        dtype: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        options.pop("sparse", None)  # A table's gradients always are.
        for option, inert in _PYTORCH_ONLY.items():
            if options.pop(option, inert) != inert:
                raise md.InvalidArgument(f"the table {name!r} cannot apply {option}; leave it out", "BAD_SPEC")
        if isinstance(init, torch.Tensor):
            init, dtype = to_array(init), dtype or init.dtype
        if isinstance(dtype, torch.dtype):
            dtype = str(dtype).removeprefix("torch.")
        table = client.table(name, num_embeddings, embedding_dim, rule=rule, init=init, dtype=dtype, **options)
        self._link = TableLink(client, table)
        self._table_dtype = table.dtype
        self.num_embeddings, self.embedding_dim = None if table.keys else table.rows, table.dim
        if isinstance(padding_idx, numbers.Integral) and self.num_embeddings:
            padding_idx = int(padding_idx)
            if not -self.num_embeddings <= padding_idx < self.num_embeddings:
                raise md.InvalidArgument(
                    f"padding_idx {padding_idx} is outside {name!r}, which has {self.num_embeddings} rows",
                    "INDEX_OUT_OF_RANGE",
                )
            padding_idx %= self.num_embeddings
        self.padding_idx = padding_idx
        self._padding = None if padding_idx is None else self._checked([padding_idx])
        self.freeze = freeze
        self._gradients = RowGradients(table.dim, table.dtype)
        # Never read, but it follows `to()`, and so gives the output's device and dtype.
        self.register_buffer("_like", to_tensor(np.zeros(1, table.dtype)), persistent=False)

    @property
    def client(self) -> md.Client:
        return self._link.opened()[0]

    @property
    def table(self) -> md.Table:
        return self._link.opened()[1]

    def connect(self, client: md.Client) -> None:
        """Uses the table of this name through another client, as an unpickled module may have to."""
        self._link = TableLink(client, client.table(self._link.name, dim=self.embedding_dim))

    def extra_repr(self) -> str:
        return f"{self._link.name!r}, {self.num_embeddings or 'keys'}, {self.embedding_dim}"

    def gradients(self) -> tuple[Array, Array] | None:
        """The distinct ids of every backward pass since `zero_grad`, and their summed gradients."""
        return self._gradients.arrays()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._gradients.parameter.grad = None
        self._show_gradients()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same table, and no gradients."""
        state: dict[str, Any] = super().__getstate__()
        parameters = {name: each for name, each in self._parameters.items() if name != _ROWS}
        return state | {"_parameters": parameters, "_gradients": RowGradients(self.embedding_dim, self._table_dtype)}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + _ROWS, None)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._parameters.pop(_ROWS, None)
        super()._load_from_state_dict(*arguments)
        self._show_gradients()

    def _show_gradients(self) -> None:
        """`parameters()` lists them for clipping and `zero_grad`. Optimizers and DDP are made when there are none."""
        if self._gradients.parameter.grad is None:
            self._parameters.pop(_ROWS, None)
        else:
            self._parameters[_ROWS] = self._gradients.parameter

    def _checked(self, ids: Any) -> Array:
        return self.table._handle.checked_ids(to_array(ids) if isinstance(ids, torch.Tensor) else ids)

    @torch.compiler.disable
    def _look_up(self, given: Any) -> tuple[torch.Tensor, torch.Tensor, int | None]:
        """Each row once, so that none travels twice; where each of the ids is among them; and where the padding is."""
        self._show_gradients()
        ids = self._checked(given)
        distinct, positions = np.unique(ids.ravel(), return_inverse=True)
        rows = to_tensor(self._gather(distinct)).to(self._like)
        trained: Array | slice = slice(None)
        padding_at = None
        if self._padding is not None and (is_padding := distinct == self._padding).any():
            trained, padding_at = ~is_padding, int(is_padding.argmax())
            rows[padding_at] = 0
        if torch.is_grad_enabled() and not self.freeze:

            def keep(leaf: torch.Tensor) -> None:
                self._gradients.add(distinct[trained], leaf.grad[trained])
                leaf.grad = None
                self._show_gradients()

            # Unlike a tensor's hook, this one does not run for `torch.autograd.grad`.
            rows.requires_grad_().register_post_accumulate_grad_hook(keep)
        return rows, torch.from_numpy(positions.reshape(ids.shape)).to(rows.device), padding_at

    def _gather(self, ids: Array) -> Array:
        if found := _gathered.get({}).get(self._link.name):
            known, rows = found
            at = np.searchsorted(known, ids)
            if (at < len(known)).all() and np.array_equal(known[at], ids):
                return rows.take(at, axis=0)
        return self.table.gather(ids)


class Embedding(TableModule):
    """`torch.nn.Embedding` over the table `name`. Other options go to `client.table`."""

    def forward(self, ids: Any) -> torch.Tensor:
        rows, positions, _ = self._look_up(ids)
        return functional.embedding(positions, rows)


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
        self, ids: Any, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        rows, positions, padding_at = self._look_up(ids)
        return functional.embedding_bag(
            positions,
            rows,
            None if offsets is None else offsets.to(rows.device, positions.dtype),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding_at,
        )


def client_of(modules: Iterable[TableModule]) -> md.Client:
    clients = {module.client for module in modules}
    if len(clients) != 1:
        raise md.InvalidArgument(f"expected table modules of one client, but found {len(clients)} clients", "BAD_SPEC")
    return clients.pop()


@torch.compiler.disable
def embed(lookups: Sequence[tuple[Any, ...]]) -> list[torch.Tensor]:
    """`[module(ids, *others) for module, ids, *others in lookups]`, in one exchange."""
    if not lookups:
        return []
    wanted = wanted_by(lookups)
    return embed_with(lookups, wanted, client_of(module for module, *_ in lookups).gather(wanted))


def wanted_by(lookups: Sequence[tuple[Any, ...]]) -> Wanted:
    """A table may come twice, as it does for positive and negative samples."""
    by_table: dict[str, tuple[md.Table, list[Array]]] = {}
    for module, ids, *_ in lookups:
        if type(module).forward in (Embedding.forward, EmbeddingBag.forward):  # Another may look other ids up.
            by_table.setdefault(module.table.name, (module.table, []))[1].append(module._checked(ids).ravel())
    return [(table, dtypes.distinct(np.concatenate(parts))) for table, parts in by_table.values()]


def embed_with(lookups: Sequence[tuple[Any, ...]], wanted: Wanted, rows: Sequence[Array]) -> list[torch.Tensor]:
    token = _gathered.set({table.name: (ids, its_rows) for (table, ids), its_rows in zip(wanted, rows, strict=True)})
    try:
        return [module(*arguments) for module, *arguments in lookups]
    finally:
        _gathered.reset(token)
