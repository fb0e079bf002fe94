import grpc
import numpy as np
import pytest

import momentumd as md
from tests.support import PS_1, device_name, refused
from tests.support.arrays import STORABLE, STREAMED_ELEMENTS, assert_same, ones, ramp, random


def test_variable_tells_what_and_where_it_is(client, name):
    variable = client.variable(name, ramp(2, 3), device=PS_1)
    assert (variable.name, variable.device) == (name, device_name(1))
    assert (variable.shape, variable.dtype) == ((2, 3), np.float32)


def test_every_dtype_is_stored_bit_for_bit(client, name):
    for dtype in STORABLE:
        variable = client.variable(f"{name}/{dtype}", random((3, 5), dtype))
        assert_same(variable.read(), random((3, 5), dtype))
        variable.assign(random((3, 5), dtype, seed=1))
        assert_same(variable.read(), random((3, 5), dtype, seed=1))


def test_variable_may_hold_nan_infinity_and_negative_zero(client, name):
    value = np.array([np.nan, np.inf, -np.inf, -0.0], "float32")
    assert_same(client.variable(name, value).read(), value)


def test_variable_too_large_for_one_message_is_streamed(client, name):
    value = ramp(STREAMED_ELEMENTS)
    variable = client.variable(name, value, device=PS_1)
    assert_same(variable.read(), value)
    variable.assign(-value)
    assert_same(variable.read(), -value)
    client.delete(name)


def test_attaching_leaves_the_value_alone(client, name):
    client.variable(name, ramp(3))
    assert_same(client.variable(name, ones(3)).read(), ramp(3))
    assert_same(client.variable(name).read(), ramp(3))


def test_what_was_read_is_the_callers_to_keep(client, name):
    variable = client.variable(name, ramp(3))
    first = variable.read()
    variable.assign(ones(3))
    variable.read()[:] = 7
    assert_same(first, ramp(3))
    assert_same(variable.read(), ones(3))


def test_python_floats_become_float32(auto_client, name):
    assert_same(auto_client.variable(name, [0.0, 1.0]).read(), ramp(2))


@pytest.mark.parametrize(("value", "reason"), [(ones(4), "SHAPE_MISMATCH"), (ones(3, "float64"), "DTYPE_MISMATCH")])
def test_another_shape_or_dtype_is_refused_and_changes_nothing(client, name, value, reason):
    variable = client.variable(name, ramp(3))
    with refused(md.InvalidArgument, reason):
        client.variable(name, value)
    with refused(md.InvalidArgument, reason):
        variable.assign(value)
    assert_same(variable.read(), ramp(3))


def test_unknown_name_is_a_typed_error_with_a_code_and_a_reason(client, name):
    with refused(md.NotFound, "UNKNOWN_NAME", match=name) as caught:
        client.variable(name)
    assert isinstance(caught.value, md.Error)
    assert caught.value.code is grpc.StatusCode.NOT_FOUND


def test_dtype_that_cannot_be_stored_is_refused(auto_client, name):
    with refused(md.InvalidArgument, "BAD_DTYPE"):
        auto_client.variable(name, np.array(["text"]))
