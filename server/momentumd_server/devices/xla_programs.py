"""The programs that run on an accelerator. Only the XLA process imports this.

XLA compiles anew for every shape. So a part of a block is always a power of two long: a *window* of elements with
a mask, or a list of rows padded with one that does not exist. Planes are donated, and so updated in place.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from momentumd_protos.rules import Rule

Planes: TypeAlias = tuple[jax.Array, ...]


class Window(NamedTuple):
    """Elements from `base`, of which those from `low` to `high` count."""

    base: Any
    low: Any
    high: Any


class Rows(NamedTuple):
    starts: Any  # The first element of each row.


Part: TypeAlias = Window | Rows | None  # None is the whole block.


def _take(plane: jax.Array, part: Part, size: int) -> jax.Array:
    if isinstance(part, Window):
        return lax.dynamic_slice(plane, (part.base,), (size,))
    if isinstance(part, Rows):
        numbers = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,))
        return lax.gather(plane, part.starts[:, None], numbers, (size // part.starts.size,), mode="clip").ravel()
    return plane


def _change(planes: Planes, part: Part, size: int, change: Callable[[Planes], Planes]) -> Planes:
    old = tuple(_take(plane, part, size) for plane in planes)
    new = change(old)
    if part is None:
        return new
    if isinstance(part, Window):
        at = jnp.arange(size)
        new = tuple(jnp.where((at >= part.low) & (at < part.high), *pair) for pair in zip(new, old, strict=True))
    # Without this, XLA reads the old planes while writing the new ones, and so has to copy them whole.
    new = lax.optimization_barrier(new)  # type: ignore[no-untyped-call]
    pairs = zip(planes, new, strict=True)
    if isinstance(part, Window):
        return tuple(lax.dynamic_update_slice(plane, values, (part.base,)) for plane, values in pairs)
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=(1,), inserted_window_dims=(), scatter_dims_to_operand_dims=(0,)
    )
    rows = part.starts.size
    return tuple(
        lax.scatter(plane, part.starts[:, None], values.reshape(rows, -1), numbers, mode="drop")
        for plane, values in pairs
    )


def _momentum(planes: Planes, g: jax.Array, k: jax.Array, nesterov: bool, keras: bool, decays: bool) -> Planes:
    (w, slot), lr, mu, decay = planes, k[0], k[1], k[2]
    if keras:
        w = w - w * decay * lr if decays else w
        v = mu * slot - lr * g
        return w + (mu * v - lr * g if nesterov else v), v
    g = g + decay * w if decays else g
    a = mu * slot + g
    return w - lr * (g + mu * a if nesterov else a), a


def rule_arguments(rule: Rule, lr: float) -> tuple[Callable[..., Planes], list[float], tuple[bool, ...]]:
    """The rule's function, its numbers, and the choices that are compiled in."""
    return (
        _momentum,
        [lr, rule.momentum, rule.weight_decay],
        (rule.nesterov, rule.form == "keras", rule.weight_decay != 0),
    )


@functools.partial(jax.jit, static_argnames=("size", "dtype"))
def read(plane: jax.Array, part: Part, size: int, dtype: Any) -> jax.Array:
    return _take(plane, part, size).astype(dtype)


@functools.partial(jax.jit, donate_argnames="plane")
def write(plane: jax.Array, part: Part, data: jax.Array) -> jax.Array:
    return _change((plane,), part, data.size, lambda _: (data.astype(plane.dtype),))[0]


@functools.partial(jax.jit, donate_argnames="planes", static_argnames=("rule", "choices"))
def update(
    planes: Planes, part: Part, grad: jax.Array, k: jax.Array, rule: Callable[..., Planes], choices: tuple[bool, ...]
) -> Planes:
    return _change(planes, part, grad.size, lambda old: rule(old, grad.astype(old[0].dtype), k, *choices))


@functools.partial(jax.jit, donate_argnames="planes", static_argnames="nesterov")
def raw_momentum(planes: Planes, part: Part, grad: jax.Array, k: jax.Array, nesterov: bool) -> Planes:
    def step(old: Planes) -> Planes:
        (var, accum), lr, mu = old, k[0], k[1]
        accum = accum * mu + grad
        return var - (grad * lr + accum * mu * lr if nesterov else accum * lr), accum

    return _change(planes, part, grad.size, step)
