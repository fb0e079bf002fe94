"""Groups give what torch.optim.SGD and Keras's SGD give."""

import itertools

import keras
import numpy as np
import pytest
import torch

import momentumd as md
from tests.support.arrays import BFLOAT16, TRAINABLE, assert_close, random


def as_master_copy(array):
    return array.astype("float32" if array.dtype.name in ("float16", BFLOAT16) else array.dtype)


def torch_sgd(rule, initial):
    tensors = {key: torch.tensor(value) for key, value in initial.items()}
    optimizer = torch.optim.SGD(
        tensors.values(), rule.lr, rule.momentum, weight_decay=rule.weight_decay, nesterov=rule.nesterov
    )

    def step(grads, lr):
        optimizer.param_groups[0]["lr"] = lr
        for key, tensor in tensors.items():
            tensor.grad = torch.tensor(grads[key]) if key in grads else None
        optimizer.step()
        return {key: tensor.numpy() for key, tensor in tensors.items()}

    return step


def keras_sgd(rule, initial):
    """Keras has no complex variables, so they go as pairs of floats, on which the rule acts alike."""

    def reals(array):
        return array.reshape(-1).view(array.real.dtype)

    variables = {key: keras.Variable(reals(each), dtype=each.real.dtype.name) for key, each in initial.items()}
    optimizer = keras.optimizers.SGD(rule.lr, rule.momentum, rule.nesterov, weight_decay=rule.weight_decay or None)
    optimizer.build(list(variables.values()))

    def step(grads, lr):
        optimizer.learning_rate = lr
        tensors = [keras.ops.convert_to_tensor(reals(grad)) for grad in grads.values()]
        optimizer.apply(tensors, [variables[key] for key in grads])
        return {key: variables[key].numpy().view(each.dtype).reshape(each.shape) for key, each in initial.items()}

    return step


@pytest.mark.parametrize("device", ["/device:CPU:*", "/device:GPU:*"])
@pytest.mark.parametrize("dtype", TRAINABLE)
@pytest.mark.parametrize(("form", "framework"), [("tensorflow", torch_sgd), ("keras", keras_sgd)])
def test_group_matches_the_frameworks_sgd(accelerated_client, name, device, dtype, form, framework):
    rng = np.random.default_rng(TRAINABLE.index(dtype))
    shapes = {f"rank-{rank}": tuple(rng.integers(1, 10, rank)) for rank in range(4)}
    # Keras holds its rates as float32, so these are ones that float32 holds exactly.
    options = [(0, False), (0.875, False), (0.875, True)]
    for number, ((momentum, nesterov), weight_decay) in enumerate(itertools.product(options, [0, 0.125])):
        rule = md.Momentum(0.25, momentum, nesterov, form, weight_decay)
        initial = {key: random(shape, dtype, rng) for key, shape in shapes.items()}
        group = accelerated_client.parameters(f"{name}/{number}", initial, rule=rule, device=device)
        reference = framework(rule, {key: as_master_copy(value) for key, value in initial.items()})
        for lr, left_out in [(None, ""), (0.0625, ""), (None, "rank-1"), (0.5, "")]:
            grads = {key: random(shape, dtype, rng) for key, shape in shapes.items() if key != left_out}
            values = group.step(grads, lr=lr)
            expected = reference({key: as_master_copy(grad) for key, grad in grads.items()}, lr or rule.lr)
            for key, value in values.items():
                assert value.dtype == dtype
                assert_close(value, expected[key], roundings=1 if value.itemsize == 2 else 4)
