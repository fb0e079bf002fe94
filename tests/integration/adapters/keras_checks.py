"""Tests of momentumd.keras. A process has one Keras back end, so test_keras_adapter.py runs this once for each."""

import copy
import os
import warnings
from threading import Barrier

import keras
import numpy as np
import pytest

import momentumd as md
import momentumd.keras as mdk
from momentumd.keras import _host_calls
from tests.integration.adapters.streaming_reference import StreamingReference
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


def test_streaming_equals_one_process(client, name):
    (inputs, targets), options = data(20), {"inner_steps": 4, "fragments": 2, "overlap_steps": 1}
    model, alone = network(dense_sgd(0.1)), network(dense_sgd(0.1))
    model.fit(
        inputs, targets, batch_size=4, callbacks=[mdk.DiLoCo(client, name, rounds=md.Rounds(1), **options)], **QUIET
    )
    reference = StreamingReference(dict(enumerate(alone.get_weights())), **options)
    for first in range(0, 20, 4):
        alone.train_on_batch(inputs[first : first + 4], targets[first : first + 4])
        weights = [each.copy() for each in alone.get_weights()]
        reference.after_step([flats := {at: each.reshape(-1) for at, each in enumerate(weights)}])
        alone.set_weights(weights)
    reference.finish([flats])
    assert_same_weights(model, weights, atol=1e-5)


def test_a_state_dict_keeps_residuals_and_what_is_in_flight(client, name):
    class Crash(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 3:
                self.checkpoint = self.model.get_weights(), broken.state_dict()
                raise InterruptedError

    options = {"inner_steps": 4, "fragments": 2, "overlap_steps": 1, "compression": "int4", "rounds": md.Rounds(1)}
    unbroken, broken, resumed = (mdk.DiLoCo(client, each, **options) for each in (f"{name}/unbroken", name, name))
    inputs, targets = data(36)
    (reference := network(dense_sgd(0.1))).fit(inputs, targets, batch_size=4, callbacks=[unbroken], **QUIET)
    with pytest.raises(InterruptedError):
        network(dense_sgd(0.1)).fit(inputs, targets, batch_size=4, callbacks=[broken, crash := Crash()], **QUIET)
    (model := network(dense_sgd(0.1), seed=1)).set_weights(crash.checkpoint[0])
    resumed.load_state_dict(crash.checkpoint[1])
    model.fit(inputs[16:], targets[16:], batch_size=4, callbacks=[resumed], **QUIET)
    assert_same_weights(model, reference.get_weights())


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


def dense(optimizer, seed=0, first=(), **options):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((3,)), *first, keras.layers.Dense(2), keras.layers.Dense(1)])
    model.compile(
        optimizer, "mse", **{"run_eagerly": keras.backend.backend() == "torch", "jit_compile": False} | options
    )
    return model


def floats(count):
    random = np.random.default_rng(1)
    return random.random((count, 3), np.float32), random.random((count, 1), np.float32)


def fit(model, *callbacks, batches=2, **options):
    model.fit(*floats(4 * batches), batch_size=4, callbacks=list(callbacks), **QUIET, **options)
    return model


def cluster_step(client, name, **options):
    """A callback, and the optimizer to compile with."""
    step = mdk.ClusterStep(client, name, md.Momentum(0.1, 0), rounds=md.Rounds(1), **options)
    return step, step.optimizer


def averaging(client, name, **options):
    callback = mdk.DiLoCo(client, name, inner_steps=2, rule=md.Average(), rounds=md.Rounds(1), **options)
    return callback, keras.optimizers.SGD(0.1)


either = pytest.mark.parametrize("make", [cluster_step, averaging])


def stored(callback):
    values = callback.group.pull()
    return [values[name] for name in sorted(values, key=lambda name: int(name.partition("/")[0]))]


