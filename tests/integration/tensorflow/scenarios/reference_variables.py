"""TensorFlow 1 with reference variables: several optimizers, a partitioned table, moving averages and a saver."""

import numpy as np
import tensorflow.compat.v1 as tf

from tests.integration.tensorflow.checks import error_of, read_checkpoint

JOBS = {"ps": 2, "worker": 1}

WORDS, WIDTH = 11, 3
OPTIMIZERS = {
    "adam": lambda rate: tf.train.AdamOptimizer(rate),
    "adagrad": lambda rate: tf.train.AdagradOptimizer(rate),
    "rmsprop": lambda rate: tf.train.RMSPropOptimizer(rate, momentum=0.5, centered=True),
    "ftrl": lambda rate: tf.train.FtrlOptimizer(rate, l1_regularization_strength=0.01),
    "momentum": lambda rate: tf.train.MomentumOptimizer(rate, 0.9, use_nesterov=True),
    "descent": lambda rate: tf.train.GradientDescentOptimizer(rate),
}


def build(make_optimizer):
    words = tf.placeholder(tf.int32, [None, 2], name="words")
    partitioner, initializer = tf.fixed_size_partitioner(2), tf.truncated_normal_initializer(seed=3)
    table = tf.get_variable("table", [WORDS, WIDTH], initializer=initializer, partitioner=partitioner)
    weights = tf.get_variable("weights", [WIDTH, 1], initializer=tf.glorot_uniform_initializer(seed=4))
    features = tf.reduce_sum(tf.nn.embedding_lookup(table, words), 1)
    loss = tf.reduce_mean(tf.square(tf.matmul(features, weights) - tf.cast(words[:, :1] % 2, tf.float32)))
    step = tf.train.get_or_create_global_step()
    optimizer = make_optimizer(tf.train.piecewise_constant(step, [100], [0.05, 0.01]))
    gradients, variables = zip(*optimizer.compute_gradients(loss), strict=True)
    update = optimizer.apply_gradients(zip(tf.clip_by_global_norm(gradients, 2.0)[0], variables, strict=True), step)
    return loss, update, tf.train.ExponentialMovingAverage(0.9).apply([weights])


def run(cluster, work_dir):
    tf.disable_v2_behavior()
    for number, (name, make_optimizer) in enumerate(OPTIMIZERS.items()):
        target = f"grpc://{cluster['ps' if number % 2 else 'worker'][0]}"
        tf.Session.reset(target)
        setter = tf.train.replica_device_setter(cluster=cluster, worker_device="/job:worker/task:0")
        with tf.Graph().as_default(), tf.device(setter):
            loss, update, average = build(make_optimizer)
            state = {each.op.name: each for each in tf.global_variables()}
            saver, missing = tf.train.Saver(sharded=bool(number % 3)), tf.report_uninitialized_variables()
            with tf.Session(target) as session:
                batches = [{"words:0": np.random.RandomState(seed).randint(WORDS, size=(8, 2))} for seed in range(4)]
                yield f"{name}/uninitialized", [error_of(session.run, loss, batches[0]), len(session.run(missing))]
                session.run(tf.global_variables_initializer())
                for batch in batches:
                    session.run(update, batch)
                    session.run(average)
                yield f"{name}/trained", session.run(state)
                path = saver.save(session, str(work_dir / name))
                yield f"{name}/saved", read_checkpoint(path)["table"]
                session.run(update, batches[0])
                saver.restore(session, path)
                yield f"{name}/restored", session.run(loss, batches[0])
