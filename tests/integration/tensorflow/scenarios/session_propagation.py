"""The servers know only themselves; the client names the cluster, and renames their job."""

import numpy as np
import tensorflow.compat.v1 as tf

from tests.integration.tensorflow.checks import error_of

JOBS = {"ps": 2, "worker": 1}
STANDALONE = True


def train(label, master, jobs):
    config = tf.ConfigProto(cluster_def=tf.train.ClusterSpec(jobs).as_cluster_def())
    with tf.Graph().as_default():
        with tf.device("/job:store/task:0"):
            a = tf.get_variable("a", initializer=np.float32([1, 2]))
        with tf.device("/job:store/task:1"):
            b = tf.get_variable("b", initializer=np.float32([10, 20]))
        grad = tf.placeholder(tf.float32, [2])
        optimizer = tf.train.MomentumOptimizer(0.1, 0.9, use_nesterov=True)
        update = optimizer.apply_gradients([(grad, a), (grad * 2.0, b)])
        with tf.device("/job:store/task:1"):
            total = a + b
        initialize = tf.global_variables_initializer()

        with tf.Session(f"grpc://{master}", config=config) as session:
            yield f"{label}/devices", sorted(device.name for device in session.list_devices())
            yield f"{label}/starts_empty", error_of(session.run, total)
            session.run(initialize)
            for _ in range(3):
                session.run(update, {grad: [1, -1]})
            yield f"{label}/trained", session.run([a, b, total])

            # A session that brings its own cluster shares nothing, even under the same names.
            with tf.Session(f"grpc://{master}", config=config) as other:
                yield f"{label}/other_is_isolated", error_of(other.run, total)
                other.run(initialize)
                yield f"{label}/other", other.run(total)
            yield f"{label}/unchanged", session.run(total)


def run(cluster, work_dir):
    tf.disable_eager_execution()
    ps, worker = cluster["ps"], cluster["worker"]
    yield from train("ps_master", ps[0], {"store": ps})
    yield from train("reversed", ps[0], {"store": ps[::-1]})
    config = tf.ConfigProto(cluster_def=tf.train.ClusterSpec({"store": ps[1:]}).as_cluster_def())
    with tf.Session(f"grpc://{ps[0]}", config=config) as session:
        yield "master_not_in_cluster", error_of(session.list_devices)
    with tf.Session(f"grpc://{ps[1]}") as session:
        yield "own_name_kept", [device.name for device in session.list_devices()]
    yield from train("stock_master", worker[0], {"trainer": worker, "store": ps})
