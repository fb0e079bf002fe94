"""The XLA back end behaves as the CPU does. Shapes repeat, because each new one is compiled."""

import numpy as np
import pytest

import momentumd as md
from tests.support import device_name, refused
from tests.support.arrays import (
    BFLOAT16,
    MOMENTUM,
    assert_close,
    assert_follows_the_rule,
    assert_same,
    ones,
    variable_pair,
)

GPU, TPU = device_name(1, "GPU:0"), device_name(1, "TPU:1")
SHAPE = (6, 5)


def test_gpu_follows_the_rule_on_every_transport(accelerated_cluster, connect, transport, name):
    assert_follows_the_rule(connect(accelerated_cluster.target, transport=transport), name, GPU)


@pytest.mark.parametrize(("device", "dtype"), [(TPU, BFLOAT16), (GPU, "float64")])
def test_accelerator_keeps_the_precision_of_its_dtype(accelerated_client, name, device, dtype):
    assert_follows_the_rule(accelerated_client, name, device, dtype)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_tpu_refuses_double_precision_even_when_emulated(accelerated_client, name, dtype):
    with refused(md.InvalidArgument, match=dtype):
        accelerated_client.variable(name, ones(2, dtype), device=TPU)


def test_repeated_row_is_summed_by_a_table_but_applied_in_turn_by_the_raw_op(accelerated_client, name):
    table = accelerated_client.table(f"{name}/table", init=ones(SHAPE), rule=MOMENTUM, device=GPU)
    var, accum = variable_pair(accelerated_client, name, ones(SHAPE), device=GPU)
    table.push([0, 0, 2], ones((3, 5)))
    accelerated_client.resource_sparse_apply_momentum(var, accum, 0.1, ones((3, 5)), [0, 0, 2], 0.9)
    assert_close(table.gather(range(6))[:, 0], [0.8, 1, 0.9, 1, 1, 1])
    assert_close(var.read()[:, 0], [0.71, 1, 0.9, 1, 1, 1])


def test_refused_gradient_leaves_device_state_untouched(accelerated_client, name):
    group = accelerated_client.parameters(name, {"w": ones(SHAPE)}, rule=MOMENTUM, device=GPU)
    with refused(md.InvalidArgument, "NOT_FINITE"):
        group.step({"w": np.where(np.eye(*SHAPE), np.nan, ones(SHAPE))})
    assert_close(group.step({"w": ones(SHAPE)})["w"], 0.9)


def test_name_left_out_stays_still_on_a_device(accelerated_client, name):
    initial = {"a": ones(10), "b": ones(20), "empty": ones(0)}
    group = accelerated_client.parameters(name, initial, rule=MOMENTUM, device=GPU)
    group.push(initial)
    values = group.step({"b": ones(20)})
    assert_close(values["a"], 0.9)
    assert_close(values["b"], 0.71)


def test_device_value_does_not_alias_the_memory_that_carried_it(accelerated_client, name):
    first = accelerated_client.variable(name, ones(SHAPE), device=GPU)
    first.assign(2 * ones(SHAPE))
    accelerated_client.variable(f"{name}/next", 3 * ones(SHAPE), device=GPU)
    assert_same(first.read(), 2 * ones(SHAPE))
