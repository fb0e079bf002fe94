"""Variables, as resources and as references, with the ops that change them."""

import itertools

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from momentumd_server.tensorflow.ops import OPS
from tests.integration.tensorflow.op_cases.arrays import SCATTERS, random_slice
from tests.integration.tensorflow.op_cases.twin import (
    ALL,
    FLOATS,
    REALS,
    SOME,
    c64,
    case,
    f32,
    f64,
    i32,
    i64,
    string,
    u32,
)

ANY_SHAPE = tf.TensorShape(None)


def by_reference(both, op):
    """Graphs are slow, and one function serves both forms of an op, so the reference form gets fewer inputs."""
    if found := op_def_registry.get(op).input_arg[0].is_ref:
        both.use_graph()
    return found


@case(*(op for op in OPS if "Apply" in op and "Accumulator" not in op))
def optimizer(both, op):
    reference, definition = by_reference(both, op), op_def_registry.get(op)
    slots = [arg.name for arg in definition.input_arg if arg.is_ref or arg.type == tf.resource]
    flags = [attr.name for attr in definition.attr if attr.type == "bool" and attr.name != "use_locking"]
    sparse = "Sparse" in op
    for dtype, shape in [(f32, (5, 3))] if reference else [(f32, (5,)), *((each, (5, 3)) for each in [*FLOATS, c64])]:
        # The mean square must stay above the squared mean.
        bounds = {
            name: (2, 3) if name == "ms" else (-1, 1) if name in ("var", "m", "linear") else (0.5, 1) for name in slots
        }
        variables = [both.variable(both.random(dtype, *shape, low=a, high=b), reference) for a, b in bounds.values()]

        def step(dtype=dtype, shape=shape, variables=variables, flag=False, **changes):
            grad = both.random(dtype, *((7, *shape[1:]) if sparse else shape), low=-1, high=1)
            given = {"grad": grad, "delta": grad, "indices": both.indices(4, 7), "global_step": np.int64(3)}
            given |= {"lr_power": np.array(-0.5 if flag else -0.3, dtype), **changes}
            names = [arg.name for arg in definition.input_arg[len(slots) :]]
            inputs = [given.get(name, both.random(dtype, low=0.2, high=0.8)) for name in names]
            both(op, *variables, *inputs, **dict.fromkeys(flags, flag))

        step(flag=True)
        step()
        step(l1=np.array(0, dtype))
        both.check(variables, dtype)
        if (dtype, shape, reference) == (f32, (5, 3), False):
            wrong = both.random(f32, 7, 2)
            step(grad=wrong, delta=wrong)
            step(lr=[0.1, 0.2], alpha=[0.1, 0.2])
            step(variables=[both.variable(wrong), *variables[1:]])
            step(variables=[both("VarHandleOp", dtype=f32, shape=shape, shared_name=both.name()), *variables[1:]])
            step(indices=[5] * 7)
            step(indices=[], grad=both.random(f32, *((0, 3) if sparse else shape)))
            step(l1=-1.0)
            both.check(variables, dtype)


@case(
    *(
        f"{form}Scatter{name}"
        for form in ("", "Resource")
        for name in ["Update", "Add", "Sub", "Mul", "Div", "Min", "Max"]
    )
)
def scatter(both, op):
    reference = by_reference(both, op)
    for dtype in [f32] if reference else [*REALS, u32, *([string] if "Update" in op else [])]:
        variable = both.variable(both.random(dtype, 4, 3, low=-30, high=30), reference)
        for indices, updates in [((6,), (6, 3)), ((2, 2), (2, 2, 3)), ((), (3,)), ((3,), ()), ((0,), (0, 3))]:
            both(op, variable, both.indices(4, *indices), both.random(dtype, *updates, low=1, high=2))
        both.check([variable], dtype)
        for indices, updates in [([4], (1, 3)), ([-1], (1, 3)), ([0, 1], (1, 3))]:
            both(op, variable, indices, both.random(dtype, *updates, low=1))
        if op == "ResourceScatterDiv" and dtype == i32:
            both(op, variable, [0], [[0, 1, 1]])


@case(*(f"{form}ScatterNd{name}" for form in ("", "Resource") for name in ["Update", "Add", "Sub", "Min", "Max"]))
def scatter_nd(both, op):
    reference = by_reference(both, op)
    for dtype in [f32] if reference else REALS:
        variable = both.variable(both.random(dtype, 4, 3), reference)
        for indices, updates in SCATTERS:
            both(op, variable, both.indices(3, *indices), both.random(dtype, *updates))
        for indices in ([[3, 2]], [[4, 0]], [[0, 3]]):
            both(op, variable, indices, both.random(dtype, 1))
        both.check([variable], dtype)


@case("StridedSliceAssign ResourceStridedSliceAssign")
def strided_slice_assign(both, op):
    reference = by_reference(both, op)
    for dtype in [f32] if reference else SOME:
        variable = both.variable(value := both.random(dtype, 4, 3, 5), reference)
        for _ in range(8 if reference else 25):
            bounds, masks = random_slice(both)
            part = both("StridedSlice", value, *bounds, **masks)
            both(op, variable, *bounds, both.random(dtype, *(() if part is None else part.shape)), **masks)
            both.check([variable], dtype)
        for shape in [(5,), (), (2,)]:
            both(op, variable, [0], [2], [1], both.random(dtype, *shape))
            both.check([variable], dtype)


