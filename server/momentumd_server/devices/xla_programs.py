"""The programs that run on an accelerator. Only the XLA process imports this.

A program either changes planes in place and needs no more memory than a few scalars take, or takes memory and changes
nothing. So one that finds no memory can be run again.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from momentumd_server.devices.traced import formula_for
from momentumd_server.devices.xla_pieces import Part, Window

Planes: TypeAlias = tuple[jax.Array, ...]
Step: TypeAlias = Callable[[Any, Planes, jax.Array, jax.Array], Planes]  # A compiled-in choice, planes, grad, numbers.

_SCALARS_BYTES = 4096


def _as_lines_of(plane: jax.Array, data: jax.Array) -> jax.Array:
    return data.astype(plane.dtype).reshape(-1, *plane.shape[1:])


def _take(plane: jax.Array, part: Part, size: int) -> jax.Array:
    if isinstance(part, Window):
        lines = size * len(plane) // plane.size
        return lax.dynamic_slice_in_dim(plane, part.base, lines, allow_negative_indices=False)
    return jnp.take(plane, part.numbers, axis=0, mode="clip")


@functools.partial(jax.jit, static_argnames=("size", "dtype"))
def read(plane: jax.Array, part: Part, size: int, dtype: Any) -> jax.Array:
    return _take(plane, part, size).astype(dtype).ravel()


@functools.partial(jax.jit, donate_argnames="plane")
def write(plane: jax.Array, part: Part, data: jax.Array) -> jax.Array:
    lines = _as_lines_of(plane, data)
    if isinstance(part, Window):
        at = jnp.arange(data.size, dtype=jnp.int32).reshape(lines.shape)
        lines = jnp.where((at >= part.low) & (at < part.high), lines, _take(plane, part, data.size))
        return lax.dynamic_update_slice_in_dim(plane, lines, part.base, 0, allow_negative_indices=False)
    whole_lines = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(1, plane.ndim)), inserted_window_dims=(0,), scatter_dims_to_operand_dims=(0,)
    )
    return lax.scatter(plane, part.numbers[:, None], lines, whole_lines, unique_indices=True, mode="drop")


@functools.partial(jax.jit, donate_argnames="planes", static_argnames=("step", "choice"))
def step_whole(planes: Planes, grad: jax.Array, k: jax.Array, step: Step, choice: Any) -> Planes:
    return step(choice, planes, _as_lines_of(planes[0], grad), k)


@functools.partial(jax.jit, static_argnames=("step", "choice"))
def step_part(planes: Planes, part: Part, grad: jax.Array, k: jax.Array, step: Step, choice: Any) -> Planes:
    """Gives what to write. If this wrote it, one plane would be read while another changes, and XLA would copy both."""
    taken = tuple(_take(plane, part, grad.size) for plane in planes)
    return tuple(each.ravel() for each in step(choice, taken, _as_lines_of(planes[0], grad), k))


def apply_rule(rule: str, planes: Planes, grad: jax.Array, k: jax.Array) -> Planes:
    """`k` is the gradient's scale, then `Rule.numbers`."""
    return formula_for(rule, jnp).function(planes, grad, tuple(k))


@functools.lru_cache(maxsize=4096)
def steps_in_place(rule: str, planes: tuple[Any, ...], grad: Any, k: Any) -> bool:
    """Whether `step_whole` needs no memory for arrays of these `ShapeDtypeStruct`s.

    Built-in formulas are written so. For a traced one XLA may keep copies, as when one slot takes another's old value.
    """
    memory = step_whole.lower(planes, grad, k, apply_rule, rule).compile().memory_analysis()
    return memory is not None and bool(memory.temp_size_in_bytes <= _SCALARS_BYTES)


def raw_momentum(nesterov: bool, planes: Planes, grad: jax.Array, k: jax.Array) -> Planes:
    """If `k` is complex, the others hold complex numbers as pairs of real ones."""
    if jnp.iscomplexobj(k):
        var, accum, grad = (lax.complex(each.ravel()[0::2], each.ravel()[1::2]) for each in (*planes, grad))
        changed = _raw_momentum(nesterov, var, accum, grad, k)
        return tuple(jnp.stack([each.real, each.imag], axis=1).reshape(planes[0].shape) for each in changed)
    return _raw_momentum(nesterov, planes[0], planes[1], grad, k)


def _raw_momentum(nesterov: bool, var: jax.Array, accum: jax.Array, grad: jax.Array, k: jax.Array) -> Planes:
    lr, mu = k
    accum = accum * mu + grad
    return var - (grad * lr + accum * mu * lr if nesterov else accum * lr), accum
