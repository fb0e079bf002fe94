"""One ps is the session's master; the variables, and a little arithmetic, lie on two."""

import numpy as np
import tensorflow.compat.v1 as tf

from tests.integration.tensorflow.checks import error_of

JOBS = {"ps": 2}


def device_names(session):
    return sorted(device.name for device in session.list_devices())


def run_on(device, target, **config):
    with tf.Graph().as_default(), tf.device(device), tf.Session(target, config=tf.ConfigProto(**config)) as session:
        value = tf.placeholder(tf.float32)
        return session.run(value * 2.0, {value: 21.0})


def run(cluster, work_dir):
    tf.disable_eager_execution()
    first, second = (f"grpc://{address}" for address in cluster["ps"])
    with tf.device("/job:ps/task:0"):
        a = tf.get_variable("a", initializer=np.float32([1, 2, 3]))
        step = tf.train.get_or_create_global_step()
    with tf.device("/job:ps/task:1"):
        b = tf.get_variable("b", initializer=np.float32([-1, 0.5, 2]))
    goal = tf.placeholder(tf.float32, [3])
    error = a * b - goal
    optimizer = tf.train.MomentumOptimizer(0.02, 0.9)
    gradients = [error * b, error * a]
    with tf.control_dependencies(gradients):  # Both are read before either is changed.
        train = optimizer.apply_gradients(zip(gradients, [a, b], strict=True), step)
    state = {each.op.name: each for each in tf.global_variables()}

    with tf.Session(first) as session:
        yield "devices", device_names(session)
        session.run(a.initializer)
        yield "remote_uninitialized", error_of(session.run, error, {goal: [0, 0, 0]})
        session.run(tf.global_variables_initializer())
        yield "across_tasks", session.run(error, {goal: [1, 1, 1]})
        for _ in range(10):
            session.run(train, {goal: [1, 2, 3]})
        yield "trained", session.run(state)
        yield "fed_midway", session.run(gradients, {error: [1, 0, -1]})

        with tf.Session(second) as other:
            yield "through_other_master", other.run(state)
            other.run(b.assign(a))
        yield "written_through_other_master", session.run(b)

    config = tf.ConfigProto(device_filters=["/job:ps/task:1"])
    with tf.Session(second, graph=tf.Graph(), config=config) as session:
        yield "filtered_devices", device_names(session)
    yield "unknown_task", error_of(run_on, "/job:ps/task:7", first)
    yield "missing_gpu", error_of(run_on, "/job:ps/task:1/device:GPU:0", first)
    yield "soft_placement", run_on("/job:ps/task:1/device:GPU:0", first, allow_soft_placement=True)

    tf.Session.reset(first)
    with tf.Session(second) as session:
        yield "reset_reaches_every_task", session.run([tf.is_variable_initialized(v) for v in (a, b)])