@case("ResourceGather")
def gather(both, op):
    for dtype in ALL:
        variable = both.variable(both.random(dtype, 2, 3, 2))
        for indices in (1, [[1, 0], [1, 1]], [], [2], [-1]):
            both(op, variable, indices, dtype=dtype)
        both(op, variable, both.indices(3, 2, 4), dtype=dtype, batch_dims=1)
        both(op, variable, both.indices(2, 2, 3, 1), dtype=dtype, batch_dims=2)
    both(op, both.variable(1.0), [0], dtype=f32)


@case("ResourceGatherNd")
def gather_nd(both, op):
    for dtype in SOME:
        variable = both.variable(both.random(dtype, 4, 3))
        for indices in ([3, 2], [[3], [1], [3]], [[[2, 1]]], np.zeros((2, 0), i32), [[4]], [[0, 3]], [[0, 0, 0]]):
            both(op, variable, indices, dtype=dtype)


@case(
    "VarHandleOp VarIsInitializedOp ReadVariableOp AssignVariableOp VariableShape DestroyResourceOp DisableCopyOnRead"
)
def resource_lifetime(both, op):
    for dtype in SOME:
        variable = both("VarHandleOp", dtype=dtype, shape=ANY_SHAPE, shared_name=both.name())
        for shape in [(2, 3), (), (0,)]:
            both("VarIsInitializedOp", variable)
            both("ReadVariableOp", variable, dtype=dtype)
            both("AssignVariableOp", variable, both.random(dtype, *shape))
            both("AssignVariableOp", variable, both.random(dtype, 7), validate_shape=True)
            both("VariableShape", variable, out_type=i64)
        both("DisableCopyOnRead", variable)
        both("AssignVariableOp", variable, both.random(f64, 2))
        both("ReadVariableOp", variable, dtype=f64)
        for ignore in (False, False, True):
            both("DestroyResourceOp", variable, ignore_lookup_error=ignore)
        both("VarIsInitializedOp", variable)
        both("VariableShape", variable)
        both("ResourceGather", variable, [0], dtype=dtype)
        both("ResourceScatterUpdate", variable, [0], both.random(dtype))
        both("AssignAddVariableOp", variable, both.random(dtype))


@case("_VarHandlesOp _ReadVariablesOp")
def several_variables(both, op):
    names, dtypes = [both.name(), both.name()], [f32, i64]
    variables = both("_VarHandlesOp", containers=["", ""], shared_names=names, N=2, dtypes=dtypes, shapes=[[2], [2]])
    for variable, dtype in zip(variables, dtypes, strict=True):
        both("AssignVariableOp", variable, both.random(dtype, 2))
        both("_ReadVariablesOp", variables, dtypes=dtypes)


@case("VariableV2 Variable IsVariableInitialized Assign RefIdentity")
def reference_lifetime(both, op):
    both.use_graph()
    variable = both("Variable" if op == "Variable" else "VariableV2", dtype=f32, shape=[2], shared_name=both.name())
    both("IsVariableInitialized", variable)
    both("AssignAdd", variable, [1.0, 2.0])
    for shape, validate in [((3,), True), ((2,), True), ((3,), True), ((3,), False)]:
        both("Assign", variable, both.random(f32, *shape), validate_shape=validate)
        both("IsVariableInitialized", variable)
    both.check([both("RefIdentity", variable)], f32)


@case("AssignAddVariableOp AssignSubVariableOp AssignAdd AssignSub")
def assign_add(both, op):
    reference = by_reference(both, op)
    for dtype, shape in itertools.product([f32] if reference else [*REALS, c64], [(), (2, 3)]):
        variable = both.variable(both.random(dtype, *shape), reference)
        both(op, variable, both.random(dtype, *shape))
        both(op, variable, both.random(dtype, 3))
        both.check([variable], dtype)


@case("CountUpTo ResourceCountUpTo")
def count_up_to(both, op):
    reference = by_reference(both, op)
    variable = both.variable(np.int64(1), reference)
    for _ in range(3):
        both(op, variable, limit=3, T=i64)
    both(op, both.variable(np.array([1]), reference), limit=3, T=i64)
    both.check([variable], i64)


@case("TemporaryVariable DestroyTemporaryVariable")
def temporary(both, op):
    """It lasts for one step, so TensorFlow must run the three ops together."""
    value, ops = both.random(f32, 2, 3), tf.raw_ops
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        filled = ops.Assign(ref=ops.TemporaryVariable(shape=[2, 3], dtype=f32, var_name="t"), value=value)
        theirs = session.run(ops.DestroyTemporaryVariable(ref=filled, var_name="t"))
    before = len(both.kernels.resources.table)
    filled = both.ours("Assign", *both.ours("TemporaryVariable", shape=[2, 3], dtype=f32), value, T=f32)
    np.testing.assert_array_equal(both.ours("DestroyTemporaryVariable", *filled, T=f32)[0], theirs)
    assert len(both.kernels.resources.table) <= before
    both.agreed.add(op)
