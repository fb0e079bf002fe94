"""An eager client joins the cluster: variables, single ops and tf.functions on the ps tasks."""

import numpy as np
import tensorflow as tf

from tests.integration.tensorflow.checks import error_of

JOBS = {"ps": 2}

PS0, PS1 = (f"/job:ps/replica:0/task:{task}/device:CPU:0" for task in range(2))


def apply_momentum(var, accum, grad, **options):
    tf.raw_ops.ResourceApplyMomentum(var=var.handle, accum=accum.handle, lr=0.1, grad=grad, momentum=0.9, **options)


def remote_error(action, *args):
    """A remote op returns before it has run; its error comes when the client waits."""

    def attempt():
        with tf.experimental.async_scope():
            action(*args)

    result = error_of(attempt)
    tf.experimental.async_clear_error()
    return result


def run(cluster, work_dir):
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(cluster))
    yield "devices", sorted(device.name for device in tf.config.list_logical_devices())

    with tf.device(PS0):
        w, accum = tf.Variable([1.0, 2.0, 3.0]), tf.Variable(tf.zeros(3))
        steps = tf.Variable(0, dtype=tf.int64)
    with tf.device(PS1):
        table = tf.Variable(np.arange(12, dtype=np.float32).reshape(4, 3))
        table_accum = tf.Variable(tf.zeros_like(table))
    yield "placement", [w.device, table.device]
    yield "initial", [w.numpy(), table.numpy(), steps.numpy()]

    before = w.read_value()
    for nesterov in (False, True):
        apply_momentum(w, accum, [1.0, -1.0, 0.5], use_nesterov=nesterov)
        yield f"momentum/nesterov={nesterov}", [w.numpy(), accum.numpy()]
    yield "earlier_read_is_unchanged", before.numpy()
    tf.raw_ops.ResourceSparseApplyMomentum(
        var=table.handle, accum=table_accum.handle, lr=0.1, momentum=0.9,
        grad=tf.ones((3, 3)), indices=[3, 1, 3],
    )  # fmt: skip
    yield "sparse", [table.numpy(), table_accum.numpy()]
    yield "gather", tf.gather(table, [3, 0]).numpy()
    yield "assign_sub", w.assign_sub([0.5, 0.5, 0.5]).numpy()
    with tf.device(PS1):
        product = table * w  # `w` goes from one ps to the other.
    yield "across_tasks", [product.device, product.shape.as_list(), product.numpy()]

    @tf.function
    def count():
        return steps.assign_add(1)

    @tf.function
    def train(rows):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.linalg.matvec(tf.gather(table, rows), w))) / 100
        apply_momentum(w, accum, tape.gradient(loss, w))
        count()
        return loss

    with tf.device(PS0):
        yield "function_on_ps", [count().numpy() for _ in range(2)]
    with tf.device("/job:localhost"):
        yield "function_across_tasks", [train(tf.constant([i, 3 - i])).numpy() for i in range(4)]
    yield "trained", [w.numpy(), accum.numpy(), steps.numpy()]

    yield "wrong_shape", remote_error(apply_momentum, w, accum, [1.0, 2.0])
    with tf.device("/job:localhost"):
        yield "error_in_function", remote_error(train, tf.constant([0, 4]))
    yield "usable_after_errors", w.assign_add([1.0, 1.0, 1.0]).numpy()
