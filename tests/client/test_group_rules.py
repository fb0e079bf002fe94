import numpy as np
import pytest

import momentumd as md
from tests.support import refused
from tests.support.arrays import (
    BFLOAT16,
    MOMENTUM,
    SUBTRACT,
    assert_close,
    assert_same,
    momentum_step,
    ones,
    ramp,
    random,
)


@pytest.mark.parametrize(
    ("form", "nesterov", "first", "second_by_lr"),
    [
        ("tensorflow", False, 0.9, {0.1: 0.71, 0.01: 0.881}),
        ("tensorflow", True, 0.81, {0.1: 0.539, 0.01: 0.7829}),
        ("keras", False, 0.9, {0.1: 0.71, 0.01: 0.8}),
        ("keras", True, 0.81, {0.1: 0.539, 0.01: 0.71}),
    ],
)
def test_the_two_forms_part_only_when_lr_changes(client, name, form, nesterov, first, second_by_lr):
    for lr, second in second_by_lr.items():
        group = client.parameters(f"{name}/{lr}", {"w": ones(4)}, rule=md.Momentum(0.1, 0.9, nesterov, form))
        assert_close(group.step({"w": ones(4)})["w"], first)
        assert_close(group.step({"w": ones(4)}, lr=lr)["w"], second)


def test_lr_holds_for_one_update(client, name):
    group = client.parameters(name, {"w": ones(2)}, rule=SUBTRACT)
    group.push({"w": ones(2)}, lr=0.25)
    assert_close(group.step({"w": ones(2)}, lr=0)["w"], 0.75)
    assert_close(group.step({"w": ones(2)})["w"], -0.25)


@pytest.mark.parametrize("form", ["tensorflow", "keras"])
def test_weight_decay_follows_the_form(auto_client, name, form):
    rule = md.Momentum(0.1, 0.9, True, form, weight_decay=0.3)
    w, slot, grad = random((7,)), 0, random((7,), seed=1)
    group = auto_client.parameters(name, {"w": w}, rule=rule)
    for _ in range(3):
        w, slot = momentum_step(rule, w, slot, grad)
        assert_close(group.step({"w": grad})["w"], w)


@pytest.mark.parametrize("dtype", ["float16", BFLOAT16])
def test_master_copy_keeps_steps_that_half_precision_would_round_away(auto_client, name, dtype):
    group = auto_client.parameters(name, {"w": ones(3, dtype)}, rule=md.Momentum(lr=1e-4, momentum=0))
    for _ in range(1000):
        group.push({"w": ones(3, dtype)})
    assert_same(group.pull()["w"], np.full(3, 0.9).astype(dtype))


def test_pattern_overrides_the_rule_for_names_that_match(client, name):
    initial = {"a.weight": ones(2), "a.bias": ones(2)}
    values = client.parameters(name, initial, rule=MOMENTUM, rules={"*.bias": SUBTRACT}).step(initial)
    assert_close(values["a.weight"], 0.9)
    assert_close(values["a.bias"], 0)


def test_group_without_a_rule_is_read_but_not_trained(client, name):
    group = client.parameters(name, {"w": ramp(3)})
    with refused(md.InvalidArgument, "NO_RULE"):
        group.step({"w": ones(3)})
    assert_same(group.pull()["w"], ramp(3))


@pytest.mark.parametrize("arguments", [{"lr": -1}, {"lr": np.nan}, {"lr": "fast"}, {"lr": 1, "form": "jax"}])
def test_senseless_rule_is_refused(arguments):
    with refused(md.InvalidArgument, "BAD_RULE"):
        md.Momentum(**arguments)
