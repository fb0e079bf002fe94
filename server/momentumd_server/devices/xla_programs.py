"""The programs that run on an accelerator. Only the XLA process imports this.

XLA compiles anew for every shape. So a part of a block is always a power of two long: a *window* of elements with
a mask, or a list of rows padded with one that does not exist. Planes are donated, and so updated in place.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax import lax

Planes: TypeAlias = tuple[jax.Array, ...]
Step: TypeAlias = Callable[[Any, Planes, jax.Array, jax.Array], Planes]  # A compiled-in choice, planes, grad, numbers.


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


@functools.partial(jax.jit, donate_argnames="plane")
def write(plane: jax.Array, part: Window | Rows, data: jax.Array) -> jax.Array:
    data = data.astype(plane.dtype)
    if isinstance(part, Window):
        at = jnp.arange(data.size)
        data = jnp.where((at >= part.low) & (at < part.high), data, _take(plane, part, data.size))
        return lax.dynamic_update_slice(plane, data, (part.base,))
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=(1,), inserted_window_dims=(), scatter_dims_to_operand_dims=(0,)
    )
    return lax.scatter(plane, part.starts[:, None], data.reshape(part.starts.size, -1), numbers, mode="drop")


@functools.partial(jax.jit, donate_argnames="planes", static_argnames=("step", "choice"))
def _step_whole(planes: Planes, grad: jax.Array, k: jax.Array, step: Step, choice: Any) -> Planes:
    return step(choice, planes, grad.astype(planes[0].dtype), k)


@functools.partial(jax.jit, static_argnames=("step", "choice"))
def _step_part(planes: Planes, part: Part, grad: jax.Array, k: jax.Array, step: Step, choice: Any) -> Planes:
    return step(choice, tuple(_take(plane, part, grad.size) for plane in planes), grad.astype(planes[0].dtype), k)


def _change(planes: Planes, part: Part, grad: jax.Array, k: jax.Array, step: Step, choice: Any) -> Planes:
    if part is None:
        return cast(Planes, _step_whole(planes, grad, k, step, choice))
    # In one program, each plane would be read while another is written, and XLA would copy them whole.
    changed = _step_part(planes, part, grad, k, step, choice)
    return tuple(write(plane, part, data) for plane, data in zip(planes, changed, strict=True))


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


def _raw_momentum(nesterov: bool, planes: Planes, grad: jax.Array, k: jax.Array) -> Planes:
    (var, accum), (lr, mu) = planes, k
    accum = accum * mu + grad
    return var - (grad * lr + accum * mu * lr if nesterov else accum * lr), accum


def update(planes: Planes, part: Part, grad: jax.Array, k: Any, rule: str) -> Planes:
    """`k` is the gradient's scale, then `Rule.numbers`."""
    return _change(planes, part, grad, k, _apply, rule)


def raw_momentum(planes: Planes, part: Part, grad: jax.Array, k: Any, nesterov: bool) -> Planes:
    return _change(planes, part, grad, k, _raw_momentum, nesterov)
