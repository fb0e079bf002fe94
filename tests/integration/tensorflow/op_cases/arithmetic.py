"""Elementwise ops, reductions, segments and matrices."""

import itertools

import numpy as np
import tensorflow as tf

from tests.integration.tensorflow.op_cases.twin import (
    ALL,
    FLOATS,
    NUMBERS,
    REALS,
    assert_same,
    bf16,
    boolean,
    c64,
    case,
    f16,
    f32,
    f64,
    i32,
    i64,
)

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 6, 30, -30, np.inf, -np.inf, np.nan]
FLAGS = list(itertools.product([False, True], repeat=2))


@case("Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor Inv Invert IsFinite IsInf IsNan")
@case("Lgamma Log Log1p Neg Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt")
@case("Square Tan Tanh LeakyRelu L2Loss")
def unary(both, op):
    for dtype in NUMBERS:
        both(op, both.random(dtype, 5, 7))
    for dtype in FLOATS:
        both(op, np.array(SPECIAL[:-3] if (op, dtype) == ("Erf", f64) else SPECIAL, dtype))  # Its erf(inf) is NaN.
    both(op, both.random(f32))
    both(op, both.random(f32, 0, 2))


@case("Angle ComplexAbs Conj Imag Real")
def of_complex(both, op):
    both(op, both.random(c64, 9))
    both(op, both.random(c64))


@case("LogicalNot")
def logical_not(both, op):
    both(op, both.random(boolean, 9))


@case("LogicalAnd LogicalOr")
def logical(both, op):
    both(op, both.random(boolean, 9, 1), both.random(boolean, 5))


@case("_UnaryOpsComposition")
def composition(both, op):
    for dtype in FLOATS:
        both(op, both.random(dtype, 9), op_names=["Abs", "Sqrt", "Neg", "Sigmoid", "Rsqrt", "Relu6"])
    both(op, both.random(f32, 9), op_names=["Abs", "MatMul"])


@case("Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor Complex Div DivNoNan FloorDiv FloorMod Greater GreaterEqual")
@case("LeftShift Less LessEqual Maximum Minimum Mod Mul MulNoNan Pow RealDiv RightShift SquaredDifference Sub")
@case("TruncateDiv TruncateMod Xdivy Xlog1py Xlogy Equal NotEqual")
def binary(both, op):
    for dtype in ALL:
        x, y = both.random(dtype, 6, 1), both.random(dtype, 9)
        if not (op.startswith("Truncate") and dtype.kind in "iu"):  # TensorFlow calls a zero there an internal error.
            both(op, x, y)
        both(op, both.random(dtype), both.random(dtype, low=1))
        if dtype.kind in "iu":
            both(op, x, np.where(y == 0, 1, y))
            both(op, x, abs(y) + 1)
            both(op.replace("Truncate", ""), x, np.zeros_like(y))
    for dtype in (f32, f64):
        both(op, np.array(SPECIAL, dtype)[:, None], np.array(SPECIAL, dtype))
        both(op, np.array(1, dtype), np.array(0.1, dtype))
    for dtype in (f32, i32):
        both(op, both.random(dtype, 2), both.random(dtype, 3))
        both(op, both.random(dtype, 0, 3), both.random(dtype, 3, low=1))
    if "Equal" in op and op[0] in "EN":
        both(op, [1, 2], [1, 2, 3], incompatible_shape_error=False)


@case("InvGrad ReciprocalGrad RsqrtGrad SigmoidGrad SqrtGrad TanhGrad EluGrad Relu6Grad ReluGrad SeluGrad")
@case("SoftplusGrad SoftsignGrad LeakyReluGrad ApproximateEqual")
def gradient(both, op):
    for dtype in NUMBERS:
        both(op, both.random(dtype, 4, 5), both.random(dtype, 4, 5, high=8))
    both(op, [1.0, 2.0, 3.0, 4.0], [0.0, 6.0, 3.0, -1.0])
    both(op, both.random(f32, 2), both.random(f32, 3))


