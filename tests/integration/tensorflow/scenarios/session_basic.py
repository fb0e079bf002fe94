"""A v1 session whose target is the ps itself: variables, the momentum ops and their errors."""

import itertools

import numpy as np
import tensorflow.compat.v1 as tf

from tests.integration.tensorflow.checks import error_of

JOBS = {"ps": 1}

START = np.array([[1.0, -2.0], [0.5, 4.0], [-3.0, 0.25]])
GRAD = np.array([[1.0, 0.3], [-0.7, 2.0], [0.1, -1.5]])


class Momentum:
    """A variable and its accumulator, with placeholders for what changes from step to step."""

    def __init__(self, name, dtype=tf.float32):
        start = START.astype(dtype.as_numpy_dtype)
        self.var = tf.Variable(start, name=name)
        self.accum = tf.Variable(tf.zeros(start.shape, dtype), name=f"{name}_accum")
        self.lr, self.grad = tf.placeholder(dtype), tf.placeholder(dtype)
        self.state = [self.var, self.accum]
        self.initializer = tf.variables_initializer(self.state)

    def update(self, op, **more):
        handles = {"var": self.var.handle, "accum": self.accum.handle}
        momentum = tf.constant(0.9, self.var.dtype)
        return op(**handles, lr=self.lr, grad=self.grad, momentum=momentum, **more)

    def train(self, session, update, grad=GRAD):
        session.run(self.initializer)
        for lr in (0.1, 0.1, 0.01):
            session.run(update, {self.lr: lr, self.grad: grad})
        return session.run(self.state)


def run(cluster, work_dir):
    tf.disable_eager_execution()
    ops = tf.raw_ops
    target = f"grpc://{cluster['ps'][0]}"
    w = Momentum("w")
    update = w.update(ops.ResourceApplyMomentum)
    feeds = {w.lr: 0.1, w.grad: GRAD}

    with tf.Session(target) as session:
        yield "devices", [(each.name, each.device_type) for each in session.list_devices()]
        yield "initialized_before", session.run(tf.is_variable_initialized(w.var))
        yield "read_uninitialized", error_of(session.run, w.var)
        yield "update_uninitialized", error_of(session.run, update, feeds)
        session.run(w.initializer)
        yield "initialized_after", session.run(tf.is_variable_initialized(w.var))
        yield "initial", session.run(w.state)

        for dtype in (tf.float32, tf.float64, tf.float16, tf.bfloat16):
            v = Momentum(dtype.name, dtype)
            for locking, nesterov in itertools.product((False, True), repeat=2):
                step = v.update(ops.ResourceApplyMomentum, use_locking=locking, use_nesterov=nesterov)
                yield f"{dtype.name}/locking={locking}/nesterov={nesterov}", v.train(session, step)

        for nesterov in (False, True):
            step = w.update(ops.ResourceApplyKerasMomentum, use_nesterov=nesterov)
            yield f"keras/nesterov={nesterov}", w.train(session, step)
            for dtype in (tf.int32, tf.int64):
                rows = tf.constant([2, 0, 2], dtype)  # A repeated row is updated twice, in turn.
                step = w.update(ops.ResourceSparseApplyMomentum, indices=rows, use_nesterov=nesterov)
                yield f"sparse/{dtype.name}/nesterov={nesterov}", w.train(session, step)

        yield "gather", session.run(tf.gather(w.var, [[2, 0], [1, 1]]))
        yield "before_errors", session.run(w.state)
        yield "wrong_shape", error_of(session.run, update, feeds | {w.grad: GRAD[:2]})
        yield "vector_lr", error_of(session.run, update, feeds | {w.lr: [0.1, 0.2]})
        yield "missing_feed", error_of(session.run, update, {w.lr: 0.1})
        outside = w.update(ops.ResourceSparseApplyMomentum, indices=[3, 0, 1])
        yield "row_out_of_range", error_of(session.run, outside, feeds)
        yield "after_errors", session.run(w.state)

        value = np.arange(2_000_000, dtype=np.float32)  # Twice gRPC's default message limit.
        source = tf.placeholder(tf.float32, value.shape)
        large = tf.Variable(source, name="large")
        session.run(large.initializer, {source: value})
        yield "large_round_trip", np.array_equal(session.run(large.assign_add(source), {source: value}), 2 * value)

    with tf.Session(target) as session:
        yield "next_session_sees_state", session.run(w.state)
    with tf.Session(target, config=tf.ConfigProto(isolate_session_state=True)) as session:
        yield "isolated_session", error_of(session.run, w.var)
    tf.Session.reset(target)
    with tf.Session(target) as session:
        yield "after_reset", error_of(session.run, w.var)
