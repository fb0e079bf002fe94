"""Turns work on host memory into kernel calls. Importing it imports Numba, which is slow."""

import array
import secrets
from functools import partial

import numpy as np

from momentumd_common import dtypes
from momentumd_common.codecs import Codec
from momentumd_common.dtypes import Array, DType
from momentumd_common.gradients import BOUNDS
from momentumd_common.keys import words_of
from momentumd_protos.v1.tensor_pb2 import DT_BFLOAT16, DT_COMPLEX64, DT_COMPLEX128, DT_HALF
from momentumd_server.devices import kernels
from momentumd_server.devices.work import Block, Call, RawMomentum, Read, Update, Work, Write

# How kernels see each dtype, by its number. A rule treats the two parts of a complex number as two real ones.
_SEEN_AS: dict[int, DType] = {
    DT_HALF: np.dtype(np.uint16),
    DT_BFLOAT16: np.dtype(np.int16),
    DT_COMPLEX64: dtypes.FLOAT32,
    DT_COMPLEX128: dtypes.FLOAT64,
}
_MASK_AND_BOUND = {
    number: np.array([bounds.sign - 1, bounds.moderate], bounds.unsigned) for number, bounds in BOUNDS.items()
}
_ONE_ROW = np.zeros(1, np.int64)
_SALT = np.uint64(secrets.randbits(64))


def seen(data: Array) -> Array:
    seen_as = _SEEN_AS.get(dtypes.NUMBER[data.dtype])
    return data if seen_as is None else data.view(seen_as)


def call_for(work: Work) -> Call:
    if isinstance(work, Update):
        return _update(work)
    return _raw_momentum(work) if isinstance(work, RawMomentum) else _move(work)


def _update(work: Update) -> Call:
    block = work.block
    state, grad = seen(block.memory.flat), seen(work.data)
    parts = block.dtype.itemsize // state.itemsize
    stride = block.memory.stride * parts
    if work.ids is None:
        kernel = kernels.for_rule(kernels.update_dense, work.rule.kernel)
        out = grad[:0] if work.out is None else seen(work.out)
        arguments: tuple[object, ...] = (state, stride, work.start * parts, grad, out)
    else:
        update_rows = kernels.update_row_wise if block.has_row_slots else kernels.update_rows
        kernel = kernels.for_rule(update_rows, work.rule.kernel)
        arguments = (state, stride, block.width * parts, work.ids, grad)

    def update() -> None:
        # An `array` rounds as NumPy does, sooner, and does not warn of a number that becomes infinite.
        numbers = array.array(state.dtype.char, (work.scale, *work.rule.numbers(work.lr, work.step)))
        kernel(np.frombuffer(numbers, state.dtype), *arguments)

    return update


def _raw_momentum(work: RawMomentum) -> Call:
    dtype = work.block.dtype
    var, accum, grad = work.block.memory.planes[0], work.accum.memory.planes[0], work.data
    numbers = np.array([work.lr, work.momentum], np.complex128)
    with np.errstate(over="ignore"):
        numbers = (numbers if dtype.kind == "c" else numbers.real).astype(dtype)
    if dtypes.is_half(dtype):
        var, accum, grad, numbers = seen(var), seen(accum), seen(grad), numbers.astype(np.float32)
    width, ids = (grad.size, _ONE_ROW) if work.ids is None else (work.block.width, work.ids)
    var, accum = var[work.start :], accum[work.start :]
    return partial(kernels.raw_momentum, numbers, work.nesterov, var, accum, width, ids, grad)


def _move(work: Read | Write) -> Call:
    values, data = work.block.memory.planes[work.plane], work.data
    if work.ids is not None:
        width = work.block.plane_width(work.plane) * (2 if data.dtype.kind == "c" else 1)
        move_rows = kernels.read_rows if type(work) is Read else kernels.write_rows
        return partial(move_rows, seen(values), width, work.ids, seen(data))
    values = values[work.start : work.start + data.size]
    target, source = (data, values) if type(work) is Read else (values, data)
    if target.dtype == source.dtype:
        return partial(np.copyto, target.view(np.uint8), source.view(np.uint8))
    return partial(kernels.convert, seen(target), seen(source))


def blend(mean: Array, grad: Array, share: float, scale: float) -> None:
    mean = seen(mean)
    kernels.blend(mean, seen(grad), np.array([share * scale, 1 - share], mean.dtype))


def blend_coded(mean: Array, codec: Codec, payload: Array, share: float, scale: float) -> None:
    for start, piece in codec.decoded(payload, mean.size):
        blend(mean[start : start + piece.size], piece, share, scale)


def is_moderate(data: Array) -> bool:
    """As `gradients.is_moderate`, in one pass."""
    mask_and_bound = _MASK_AND_BOUND[dtypes.NUMBER[data.dtype]]
    return kernels.all_below(data.view(mask_and_bound.dtype), mask_and_bound)


def _numbered(ids: Array) -> tuple[Array, Array]:
    """Returns where each distinct id first comes, and each id's place among those."""
    firsts, numbers = np.empty(ids.size, np.int64), np.empty(ids.size, np.int64)
    table = np.zeros(2 << ids.size.bit_length(), np.int32)
    return firsts[
        : kernels.number_ids(words_of(ids).ravel(), ids.itemsize // 8, _SALT, table, firsts, numbers)
    ], numbers


def pool_rows(block: Block, ids: Array, ends: Array, weights: Array, out: Array) -> None:
    kernels.pool_rows(block.memory.planes[0], block.width, ids, ends, weights, out)


def spread_bags(ids: Array, ends: Array, weights: Array, data: Array) -> tuple[Array, Array]:
    """Returns the distinct ids, and for each the sum of its bags' rows."""
    (firsts, numbers), width = _numbered(ids), data.size // (ends.size - 1)
    sums = np.empty(firsts.size * width, data.dtype)
    kernels.spread_bags(sums, width, numbers, ends, weights, data)
    return ids[firsts], sums


def merge_rows(ids: Array, data: Array, sum_as: DType | None) -> tuple[Array, Array]:
    """Rows with no id twice: repeats are summed in the dtype `sum_as`, or without it the last is kept."""
    firsts, numbers = _numbered(ids)
    if (count := firsts.size) == ids.size:
        return ids, data
    width = data.size // ids.size
    if sum_as is None:
        last = np.zeros(count, np.int64)
        np.maximum.at(last, numbers, np.arange(ids.size))
        return ids[firsts], data.reshape(-1, width)[last].ravel()
    sums = np.zeros(count * width, sum_as)
    kernels.add_rows(seen(sums), seen(data).size // ids.size, numbers, seen(data))
    return ids[firsts], sums


def draw(out: Array, normal: bool, scale: float, key: int, width: int, first_row: int, row_step: int) -> None:
    reals = dtypes.as_real(out)
    kernels.draw(reals, normal, scale, np.uint64(key), width * (reals.size // out.size), first_row, row_step)
