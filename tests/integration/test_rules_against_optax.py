"""Lion gives what Optax and Keras give. FedAdam and Yogi give Optax's moments, with no bias correction."""

import keras
import numpy as np
import optax
import pytest

import momentumd as md
from tests.support.arrays import random

SHAPE = (7, 5)


def optax_lion(rule, values):
    optimizer = optax.lion(rule.lr, *rule.betas, weight_decay=rule.weight_decay)
    state = optimizer.init(values)
    while True:
        updates, state = optimizer.update((yield values), state, values)
        values = optax.apply_updates(values, updates)


def keras_lion(rule, values):
    variable = keras.Variable(values)
    optimizer = keras.optimizers.Lion(rule.lr, *rule.betas, weight_decay=rule.weight_decay or None)
    while True:
        optimizer.apply([keras.ops.convert_to_tensor((yield variable.numpy()))], [variable])


def optax_moments(rule, values):
    """Optax corrects the bias of its updates, but not of its state."""
    optimizer = (optax.scale_by_yogi if isinstance(rule, md.Yogi) else optax.scale_by_adam)(*rule.betas)
    state = optimizer.init(values)._replace(mu=np.zeros_like(values), nu=np.full_like(values, rule.tau**2))
    while True:
        _, state = optimizer.update((yield values), state)
        values = values - rule.lr * state.mu / (np.sqrt(state.nu) + rule.tau)


@pytest.mark.parametrize("device", ["/cpu:0", "/gpu:0"])
@pytest.mark.parametrize(
    ("rule", "peer"),
    [
        (md.Lion(0.01), keras_lion),
        (md.Lion(0.01, (0.8, 0.9), weight_decay=0.1), keras_lion),
        (md.Lion(0.01, (0.8, 0.9), weight_decay=0.1), optax_lion),
        (md.FedAdam(), optax_moments),
        (md.FedAdam(0.1, (0.5, 0.9), tau=0.7), optax_moments),
        (md.Yogi(), optax_moments),
        (md.Yogi(0.1, (0.5, 0.9), tau=0.7), optax_moments),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_a_group_follows_its_peer(accelerated_client, name, device, rule, peer):
    steps = peer(rule, random(SHAPE, "float32"))
    group = accelerated_client.parameters(name, {"w": next(steps)}, rule=rule, device=device)
    for seed in range(1, 101):
        grad = random(SHAPE, "float32", seed=seed)
        np.testing.assert_allclose(group.step({"w": grad})["w"], steps.send(grad), rtol=0, atol=2e-5)
