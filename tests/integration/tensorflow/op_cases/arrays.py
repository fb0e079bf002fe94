"""Ops that move, select or describe elements, and the string ops."""

import itertools

import numpy as np
import tensorflow as tf

from tests.integration.tensorflow.op_cases.twin import (
    ALL,
    FLOATS,
    NUMBERS,
    REALS,
    SOME,
    bf16,
    boolean,
    c64,
    case,
    f16,
    f32,
    f64,
    i8,
    i32,
    i64,
    string,
    u8,
    u32,
    u64,
)

MASKS = ["begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"]
# For each op, what follows its first input, a tensor of 2 by 3 by 1. A dictionary has attributes.
ARGUMENTS = {
    "Reshape": [[[6]], [[-1, 2]], [[4]], [[-1, -1]], [[-2, 3]], [[0, -1]], [np.array([1, 6])]],
    "ExpandDims": [[0], [-1], [[3]], [4], [-5], [[0, 1]]],
    "Squeeze": [[], [{"squeeze_dims": [-1]}], [{"squeeze_dims": [2, 2]}], [{"squeeze_dims": [0]}]],
    "Transpose": [[[2, 0, 1]], [[0, 1]], [[0, 0, 1]], [[0, 1, 3]]],
    "ConjugateTranspose": [[[2, 0, 1]]],
    "EnsureShape": [[{"shape": each}] for each in ([2, None, 1], [2, 3], [2, 3, 2], tf.TensorShape(None))],
    "BroadcastTo": [[[2, 3, 4]], [[2, 2, 3, 0]], [[2, 3]], [[2, 4, 1]], [[2, 3, -1]]],
    "Slice": [
        [[1, 1, 0], [1, -1, 1]],
        [[2, 0, 0], [0, 3, 1]],
        [[1, 0, 0], [2, 1, 1]],
        [[-1, 0, 0], [1, 1, 1]],
        [[0], [1]],
    ],
    "Unpack": [[{"num": 2}], [{"num": 3, "axis": -2}], [{"num": 3}], [{"num": 1, "axis": 3}]],
    "SplitV": [
        [sizes, -2, {"num_split": len(sizes)}] for sizes in ([1, 2], [-1, 1, 0], [1, 1], [-1, -1], [4, -1], [3])
    ],
    "Tile": [[[2, 1, 3]], [[1, 0, 2]], [[1, 1]], [[1, -1, 1]]],
    "Pad": [[[[1, 0], [0, 2], [1, 1]]], [[[0, 0]] * 3], [[[1, 1]]], [[[-1, 0]] * 3]],
    "ReverseV2": [[[0]], [[-2, 0]], [[]], [[3]], [[1, 1]]],
    "Gather": [[1], [[[1, 0], [1, 1]]], [[]], [[2]], [[-1]]],
    "GatherV2": [
        *([indices, axis] for indices in (1, [[1, 0], [1, 1]], [], [3], [-1]) for axis in (0, -2, 3)),
        *([[[0, 2], [1, 1]], axis, {"batch_dims": count}] for axis in (0, 1, 2) for count in (1, -1, 2, 3)),
        [np.zeros((2, 4), i64), 2, {"batch_dims": 1}],
    ],
    "GatherNd": [
        [[1, 2]],
        [[[1], [0]]],
        [[[[1, 2, 0]]]],
        [np.zeros((2, 0), i32)],
        [[[0, 3]]],
        [[[-1]]],
        [[0] * 4],
        [0],
    ],
    "DynamicPartition": [
        [ids, {"num_partitions": 3}] for ids in (1, [2, 0], [[0, 2, 0], [2, 2, 0]], [3, 0], [-1, 0], [0])
    ],
    "MatrixBandPart": [[0, 0], [1, -1], [-1, 0], [4, 0]],
}


