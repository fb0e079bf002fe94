"""Classic TensorFlow 1 training: a stock worker is the master, and the ps tasks hold the model."""

import numpy as np
import tensorflow.compat.v1 as tf

from tests.integration.tensorflow.checks import error_of, read_checkpoint

JOBS = {"ps": 2, "worker": 1}

WORDS, WIDTH, CLASSES = 12, 4, 3


def batch(step):
    words = np.random.RandomState(step).randint(WORDS, size=(16, 3))
    return {"words:0": words, "labels:0": words[:, 0] % CLASSES}


def build(cluster):
    random = np.random.RandomState(0)
    with tf.device(tf.train.replica_device_setter(cluster=cluster, worker_device="/job:worker/task:0")):
        words = tf.placeholder(tf.int64, [None, 3], name="words")
        labels = tf.placeholder(tf.int64, [None], name="labels")
        table = tf.get_variable("table", initializer=np.float32(random.randn(WORDS, WIDTH)))
        start = tf.constant_initializer(0.1 * random.randn(3 * WIDTH, CLASSES))
        weights = tf.get_variable("weights", [3 * WIDTH, CLASSES], initializer=start)
        bias = tf.get_variable("bias", [CLASSES], initializer=tf.zeros_initializer())
        tf.get_variable("random", [40, 60], collections=[tf.GraphKeys.LOCAL_VARIABLES])
        features = tf.reshape(tf.nn.embedding_lookup(table, words), [-1, 3 * WIDTH])
        loss = tf.losses.sparse_softmax_cross_entropy(labels, tf.matmul(features, weights) + bias)
        step = tf.train.get_or_create_global_step()
        return loss, tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, step)


def train(target, checkpoint_dir, steps, loss, update):
    hooks = [tf.train.StopAtStepHook(last_step=steps.stop + 1)]
    with tf.train.MonitoredTrainingSession(target, checkpoint_dir=checkpoint_dir, hooks=hooks) as session:
        return np.array([session.run([loss, update], batch(step))[0] for step in steps])


def run(cluster, work_dir):
    tf.disable_eager_execution()
    target, checkpoint_dir = f"grpc://{cluster['worker'][0]}", str(work_dir / "model")
    loss, update = build(tf.train.ClusterSpec(cluster))
    state = {each.op.name: each for each in tf.global_variables()}
    saver = tf.train.Saver(sharded=True)
    tf.add_to_collection(tf.GraphKeys.SAVERS, saver)
    yield "placement", {name: each.device for name, each in state.items()}
    with tf.Session(target) as session:
        yield "uninitialized", error_of(session.run, loss, batch(0))

    yield "losses", train(target, checkpoint_dir, range(20), loss, update)
    with tf.Session(target) as session:
        yield "trained", session.run(state)
        random = session.run(tf.local_variables()[0])  # Glorot: uniform within 0.245 of zero.
        yield "random_initializer", bool(abs(random).max() < 0.245 and 0.12 < random.std() < 0.16)
        outside = batch(0) | {"words:0": np.full((16, 3), WORDS)}
        yield "word_out_of_range", error_of(session.run, loss, outside)
    latest = tf.train.latest_checkpoint(checkpoint_dir)
    yield "checkpoint", read_checkpoint(latest)

    # The ps tasks lose everything; training resumes from the files that they wrote.
    tf.Session.reset(target)
    with tf.Session(target) as session:
        yield "after_reset", error_of(session.run, loss, batch(0))
    yield "resumed_losses", train(target, checkpoint_dir, range(20, 30), loss, update)

    # They must also read what TensorFlow wrote, and refuse what is incomplete.
    with tf.Graph().as_default(), tf.Session() as local:
        copies = {name: tf.Variable(value + 1) for name, value in read_checkpoint(latest).items()}
        local.run(tf.global_variables_initializer())
        whole = tf.train.Saver(copies).save(local, str(work_dir / "whole"))
        partial = tf.train.Saver({"bias": copies["bias"]}).save(local, str(work_dir / "partial"))
    with tf.Session(target) as session:
        yield "resumed", session.run(state)
        saver.restore(session, whole)
        yield "restored_from_stock_file", session.run(state)
        yield "missing_key", error_of(saver.restore, session, partial)