def loader(weights):
    class Loader(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.model.set_weights(weights)

    return Loader()


@either
@pytest.mark.parametrize("order", [1, -1])
def test_loaded_weights_count_only_until_the_first_update(client, name, make, order):
    pretrained, (callback, optimizer) = dense(None, 1).get_weights(), make(client, name)
    model = dense(optimizer)
    callback.set_model(model)
    callback.on_train_begin()  # Another trainer has made the group.
    callback.on_train_end()
    reference = dense(keras.optimizers.SGD(0.1), 1)
    for expected in ([], [md.LoadedWeightsWarning]):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", md.LoadedWeightsWarning)
            fit(model, *[callback, loader(pretrained)][::order])
        assert [each.category for each in caught if each.category is md.LoadedWeightsWarning] == expected
        assert_same_weights(model, fit(reference).get_weights())
        assert_same_weights(model, stored(callback), atol=0)


@pytest.mark.parametrize("order", [1, -1])
def test_the_best_weights_are_kept_and_not_sent(client, name, order):
    callback, optimizer = averaging(client, name)
    stopping = keras.callbacks.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=True)
    model = fit(dense(optimizer), *[callback, stopping][::order], batches=1, epochs=3)
    assert_same_weights(model, stopping.best_weights, atol=0)
    assert_same_weights(fit(dense(keras.optimizers.SGD(0.1)), batches=1, epochs=3), stored(callback))


@either
def test_a_layer_can_be_unfrozen_between_fits(client, name, make):
    model, reference = dense(None), dense(None)
    for is_trainable in (False, True):
        callback, optimizer = make(client, name)
        for each, its_optimizer, callbacks in (
            (model, optimizer, [callback]),
            (reference, keras.optimizers.SGD(0.1), []),
        ):
            each.layers[0].trainable = is_trainable
            each.compile(its_optimizer, "mse", jit_compile=False)
            fit(each, *callbacks)
        assert_same_weights(model, reference.get_weights())
        assert_same_weights(model, stored(callback), atol=0)


class Awkward(keras.layers.Layer):
    """It has a large integer, a minimum that starts at infinity, and a weight whose gradient is its next value."""

    def __init__(self, key):
        super().__init__()
        state = {"shape": (), "trainable": False}
        self.key = self.add_weight(dtype="int32", initializer=keras.initializers.Constant(key), **state)
        self.least = self.add_weight(initializer=keras.initializers.Constant(np.inf), **state)
        self.scale = self.add_weight(shape=(), initializer="ones", overwrite_with_gradient=True)

    def call(self, inputs):
        self.least.assign(keras.ops.minimum(self.least, keras.ops.stop_gradient(keras.ops.min(inputs))))
        return inputs * self.scale


@either
def test_a_joiner_gets_the_whole_model_on_a_narrow_wire(client, name, make):
    def build(optimizer, is_joiner):
        normalization = keras.layers.Normalization()
        normalization.adapt(floats(8)[0] + 5 * is_joiner)
        return dense(optimizer, first=[normalization, Awkward(5 if is_joiner else 2**31 - 1)])

    reference = build(keras.optimizers.SGD(0.1), False)
    for is_joiner in (False, True):
        callback, optimizer = make(client, name, wire_dtype="bfloat16")
        model = fit(build(optimizer, is_joiner), callback)
        assert_same_weights(model, stored(callback), atol=0)
        assert_same_weights(model, fit(reference).get_weights(), atol=0.02)
    np.testing.assert_allclose(
        *(keras.ops.convert_to_numpy(each.layers[0](floats(4)[0])) for each in (model, reference))
    )


def test_gradients_accumulate_as_in_keras(client, name):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    callback, optimizer = cluster_step(client, name, learning_rate=schedule, gradient_accumulation_steps=3)
    model = fit(dense(optimizer), callback, batches=4, epochs=2)
    reference = fit(dense(keras.optimizers.SGD(schedule, gradient_accumulation_steps=3)), batches=4, epochs=2)
    assert_same_weights(model, reference.get_weights())
    diloco, _ = averaging(client, f"{name}/diloco")
    fit(dense(keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)), diloco, batches=8)
    assert (callback.group.version, diloco.group.version) == (2, 2)