@case(*ARGUMENTS)
def with_arguments(both, op):
    for dtype, arguments in itertools.product([c64] if "Conj" in op else SOME, ARGUMENTS[op]):
        attrs = arguments[-1] if arguments and isinstance(arguments[-1], dict) else {}
        both(op, both.random(dtype, 2, 3, 1), *arguments[: len(arguments) - bool(attrs)], **attrs)
    if op == "Reshape":
        for shape in ([-1, 0], [0, -1, 2], [3, -1], [5, 0]):
            both(op, both.random(f32, 0, 4), shape)


@case("Shape Size Rank ZerosLike OnesLike Identity StopGradient PreventGradient Snapshot DeepCopy GuaranteeConst")
@case("_EagerConst ToBool Where Diag DiagPart MatrixDiag MatrixDiagPart")
def of_any_tensor(both, op):
    for dtype, shape in itertools.product(ALL, [(), (3,), (2, 0), (2, 3, 2, 3)]):
        if dtype not in {"ToBool": (f16, bf16, u64, c64), "Where": (f16,)}.get(op, ()):  # TensorFlow lacks these.
            both(op, both.random(dtype, *shape))


@case("ShapeN IdentityN Pack")
def of_a_list(both, op):
    for dtype, shapes in itertools.product(SOME, [[()] * 2, [(2, 3)] * 3, [(0,)], [(2,), (3,)]]):
        for attrs in [{"axis": axis} for axis in (0, -1, 3)] if op == "Pack" else [{}]:
            both(op, [both.random(dtype, *each) for each in shapes], **attrs)


@case("Const")
def constant(both, op):
    both.use_graph()
    for dtype in SOME:
        both(op, value=tf.make_tensor_proto(both.random(dtype, 2, 3)), dtype=dtype)
    both(op, value=tf.make_tensor_proto([1, 2], shape=[2, 3]), dtype=i32)


@case("NoOp ControlTrigger")
def nothing(both, op):
    both.use_graph()
    both(op)


@case("Placeholder")
def placeholder(both, op):
    both.use_graph()
    assert both(op, dtype=f32, shape=[2]) is None
    both.agreed.add(op)  # Failing is all that it can do.


@case("PlaceholderWithDefault")
def placeholder_with_default(both, op):
    both(op, both.random(f32, 2), shape=[2])


@case("LoopCond")
def loop_condition(both, op):
    both(op, True)
    both(op, False)


@case("Cast _HostCast")
def cast(both, op):
    for source, target in itertools.product([*NUMBERS, boolean], repeat=2):
        both(op, both.random(source, 9, low=0 if target.kind == "u" else -3), DstT=target)
    both.tolerance = 0
    for source, target in itertools.product(FLOATS, repeat=2):
        both(op, tf.cast([np.nan, np.inf, 1e30, 1.00390625, 1.01171875, 65520], source).numpy(), DstT=target)
    both(op, np.array([2**40 + 5, -(2**31) - 1]), DstT=i32)
    both(op, b"1", DstT=f32)


@case("Bitcast")
def bitcast(both, op):
    for source, target, shape in itertools.product([f32, i64, u8, f16], [i32, i8, u32, i64], [(), (3, 2), (2, 4)]):
        both(op, both.random(source, *shape), type=target)


@case("BroadcastArgs BroadcastGradientArgs")
def broadcast_arguments(both, op):
    shapes = [[], [1], [3], [2, 3], [2, 1], [1, 1], [1, 3], [4, 1, 1], [0], [2]]
    for first, second in itertools.product(shapes, repeat=2):
        both(op, first, second)


@case("Fill")
def fill(both, op):
    for dtype, shape in itertools.product(ALL, [[], [2, 3], [0], [-1], [[2]]]):
        both(op, shape, both.random(dtype))
    both(op, [2], [1, 2])


@case("Empty")
def empty(both, op):
    for dtype in SOME:
        both(op, [2, 3], dtype=dtype, init=True)


@case("Range")
def arithmetic_range(both, op):
    bounds = [(0, 5, 1), (7, -3, -3), (2, 2, 1), (0, 5, 0), (5, 0, 1), (0, 1, 0.1), (0.5, 0.8, 0.1), (0, 0.3, 0.1)]
    for dtype, each in itertools.product([f32, f64, i32, i64], bounds):
        both(op, *np.array(each).astype(dtype))


