"""The class of error for each of many mistakes, with a ps as master."""

from contextlib import suppress

import numpy as np
import tensorflow.compat.v1 as tf

from tests.integration.tensorflow.checks import error_of

JOBS = {"ps": 2}


def uses_of(variable, slot):
    ops, handle, ones = tf.raw_ops, variable.handle, tf.ones([2])
    sparse = {"var": handle, "accum": slot.handle, "lr": 0.1, "grad": ones, "indices": [0, 1]}
    return {
        "read": variable.read_value(),
        "add": ops.AssignAddVariableOp(resource=handle, value=ones),
        "gather": variable.sparse_read([0]),
        "gather_nd": variable.gather_nd([[0]]),
        "scatter": ops.ResourceScatterAdd(resource=handle, indices=[0, 1], updates=ones),
        "scatter_nd": ops.ResourceScatterNdAdd(ref=handle, indices=[[0], [1]], updates=ones),
        "slice": ops.ResourceStridedSliceAssign(ref=handle, begin=[0], end=[2], strides=[1], value=ones),
        "shape": ops.VariableShape(input=handle),
        "descent": ops.ResourceApplyGradientDescent(var=handle, alpha=0.1, delta=ones),
        "sparse_adagrad": ops.ResourceSparseApplyAdagrad(**sparse),
        "destroy": ops.DestroyResourceOp(resource=handle, ignore_lookup_error=False),
    }


def run(cluster, work_dir):
    tf.disable_eager_execution()
    target = f"grpc://{cluster['ps'][0]}"
    with tf.device("/job:ps/task:1"):
        variable, slot = tf.Variable([1.0, 2.0]), tf.Variable([1.0, 1.0])
        uses = uses_of(variable, slot)
        fed = tf.placeholder(tf.float32)
        reference = tf.Variable([1.0, 2.0], use_resource=False)
        with tf.container("apart"):
            apart = tf.Variable(1.0)
        counter = tf.Variable(0)
        count = counter.count_up_to(1)
        wrong = {
            "add_shape": tf.raw_ops.AssignAddVariableOp(resource=variable.handle, value=fed),
            "reference_shape": tf.assign(reference, fed),
            "broadcast": variable + fed,
            "numerics": tf.check_numerics(fed / 0.0, "it"),
            "dead": tf.raw_ops.Switch(data=fed, pred=True)[0],
            "no_checkpoint": tf.raw_ops.RestoreV2(
                prefix=str(work_dir / "none"), tensor_names=["a"], shape_and_slices=[""], dtypes=[tf.float32]
            ),
        }
    with suppress(tf.errors.AbortedError), tf.Session(target) as session:  # The reset closes it first.
        yield "uninitialized", {name: error_of(session.run, op) for name, op in uses.items()}
        yield "uninitialized_reference", error_of(session.run, reference.assign_add([1.0, 1.0]))
        session.run(tf.global_variables_initializer())
        yield "wrong", {name: error_of(session.run, op, {fed: np.ones(3)}) for name, op in wrong.items()}
        yield "count", [session.run(count), error_of(session.run, count)]
        yield "unchanged", session.run([variable, reference, counter])
        initialized = [tf.is_variable_initialized(each) for each in (variable, apart)]
        tf.Session.reset(target, [b"apart"])
        yield "closed_by_reset", error_of(session.run, variable)
    with tf.Session(target) as session:
        yield "one_container_reset", session.run(initialized)
