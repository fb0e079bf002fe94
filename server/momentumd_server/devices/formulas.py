"""Each rule's arithmetic, written once. Numba compiles it for one element, and XLA for whole arrays.

A formula takes the planes (the values, then the slots), the gradient, and `k`: the gradient's scale, then
`Rule.numbers`. It returns the new planes. It may use operators and the functions of this file, and may not branch.

Journals are replayed through these, so the order of their operations is part of the stored format.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Value: TypeAlias = Any  # A number under Numba, and an array under XLA.
Values: TypeAlias = tuple[Value, ...]


# These are written for arrays. `kernels.py` gives each its meaning for one number.


def where(condition: Value, chosen: Value, otherwise: Value) -> Value:
    return chosen.__array_namespace__().where(condition, chosen, otherwise)


def sqrt(value: Value) -> Value:
    return value.__array_namespace__().sqrt(value)


def maximum(first: Value, second: Value) -> Value:
    return first.__array_namespace__().maximum(first, second)


def minimum(first: Value, second: Value) -> Value:
    return first.__array_namespace__().minimum(first, second)


def sign(value: Value) -> Value:
    return value.__array_namespace__().sign(value)


def constant(number: float, like: Value) -> Value:
    """A number in the precision of `like`. Under Numba a bare one would make all that follows float64."""
    return like.__array_namespace__().asarray(number, dtype=like.dtype)


def spread(value: Value, like: Value) -> Value:
    """Makes a plane of what may be one number."""
    return like.__array_namespace__().broadcast_to(value, like.shape)


def flushed(slot: Value, like: Value) -> Value:
    """Marks a slot that decays under zero gradients. A CPU stores zero once it is subnormal in the type of `like`."""
    return slot


def decayed(g: Value, w: Value, decay: Value) -> Value:
    """Adds weight decay to a gradient. With none, an infinite weight must not make it NaN."""
    return where(decay != 0, g + decay * w, g)


def momentum(planes: Values, grad: Value, k: Values) -> Values:
    w, a = planes
    scale, lr, mu, nesterov, decay = k
    g = decayed(scale * grad, w, decay)
    a = mu * a + g
    direction = where(nesterov != 0, g + mu * a, a)
    return w - lr * direction, flushed(a, w)


def keras_momentum(planes: Values, grad: Value, k: Values) -> Values:
    w, v = planes
    scale, lr, mu, nesterov, decay = k
    step = lr * (scale * grad)
    w = where(decay != 0, w - w * decay * lr, w)
    v = mu * v - step
    change = where(nesterov != 0, mu * v - step, v)
    return w + change, flushed(v, w)


def descent(planes: Values, grad: Value, k: Values) -> Values:
    (w,) = planes
    scale, lr, decay = k
    return (w - lr * decayed(scale * grad, w, decay),)


def keras_descent(planes: Values, grad: Value, k: Values) -> Values:
    (w,) = planes
    scale, lr, decay = k
    return (where(decay != 0, w - w * decay * lr, w) - lr * (scale * grad),)


def adagrad(planes: Values, grad: Value, k: Values) -> Values:
    w, total = planes
    scale, lr, decay, initial, eps = k
    g = decayed(scale * grad, w, decay)
    total = total + g * g
    return w - lr * (g / (sqrt(total + initial) + eps)), total


def adam_moments(w: Value, m: Value, v: Value, grad: Value, k: Values) -> Values:
    scale, mix, beta, mix_squares, decay = k[0], k[2], k[3], k[4], k[7]
    g = decayed(scale * grad, w, decay)
    return m + mix * (g - m), beta * v + mix_squares * g * g


def adam_values(w: Value, m: Value, v: Value, k: Values) -> Value:
    rate, unbias, eps, shrink = k[1], k[5], k[6], k[8]
    return w * shrink - rate * (m / (sqrt(v) * unbias + eps))


def adam(planes: Values, grad: Value, k: Values) -> Values:
    w, m, v = planes
    m, v = adam_moments(w, m, v, grad, k)
    return adam_values(w, m, v, k), flushed(m, w), flushed(v, w)


def amsgrad(planes: Values, grad: Value, k: Values) -> Values:
    w, m, v, largest = planes
    m, v = adam_moments(w, m, v, grad, k)
    largest = maximum(v, largest)
    return adam_values(w, m, largest, k), flushed(m, w), flushed(v, w), largest


def fed_planes(w: Value, m: Value, v: Value, g: Value, k: Values) -> Values:
    """`v` is the new slot, which lacks the initial value. Their sum is negative only if that has been lowered since."""
    lr, mix, initial, tau = k[1], k[2], k[4], k[5]
    m = m + mix * (g - m)
    root = sqrt(maximum(v + initial, constant(0, w)))
    return w - lr * (m / (root + tau)), flushed(m, w), flushed(v, w)


def fed_adam(planes: Values, grad: Value, k: Values) -> Values:
    w, m, v = planes
    g, mix_squares, initial = k[0] * grad, k[3], k[4]
    return fed_planes(w, m, v + mix_squares * (g * g - (v + initial)), g, k)


def yogi(planes: Values, grad: Value, k: Values) -> Values:
    w, m, v = planes
    g, mix_squares, initial = k[0] * grad, k[3], k[4]
    return fed_planes(w, m, v - mix_squares * (g * g) * sign(v + initial - g * g), g, k)


def rmsprop_squares(w: Value, v: Value, grad: Value, k: Values) -> Values:
    """Returns the gradient, and the new mean of its squares."""
    scale, alpha, mix, decay = k[0], k[2], k[3], k[5]
    g = decayed(scale * grad, w, decay)
    return g, alpha * v + mix * g * g


def rmsprop_centered(g: Value, v: Value, mean: Value, k: Values) -> Values:
    """Returns the direction, and the new mean. Rounding can take the variance below zero, where PyTorch gives NaN."""
    mix, eps = k[3], k[4]
    mean = mean + mix * (g - mean)
    return g / (sqrt(maximum(v - mean * mean, constant(0, v))) + eps), mean


def rmsprop(planes: Values, grad: Value, k: Values) -> Values:
    w, v = planes
    lr, eps = k[1], k[4]
    g, v = rmsprop_squares(w, v, grad, k)
    return w - lr * (g / (sqrt(v) + eps)), flushed(v, w)


def rmsprop_with_momentum(planes: Values, grad: Value, k: Values) -> Values:
    w, v, b = planes
    lr, eps, mu = k[1], k[4], k[6]
    g, v = rmsprop_squares(w, v, grad, k)
    b = mu * b + g / (sqrt(v) + eps)
    return w - lr * b, flushed(v, w), flushed(b, w)


def centered_rmsprop(planes: Values, grad: Value, k: Values) -> Values:
    w, v, mean = planes
    g, v = rmsprop_squares(w, v, grad, k)
    direction, mean = rmsprop_centered(g, v, mean, k)
    return w - k[1] * direction, flushed(v, w), flushed(mean, w)


def centered_rmsprop_with_momentum(planes: Values, grad: Value, k: Values) -> Values:
    w, v, mean, b = planes
    lr, mu = k[1], k[6]
    g, v = rmsprop_squares(w, v, grad, k)
    direction, mean = rmsprop_centered(g, v, mean, k)
    b = mu * b + direction
    return w - lr * b, flushed(v, w), flushed(mean, w), flushed(b, w)


def lion(planes: Values, grad: Value, k: Values) -> Values:
    w, m = planes
    scale, lr, first, first_mix, second, second_mix, decay = k
    g = scale * grad
    direction = decayed(sign(first * m + first_mix * g), w, decay)
    return w - lr * direction, flushed(second * m + second_mix * g, w)


def ftrl_from(planes: Values, g: Value, before: Value, after: Value, k: Values) -> Values:
    """`before` and `after` are the powers of the sum of squares, without and with `g`."""
    old, total, linear = planes
    lr, l1, l2, shrinkage, decay = k[1], k[4], k[5], k[6], k[7]
    w = where(decay != 0, old - old * decay * lr, old)
    z = linear + (decayed(g, w, shrinkage) - (after - before) / lr * w)
    quadratic = after / lr + l2
    w = where(quadratic != 0, (minimum(maximum(z, -l1), l1) - z) / quadratic, w)
    return where(lr != 0, w, old), where(lr != 0, total + g * g, total), where(lr != 0, z, linear)


def ftrl(planes: Values, grad: Value, k: Values) -> Values:
    g, total = k[0] * grad, planes[1] + k[3]
    return ftrl_from(planes, g, sqrt(total), sqrt(total + g * g), k)


def ftrl_of_any_power(planes: Values, grad: Value, k: Values) -> Values:
    g, total = k[0] * grad, planes[1] + k[3]
    return ftrl_from(planes, g, total ** k[2], (total + g * g) ** k[2], k)


def average(planes: Values, grad: Value, k: Values) -> Values:
    return (planes[0] - grad,)


class Formula(NamedTuple):
    function: Callable[[Values, Value, Values], Values]
    slots: int  # `Rule.slots`.
    numbers: int  # The length of `Rule.numbers`.


# By `Rule.kernel`. Row-wise Adagrad is not element by element, and is a loop in `kernels.py`.
FORMULAS = {
    "momentum": Formula(momentum, slots=1, numbers=4),
    "keras_momentum": Formula(keras_momentum, slots=1, numbers=4),
    "descent": Formula(descent, slots=0, numbers=2),
    "keras_descent": Formula(keras_descent, slots=0, numbers=2),
    "adagrad": Formula(adagrad, slots=1, numbers=4),
    "adam": Formula(adam, slots=2, numbers=8),
    "amsgrad": Formula(amsgrad, slots=3, numbers=8),
    "fed_adam": Formula(fed_adam, slots=2, numbers=5),
    "yogi": Formula(yogi, slots=2, numbers=5),
    "rmsprop": Formula(rmsprop, slots=1, numbers=6),
    "rmsprop_with_momentum": Formula(rmsprop_with_momentum, slots=2, numbers=6),
    "centered_rmsprop": Formula(centered_rmsprop, slots=2, numbers=6),
    "centered_rmsprop_with_momentum": Formula(centered_rmsprop_with_momentum, slots=3, numbers=6),
    "lion": Formula(lion, slots=1, numbers=6),
    "ftrl": Formula(ftrl, slots=2, numbers=7),
    "ftrl_of_any_power": Formula(ftrl_of_any_power, slots=2, numbers=7),
    "average": Formula(average, slots=0, numbers=0),
}
# What formulas share. Numba has to be told of each.
HELPERS = (decayed, adam_moments, adam_values, fed_planes, rmsprop_squares, rmsprop_centered, ftrl_from)
