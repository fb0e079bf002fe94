"""Queues, accumulators, tables, lists and optionals. Nothing here waits: tests/server/tensorflow has that."""

import itertools

import numpy as np
import tensorflow as tf

from momentumd_server.tensorflow import tensors
from momentumd_server.tensorflow.ops import OPS
from tests.integration.tensorflow.op_cases.twin import SOME, Opaque, case, f32, f64, i32, i64, string


@case(*(op for op in OPS if "Queue" in op))
def queue(both, op):
    if not (v := "V2" if op.endswith("V2") else ""):
        both.use_graph()
    types = {"component_types": [f32, string]}
    made = both(f"FIFOQueue{v}", shapes=[[2], []], capacity=9, shared_name=(name := both.name()), **types)
    both(f"FIFOQueue{v}", shapes=[[2], []], capacity=8, shared_name=name, **types)
    for first, second in [((2,), ()), ((3,), ())]:
        both(f"QueueEnqueue{v}", made, [both.random(f32, *first), both.random(string, *second)])
    for count in (5, 4):
        both(f"QueueEnqueueMany{v}", made, [both.random(f32, 5, 2), both.random(string, count)])
    both(f"QueueDequeue{v}", made, **types)
    for count in (2, 0, -1):
        both(f"QueueDequeueMany{v}", made, count, **types)
    both(f"QueueIsClosed{v}", made)
    both(f"QueueClose{v}", made)
    both(f"QueueIsClosed{v}", made)
    both(f"QueueEnqueue{v}", made, [[1.0, 2.0], b"late"])
    both(f"QueueDequeueMany{v}", made, 4, **types)
    both(f"QueueSize{v}", made)
    for _ in range(2):
        both(f"QueueDequeueUpTo{v}", made, 4, **types)
    both(f"QueueDequeue{v}", made, **types)


@case(*(op for op in OPS if "Accumulator" in op and "Sparse" not in op))
def accumulator(both, op):
    both.use_graph()
    form = "Resource" if op.startswith("Resource") else ""
    reduction = "SUM" if "Take" in op else "MEAN"
    made = both(
        f"{form}ConditionalAccumulator", dtype=f32, shape=[2, None], shared_name=both.name(), reduction_type=reduction
    )
    both(f"{form}AccumulatorSetGlobalStep", made, np.int64(5))
    for step, shape in [(5, (2, 3)), (4, (2, 3)), (6, (2, 3)), (5, (2, 1)), (5, (3, 3))]:
        both(f"{form}AccumulatorApplyGradient", made, np.int64(step), both.random(f32, *shape))
    for required in (0, 1):
        both(f"{form}AccumulatorTakeGradient", made, required, dtype=f32)
    for step in (5, 6):
        both(f"{form}AccumulatorApplyGradient", made, np.int64(step), both.random(f32, 2, 1))
    both(f"{form}AccumulatorNumAccumulated", made)


@case("SparseConditionalAccumulator SparseAccumulatorApplyGradient SparseAccumulatorTakeGradient")
def sparse_accumulator(both, op):
    both.use_graph()
    shape, reduction = (tf.TensorShape(None), "SUM") if "Take" in op else ([6, 2], "MEAN")
    made = both(
        "SparseConditionalAccumulator", dtype=f32, shape=shape, shared_name=both.name(), reduction_type=reduction
    )
    for step, batches in enumerate([[[0, 2, 5], [2, 3], [6]], [both.indices(6, 8) for _ in range(3)]]):
        for ids in batches:
            inputs = np.int64(step), np.array(ids, i64), both.random(f32, len(ids), 2), np.array([6, 2])
            both("SparseAccumulatorApplyGradient", made, *inputs, has_known_shape=True)
        both("AccumulatorNumAccumulated", made)
        both("SparseAccumulatorTakeGradient", made, 2, dtype=f32)


def by_key(keys, values):
    return [keys[np.argsort(keys)], values[np.argsort(keys)]]


@case(*(op for op in OPS if "Table" in op))
def table(both, op):
    if not (v := "V2" if op.endswith("V2") or op.startswith("Anonymous") else ""):
        both.use_graph()
    fixed = op.startswith(("HashTable", "AnonymousHashTable", "Initialize"))
    maker = op if "HashTable" in op else f"HashTable{v}" if fixed else f"MutableHashTable{v}"
    shape = [2] if "OfTensors" in op else []
    for key, dtype in [(string, f32), (i64, string), (i64, f64), (i32, i32)][: 4 if v else 1]:
        attrs = ({"value_shape": shape} if shape else {}) | ({} if "Anonymous" in op else {"shared_name": both.name()})
        made = both(maker, key_dtype=key, value_dtype=dtype, **attrs)
        keys, wanted = np.unique(both.random(key, 4)), both.random(key, 3, 4)
        both(f"LookupTableFind{v}", made, wanted, both.random(dtype, *shape))
        both(f"LookupTableSize{v}", made)
        for some in (keys, keys, keys[1:]):
            both(
                f"InitializeTable{v}" if "Init" in op else f"LookupTableImport{v}",
                made,
                some,
                both.random(dtype, len(some), *shape),
            )
        for count in (5, 4):
            both(f"LookupTableInsert{v}", made, both.random(key, 5), both.random(dtype, count, *shape))
        if v:
            both("LookupTableRemoveV2", made, keys[-2:])
        both(f"LookupTableFind{v}", made, wanted, both.random(dtype, *shape))
        both(f"LookupTableFind{v}", made, both.random(f32, 2), both.random(dtype, *shape))
        if not fixed:
            both(f"LookupTableFind{v}", made, wanted, both.random(dtype, 3, 4, *shape))
        both(f"LookupTableSize{v}", made)
        both(f"LookupTableExport{v}", made, Tkeys=key, Tvalues=dtype, order=by_key)
    if op == "HashTableV2":
        made = both(op, key_dtype=i64, value_dtype=i64, shared_name=both.name())
        both("LookupTableImportV2", made, np.array([1, 1]), np.array([2, 3]))