def test_a_batch_that_loss_scaling_skips_adds_nothing(client, name):
    step = mdk.ClusterStep(client, name, md.Momentum(0.1, form="keras"), rounds=md.Rounds(1))
    inputs, targets = floats(12)
    targets[4] = np.inf
    model = dense(keras.optimizers.LossScaleOptimizer(step.optimizer))
    model.fit(inputs, targets, batch_size=4, callbacks=[step], **QUIET)
    reference = dense(keras.optimizers.SGD(0.1, 0.9))
    reference.fit(*(np.delete(each, range(4, 8), 0) for each in (inputs, targets)), batch_size=4, **QUIET)
    assert_same_weights(model, reference.get_weights())
    assert step.group.version == 3


def test_the_rate_follows_a_restart_and_configure(client, name):
    step = mdk.ClusterStep(client, name, md.Momentum(0.5, 0))
    fit(dense(step.optimizer), step, batches=1)
    step = mdk.ClusterStep(client, name, md.Momentum(0.1, 0))
    configure = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: step.group.configure(rule=md.Momentum(0.01, 0)))
    model = fit(dense(step.optimizer), step, configure, batches=1, epochs=2)
    rates = keras.callbacks.LearningRateScheduler(lambda epoch: [0.5, 0.1, 0.01][epoch])
    assert_same_weights(model, fit(dense(keras.optimizers.SGD(0.5)), rates, batches=1, epochs=3).get_weights())


def test_trainers_of_unequal_length_end_with_default_rounds(connect, name):
    callbacks = [mdk.DiLoCo(connect(os.environ["CLUSTER_TARGET"]), name, inner_steps=1) for _ in range(2)]
    models, barrier = [dense(keras.optimizers.SGD(0.1), seed) for seed in range(2)], Barrier(2)
    meet = keras.callbacks.LambdaCallback(on_train_begin=lambda _: barrier.wait(60))
    together(2, lambda index: fit(models[index], callbacks[index], copy.copy(meet), batches=1 + 2 * index))
    assert [each.group.version for each in callbacks] == [1, 3]


def test_after_a_restore_nothing_is_sent_until_fit_is_called_again(saving_cluster, connect, name):
    client = connect(saving_cluster.target)
    callback = mdk.DiLoCo(client, name, inner_steps=2)
    model = dense(keras.optimizers.SGD(0.1))
    saved = model.get_weights()

    def restore_and_read(batch, logs):
        client.save("saved")
        client.restore("saved")
        callback.group.pull()

    with refused(md.FailedPrecondition, "RESTORED", match=r"fit\(\) again"):
        fit(model, callback, keras.callbacks.LambdaCallback(on_train_batch_end=restore_and_read), batches=2)
    fit(model, callback, batches=2)
    reference = dense(keras.optimizers.SGD(0.1))
    reference.set_weights(saved)
    fit(reference, mdk.DiLoCo(client, f"{name}/reference", inner_steps=2), batches=2)
    assert_same_weights(model, reference.get_weights())


def on_table(client, name, optimizer, rule=md.Momentum(lr=0.1, momentum=0), **options):  # noqa: B008
    layer = mdk.Embedding(client, name, output_dim=4, rule=rule, **options)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([layer.input_for((3,)), layer, keras.layers.Flatten(), keras.layers.Dense(1, "tanh")])
    model.compile(optimizer, "mse")
    return model, layer


TABLE_IDS = np.random.default_rng(0).integers(0, 7, (24, 3))
TABLE_TARGETS = np.random.default_rng(1).standard_normal((24, 1), "float32")


@pytest.mark.parametrize("kind", [None, "int64", "str"])
@pytest.mark.parametrize("scaled", [False, True])
def test_an_embedding_on_a_table_trains_as_keras_does(client, name, tmp_path, kind, scaled):
    def optimizer():
        inner = keras.optimizers.SGD(0.1)
        return keras.optimizers.LossScaleOptimizer(inner, 64.0, dynamic_growth_steps=2) if scaled else inner

    keys = {None: np.arange(7), "int64": np.arange(7) << 40, "str": np.array(list("abcdefg"))}[kind]
    model, layer = on_table(client, name, optimizer(), **{"keys": kind} if kind else {"input_dim": 7})
    reference = network(optimizer())
    reference.set_weights([layer.table.gather(keys), *model.get_weights()[1:]])
    inputs = layer.encode(keys[TABLE_IDS]) if kind else TABLE_IDS
    model.fit(inputs, TABLE_TARGETS, batch_size=4, callbacks=[mdk.TableStep()], **QUIET)
    reference.fit(TABLE_IDS, TABLE_TARGETS, batch_size=4, **QUIET)
    np.testing.assert_allclose(layer.table.gather(keys), reference.get_weights()[0], atol=1e-6)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.predict(inputs, verbose=0), reference.predict(TABLE_IDS, verbose=0), atol=1e-5)