@case("LinSpace")
def evenly_spaced(both, op):
    for dtype, count in itertools.product([f32, f64], (1, 2, 7, 0)):
        both(op, both.random(dtype), both.random(dtype), count)


def random_slice(both):
    count = both.indices(5)
    masks = {name: sum(int(both.rng.random() < 0.2) << at for at in range(count)) for name in MASKS}
    strides = both.rng.choice([1, 1, 1, 1, 2, -1, -2], count).astype(i32)
    return [both.indices(9, count) - 5, both.indices(11, count) - 5, strides], masks


@case("StridedSlice StridedSliceGrad TensorStridedSliceUpdate")
def strided_slice(both, op):
    for dtype in SOME * 20:
        value, (bounds, masks) = both.random(dtype, 4, 3, 5), random_slice(both)
        if (part := both("StridedSlice", value, *bounds, **masks)) is not None and op != "StridedSlice":
            both(op, list(value.shape) if "Grad" in op else value, *bounds, both.random(dtype, *part.shape), **masks)
    both("StridedSlice", [1, 2], [0], [1], [0])


@case("Concat ConcatV2")
def concat(both, op):
    for dtype, shapes, axis in itertools.product(
        SOME, [[(2, 3), (1, 3), (0, 3)], [(2, 1), (2, 2)], [(2,), (2, 1)]], (0, -1, 2)
    ):
        values = [both.random(dtype, *each) for each in shapes]
        both(op, *([axis, values] if op == "Concat" else [values, axis]))


@case("ConcatOffset")
def concat_offset(both, op):
    for axis in (1, -2, 0, 3):
        both(op, axis, [[2, 2, 7], [2, 3, 7], [2, 5, 7]])


@case("Split")
def split(both, op):
    for dtype, axis, count in itertools.product(SOME, (0, -1, 2), (1, 2, 3)):
        both(op, axis, both.random(dtype, 4, 6), num_split=count)


@case("PadV2")
def pad(both, op):
    for dtype in SOME:
        both(op, both.random(dtype, 2, 3), [[1, 0], [2, 1]], both.random(dtype))
    both(op, [1], [[1, 1]], [1, 2])


# The shapes of the indices and the updates, for a target of 4 by 3.
SCATTERS = [((7, 1), (7, 3)), ((9, 2), (9,)), ((2, 3, 1), (2, 3, 3)), ((0, 1), (0, 3))]
SCATTERS += [((2, 1), (3, 3)), ((2, 3), (2,)), ((2, 1), (2, 2))]


@case("ScatterNd TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax")
def scatter(both, op):
    def run(indices, updates):
        both(
            op,
            *(
                [indices, updates, [4, 3]]
                if op == "ScatterNd"
                else [both.random(updates.dtype, 4, 3), indices, updates]
            ),
        )

    for dtype, (indices, updates) in itertools.product(REALS, SCATTERS):
        run(both.indices(3, *indices), both.random(dtype, *updates))
    for bad in ([[4, 0]], [[0, 3]], [[0, -1]]):
        run(bad, both.random(f32, 1))


@case("DynamicStitch ParallelDynamicStitch")
def stitch(both, op):
    for dtype in SOME:
        both(op, [3, [[0, 4], [1, 2]], []], [both.random(dtype, *each) for each in [(2,), (2, 2, 2), (0, 2)]])
    both(op, [[0, 1]], [[1.0]])
    both(op, [[0, -1]], [[1.0, 2.0]])
    if op == "DynamicStitch":
        both(op, [[0, 1, 0], [1]], [[1, 2, 3], [4]])


@case("OneHot")
def one_hot(both, op):
    for dtype, shape, axis in itertools.product(SOME, [(), (5,), (2, 3)], (-1, 0, 1, -2)):
        both(op, both.indices(6, *shape) - 1, 4, both.random(dtype), both.random(dtype), axis=axis)
    both(op, [1], -1, 1, 0)


