"""The raw ops give what real TensorFlow's give."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from tests.support.arrays import TRAINABLE, assert_close, random, variable_pair


@pytest.mark.parametrize("device", ["cpu:1", "gpu:1"])
@pytest.mark.parametrize("dtype", TRAINABLE)
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_raw_op_matches_tensorflow(accelerated_client, name, device, dtype, sparse):
    rng = np.random.default_rng([TRAINABLE.index(dtype), sparse])
    ours, theirs = accelerated_client.resource_apply_momentum, tf.raw_ops.ResourceApplyMomentum
    if sparse:
        ours, theirs = (
            accelerated_client.resource_sparse_apply_momentum,
            tf.raw_ops.ResourceSparseApplyMomentum,
        )

    for rank, (use_locking, use_nesterov) in enumerate(itertools.product([False, True], repeat=2), sparse):
        shape = tuple(rng.integers(1, 10, rank))
        start = random(shape, dtype, rng), random(shape, dtype, rng)
        pair = variable_pair(accelerated_client, f"{name}/{rank}", *start, device=device)
        references = [tf.Variable(each) for each in start]
        for index_dtype in ("int32", "int64", "int64"):
            arguments = {
                "lr": np.asarray(random((), dtype, rng) / 4, dtype),
                "momentum": np.asarray(random((), dtype, rng) / 1.5, dtype),
                "grad": random((7, *shape[1:]) if sparse else shape, dtype, rng),
                "use_locking": use_locking,
                "use_nesterov": use_nesterov,
            }
            if sparse:  # Seven of at most nine rows: some repeat.
                arguments["indices"] = rng.integers(0, shape[0], 7, index_dtype)
            ours(*pair, **arguments)
            theirs(var=references[0].handle, accum=references[1].handle, **arguments)
            for variable, reference in zip(pair, references, strict=True):
                assert_close(variable.read(), reference.numpy(), roundings=4)
