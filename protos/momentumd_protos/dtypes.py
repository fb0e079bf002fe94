"""The element types that momentumd stores, and their numbers in the protocol."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from momentumd_protos.errors import InvalidArgument

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

BYTE: DType = np.dtype(np.uint8)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)

BY_NUMBER: dict[int, DType] = {
    1: FLOAT32,
    2: FLOAT64,
    3: np.dtype(np.int32),
    4: BYTE,
    5: np.dtype(np.int16),
    6: np.dtype(np.int8),
    8: COMPLEX64,
    9: INT64,
    10: np.dtype(np.bool_),
    14: BFLOAT16,
    18: COMPLEX128,
    19: FLOAT16,
}
# The numbers are values of the DataType enum, which this module may not import.
NUMBER: dict[DType, Any] = {dtype: number for number, dtype in BY_NUMBER.items()}

HALVES = frozenset({FLOAT16, BFLOAT16})
TRAINABLE = HALVES | {FLOAT32, FLOAT64, COMPLEX64, COMPLEX128}


def from_number(number: int) -> DType:
    if number not in BY_NUMBER:
        raise InvalidArgument(f"dtype number {number} is not one that momentumd stores", "BAD_DTYPE")
    return BY_NUMBER[number]


def supported(dtype: Any, what: str) -> DType:
    """`dtype` in this machine's byte order, or an error about `what`."""
    try:
        found: DType = np.dtype(dtype)
    except (TypeError, ValueError):
        raise InvalidArgument(f"{what}: {dtype!r} is not a dtype", "BAD_DTYPE") from None
    if not found.isnative:
        found = found.newbyteorder()
    if found not in NUMBER:
        names = ", ".join(sorted(each.name for each in NUMBER))
        raise InvalidArgument(f"{what} has dtype {found}; momentumd stores {names}", "BAD_DTYPE")
    return found


def as_real(array: Array) -> Array:
    """A contiguous complex array as its pairs of floats; any other array as it is."""
    return array.view(array.real.dtype) if array.dtype.kind == "c" else array
