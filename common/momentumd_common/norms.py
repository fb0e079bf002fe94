"""The size of a gradient, for clipping."""

import math
from collections.abc import Iterable

import numpy as np

from momentumd_common import dtypes
from momentumd_common.dtypes import Array

_PIECE_ELEMENTS = 1 << 13  # Small enough to stay in the cache, and on one thread.
_ROUGH_PIECE_ELEMENTS = 1 << 18


def squared_norm(flats: Iterable[Array]) -> float:
    """Summed in float64, so that no finite gradient overflows."""
    total = 0.0
    for flat in map(dtypes.as_real, flats):
        for start in range(0, flat.size, _PIECE_ELEMENTS):
            piece = flat[start : start + _PIECE_ELEMENTS].astype(np.float64)
            total += float(piece @ piece)
    return total


def rough_squared_norm(flats: Iterable[Array]) -> float:
    """To about four digits, and several times as fast."""
    total = 0.0
    for flat in flats:
        for start in range(0, flat.size, _ROUGH_PIECE_ELEMENTS):
            piece = flat[start : start + _ROUGH_PIECE_ELEMENTS]
            squares = float(np.einsum("i,i", piece, piece)) if piece.dtype == dtypes.FLOAT32 else math.inf
            total += squares if math.isfinite(squares) else squared_norm([piece])
    return total