@case("InvertPermutation")
def invert_permutation(both, op):
    for each in (both.rng.permutation(9), [], [0, 0], [1, 2], [[0]]):
        both(op, each)


@case("Unique UniqueWithCounts")
def unique(both, op):
    for dtype, shape in itertools.product([*REALS, string, boolean], [(30,), (0,), (2, 2)]):
        both(op, both.random(dtype, *shape), out_idx=i64 if dtype == f32 else i32)
    both(op, [np.nan, 0.0, -0.0, np.nan, 1.0])


@case("ListDiff")
def list_difference(both, op):
    for dtype, shape in itertools.product([i32, f32, string], [(3,), (0,), (1, 1)]):
        both(op, both.random(dtype, 20), both.random(dtype, *shape))


@case("TopKV2")
def top_k(both, op):
    for dtype, k in itertools.product([*REALS, u8], (0, 1, 4, 12, 13, -1)):
        both(op, both.random(dtype, 3, 12), k)


@case("InTopKV2")
def in_top_k(both, op):
    for k in (0, 1, 3, 9):
        both(op, both.random(i32, 20, 5, low=0, high=1).astype(f32), both.indices(7, 20) - 1, k)
    both(op, [[np.nan, 1.0], [np.inf, 1.0], [1.0, np.nan]], [1, 0, 0], 2)
    both(op, [[1.0]], [0, 0], 1)


@case("Bucketize")
def bucketize(both, op):
    for dtype, boundaries in itertools.product([f32, f64, i32, i64], [[-1.0, 0.0, 2.5], [], [1.0, 0.0]]):
        both(op, both.random(dtype, 4, 5), boundaries=boundaries)


@case("MatrixSetDiag")
def set_diagonal(both, op):
    for dtype, length in itertools.product(REALS, (3, 4)):
        both(op, both.random(dtype, 2, 3, 4), both.random(dtype, 2, length))


@case(*(f"Matrix{name}V{version}" for name in ("Diag", "DiagPart", "SetDiag") for version in (2, 3)))
def bands(both, op):
    alignments = ["LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"]
    for attrs in [{"align": each} for each in alignments] if op.endswith("V3") else [{}]:
        for shape, k in itertools.product([(3, 4), (2, 4, 3)], (0, 1, -2, [-1, 2], [1, 2], [-2, -1], 5, [1, 0])):
            band = both(f"MatrixDiagPart{op[-2:]}", both.random(f32, *shape), k, 9.0, **attrs)
            if band is not None and "Set" in op:
                both(op, both.random(f32, *shape), band, k, **attrs)
            elif band is not None and "Part" not in op:
                for size in (shape[-2:], (-1, -1), (shape[-2], -1), (-1, shape[-1]), (1, 1), (8, 8)):
                    both(op, band, k, *size, 7.0, **attrs)


@case("SparseReshape")
def sparse_reshape(both, op):
    for count, shape in itertools.product((0, 5), ([24], [2, -1, 3], [5, -1], [-1, -1], [0, -1], [4, 5])):
        both(op, both.indices(4, count, 2, dtype=i64), np.array([4, 6]), np.array(shape))


@case("SparseFillEmptyRows")
def fill_empty_rows(both, op):
    for dtype, count, rows in itertools.product(SOME, (0, 3, 20), (3, 4, 7)):
        indices = both.indices(4, count, 2, dtype=i64)
        both(op, indices, both.random(dtype, count), np.array([rows, 4]), both.random(dtype))


@case("SparseToDense")
def sparse_to_dense(both, op):
    places = [[[0, 1], [2, 0]], [[2, 0], [0, 1]], [[1, 1], [1, 1]], [[0, 0], [3, 0]], [0, 2]]
    for dtype, indices, validate in itertools.product(SOME, places, (False, True)):
        values = both.random(dtype, 2) if validate else both.random(dtype)
        both(op, indices, [3, 2], values, both.random(dtype), validate_indices=validate)
    both(op, [1, 3], [5], [7, 8], 0)


