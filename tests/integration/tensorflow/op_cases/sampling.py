"""The random ops."""

import itertools

import numpy as np

from tests.integration.tensorflow.op_cases.twin import FLOATS, case, f32, i32, i64, u32, u64

SHAPES = [[], [3, 7], [0], [-1]]
LONG = [33_001]  # More than is drawn at once.
BOUNDS = [(i32, -5, 12), (i32, -(2**31), 2**31 - 1), (i64, -(2**63), 2**62), (i64, 3, 1000), (i32, 4, 4)]


def draws(both, op, sources, **attrs):
    both.tolerance = None if "Normal" in op else 0
    for shape, source in [(LONG, sources[0]), *itertools.product(SHAPES, sources)]:
        if op.endswith(("UniformInt", "UniformIntV2")):
            for dtype, *bounds in BOUNDS:
                both(op, shape, *source, *np.array(bounds, dtype), **attrs)
        else:
            for dtype in [i32, i64, u32, u64] if "FullInt" in op else FLOATS:
                both(op, shape, *source, dtype=dtype, **attrs)


@case("RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal")
def stateful(both, op):
    """Each side keeps a stream for each set of attributes, so this also compares how far a draw moves it."""
    draws(both, op, [[]], seed=87654321, seed2=-5)


@case(*(f"Stateless{name}" for name in ["RandomUniform", "RandomUniformInt", "RandomUniformFullInt", "RandomNormal"]))
@case("StatelessTruncatedNormal")
def seeded(both, op):
    draws(both, op, [[[1, -2]], [np.array([-(2**50), 2**40])], [[1]]])


@case(*(f"Stateless{name}V2" for name in ["RandomUniform", "RandomUniformInt", "RandomUniformFullInt", "RandomNormal"]))
@case("StatelessTruncatedNormalV2")
def keyed(both, op):
    key, about_to_carry = np.array([2**63 + 12345], u64), np.array([2**64 - 3, 2**32 - 1], u64)
    draws(both, op, [[key, about_to_carry, 1], [key, np.array([1, 2], u64), 3], [key, key, 1]])
    for algorithm in (2, 9):
        both(op, [3], key, about_to_carry, algorithm, *([0, 5] if "UniformInt" in op else []))


@case("StatelessRandomGetKeyCounter StatelessRandomGetKeyCounterAlg")
def key_and_counter(both, op):
    for seed in ([0, 0], [1, -2], np.array([2**62, -7]), [1]):
        both(op, seed)


@case("StatelessRandomGetAlg")
def algorithm(both, op):
    both(op)


@case("RngReadAndSkip")
def read_and_skip(both, op):
    state = both.variable(np.array([-300, 5, -9]))
    for number, delta in [(1, 1), (1, 1000), (3, 2**40), (9, 1)]:
        both(op, state, number, np.uint64(delta))
        both.check([state], i64)
    both(op, both.variable(np.array([1, 2])), 1, np.uint64(1))
    both(op, both.variable(both.random(f32, 3)), 1, np.uint64(1))
