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


# Rules, by the names of their kernels. Each takes the planes, the scaled gradient, and `Rule.numbers`.


def _decayed(g: jax.Array, w: jax.Array, decay: jax.Array) -> jax.Array:
    return jnp.where(decay != 0, g + decay * w, g)


def _momentum(planes: Planes, g: jax.Array, k: jax.Array) -> Planes:
    (w, a), (lr, mu, nesterov, decay) = planes, k
    g = _decayed(g, w, decay)
    a = mu * a + g
    return w - lr * jnp.where(nesterov != 0, g + mu * a, a), a


def _keras_momentum(planes: Planes, g: jax.Array, k: jax.Array) -> Planes:
    (w, v), (lr, mu, nesterov, decay) = planes, k
    v = mu * v - lr * g
    return _decayed(w, w, -decay * lr) + jnp.where(nesterov != 0, mu * v - lr * g, v), v


def _adagrad(planes: Planes, g: jax.Array, k: jax.Array) -> Planes:
    (w, total), (lr, decay, initial, eps) = planes, k
    g = _decayed(g, w, decay)
    total = total + g * g
    return w - lr * (g / (jnp.sqrt(total + initial) + eps)), total


def _adam(planes: Planes, g: jax.Array, k: jax.Array) -> Planes:
    (w, m, v, *most), (rate, mix, beta, mix_squares, unbias, eps, decay, shrink) = planes, k
    g = _decayed(g, w, decay)
    m, v = m + mix * (g - m), beta * v + mix_squares * g * g
    most = [jnp.maximum(each, v) for each in most]
    return w * shrink - rate * (m / (jnp.sqrt(most[0] if most else v) * unbias + eps)), m, v, *most


_RULES: dict[str, Callable[[Planes, jax.Array, jax.Array], Planes]] = {
    "momentum": _momentum,
    "keras_momentum": _keras_momentum,
    "adagrad": _adagrad,
    "adam": _adam,
    "amsgrad": _adam,
    "average": lambda planes, g, _: (planes[0] - g,),
}


def _apply(rule: str, planes: Planes, grad: jax.Array, k: jax.Array) -> Planes:
    """A rule treats the two parts of a complex number as two real ones."""
    if not jnp.iscomplexobj(grad):
        return _RULES[rule](planes, k[0] * grad, k[1:])
    real, imaginary = (_apply(rule, tuple(map(part, planes)), part(grad), k) for part in (jnp.real, jnp.imag))
    return tuple(map(lax.complex, real, imaginary))


@functools.partial(jax.jit, static_argnames=("size", "dtype"))
def read(plane: jax.Array, part: Part, size: int, dtype: Any) -> jax.Array:
    return _take(plane, part, size).astype(dtype)


@functools.partial(jax.jit, donate_argnames="plane")
def write(plane: jax.Array, part: Part, data: jax.Array) -> jax.Array:
    return _change((plane,), part, data.size, lambda _: (data.astype(plane.dtype),))[0]


@functools.partial(jax.jit, donate_argnames="planes", static_argnames="rule")
def update(planes: Planes, part: Part, grad: jax.Array, k: jax.Array, rule: str) -> Planes:
    """`k` is the gradient's scale, then `Rule.numbers`."""
    return _change(planes, part, grad.size, lambda old: _apply(rule, old, grad.astype(old[0].dtype), k))


@functools.partial(jax.jit, donate_argnames="planes", static_argnames="nesterov")
def raw_momentum(planes: Planes, part: Part, grad: jax.Array, k: jax.Array, nesterov: bool) -> Planes:
    def step(old: Planes) -> Planes:
        (var, accum), lr, mu = old, k[0], k[1]
        accum = accum * mu + grad
        return var - (grad * lr + accum * mu * lr if nesterov else accum * lr), accum

    return _change(planes, part, grad.size, step)
