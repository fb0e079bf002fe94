"""Turns what callers pass into arrays that can be sent, or says what is wrong with it."""

from typing import Any

import numpy as np

from momentumd_protos import dtypes
from momentumd_protos.dtypes import Array, DType
from momentumd_protos.errors import InvalidArgument

_FINITE_CHECK_ELEMENTS = 1 << 17  # The mask stays in the cache.


def _as_array(value: Any, what: str) -> tuple[Array, bool]:
    """The array, and whether `value` was plain Python numbers, which have no dtype of their own."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgument(f"{what} is not an array: {error}", "BAD_DTYPE") from None
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return array, not hasattr(first, "dtype")


def initial_array(value: Any, what: str) -> Array:
    """Python floats become float32, as in TensorFlow and PyTorch."""
    array, untyped = _as_array(value, what)
    dtype = dtypes.supported(array.dtype, what)
    return array.astype(dtypes.FLOAT32 if untyped and dtype == dtypes.FLOAT64 else dtype, copy=False)


def flat_input(value: Any, shape: tuple[int, ...], dtype: DType, what: str) -> Array:
    """`value` flat, contiguous and in native byte order; copied only if it has to be."""
    if type(value) is np.ndarray and value.shape == shape and value.dtype == dtype:
        return value.ravel()
    array, untyped = _as_array(value, what)
    if array.shape != shape and not (untyped and array.size == 0 and 0 in shape):
        advice = ": it is None, so leave it out" if value is None else ""
        raise InvalidArgument(f"{what} has shape {array.shape}; expected {shape}{advice}", "SHAPE_MISMATCH")
    if untyped:
        like = dtypes.FLOAT32 if dtypes.is_half(dtype) else dtype
        exact = array.dtype.kind in "biu" and dtype.kind in "iu" and (array.astype(dtype) == array).all()
        fits = exact or not array.size or (dtype.kind not in "iu" and np.can_cast(array.dtype, like, "same_kind"))
    else:
        fits = dtypes.supported(array.dtype, what) == dtype
    if not fits:
        advice = f"convert it with .astype('{dtype}')"
        raise InvalidArgument(f"{what} has dtype {array.dtype}; expected {dtype}: {advice}", "DTYPE_MISMATCH")
    return array.astype(dtype, copy=False).ravel()


def flat_output(out: Any, shape: tuple[int, ...], dtype: DType, what: str) -> Array | None:
    """A flat view of `out`, or None if it is valid but cannot be filled directly."""
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise InvalidArgument(f"{what} must be a writable NumPy array", "BAD_OUT")
    if out.shape != shape:
        raise InvalidArgument(f"{what} has shape {out.shape}; expected {shape}", "SHAPE_MISMATCH")
    if out.dtype == dtype:
        return np.asarray(out).ravel() if out.flags.c_contiguous else None
    if dtypes.supported(out.dtype, what) != dtype:
        raise InvalidArgument(f"{what} has dtype {out.dtype}; expected {dtype}", "DTYPE_MISMATCH")
    return None


def row_ids(value: Any, rows: int, owner: object) -> Array:
    """`value` as int64, if each element is a row of `owner`."""
    ids = value if type(value) is np.ndarray else _as_array(value, "the list of rows")[0]
    if ids.size and ids.dtype.kind not in "iu":
        raise InvalidArgument(f"rows of {owner} are named by integers, not {ids.dtype}", "DTYPE_MISMATCH")
    wide = ids.astype(dtypes.INT64, copy=False)
    if (at := dtypes.first_outside(wide, rows)) is not None:
        raise InvalidArgument(
            f"id {ids.flat[at]} (at position {at}) is outside {owner}, which has {rows} rows",
            "INDEX_OUT_OF_RANGE",
        )
    return wide


def require_finite(flat: Array, what: str) -> None:
    """For gradients that go to several tasks: each checks its own part, but the others would apply theirs."""
    reals = dtypes.as_real(flat)
    for start in range(0, reals.size, _FINITE_CHECK_ELEMENTS):
        if not np.isfinite(reals[start : start + _FINITE_CHECK_ELEMENTS]).all():
            raise InvalidArgument(f"{what} holds NaN or infinity; nothing was applied", "NOT_FINITE")