@case("AddN AccumulateNV2")
def add_all(both, op):
    attrs = {} if op == "AddN" else {"shape": [2, 3]}
    if attrs:
        both.use_graph()
    for dtype, count in itertools.product([f32, i64] if attrs else NUMBERS, (1, 3)):
        both(op, [both.random(dtype, 2, 3) for _ in range(count)], **attrs)
    both(op, [both.random(f32, 2, 3), both.random(f32, 3)], **attrs)


@case("Select SelectV2")
def select(both, op):
    for dtype, shape in itertools.product(ALL, [(), (3,), (4,), (3, 4), (3, 1)]):
        both(op, both.random(boolean, *shape), both.random(dtype, 3, 4), both.random(dtype, 3, 4))
    both(op, True, b"a\0", b"b")
    both(op, [True, False], [1, 2], 3)


@case("ClipByValue")
def clip(both, op):
    for dtype, low, high in itertools.product(REALS, [(), (9,), (1,)], [(), (9,)]):
        both(op, both.random(dtype, 9), both.random(dtype, *low, high=1), both.random(dtype, *high, low=-1))
    both(op, np.array(SPECIAL, f32), -1.0, 1.0)


@case("Sum Mean Prod Max Min EuclideanNorm All Any")
def reduction(both, op):
    for dtype in [boolean] if op in ("All", "Any") else [*REALS, c64]:
        for axes in (0, -1, [0, 2], [], [2, 0, 1], [3], [1, -2]):
            both(op, both.random(dtype, 2, 3, 2), axes, keep_dims=bool(both.indices(2)))
        both(op, both.random(dtype), [])
        both(op, both.random(dtype), 0)
        both(op, both.random(dtype, 0, 3), 0)
        both(op, both.random(dtype, 0, 3), np.int64(1))
    if op not in ("All", "Any"):
        both(op, [[1, np.nan], [np.inf, 2], [3, 4]], 1)
        both(op, both.random(f16, 5000, low=0.99, high=1.01) if op != "Prod" else [1.0], 0)


@case("ArgMax ArgMin")
def position(both, op):
    for dtype, axis in itertools.product([*REALS, boolean], (0, -1, 2)):
        both(op, both.random(dtype, 4, 9), axis, output_type=i32 if axis else i64)
    both(op, [[1, np.nan, 3, -3], [np.nan, 2, 5, 1], [np.nan] * 4], 1)
    both(op, both.random(f32, 0, 3), 0)
    both(op, both.random(f32, 0, 3), 1)


@case("Cumsum Cumprod")
def scan(both, op):
    for dtype, axis, (exclusive, reverse) in itertools.product(REALS, (0, -1, 2), FLAGS):
        both(op, both.random(dtype, 3, 4), axis, exclusive=exclusive, reverse=reverse)
    both(op, both.random(f32, 0, 3), 0, exclusive=True)


@case("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin")
def unsorted_segments(both, op):
    for dtype in REALS:
        both(op, both.random(dtype, 6, 2), both.indices(5, 6) - 1, 6)
        both(op, both.random(dtype, 2, 3), both.indices(3, 2, 3, dtype=i64), 3)
    both(op, both.random(f32, 0, 2), [], 2)
    both(op, both.random(f32, 2), 1, 2)
    both(op, both.random(f32, 2, 2), [0, 2], 2)
    both(op, both.random(f32, 3, 2), [0, 1], 2)
    both(op, both.random(f32, 2, 2), [0, 1], -1)


@case("SegmentSum SegmentProd SegmentMax SegmentMin SegmentMean")
def sorted_segments(both, op):
    for dtype in REALS:
        both(op, both.random(dtype, 6, 2), [1, 1, 1, 2, 4, 4])
    for ids in ([0, 0, 1], [1, 0, 2], [-1, 0, 0], [0, 1]):
        both(op, both.random(f32, 3), ids)
    both(op, both.random(f32, 0, 2), [])


