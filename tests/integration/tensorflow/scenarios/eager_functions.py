"""Eager functions that run on a ps and reach other tasks, with loops, other dtypes, seeds and checkpoints."""

import numpy as np
import tensorflow as tf

from tests.integration.tensorflow.checks import error_of, read_checkpoint

JOBS = {"ps": 2, "worker": 1}

PS0, PS1, WORKER = "/job:ps/task:0", "/job:ps/task:1", "/job:worker/task:0"


def run(cluster, work_dir):
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(cluster))
    tf.random.set_seed(5)
    with tf.device(PS0):
        weights = tf.Variable(tf.random.normal([2, 3], seed=1))
        label, bits = tf.Variable("first"), tf.Variable(np.uint32([1, 2]))
        grown = tf.Variable([1.0], shape=tf.TensorShape(None))
    with tf.device(PS1):
        table = tf.Variable(tf.random.stateless_uniform([4, 3], [1, 2]))
        hits = tf.Variable(tf.zeros(4, tf.int64))
        offset = tf.constant([1.0, 2.0, 3.0]) * 2
    with tf.device(WORKER):
        on_worker = tf.Variable(0.5)
    on_client = tf.Variable(3.0)
    yield "initial", [weights.numpy(), table.numpy()]

    @tf.function
    def train(rows, shift, steps):
        loss = 0.0
        for step in tf.range(steps):
            loss = tf.reduce_sum(tf.matmul(tf.gather(table, rows) + shift, weights, transpose_b=True))
            if step % 2 == 0:
                weights.assign_sub(0.01 * tf.ones_like(weights) * loss)
            else:
                table.scatter_add(tf.IndexedSlices(tf.ones([2, 3]) * on_worker, rows))
            hits.scatter_nd_add(rows[:, None], tf.ones(2, tf.int64))
        on_worker.assign_add(on_client)
        return loss, hits.read_value()

    for device in (PS0, PS1, WORKER, "/job:localhost"):
        with tf.device(device):
            results = train(tf.constant([3, 1]), offset, tf.constant(3))
        yield f"trained from {device}", [[each.numpy() for each in results], weights.numpy(), on_worker.numpy()]

    label.assign("second")
    grown.assign([[1.0, 2.0], [3.0, 4.0]])
    weights[0, 1:].assign([7.0, 8.0])
    yield "assigned", [label.numpy(), grown.numpy(), bits.assign([3, 4]).numpy(), weights.numpy()]

    checkpoint = tf.train.Checkpoint(weights=weights, table=table, label=label, hits=hits, on_worker=on_worker)
    path = checkpoint.save(str(work_dir / "model"))
    yield "saved", read_checkpoint(path)
    label.assign("third"), table.assign(tf.zeros([4, 3]))
    checkpoint.restore(path).assert_consumed()
    yield "restored", [label.numpy(), table.numpy()]

    def out_of_range():
        with tf.experimental.async_scope(), tf.device(PS0):
            train(tf.constant([3, 4]), offset, tf.constant(1))[0].numpy()

    yield "out_of_range", error_of(out_of_range)
    tf.experimental.async_clear_error()
    yield "usable_afterwards", grown.assign(offset).numpy()
