"""Conditionals, loops and calls that span tasks, in both of TensorFlow's forms, under either kind of master."""

import numpy as np
import tensorflow.compat.v1 as tf

from tests.integration.tensorflow.checks import error_of

JOBS = {"ps": 2, "worker": 1}


def build():
    with tf.device("/job:ps/task:0"):
        total = tf.get_variable("total", initializer=np.float32([0, 0]))
    with tf.device("/job:ps/task:1"):
        scale = tf.get_variable("scale", initializer=np.float32(1))
    count, flag = tf.placeholder(tf.int32, [], name="count"), tf.placeholder(tf.bool, [], name="flag")

    def inner(j, value):
        with tf.device("/job:worker/task:0"):
            grown = value * 1.5 + tf.cast(j, tf.float32)
        with tf.control_dependencies([total.assign_add([grown, 1.0])]):
            return j + 1, grown

    def outer(i, value):
        _, value = tf.while_loop(lambda j, _: j < i, inner, [0, value], parallel_iterations=1)
        value = tf.cond(tf.equal(i % 2, 0), lambda: value * scale.assign_add(0.5), lambda: value - scale)
        with tf.control_dependencies([value]):
            return i + 1, value

    def loop():
        return tf.while_loop(lambda i, _: i < count, outer, [0, 1.0], parallel_iterations=1)[1]

    @tf.function
    def double():
        scale.assign(2 * scale)
        return total * scale

    with tf.device("/job:ps/task:1"):
        long_sum = tf.while_loop(lambda i, _: i < 300, lambda i, s: (i + 1, s + i), [0, 0])[1]
    with tf.control_dependencies([tf.Assert(flag, ["no"])]):
        guarded = tf.identity(scale)
    branches = [lambda: total[0], lambda: scale + 0, lambda: tf.constant(9.0)]
    return {
        "state": [total, scale],
        "loop": loop(),
        "loop_on_a_branch": tf.cond(flag, loop, lambda: -scale),
        "case": tf.switch_case(count, branches),
        "call": double(),
        "long_sum": long_sum,
        "guarded": guarded,
    }


def run(cluster, work_dir):
    tf.disable_eager_execution()
    for form, choose in (("v1", tf.disable_control_flow_v2), ("v2", tf.enable_control_flow_v2)):
        choose()
        for master in ("ps", "worker"):
            with tf.Graph().as_default(), tf.Session(f"grpc://{cluster[master][0]}") as session:
                graph, results = build(), {}
                session.run(tf.global_variables_initializer())
                for count, flag in ((4, True), (0, False), (1, True)):
                    feeds = {"count:0": count, "flag:0": flag}
                    results[count] = [session.run(graph[key], feeds) for key in ("loop", "loop_on_a_branch", "case")]
                results["call"] = session.make_callable(graph["call"])()
                results["long_sum"] = session.run(graph["long_sum"])
                results["guarded"] = [
                    error_of(session.run, graph["guarded"], {"flag:0": each}) for each in (False, True)
                ]
                yield f"{form}/{master}", [results, session.run(graph["state"])]