@case(*(f"SparseSegment{name}{end}" for name in ("Sum", "Mean", "SqrtN") for end in ("", "WithNumSegments")))
def sparse_segments(both, op):
    count = [6] if "Num" in op else []
    for dtype in REALS:
        both(op, both.random(dtype, 5, 2), both.indices(5, 6), [1, 1, 1, 2, 4, 4], *count)
    for indices, ids in [([], []), ([0, 5], [0, 1]), ([0, 1], [1, 0]), ([0], [0, 1]), ([0, 1], [0, 6])]:
        both(op, both.random(f32, 5, 2), indices, ids, *count)


@case(*(f"SparseSegment{name}Grad{end}" for name in ("Sum", "Mean", "SqrtN") for end in ("", "V2")))
def sparse_segment_gradients(both, op):
    for dtype in FLOATS:
        both(op, both.random(dtype, 5, 2), both.indices(7, 6), [1, 1, 1, 2, 4, 4], 8)
    for indices, ids in [([0, 8], [0, 1]), ([0], [0, 1]), ([0, 1], [0, 6])]:
        both(op, both.random(f32, 5, 2), indices, ids, 8)


@case("Bincount DenseBincount")
def bincount(both, op):
    for dtype, shape in itertools.product([f32, f64, i32, i64], [(20,), (3, 7)]):
        both(op, both.indices(6, *shape), 5, both.random(dtype, *shape))
        both(op, both.indices(6, *shape), 5, both.random(dtype, 0))
    both(op, [-1], 5, [1.0])
    both(op, [1], -5, [1.0])
    if op == "DenseBincount":
        both(op, both.indices(6, 3, 7), 5, both.random(f32, 0), binary_output=True)


@case("MatMul")
def matmul(both, op):
    for dtype, (first, second) in itertools.product([*REALS, c64], FLAGS):
        both(op, both.random(dtype, 3, 3), both.random(dtype, 3, 3), transpose_a=first, transpose_b=second)
    for a, b in [((2, 0), (0, 3)), ((2, 3), (2, 3)), ((3,), (3, 2))]:
        both(op, both.random(f32, *a), both.random(f32, *b))


@case("BatchMatMul BatchMatMulV2 BatchMatMulV3")
def batch_matmul(both, op):
    for dtype, (first, second) in itertools.product([*REALS, c64], FLAGS):
        attrs = {"adj_x": first, "adj_y": second} | ({"Tout": dtype} if op.endswith("V3") else {})
        both(op, both.random(dtype, 2, 3, 3), both.random(dtype, 2, 3, 3), **attrs)
        both(op, both.random(dtype, 2, 3, 3), both.random(dtype, 3, 3, 3), **attrs)
        if op != "BatchMatMul":
            both(op, both.random(dtype, 2, 1, 3, 3), both.random(dtype, 4, 3, 3), **attrs)


@case("_FusedMatMul")
def fused_matmul(both, op):
    a, b, bias, extra = both.random(f32, 3, 4), both.random(f32, 5, 4), both.random(f32, 5), both.random(f32, 3, 5)
    for last in ([], ["Relu"], ["Relu6"], ["Elu"], ["LeakyRelu"], ["Tanh"], ["Sigmoid"]):
        assert both(op, a, b, [bias], transpose_b=True, fused_ops=["BiasAdd", *last], leakyrelu_alpha=0.1) is not None
    # Only oneDNN has these, so they are compared with what they stand for.
    plain = a @ b.T + bias
    meanings = {"GeluExact": tf.nn.gelu(plain), "GeluApproximate": tf.nn.gelu(plain, True), "Add": tf.add(plain, extra)}
    meanings["_MklSwish"] = tf.nn.silu(plain)
    for last, theirs in meanings.items():
        extras = [bias, extra] if last == "Add" else [bias]
        (ours,) = both.ours(op, a, b.T, *extras, T=f32, num_args=len(extras), fused_ops=["BiasAdd", last])
        assert_same(ours, theirs.numpy(), last)


