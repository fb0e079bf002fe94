"""Keras 2's optimizers, schedules, constraints, normalization and metrics under ParameterServerStrategy."""

import numpy as np
import tensorflow as tf
import tf_keras as keras

JOBS = {"ps": 2, "worker": 1}  # One worker runs the steps in order, so the results are exact.

WORDS = 9
SAMPLES = np.random.RandomState(1).randint(WORDS, size=(32, 2))
OPTIMIZERS = {
    "adamw": lambda: keras.optimizers.AdamW(
        keras.optimizers.schedules.CosineDecay(0.05, 20), amsgrad=True, global_clipnorm=1.0
    ),
    "rmsprop": lambda: keras.optimizers.RMSprop(0.01, momentum=0.5, centered=True, clipvalue=0.5),
    "legacy_adam": lambda: keras.optimizers.legacy.Adam(0.02),
    "legacy_ftrl": lambda: keras.optimizers.legacy.Ftrl(0.1),
}


def dataset(input_context):
    return tf.data.Dataset.from_tensor_slices((SAMPLES, np.float32(SAMPLES[:, :1] % 2))).batch(8).repeat()


def build():
    layers, initializers = keras.layers, keras.initializers
    return keras.Sequential(
        [
            layers.Embedding(WORDS, 3, initializers.TruncatedNormal(stddev=0.5, seed=1), input_length=2),
            layers.Flatten(),
            layers.Dense(4, "tanh", False, initializers.Orthogonal(seed=2), kernel_regularizer="l2"),
            layers.BatchNormalization(),
            layers.Dense(1, "sigmoid", True, initializers.HeNormal(seed=3)),
        ]
    )


def run(cluster, work_dir):
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec(cluster), rpc_layer="grpc")
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    for name, make_optimizer in OPTIMIZERS.items():
        with strategy.scope():
            model = build()
            metrics = ["accuracy", keras.metrics.AUC(10, name="auc"), keras.metrics.Precision(name="precision")]
            model.compile(make_optimizer(), "binary_crossentropy", metrics)
        data = keras.utils.experimental.DatasetCreator(dataset)
        history = model.fit(data, epochs=2, steps_per_epoch=3, verbose=0).history
        yield name, [{key: np.float32(values) for key, values in history.items()}, model.get_weights()]
    model.save(work_dir / "whole")
    yield "saved_model", keras.models.load_model(work_dir / "whole", compile=False)(SAMPLES[:3]).numpy()