def test_a_table_trains_beside_a_cluster_step_unless_it_is_frozen(client, name):
    for trainable in (False, True):
        step = mdk.ClusterStep(client, f"{name}/{trainable}", md.Momentum(lr=0.1))
        model, layer = on_table(client, name, step.optimizer, keys="int64", trainable=trainable)
        model.fit(layer.encode(TABLE_IDS), TABLE_TARGETS, batch_size=8, callbacks=[step, mdk.TableStep()], **QUIET)
        assert (step.group.version, layer.table.rows) == (3, 7 * trainable)


def test_a_table_is_never_left_untrained_or_given_cut_keys_in_silence(client, name):
    model, layer = on_table(client, name, "sgd", keys="int64")
    with pytest.raises(Exception, match="TableStep"):
        model.fit(layer.encode(TABLE_IDS), TABLE_TARGETS, **QUIET)
        _host_calls.wait_for_calls()
    layer = mdk.Embedding(client, name)  # On JAX, a step that fails may take the model's weights with it.
    with refused(md.InvalidArgument, match="encode"):
        layer(keras.Input((3,), dtype="int64"))
    with pytest.raises(Exception, match="encode"):
        keras.ops.convert_to_numpy(layer(TABLE_IDS.astype("int32")))


def interrupted_fit(model, inputs, targets, callback):
    def interrupt(batch, logs):
        raise KeyboardInterrupt

    callbacks = [callback, keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)]
    with pytest.raises(KeyboardInterrupt):
        model.fit(inputs, targets, callbacks=callbacks, **QUIET)


def test_an_interrupted_fit_does_not_hide_that_the_next_has_no_table_step(client, name):
    model, layer = on_table(client, name, "sgd", keys="int64")
    interrupted_fit(model, layer.encode(TABLE_IDS), TABLE_TARGETS, mdk.TableStep())
    with pytest.raises(Exception, match="TableStep"):
        model.fit(layer.encode(TABLE_IDS), TABLE_TARGETS, **QUIET)
        _host_calls.wait_for_calls()


def test_an_interrupted_fit_does_not_hide_that_the_next_has_no_cluster_step(client, name):
    step = mdk.ClusterStep(client, name, md.Momentum(lr=0.1))
    model = network(step.optimizer)
    interrupted_fit(model, *data(8), step)
    with pytest.raises(md.FailedPrecondition, match="ClusterStep"):
        model.fit(*data(8), **QUIET)


def test_rounds_do_not_wait_for_the_trainer_of_an_interrupted_fit_when_it_fits_again(client, name):
    outer = mdk.DiLoCo(client, name, inner_steps=1, rounds=md.Rounds(timeout_s=20))
    model = network("sgd")
    interrupted_fit(model, *data(8), outer)
    model.fit(*data(8), callbacks=[outer], **QUIET)
    assert outer.group.version == 2


def test_a_callback_may_evaluate_in_the_middle_of_a_fit(client, name):
    step = mdk.ClusterStep(client, f"{name}/dense", md.Momentum(lr=0.1))
    model, layer = on_table(client, name, step.optimizer, keys="int64")
    batch = layer.encode(TABLE_IDS), TABLE_TARGETS
    scoring = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: model.evaluate(*batch, verbose=0))
    model.fit(*batch, epochs=2, callbacks=[step, mdk.TableStep(), scoring], **QUIET)
    assert (step.group.version, layer.table.rows) == (2, 7)


def test_mask_zero_masks_the_key_zero(client, name):
    layer = mdk.Embedding(client, name, output_dim=2, keys="int64", mask_zero=True)
    mask = layer.compute_mask(keras.ops.convert_to_tensor(layer.encode([[0, 2**32, 1]])))
    assert keras.ops.convert_to_numpy(mask).tolist() == [[False, True, True]]
