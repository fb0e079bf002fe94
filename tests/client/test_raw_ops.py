import numpy as np
import pytest

import momentumd as md
from tests.support import PS_0, PS_1, refused
from tests.support.arrays import (
    STREAMED_ELEMENTS,
    TRAINABLE,
    assert_close,
    assert_follows_the_rule,
    assert_same,
    ones,
    ramp,
    variable_pair,
)


@pytest.mark.parametrize("dtype", TRAINABLE)
def test_every_trainable_dtype_follows_the_rule(client, name, dtype):
    assert_follows_the_rule(client, name, None, dtype)


@pytest.mark.parametrize("use_locking", [False, True])
@pytest.mark.parametrize(("nesterov", "expected"), [(False, [0.9, 0.881]), (True, [0.81, 0.7829])])
def test_dense_op_gives_tensorflows_figures(client, name, use_locking, nesterov, expected):
    var, accum = variable_pair(client, name, ones(3), device=PS_1)
    for lr, figure in zip([0.1, 0.01], expected, strict=True):
        client.resource_apply_momentum(var, accum, lr, ones(3), 0.9, use_locking, nesterov)
        assert_close(var.read(), figure)
    assert_close(accum.read(), 1.9)


@pytest.mark.parametrize(("nesterov", "expected"), [(False, 0.71), (True, 0.539)])
def test_sparse_op_applies_a_repeated_row_in_turn(client, name, nesterov, expected):
    var, accum = variable_pair(client, name, ones(2))
    client.resource_sparse_apply_momentum(var, accum, 0.1, ones(2), [0, 0], 0.9, use_nesterov=nesterov)
    assert_close(var.read(), [expected, 1])
    assert_close(accum.read(), [1.9, 0])


def test_sparse_op_with_no_indices_changes_nothing(client, name):
    var, accum = variable_pair(client, name, ramp(2, 3), ones((2, 3)))
    client.resource_sparse_apply_momentum(var, accum, 0.1, ones((0, 3)), [], 0.9)
    assert_same(var.read(), ramp(2, 3))


def test_variables_may_be_given_by_name(client, name):
    var, accum = variable_pair(client, name, ones(2))
    client.resource_apply_momentum(var.name, accum.name, 0.1, ones(2), 0.9)
    assert_close(var.read(), 0.9)


def test_complex_variable_takes_complex_rates(client, name):
    var, accum = variable_pair(client, name, ones(2, "complex64"), ones(2, "complex64"))
    client.resource_apply_momentum(var, accum, 1j, ones(2, "complex64"), 2j)
    assert_close(var.read(), 1 - 1j * (2j + 1))


def test_large_gradient_is_streamed(client, name):
    grad = ramp(STREAMED_ELEMENTS)
    var, accum = variable_pair(client, name, 3 * grad, device=PS_1)
    client.resource_apply_momentum(var, accum, 1, grad, 0.9)
    assert_same(var.read(), 2 * grad)
    assert_same(accum.read(), grad)
    for each in (var, accum):
        client.delete(each.name)


def test_raw_op_computes_with_nan_as_tensorflow_does(client, name):
    var, accum = variable_pair(client, name, ones(3))
    client.resource_apply_momentum(var, accum, 0.1, [np.nan, np.inf, 1], 0.9)
    assert_close(var.read(), [np.nan, -np.inf, 0.9])


def test_raw_op_keeps_no_master_copy(client, name):
    var, accum = variable_pair(client, name, ones(2, "float16"))
    for _ in range(10):
        client.resource_apply_momentum(var, accum, 1e-4, ones(2, "float16"), 0)
    assert_same(var.read(), ones(2, "float16"))


def test_bad_gradient_or_index_changes_nothing(client, name):
    var, accum = variable_pair(client, name, ramp(3, 2), ones((3, 2)))
    for grad, reason in [(ones((2, 3)), "SHAPE_MISMATCH"), (ones((3, 2), "float64"), "DTYPE_MISMATCH")]:
        with refused(md.InvalidArgument, reason):
            client.resource_apply_momentum(var, accum, 0.1, grad, 0.9)
    for indices, reason in [
        ([0, 3], "INDEX_OUT_OF_RANGE"),
        ([0, -1], "INDEX_OUT_OF_RANGE"),
        ([0.0, 1.0], "DTYPE_MISMATCH"),
        ([0], "SHAPE_MISMATCH"),
        ([[0, 1]], "SHAPE_MISMATCH"),
    ]:
        with refused(md.InvalidArgument, reason):
            client.resource_sparse_apply_momentum(var, accum, 0.1, ones((2, 2)), indices, 0.9)
    assert_same(var.read(), ramp(3, 2))
    assert_same(accum.read(), ones((3, 2)))


def test_unsuitable_accumulator_changes_nothing(client, name):
    var = client.variable(name, ramp(3, 2), device=PS_0)
    for accum in [
        var,
        client.variable(f"{name}/elsewhere", ones((3, 2)), device=PS_1),
        client.variable(f"{name}/transposed", ones((2, 3)), device=PS_0),
        client.variable(f"{name}/wider", ones((3, 2), "float64"), device=PS_0),
    ]:
        before = accum.read()
        with refused(md.InvalidArgument):
            client.resource_apply_momentum(var, accum, 0.1, ones((3, 2)), 0.9)
        assert_same(accum.read(), before)
    with refused(md.NotFound):
        client.resource_apply_momentum(var, f"{name}/absent", 0.1, ones((3, 2)), 0.9)
    assert_same(var.read(), ramp(3, 2))


def test_integer_variable_cannot_be_trained(client, name):
    var, accum = variable_pair(client, name, ones(2, "int32"))
    with refused(md.InvalidArgument, match="int32"):
        client.resource_apply_momentum(var, accum, 1, ones(2, "int32"), 1)
    assert_same(var.read(), ones(2, "int32"))