@case("Einsum")
def einsum(both, op):
    for dtype, (equation, *shapes) in itertools.product(
        [f32, bf16, i32],
        [
            ("ab,bc->ac", (2, 3), (3, 4)),
            ("...ab,...cb->...ca", (2, 1, 2, 3), (2, 4, 3)),
            ("aab->b", (2, 2, 3)),
            ("a,a->", (3,), (3,)),
            ("ab,bc->ac", (2, 3), (1, 4)),
            ("...a->a...a", (2, 3)),
            ("ab->aab", (2, 3)),
        ],
    ):
        both(op, [both.random(dtype, *each) for each in shapes], equation=equation)


@case("Qr")
def qr(both, op):
    for dtype, shape, full in itertools.product([f32, f64], [(5, 3), (3, 5), (2, 4, 4), (1, 1), (3,)], (False, True)):
        both(op, both.random(dtype, *shape), full_matrices=full)


@case("BiasAdd BiasAddV1")
def bias_add(both, op):
    for dtype, shape in itertools.product(REALS, [(2, 3), (2, 2, 3), (0, 3), (3, 2), (3,)]):
        both(op, both.random(dtype, *shape), both.random(dtype, 3))


@case("BiasAddGrad Softmax LogSoftmax")
def along_last_axis(both, op):
    for dtype, shape in itertools.product(FLOATS, [(2, 3), (2, 2, 3), (0, 3), (3,), ()]):
        both(op, both.random(dtype, *shape))
    both(op, [[1000.0, 0.0, -np.inf]])


@case("SoftmaxCrossEntropyWithLogits")
def cross_entropy(both, op):
    for dtype, shape in itertools.product(FLOATS, [(4, 3), (1, 3), (4, 2)]):
        both(op, both.random(dtype, 4, 3), both.random(dtype, *shape, low=0, high=1))
    both(op, [[1000.0, 0.0]], [[0.0, 1.0]])


@case("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(both, op):
    for dtype, labels in itertools.product(FLOATS, [[0, 2], [0, 3], [-1, 0], [0]]):
        both(op, both.random(dtype, 2, 3), labels)
    both(op, both.random(f32, 0, 3), [])


@case("CheckNumerics CheckNumericsV2")
def check_numerics(both, op):
    for dtype, value in itertools.product(FLOATS, (1, np.nan, -np.inf)):
        both(op, np.array([2, value], dtype), message="loss")


@case("Assert")
def assertion(both, op):
    for condition in (True, False, [True], [True, True]):
        both(op, condition, [b"why", both.random(f32, 9)])


@case("_MklSwish _MklFusedMish _MklLayerNorm _MklFusedBatchMatMulV2")
def fusions(both, op):
    """Not every CPU has their kernels, so they are compared with what they stand for."""
    x, y, scale, offset = (both.random(f32, *shape) for shape in [(2, 3, 4), (2, 3, 4), (4,), (4,)])
    factor, mask = both.random(f32), both.random(f32, 1, 3, 3)
    inputs, attrs, meaning = {
        "_MklSwish": ([x], {}, tf.nn.silu(x)),
        "_MklFusedMish": ([x], {}, x * tf.tanh(tf.nn.softplus(x))),
        "_MklLayerNorm": (
            [x, scale, offset],
            {"epsilon": 0.1},
            tf.nn.batch_normalization(x, *tf.nn.moments(x, [2], keepdims=True), offset, scale, 0.1),
        ),
        "_MklFusedBatchMatMulV2": (
            [x, y, factor, mask],
            {"adj_y": True, "num_args": 2, "fused_ops": ["Mul", "Add"]},
            tf.matmul(x, y, adjoint_b=True) * factor + mask,
        ),
    }[op]
    (ours,) = both.ours(op, *inputs, T=f32, **attrs)
    assert_same(ours, meaning.numpy(), op)
    both.agreed.add(op)
