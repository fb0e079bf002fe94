"""A module for `--rules`. Tests also call its functions on arrays, to see what the daemons should give."""

import numpy as np


def signum(w, g, m, *, lr, beta=0.9):
    m = beta * m + (1 - beta) * g
    return w - lr * np.sign(m), m


def corrected(w, g, m, v, *, lr, step, eps, first=0.5, second=0.75):
    m *= first
    m += (1 - first) * g
    v = second * v + (1 - second) * g**2
    return w - lr * _unbiased(m, first, step) / (np.sqrt(_unbiased(v, second, step)) + eps), m, v


def bounded(w, g, *, lr, bound=0.5):
    return w - lr * np.clip(g, -bound, bound)


def everything(w, g, last, total, same, rate, zero, *, lr, shift=-0.25):
    """Has each operation, and slots that are not the outcome of arithmetic on arrays."""
    size = np.absolute(g) + 0.1
    smooth = np.tanh(g) + np.log1p(size) - np.log(size) * np.expm1(-size) + np.exp(-size) + size**shift + 2.0**-size
    is_steady = (g * last > 0) & ~(g >= 1) | (g <= -2) ^ (last == 0)
    is_small = np.logical_and(size < 0.5, total) | (rate != lr)
    change = np.where(is_steady, smooth, np.minimum(np.maximum(last, -np.inf), 0.3)) + is_small * np.reciprocal(size)
    change = change + np.square(same).clip(max=1) + (+zero) + np.where(lr > 1, 1, 2) * size**0.5
    return w - lr * change, g, total + np.ones_like(g), g, lr, 0


def _unbiased(mean, decay, step):
    return mean / (1 - decay**step)