@case("StringJoin")
def join(both, op):
    for shapes in ([()], [(), ()], [(3,), (), (3,)], [(0,), ()], [(3,), (1,)]):
        both(op, [both.random(string, *each) for each in shapes], separator="/")


@case("ReduceJoin")
def reduce_join(both, op):
    for axes, keep in itertools.product([0, -1, [0, 1], [1, 0], [], [2]], (False, True)):
        both(op, both.random(string, 2, 3), axes, separator="-", keep_dims=keep)


@case("StaticRegexFullMatch RegexFullMatch")
def full_match(both, op):
    texts = [b"s3://bucket/x", b"/tmp/s3://", b"", b"a\nb", b"ab", b"a7", "é".encode(), b"ab\n", b"\xff"]
    for pattern in ("^s3://.*", ".*", "a.b|a[0-9]", r"a\d?", ".", "ab$", "*"):
        both(op, texts, pattern=pattern) if op.startswith("Static") else both(op, texts, pattern.encode())


@case("ShardedFilename ShardedFilespec")
def sharded(both, op):
    for count in (7, 123456, [7]):
        both(op, b"a/b", *([3] if op == "ShardedFilename" else []), count)


@case("StringLength")
def string_length(both, op):
    both(op, both.random(string, 3, 4))
    both(op, both.random(string, 0))


@case("AsString")
def as_string(both, op):
    formats = [{}, {"precision": 2}, {"scientific": True}, {"shortest": True}, {"width": 12}, {"fill": "x"}]
    formats += [{"width": 12, "fill": each} for each in "0-+ "] + [{"scientific": True, "shortest": True}]
    for dtype, attrs in itertools.product(ALL, formats):
        both(op, both.random(dtype, 5), **attrs)
    both(op, [np.inf, -np.inf, np.nan, 1e20])


@case("ScalarSummary MergeSummary")
def summaries(both, op):
    loss = both("ScalarSummary", b"loss", 0.0)
    others = [both("ScalarSummary", [b"a", b"b" * 200], both.random(dtype, 2)) for dtype in REALS]
    both("ScalarSummary", [b"a"], 1.0)
    for inputs in ([loss, others[0]], [loss, loss], [b"\x0a\x09"], [b""]):
        both("MergeSummary", inputs)


@case("HistogramSummary")
def histograms(both, op):
    for dtype, size in itertools.product([f32, f64, i32], (0, 1, 500)):
        both(op, b"weights", both.random(dtype, size).round().astype(dtype))  # Whole, so sums agree to the bit.
    for values in ([0.0, 2.0**-60, -(2.0**-60)], [2.0**70], [1.0, np.nan], [np.inf]):
        both(op, b"", values)
    both(op, [b"a", b"b"], 1.0)


@case("TensorSummaryV2")
def tensor_summaries(both, op):
    for value in (b"text", [b"a", b""], both.random(f32, 2, 3), both.random(i64, 4)):
        both(op, b"note", value, b"\x0a\x06\x0a\x04text")


@case("LowerBound UpperBound")
def bounds(both, op):
    for dtype, length in itertools.product([f32, f64, i32, i64], (0, 1, 9)):
        both(op, np.sort(both.random(dtype, 3, length)), both.random(dtype, 3, 5), out_type=i64)
    both(op, [[1, 2, 2, 3]], [[2, 0, 4]])
    both(op, [[1, 2]], [[1], [2]])


@case("SparseTensorDenseMatMul")
def sparse_product(both, op):
    for dtype, first, second in itertools.product(NUMBERS, (False, True), (False, True)):
        indices, shape = both.indices(3, 7, 2, dtype=i64), np.int64([4, 5] if first else [5, 4])
        dense = both.random(dtype, *((2, 4) if second else (4, 2)))
        both(op, indices, both.random(dtype, 7), shape, dense, adjoint_a=first, adjoint_b=second)
    for indices, shape in [([[2, 0]], [2, 2]), ([[0, 2]], [2, 2]), ([[0, 0]], [2, 3])]:
        both(op, np.int64(indices), [1.0], np.int64(shape), both.random(f32, 2, 2))
