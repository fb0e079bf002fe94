"""Checkpoints, which each side must restore whichever side saved or merged them."""

import itertools
import os

import numpy as np
import tensorflow as tf

from tests.integration.tensorflow.op_cases.twin import ALL, Opaque, assert_same, bf16, case, f32, i32, string, tensor


def directory(both):
    (path := both.kernels.facilities.checkpoint_root / both.name()).mkdir()
    return os.fsencode(path)


def apart(theirs, ours):
    """An input that differs between the sides, so that each writes files of its own."""
    return Opaque(tf.constant(theirs), tensor(ours))


def files_in(path):
    return sorted(os.path.relpath(os.path.join(top, name), path) for top, a, b in os.walk(path) for name in a + b)


@case("SaveV2")
def every_dtype(both, op):
    shapes = [(), (3, 4), (0, 2)]
    dtypes = [*ALL, *map(np.dtype, ("i2", "u2", "u4", "c16"))]
    values = [both.random(dtype, *shape) for dtype, shape in itertools.product(dtypes, shapes)]
    values += [both.random(f32, 1100, 1000), *(both.random(i32) for _ in range(150))]
    names = [b"%d/\xff" % at + b"x" * 2000 for at in range(len(values))]  # The index needs several blocks.
    prefixes = [directory(both) + b"/new/model" for _ in range(2)]
    both(op, apart(*prefixes), names, [b""] * len(names), values)
    both.tolerance = 0
    for prefix in prefixes:
        restored = both("RestoreV2", prefix, names, [b""] * len(names), dtypes=[each.dtype for each in values])
        for pair in zip(restored, values, strict=True):
            assert_same(*pair, "a restored value", 0)
    both(op, apart(*(each + b"/two/levels" for each in prefixes)), [b"a"], [b""], [1])
    for names, slices in [([b"a", b"a"], [b"", b""]), ([b"a", b"b"], [b"", b"4 0,3"]), ([b"a"], [b""])]:
        both(op, apart(*prefixes), names, slices, [[1, 2], [3, 4]])


@case("RestoreV2")
def other_partitions(both, op):
    for dtype in (f32, bf16):
        whole = both.random(dtype, 9000, 3)
        saved = {b"0,70:-": whole[:70], b"70,8200:0,1": whole[70:8270, :1], b"70,8200:1,2": whole[70:8270, 1:]}
        saved[b"8270,730:0,3"] = whole[8270:]
        prefixes = [directory(both) + b"/model" for _ in range(2)]
        names, slices = (
            [b"t\0\xff"] * 4 + [b"half", b"all"],
            [b"9000 3 " + each for each in (*saved, b"0,70:-", b"-:0,3")],
        )
        both("SaveV2", apart(*prefixes), names, slices, [*saved.values(), whole[:70], whole])
        wanted = [b"", b"9000 3 -:-", b"9000 3 0,70:-", b"9000 3 60,8300:1,1", b"9001 3 0,1:-"]
        for prefix in prefixes:
            assert_same(both(op, b"file://" + prefix, names[:1], [b""], dtypes=[dtype]), whole, "the whole", 0)
            for name, spec in itertools.product([names[0], b"half", b"all", b"absent"], wanted):
                both(op, prefix, [name], [spec], dtypes=[dtype])
            both(op, prefix, [b"all"], [b""], dtypes=[i32])
            both(op, prefix, [b"all"], [b"9 x"], dtypes=[dtype])
            both(op, prefix + b"-absent", [b"all"], [b""], dtypes=[dtype])
    # TensorFlow restores strings only in the slices in which they were saved.
    both("SaveV2", apart(*prefixes), [b"words"], [b"5 1,3"], [both.random(string, 3)])
    for prefix in prefixes:
        assert both(op, prefix, [b"words"], [b"5 1,3"], dtypes=[string]) is not None


@case("MergeV2Checkpoints")
def merge(both, op):
    for crossed, delete, allow in itertools.product([False, True], repeat=3):
        tops, table = [directory(both), directory(both)], both.random(f32, 4, 2)
        parts = [[top + b"/temp/part-%d" % at for at in range(4)] for top in tops]
        for at in range(3):
            names, slices = [b"own%d" % at, b"table"], [b"", b"4 2 %d,2:-" % (2 * at)]
            count, paths = 2 if at < 2 else 1, [each[at] for each in parts[:: -1 if crossed else 1]]
            both("SaveV2", apart(*paths), names[:count], slices[:count], [at, table[2 * at :][:2]][:count])
        targets = [top + b"/model" for top in tops]
        for count in (4, 3):
            both(
                op,
                apart(*(each[:count] for each in parts)),
                apart(*targets),
                delete_old_dirs=delete,
                allow_missing_files=allow,
            )
        assert files_in(tops[0]) == files_in(tops[1])
        for target in targets:
            restored = both("RestoreV2", target, [b"table", b"own2"], [b"", b""], dtypes=[f32, i32])
            assert_same(restored[0], table, "the merged table", 0)
