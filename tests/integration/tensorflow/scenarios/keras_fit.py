"""Keras 2's Model.fit under ParameterServerStrategy, with its default initializers and optimizer."""

import numpy as np
import tensorflow as tf
import tf_keras as keras

JOBS = {"ps": 2, "worker": 1}  # One worker runs the steps in order, so the results are exact.

WORDS, CLASSES = 21, 3
SAMPLES = np.random.RandomState(1).randint(WORDS, size=(64, 3))


def dataset(input_context):
    return tf.data.Dataset.from_tensor_slices((SAMPLES, SAMPLES[:, 0] % CLASSES)).batch(16).repeat()


def build():
    layers = keras.layers
    return keras.Sequential(
        [
            layers.Embedding(WORDS, 4, input_length=3),
            layers.Flatten(),
            layers.Dense(5, activation="tanh"),
            layers.Dense(CLASSES, activation="softmax"),
        ]
    )


def run(cluster, work_dir):
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec(cluster), rpc_layer="grpc")
    partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner(128, max_shards=2)
    strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)
    with strategy.scope():
        model = build()
        optimizer = keras.optimizers.SGD(0.1, momentum=0.9, nesterov=True)
        model.compile(optimizer, "sparse_categorical_crossentropy", ["accuracy"], steps_per_execution=2)
    yield "placement", [(each.shape.as_list(), each.device) for each in model.weights]

    # The ps tasks drew these. Only their spread is checked; training starts from fixed values.
    table = np.concatenate(model.layers[0].get_weights())
    yield "random_initializer", bool(abs(table).max() <= 0.05 and 0.02 < table.std() < 0.04)
    random = np.random.RandomState(0)
    model.set_weights([0.5 * random.randn(*each.shape) for each in model.weights])

    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch)),
        keras.callbacks.ModelCheckpoint(str(work_dir / "epoch{epoch}"), save_weights_only=True),
    ]
    data = keras.utils.experimental.DatasetCreator(dataset)
    history = model.fit(data, epochs=3, steps_per_epoch=8, callbacks=callbacks, verbose=0).history
    yield "history", {name: np.float32(values) for name, values in history.items()}
    yield "trained", [model.get_weights(), optimizer.iterations.numpy()]
    yield "evaluated", np.float32(model.evaluate(data, steps=4, verbose=0))

    model.load_weights(str(work_dir / "epoch1"))
    yield "restored", [model.get_weights(), optimizer.iterations.numpy()]
    local = build()
    local.load_weights(str(work_dir / "epoch3")).expect_partial()
    yield "predicted_outside_the_cluster", local(SAMPLES[:4]).numpy()
