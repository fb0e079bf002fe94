"""Rules in plain NumPy, in double precision."""

import inspect

import numpy as np

import momentumd as md
from tests.support import own_rules

OWN_RULES = ["--rules", own_rules.__file__]


def _federated(rule, w, g, m, v):
    """Algorithm 2 of "Adaptive Federated Optimization", in the paper's signs."""
    (first, second), delta = rule.betas, -g
    m = first * m + (1 - first) * delta
    if isinstance(rule, md.Yogi):
        v = v - (1 - second) * delta**2 * np.sign(v - delta**2)
    else:
        v = second * v + (1 - second) * delta**2
    return w + rule.lr * m / (np.sqrt(v) + rule.tau), m, v


def _lion(rule, w, g, m):
    first, second = rule.betas
    return w - rule.lr * (np.sign(first * m + (1 - first) * g) + rule.weight_decay * w), second * m + (1 - second) * g


def _rmsprop(rule, w, g, v, mean, b):
    g = g + rule.weight_decay * w
    v, mean = rule.alpha * v + (1 - rule.alpha) * g**2, rule.alpha * mean + (1 - rule.alpha) * g
    b = rule.momentum * b + g / (np.sqrt(v - rule.centered * mean**2) + rule.eps)
    return w - rule.lr * b, v, mean, b


class Model:
    """One tensor. `rule` may be replaced by another with the same slots."""

    def __init__(self, rule, values):
        self.rule, self.steps = rule, 0
        if isinstance(rule, md.Custom):
            starts = [0] * (getattr(own_rules, rule.name).__code__.co_argcount - 2)
        elif isinstance(rule, md.FedAdam):
            starts = [0, rule.tau**2 if rule.initial_accumulator_value is None else rule.initial_accumulator_value]
        else:
            starts = [0] * (1 if isinstance(rule, md.Lion) else 3)
        self.values = np.array(values, np.float64)
        self._slots = [np.full_like(self.values, each) for each in starts]

    def step(self, grad, rows=..., lr=None):
        self.steps += 1
        rule, planes, grad = self.rule, [self.values, *self._slots], np.array(grad, np.float64)
        if rule.clip_norm:
            grad *= min(rule.clip_norm / (np.linalg.norm(grad) + 1e-6), 1)
        w, *slots = (each[rows].copy() for each in planes)
        if isinstance(rule, md.Custom):
            function = getattr(own_rules, rule.name)
            numbers = {"lr": rule.lr if lr is None else lr, **rule.arguments}
            numbers |= {"step": self.steps} if "step" in inspect.signature(function).parameters else {}
            changed = function(w, grad, *slots, **numbers)
        else:
            changed = {md.Lion: _lion, md.RMSprop: _rmsprop}.get(type(rule), _federated)(rule, w, grad, *slots)
        for plane, new in zip(planes, changed if slots else [changed], strict=True):
            plane[rows] = new
        return self.values

    def assert_matches(self, found, tolerance=2e-5):
        np.testing.assert_allclose(np.asarray(found, np.float64), self.values, rtol=tolerance, atol=tolerance)
