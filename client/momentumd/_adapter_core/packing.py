"""Arrays as one array of bytes, whose size does not change during a run. Distributed checkpoints need that."""

from collections.abc import Iterable

import numpy as np

from momentumd_common.dtypes import BYTE, Array, DType


def packed(arrays: Iterable[Array], size_bytes: int = 0) -> Array:
    """Pads with zeros up to that size."""
    parts = [np.ascontiguousarray(array).reshape(-1).view(BYTE) for array in arrays]
    return np.concatenate([*parts, np.zeros(max(size_bytes - sum(part.size for part in parts), 0), BYTE)])


def packed_text(text: str, size_bytes: int) -> Array:
    return packed([np.frombuffer(text.encode(), BYTE)], size_bytes)


def text_in(data: Array) -> str:
    return data.tobytes().rstrip(b"\0").decode(errors="replace")


class Unpacker:
    def __init__(self, data: Array) -> None:
        self.rest = data

    def take(self, count: int, dtype: DType) -> Array:
        taken, self.rest = np.split(self.rest, [count * dtype.itemsize])
        return taken.copy().view(dtype)
