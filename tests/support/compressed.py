"""What tests of compression share."""

import numpy as np
import xxhash

import momentumd as md

SIZE = 600_001  # Over the size at which a tensor is split, and no whole number of blocks.
SUBTRACT = md.Momentum(lr=1, momentum=0)


def noise(*seed, size=SIZE):
    return {"w": np.random.default_rng(seed).standard_normal(size, "float32")}


def bits(values):
    return {name: xxhash.xxh3_64_hexdigest(array.tobytes()) for name, array in values.items()}
