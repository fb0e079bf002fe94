"""SyncReplicasOptimizer, the queue by which workers tell a ps that they are done, and a hash table."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow.compat.v1 as tf

from tests.integration.tensorflow.checks import error_of

JOBS = {"ps": 1, "worker": 1}


def run(cluster, work_dir):
    tf.disable_eager_execution()
    target = f"grpc://{cluster['worker'][0]}"
    with tf.device(tf.train.replica_device_setter(cluster=cluster, worker_device="/job:worker/task:0")):
        weights = tf.get_variable("weights", initializer=np.float32([1, -2]))
        table = tf.get_variable("table", initializer=np.float32([[1], [2], [3]]))
        loss = tf.reduce_sum(tf.square(weights)) + tf.reduce_sum(tf.gather(table, [0, 2, 2]))
        step = tf.train.get_or_create_global_step()
        optimizer = tf.train.SyncReplicasOptimizer(tf.train.GradientDescentOptimizer(0.1), 1, 1)
        update = optimizer.minimize(loss, step)
    with tf.device("/job:ps/task:0"):
        done = tf.FIFOQueue(2, tf.int32, shapes=[()], shared_name="done")
        never = tf.FIFOQueue(1, tf.int32, shared_name="empty").dequeue()
        counts = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        insert, find = counts.insert(["a", "b"], tf.constant([3, 4], tf.int64)), counts.lookup(tf.constant(["b", "c"]))
    with tf.Session(target) as session:
        session.run([tf.global_variables_initializer()])
        session.run(optimizer.chief_init_op)
        with ThreadPoolExecutor() as chief:
            for _ in range(3):
                applied = chief.submit(session.run, optimizer.get_chief_queue_runner().enqueue_ops)
                session.run(update)
                applied.result()
        yield "trained", session.run([weights, table, step])

        session.run(insert)
        yield "found", session.run(find)
        brief = tf.RunOptions(timeout_in_ms=200)
        yield "empty_queue", error_of(session.run, never, options=brief)
    with tf.Session(f"grpc://{cluster['ps'][0]}") as session:
        yield "empty_queue_on_master", error_of(session.run, never, options=brief)
        session.run(done.enqueue(7))
        session.run(done.close())
        yield "drained", [session.run(done.dequeue()), error_of(session.run, done.dequeue())]
