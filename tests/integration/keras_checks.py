"""Tests of momentumd.keras. A process has one Keras back end, so test_keras_adapter.py runs this once for each."""

import os

import keras
import numpy as np
import pytest

import momentumd as md
import momentumd.keras as mdk
from tests.support import refused, together

TRAINERS = 4
QUIET = {"shuffle": False, "verbose": 0}


@pytest.fixture
def client(connect):
    return connect(os.environ["CLUSTER_TARGET"])


@pytest.fixture
def name(name):
    return f"{keras.backend.backend()}/{name}"


def network(optimizer, seed=0, normalised=False, **options):
    keras.utils.set_random_seed(seed)
    middle = [keras.layers.BatchNormalization(momentum=0.5)] if normalised else []
    layers = [keras.layers.Embedding(7, 4), keras.layers.Flatten(), *middle, keras.layers.Dense(1, "tanh")]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers])
    model.compile(optimizer, "mse", **options)
    return model


def data(*shape):
    random = np.random.default_rng(1)
    return random.integers(7, size=(*shape, 3), dtype=np.int32), random.random((*shape, 1), np.float32)


def assert_same_weights(model, expected, atol=1e-6):
    for got, wanted in zip(model.get_weights(), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=atol)


def dense_sgd(*arguments, **options):
    """Keras's SGD treats a repeated row of a sparse gradient in another way, which only TensorFlow would show."""

    class DenseSGD(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            if keras.backend.backend() == "tensorflow":
                gradient = keras.ops.convert_to_tensor(gradient, sparse=False)
            super().update_step(gradient, variable, learning_rate)

    return DenseSGD(*arguments, **options)


def test_four_trainers_in_rounds_match_one_process_on_the_joined_batch(connect, name):
    inputs, targets = data(5, TRAINERS, 2)  # By step, trainer and example.
    schedule = keras.optimizers.schedules.ExponentialDecay(0.2, 1, 0.8)
    options = {"rounds": md.Rounds(TRAINERS, timeout_s=60), "learning_rate": schedule}
    steps = [
        mdk.ClusterStep(connect(os.environ["CLUSTER_TARGET"]), name, md.Momentum(0.2, form="keras"), **options)
        for _ in range(TRAINERS)
    ]
    models = [network(step.optimizer) for step in steps]

    def train(index):
        own = inputs[:, index].reshape(-1, 3), targets[:, index].reshape(-1, 1)
        models[index].fit(*own, batch_size=2, epochs=2, callbacks=[steps[index]], **QUIET)

    together(TRAINERS, train)
    reference = network(dense_sgd(schedule, 0.9))
    reference.fit(inputs.reshape(-1, 3), targets.reshape(-1, 1), batch_size=2 * TRAINERS, epochs=2, **QUIET)
    assert_same_weights(models[0], reference.get_weights())
    for model in models[1:]:
        assert_same_weights(model, models[0].get_weights(), atol=0)


def test_statistics_travel_and_a_late_joiner_catches_up(client, name, tmp_path):
    first, late = (mdk.ClusterStep(client, name, md.Momentum(0.1, form="keras"), rounds=md.Rounds(1)) for _ in "ab")
    network(first.optimizer, normalised=True).fit(*data(12), batch_size=4, callbacks=[first], **QUIET)
    model = network(late.optimizer, seed=1, normalised=True)
    model.fit(*data(12), batch_size=4, callbacks=[late], **QUIET)
    reference = network(dense_sgd(0.1, 0.9), normalised=True)
    reference.fit(*data(12), batch_size=4, epochs=2, **QUIET)
    assert_same_weights(model, reference.get_weights(), atol=1e-5)
    assert int(late.optimizer.iterations.numpy()) == 6
    model.save(tmp_path / "model.keras")
    assert_same_weights(keras.saving.load_model(tmp_path / "model.keras"), model.get_weights(), atol=0)


def test_diloco_takes_an_outer_step_after_its_inner_steps(client, name):
    inputs, targets = data(12)
    diloco = mdk.DiLoCo(client, name, inner_steps=2, rounds=md.Rounds(1))
    model = network(dense_sgd(0.1), normalised=True)
    model.fit(inputs, targets, batch_size=4, callbacks=[diloco], **QUIET)
    reference = network(dense_sgd(0.1), normalised=True)
    velocities = [0] * len(reference.weights)
    for part in (slice(8), slice(8, 12)):  # The batch that is left over makes a round too.
        starts = reference.get_weights()
        reference.fit(inputs[part], targets[part], batch_size=4, **QUIET)
        for index, (weight, start) in enumerate(zip(reference.weights, starts, strict=True)):
            if weight.trainable:
                change = start - weight.numpy()
                velocities[index] = 0.9 * velocities[index] + change
                weight.assign(start - 0.7 * (change + 0.9 * velocities[index]))
    assert_same_weights(model, reference.get_weights(), atol=1e-5)
    assert diloco.group.version == 2


def test_a_fit_that_would_not_train_is_refused(client, name):
    step = mdk.ClusterStep(client, name, md.Momentum(0.1))
    with refused(md.FailedPrecondition, "WRONG_OPTIMIZER"):
        network("sgd").fit(*data(4), callbacks=[step], **QUIET)
    with refused(md.InvalidArgument, match="steps_per_execution"):
        model = network(step.optimizer)
        model.steps_per_execution = 2
        step.set_model(model)
        step.on_train_begin()
    with pytest.raises(Exception, match="pass its ClusterStep"):
        network(step.optimizer).fit(*data(4), **QUIET)