def exchanged(variant):
    """Gives TensorFlow the one that momentumd encoded."""
    return Opaque(tf.io.parse_tensor(tensors.to_proto(variant.ours).SerializeToString(), tf.variant), variant.ours)


@case(*(op for op in OPS if "TensorList" in op and op not in ("TensorListConcatV2", "TensorListSplit")))
def tensor_list(both, op):
    for dtype, shape in [(f32, -1), (string, [2]), (i64, [-1])]:
        typed = {"element_dtype": dtype}
        starts = {
            "EmptyTensorList": [shape, 1],
            "TensorListReserve": [shape, 3],
            "TensorListScatter": [both.random(dtype, 2, 2), [3, 0], shape],
            "TensorListScatterV2": [both.random(dtype, 2, 2), [3, 0], shape, 5],
            "TensorListFromTensor": [both.random(dtype, 3, 2), shape],
        }
        start = op if op in starts else "TensorListReserve"
        made = both(start, *starts[start], **typed)
        changes = [
            ("TensorListSetItem", [1, both.random(dtype, 2)], {}),
            ("TensorListSetItem", [9, both.random(dtype, 2)], {}),
            ("TensorListPushBack", [both.random(dtype, 2)], {}),
            ("TensorListPushBack", [both.random(dtype, 2)], {}),
            ("TensorListResize", [2], {}),
            ("TensorListSetItem", [3, both.random(dtype, 2)], {"resize_if_index_out_of_bounds": True}),
            ("TensorListScatterIntoExistingList", [both.random(dtype, 2, 2), [4, 0]], {}),
            ("TensorListPushBack", [both.random(dtype, 3)], {}),
        ]
        for change, inputs, attrs in changes:
            both("TensorListStack", made, -1, **typed)
            both("TensorListGetItem", made, 0, -1, **typed)
            made = exchanged(both(change, made, *inputs, **attrs) or made)
        both("TensorListGather", made, [1, 0], [2], **typed)
        both("TensorListPopBack", made, -1, **typed)
        both("TensorListLength", made)
        both("TensorListElementShape", made, shape_type=i32)
        both("TensorListGetItem", made, 0, -1, element_dtype=f64)
        if dtype != string:
            both("AddN", [made, both("ZerosLike", made), made])


@case("OptionalFromValue OptionalNone OptionalHasValue OptionalGetValue")
def optional(both, op):
    full = [both("OptionalFromValue", [both.random(dtype, 2), 1.5]) for dtype in SOME]
    for made, shape in itertools.product(map(exchanged, [both("OptionalNone"), *full]), ([None], [3])):
        both("OptionalHasValue", made)
        both("OptionalGetValue", made, output_types=[f32, f32], output_shapes=[shape, []])
    both("AddN", [full[0], both("ZerosLike", full[0]), full[0]])


@case("StackV2 StackPushV2 StackPopV2 StackCloseV2", *(op for op in OPS if "TensorArray" in op))
def loop_storage(both, op):
    """These last for one step, so TensorFlow runs each script as one graph."""
    value, rows, flow = both.random(f32, 2), both.random(f32, 2, 2), np.float32(0)
    if "Stack" in op:
        start = "StackV2", [2], {"elem_type": f32}
        push, pop = ("StackPushV2", [value], {}), ("StackPopV2", [], {"elem_type": f32})
        scripts = [[push, ("StackPushV2", [rows], {}), pop, pop, ("StackCloseV2", [], {})], [pop], [push] * 3]
    else:
        start = "TensorArrayV3", [4], {"dtype": f32, "identical_element_shapes": True, "dynamic_size": "Size" in op}
        write, read = ("TensorArrayWriteV3", [1, value, flow], {}), ("TensorArrayReadV3", [1, flow], {"dtype": f32})
        scatter = "TensorArrayScatterV3", [[3, 0], rows, flow], {}
        gather = "TensorArrayGatherV3", [[0, 2, 3], flow], {"dtype": f32}
        size, gradient = ("TensorArraySizeV3", [flow], {}), ("TensorArrayGradV3", [flow], {"source": "g"})
        scripts = [
            [write, scatter, read, gather, size, ("TensorArrayCloseV3", [], {})],
            [write, scatter, gradient, write, write, read],
            [write, gradient, read],
            [("TensorArrayWriteV3", [5, value, flow], {}), size],
            *([write, write], [write, read, read], [read], [write, ("TensorArrayWriteV3", [0, rows, flow], {})]),
        ]
    for script in scripts:
        both.in_one_step([start, *script])


@case("TensorListConcatV2 TensorListSplit")
def parts(both, op):
    for dtype, shape, lengths in itertools.product([f32, i64], (-1, [-1, 2]), ([2, 0, 3], [5], [2, 2], [6, -1])):
        if made := both("TensorListSplit", both.random(dtype, 5, 2), shape, np.int64(lengths)):
            both("TensorListConcatV2", made, shape, np.int64([]), element_dtype=dtype)
            longer = both("TensorListResize", made, len(lengths) + 1)
            for given in ([], [*lengths, 4]):
                both("TensorListConcatV2", longer, shape, np.int64(given), element_dtype=dtype)
    for shape, count in itertools.product(([3, 2], [-1, 2], -1, []), (0, 2)):
        made = both("TensorListReserve", shape, count, element_dtype=f32)
        both("TensorListConcatV2", made, shape, np.int64([1, 2]), element_dtype=f32)
