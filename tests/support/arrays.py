"""Test arrays, and the update rules written plainly."""

import ml_dtypes
import numpy as np

import momentumd as md

BFLOAT16 = np.dtype(ml_dtypes.bfloat16).name
TRAINABLE = ("float16", BFLOAT16, "float32", "float64", "complex64", "complex128")
STORABLE = (*TRAINABLE, "int8", "uint8", "int16", "int32", "int64", "bool")

MOMENTUM = md.Momentum(lr=0.1, momentum=0.9)
SUBTRACT = md.Momentum(lr=1, momentum=0)  # w -= g, which is exact on small integers.

SPLIT_ELEMENTS = 600_001  # As float32, enough to be split over devices.
STREAMED_ELEMENTS = 2_400_001  # As float32, even half of it is too much for one gRPC call.


def ones(shape, dtype="float32"):
    return np.ones(shape, dtype)


def ramp(*shape):
    """Float32 elements that all differ, so that a misplaced one shows."""
    return np.arange(np.prod(shape, dtype=int), dtype="float32").reshape(shape)


def random(shape, dtype="float32", seed=0):
    real, imaginary = np.random.default_rng(seed).uniform(-1, 1, (2, *shape))
    kind = np.dtype(dtype).kind
    if kind in "iub":
        return np.asarray(real > 0 if kind == "b" else abs(real) * 100).astype(dtype)
    return np.asarray(real + 1j * imaginary if kind == "c" else real).astype(dtype)


def widened(array):
    return np.asarray(array).astype("complex128" if np.iscomplexobj(array) else "float64")


def assert_same(found, expected):
    """Bit for bit."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if found.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(widened(found), widened(expected))
        raise AssertionError("the arrays are equal, but their bits differ")


def assert_close(found, expected, roundings=8):
    """To a few roundings in the dtype of `found`, of numbers that are about 1 or the size of the result."""
    tolerance = roundings * float(ml_dtypes.finfo(found.dtype).eps)
    assert np.ndim(expected) == 0 or found.shape == np.shape(expected)
    np.testing.assert_allclose(widened(found), widened(expected), rtol=tolerance, atol=tolerance)


def momentum_step(rule, w, slot, g):
    """The new values and slot, in double precision."""
    w, slot, g = map(widened, (w, slot, g))
    if rule.form == "keras":
        w = w - rule.lr * rule.weight_decay * w
        slot = rule.momentum * slot - rule.lr * g
        return w + (rule.momentum * slot - rule.lr * g if rule.nesterov else slot), slot
    g = g + rule.weight_decay * w
    slot = rule.momentum * slot + g
    return w - rule.lr * (g + rule.momentum * slot if rule.nesterov else slot), slot


def variable_pair(client, name, value, accum=None, device=None):
    """A variable and its accumulator, on one device."""
    var = client.variable(name, value, device=device)
    accum = np.zeros_like(value) if accum is None else accum
    return var, client.variable(f"{name}/momentum", accum, device=var.device)


def assert_follows_the_rule(client, name, device, dtype="float32"):
    """Takes a raw pair, a group and a table on `device` through two updates each."""
    start, grad, rows = random((6, 5), dtype), random((6, 5), dtype, seed=1), np.arange(6)
    expected, slot = momentum_step(MOMENTUM, *momentum_step(MOMENTUM, start, 0, grad), grad)
    var, accum = variable_pair(client, name, start, device=device)
    group = client.parameters(f"{name}/group", {"w": start}, rule=MOMENTUM, device=device)
    table = client.table(f"{name}/table", init=start, dtype=dtype, rule=MOMENTUM, device=device)

    client.resource_apply_momentum(var, accum, 0.1, grad, 0.9)
    client.resource_sparse_apply_momentum(var, accum, 0.1, grad, rows, 0.9)
    for _ in range(2):
        values = group.step({"w": grad})
        table.push(rows, grad)

    for found in (var.read(), values["w"], table.gather(rows)):
        assert found.dtype == dtype
        assert_close(found, expected)
    assert_close(accum.read(), slot)
