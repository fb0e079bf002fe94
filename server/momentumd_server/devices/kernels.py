"""The CPU kernels: one vectorised pass each, without the GIL, and cached on disk.

Numba has no half precision, so float16 arrives as uint16 and bfloat16 as int16. Offsets are unsigned, or the test
for a negative index would keep loops from being vectorised. Nothing here checks a bound.
"""

import functools
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from momentumd_common.dtypes import Array
from momentumd_server.devices import formulas, traced

F = TypeVar("F", bound=Callable[..., Any])
u32: Any = np.uint32
u64: Any = np.uint64
f32: Any = np.float32

# Kernels allocate nothing, so they need no reference counts, which cost an atomic operation for each row.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_TILE = 2048  # New values are copied out a tile at a time, while they are in the first-level cache.
_LINE_BYTES = 64
_LANES = 16
ROWS_AHEAD = 32  # Rows are asked for this early, since a random row is in no cache.


# Part of each kernel's name in Numba's cache, which notices only changes to the file that the kernel itself is in.
_SOURCES = [Path(__file__).with_name(f"{name}.py") for name in ("formulas", "kernels", "keyed_rows", "traced")]
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]


def kernel(function: F) -> F:
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return cast(F, numba.njit(nogil=True, cache=True, **_OPTIONS)(function))
    except RuntimeError:  # No folder can be written; set NUMBA_CACHE_DIR to keep the kernels.
        return cast(F, numba.njit(nogil=True, **_OPTIONS)(function))


def part(function: F) -> F:
    """A piece of a kernel."""
    return cast(F, numba.njit(forceinline=True, **_OPTIONS)(function))


def loop(function: F) -> F:
    """A piece with a loop in it. As a `part`, it would be vectorised once on its own, and again in its kernel."""
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))


# Precision


@part
def _from_float16(half: Any) -> Any:
    magnitude = u32((u32(half) & u32(0x7FFF)) << u32(13))
    bits = f32(magnitude.view(np.float32) * f32(2.0**112)).view(np.uint32)  # Moves the exponent's bias.
    if magnitude >= u32(0x7C00 << 13):
        bits = u32(magnitude | u32(0x7F800000))
    return u32(bits | u32((u32(half) & u32(0x8000)) << u32(16))).view(np.float32)


@part
def _to_float16(value: Any) -> Any:
    bits = f32(value).view(np.uint32)
    magnitude = u32(bits & u32(0x7FFFFFFF))
    if magnitude >= u32(0x47800000):
        half = u32(0x7E00) if magnitude > u32(0x7F800000) else u32(0x7C00)
    elif magnitude < u32(0x38800000):  # Subnormal: adding 0.5 shifts and rounds it.
        half = u32(f32(u32(magnitude).view(np.float32) + f32(0.5)).view(np.uint32) - u32(0x3F000000))
    else:
        half = u32(u32(magnitude - u32(0x37FFF001) + u32((magnitude >> u32(13)) & u32(1))) >> u32(13))
    return np.uint16(half | u32((bits >> u32(16)) & u32(0x8000)))


@part
def _to_bfloat16(value: Any) -> Any:
    bits = f32(value).view(np.uint32)
    rounded = u32(bits + u32(0x7FFF) + u32((bits >> u32(16)) & u32(1)))
    return np.int16((rounded if value == value else u32(bits | u32(0x400000))) >> u32(16))


def widen(element: Any) -> Any:
    """An array's element as a number to compute with."""


def narrow(value: Any, array: Array) -> Any:
    """A number as an element of `array`, rounded to the nearest, and ties to even."""


def _widen(element: Any) -> Any:
    if element == types.uint16:
        return lambda element: _from_float16(element)
    if element == types.int16:
        return lambda element: u32(u32(element) << u32(16)).view(np.float32)
    return lambda element: element


def _narrow(value: Any, array: Any) -> Any:
    if array.dtype == types.uint16:
        return lambda value, array: _to_float16(value)
    if array.dtype == types.int16:
        return lambda value, array: _to_bfloat16(value)
    return lambda value, array: value


def narrow_at_random(value: Any, noise: Any, array: Array) -> Any:
    """A float32 in 16 bits, rounded up as often as it is near to that. `noise` has 16 random bits. It saturates."""


@part
def _to_float16_at_random(value: Any, noise: Any) -> Any:
    bits = f32(value).view(np.uint32)
    magnitude = u32(bits & u32(0x7FFFFFFF))
    if magnitude < u32(0x38800000):  # Subnormal: a whole number of 2^-24.
        half = u32(u32(np.int32(u32(magnitude).view(np.float32) * f32(2.0**40)) + noise) >> u32(16))
    else:
        half = min(u32(u32(magnitude - u32(0x38000000) + u32(noise >> u32(3))) >> u32(13)), u32(0x7BFF))
    return np.uint16(half | u32((bits >> u32(16)) & u32(0x8000))) if magnitude < u32(0x7F800000) else _to_float16(value)


@part
def _to_bfloat16_at_random(value: Any, noise: Any) -> Any:
    bits = f32(value).view(np.uint32)
    is_usual = u32(bits & u32(0x7FFFFFFF)) < u32(0x7F7F0000)
    return np.int16(u32(bits + noise if is_usual else bits) >> u32(16)) if value == value else _to_bfloat16(value)


def _narrow_at_random(value: Any, noise: Any, array: Any) -> Any:
    if array.dtype == types.uint16:
        return lambda value, noise, array: _to_float16_at_random(value, noise)
    return lambda value, noise, array: _to_bfloat16_at_random(value, noise)


overload(narrow_at_random, strict=False)(_narrow_at_random)
overload(widen, strict=False)(_widen)
overload(narrow, strict=False)(_narrow)


@loop
def copy(target: Array, to: Any, source: Array, at: Any, count: Any) -> None:
    for i in range(count):
        target[to + i] = narrow(widen(source[at + i]), target)


def _prefetch_typing(context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        shape = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(function, [address, cgutils.int32_t(0), cgutils.int32_t(3), cgutils.int32_t(1)])

    return types.void(array, index), generate


prefetch = intrinsic(_prefetch_typing)


@part
def prefetch_row(state: Array, at: Any, width: Any, line: Any) -> None:
    """`line` is the number of elements in a cache line. A `range` with that step would cost a division for each row."""
    end = at + min(width, u64(8) * line)  # Past that, the hardware has seen the pattern.
    while at < end:
        prefetch(state, at)
        at += line


# Rules. `state` holds the planes, `stride` elements apart. `k` is the gradient's scale, then `Rule.numbers`.


def _where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    return chosen if condition else otherwise


def _flushed(slot: Any, like: Any) -> Any:
    """A slot that decays under zero gradients would stay subnormal for ever, and those are slow to multiply."""
    return type(like)(0) if abs(slot) < np.finfo(type(like)).tiny else slot


def _compile_as(function: Callable[..., Any], body: Callable[..., Any]) -> None:
    """Has kernels run `body` wherever they call `function`."""
    overload(function, strict=False, jit_options={"forceinline": True, **_OPTIONS})(lambda *_: body)


_compile_as(formulas.where, _where)
_compile_as(formulas.sqrt, lambda value: np.sqrt(value))
_compile_as(formulas.maximum, lambda first, second: max(first, second))
_compile_as(formulas.minimum, lambda first, second: min(first, second))
_compile_as(formulas.sign, lambda value: np.sign(value))
_compile_as(formulas.constant, lambda number, like: type(like)(number))
_compile_as(formulas.spread, lambda value, like: value)
_compile_as(formulas.flushed, _flushed)
for _helper in formulas.HELPERS:
    _compile_as(_helper, _helper)


def _places(context: Any, builder: Any, signature: Any, arguments: Any, count: int) -> Iterator[Any]:
    """Yields the addresses of `count` elements, for a call whose arguments begin with an array, `at` and `stride`."""
    array, at, stride, _ = arguments
    data = context.make_array(signature.args[0])(context, builder, array).data
    for _ in range(count):
        yield builder.gep(data, [at])
        at = builder.add(at, stride)


def _take_typing(context: Any, array: Any, at: Any, stride: Any, count: Any) -> Any:
    """`_take` returns a tuple of elements that lie `stride` apart. `count` is a constant."""
    result = types.UniTuple(array.dtype, count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        places = _places(context, builder, signature, arguments, result.count)
        return context.make_tuple(builder, result, [builder.load(place) for place in places])

    return result(array, types.uint64, types.uint64, count), generate


def _put_typing(context: Any, array: Any, at: Any, stride: Any, elements: Any) -> Any:
    """`_put` stores such a tuple. A loop over it would keep the loop around that from being vectorised."""
    stored = types.UniTuple(array.dtype, len(elements))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        places = _places(context, builder, signature, arguments, stored.count)
        for place, element in zip(places, cgutils.unpack_tuple(builder, arguments[3]), strict=True):
            builder.store(element, place)

    return types.void(array, types.uint64, types.uint64, stored), generate


_take = intrinsic(prefer_literal=True)(_take_typing)
_put = intrinsic(_put_typing)


def _loop_over(formula: formulas.Formula) -> Callable[..., None]:
    """Returns the loop that applies a formula to `count` elements."""
    function = part(formula.function)
    plane_count = 1 + formula.slots
    number_count = 1 + formula.numbers

    @loop
    def apply(k: Array, state: Array, at: Any, stride: Any, grad: Array, start: Any, count: Any) -> None:
        numbers = _take(k, 0, 1, number_count)  # Read once: for all the compiler knows, the loop changes `k`.
        for i in range(count):
            planes = _take(state, at + i, stride, plane_count)
            changed = function(planes, widen(grad[start + i]), numbers)
            _put(state, at + i, stride, changed)

    return apply


def _squares_typing(context: Any, array: Any, start: Any, count: Any, scale: Any) -> Any:
    """`_squares` sums those of scaled floats, in 16 lanes. A compiler's own choice of order would depend on the CPU.

    It returns how many elements it has taken, which is none in half precision, and their sum.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element, (_, first, size, factor) = context.get_value_type(scale), arguments
        if array.dtype != scale:
            return context.make_tuple(builder, signature.return_type, [size.type(0), element(0)])
        vector, data = ir.VectorType(element, _LANES), context.make_array(array)(context, builder, arguments[0]).data
        factors = builder.insert_element(vector(None), factor, cgutils.int32_t(0))
        factors = builder.shuffle_vector(factors, factors, ir.VectorType(cgutils.int32_t, _LANES)(None))
        sums, taken = cgutils.alloca_once(builder, vector), builder.and_(size, size.type(-_LANES))
        builder.store(vector(None), sums)
        with cgutils.for_range_slice(builder, size.type(0), taken, size.type(_LANES)) as (at, _):
            place = builder.bitcast(builder.gep(data, [builder.add(first, at)]), vector.as_pointer())
            scaled = builder.fmul(factors, builder.load(place, align=4))
            builder.store(builder.fadd(builder.load(sums), builder.fmul(scaled, scaled)), sums)
        total, half = builder.load(sums), _LANES // 2
        while half:
            upper = ir.VectorType(cgutils.int32_t, _LANES)([(lane + half) % _LANES for lane in range(_LANES)])
            total, half = builder.fadd(total, builder.shuffle_vector(total, total, upper)), half // 2
        found = [taken, builder.extract_element(total, cgutils.int32_t(0))]
        return context.make_tuple(builder, signature.return_type, found)

    return types.Tuple([types.uint64, scale])(array, types.uint64, types.uint64, scale), generate


_squares = intrinsic(_squares_typing)


@loop
def _row_wise_adagrad(k: Array, state: Array, at: Any, stride: Any, grad: Array, start: Any, count: Any) -> None:
    """For one row, whose slot is `stride` elements on."""
    scale, lr, eps = k[0], k[1], k[2]
    taken, total = _squares(grad, start, count, scale)
    for i in range(taken, count):
        g = scale * widen(grad[start + i])
        total += g * g
    state[at + stride] += total / state.dtype.type(count)
    root = np.sqrt(state[at + stride]) + eps
    rate = lr / root if root else root
    for i in range(count):
        state[at + i] -= rate * (scale * widen(grad[start + i]))


def apply_rule(k: Array, state: Array, at: Any, stride: Any, grad: Array, start: Any, count: Any) -> None:
    """Stands for a rule's loop; see `for_rule`."""


@functools.cache
def for_rule(update: Callable[..., None], rule: str) -> Callable[..., None]:
    """Returns the kernel of a function that calls `apply_rule`, for one rule. One for all takes far longer to compile.

    It is a copy with globals of its own, since Numba never finds a closure over a function in its cache.
    """
    its_loop = _row_wise_adagrad if rule == "row_wise_adagrad" else _loop_over(traced.formula_for(rule, np))
    twin = FunctionType(update.__code__, update.__globals__ | {"apply_rule": its_loop})
    twin.__qualname__ = f"{update.__name__}_{rule}"  # Names its files in the cache.
    return kernel(twin)


def update_dense(k: Array, state: Array, stride: int, at: int, grad: Array, out: Array) -> None:
    """`out` is empty, or gets the new values."""
    for start in range(0, grad.size, _TILE):
        count = u64(min(_TILE, grad.size - start))
        apply_rule(k, state, u64(at + start), u64(stride), grad, u64(start), count)
        if out.size:
            copy(out, u64(start), state, u64(at + start), count)


def update_rows(k: Array, state: Array, stride: int, width: int, ids: Array, grad: Array) -> None:
    planes, line = state.size // stride, u64(_LINE_BYTES // state.itemsize)
    for i in range(ids.size):
        if i + ROWS_AHEAD < ids.size:
            for plane in range(planes):
                prefetch_row(state, u64(plane * stride + ids[i + ROWS_AHEAD] * width), u64(width), line)
        apply_rule(k, state, u64(ids[i] * width), u64(stride), grad, u64(i * width), u64(width))


def update_row_wise(k: Array, state: Array, stride: int, width: int, ids: Array, grad: Array) -> None:
    line = u64(_LINE_BYTES // state.itemsize)
    for i in range(ids.size):
        if i + ROWS_AHEAD < ids.size:
            prefetch_row(state, u64(ids[i + ROWS_AHEAD] * width), u64(width), line)
            prefetch(state, u64(stride + ids[i + ROWS_AHEAD]))
        to_slot = u64(stride + ids[i] - ids[i] * width)
        apply_rule(k, state, u64(ids[i] * width), to_slot, grad, u64(i * width), u64(width))


@kernel
def raw_momentum(k: Array, nesterov: bool, var: Array, accum: Array, width: int, ids: Array, grad: Array) -> None:
    """Rounds to the variable's dtype after every operation, as TensorFlow does. A dense update is one long row."""
    lr, mu = k[0], k[1]
    for row in range(ids.size):
        at, start = u64(ids[row] * width), u64(row * width)
        for i in range(u64(width)):
            g = widen(grad[start + i])
            a = widen(narrow(widen(narrow(widen(accum[at + i]) * mu, var)) + g, var))
            if nesterov:
                step = widen(narrow(g * lr, var)) + widen(narrow(widen(narrow(a * mu, var)) * lr, var))
            else:
                step = a * lr
            accum[at + i] = narrow(a, var)
            var[at + i] = narrow(widen(var[at + i]) - widen(narrow(step, var)), var)


@kernel
def blend(mean: Array, grad: Array, share: Array) -> None:
    """A running mean, unlike a sum, cannot overflow. With a share of 1, what `mean` held does not matter."""
    new, old = share[0], share[1]
    for i in range(u64(mean.size)):
        g = new * widen(grad[i])
        mean[i] = old * mean[i] + g if old != 0 else g


# Moving values


@kernel
def convert(target: Array, source: Array) -> None:
    copy(target, u64(0), source, u64(0), u64(source.size))


@kernel
def read_rows(values: Array, width: int, ids: Array, out: Array) -> None:
    line = u64(_LINE_BYTES // values.itemsize)
    for i in range(ids.size):
        if i + ROWS_AHEAD < ids.size:
            prefetch_row(values, u64(ids[i + ROWS_AHEAD] * width), u64(width), line)
        copy(out, u64(i * width), values, u64(ids[i] * width), u64(width))


@kernel
def pool_rows(values: Array, width: int, ids: Array, ends: Array, weights: Array, out: Array) -> None:
    """Sums each bag's rows, in order. `ends` start with that of the bag before the first. `weights` may be empty."""
    line = u64(_LINE_BYTES // values.itemsize)
    for bag in range(1, ends.size):
        to = u64((bag - 1) * width)
        for column in range(u64(width)):
            out[to + column] = 0
        for i in range(ends[bag - 1], ends[bag]):
            if i + ROWS_AHEAD < ids.size:
                prefetch_row(values, u64(ids[i + ROWS_AHEAD] * width), u64(width), line)
            at, weight = u64(ids[i] * width), weights[i] if weights.size else f32(1)
            for column in range(u64(width)):
                out[to + column] += weight * values[at + column]


@kernel
def write_rows(values: Array, width: int, ids: Array, data: Array) -> None:
    for i in range(ids.size):
        copy(values, u64(ids[i] * width), data, u64(i * width), u64(width))


# Preparing a request


@kernel
def all_below(bits: Array, mask_and_bound: Array) -> bool:
    """`bits` are floats viewed as unsigned integers. The mask clears their sign, which leaves their magnitude."""
    mask = mask_and_bound[0]
    highest = bits.dtype.type(0)
    for i in range(u64(bits.size)):
        highest = max(highest, bits.dtype.type(bits[i] & mask))
    return bool(highest < mask_and_bound[1])


@part
def mixed(bits: Any) -> Any:
    """As `keys.mixed`."""
    bits = (bits ^ (bits >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> u64(27))) * u64(0x94D049BB133111EB)
    return bits ^ (bits >> u64(31))


@kernel
def number_ids(ids: Array, words: int, salt: Any, table: Array, firsts: Array, numbers: Array) -> int:
    """Lists where each distinct id first comes, and gives each id its place in that list. Returns how many there are.

    An id is one or two uint64. `table` is zeroed scratch for a hash table, whose size is a power of two above theirs.
    """
    count, mask, last = 0, u64(table.size - 1), u64(words - 1)
    for i in range(numbers.size):
        at = u64(i * words)
        slot = mixed(ids[at] + salt) & mask
        while table[slot]:
            other = u64(firsts[u64(table[slot] - 1)] * words)
            if ids[other] == ids[at] and ids[other + last] == ids[at + last]:
                break
            slot = (slot + u64(1)) & mask
        if not table[slot]:
            firsts[count] = i
            count += 1
            table[slot] = count
        numbers[i] = table[slot] - 1
    return count


@kernel
def spread_bags(sums: Array, width: int, numbers: Array, ends: Array, weights: Array, data: Array) -> None:
    """Adds each bag's row of `data` to those of its ids. `numbers` are from `number_ids`, and `sums` need no zeros."""
    filled = 0
    for bag in range(1, ends.size):
        at = u64((bag - 1) * width)
        for i in range(ends[bag - 1], ends[bag]):
            to, weight = u64(numbers[i] * width), weights[i] if weights.size else f32(1)
            if numbers[i] == filled:
                filled += 1
                for column in range(u64(width)):
                    sums[to + column] = weight * data[at + column]
            else:
                for column in range(u64(width)):
                    sums[to + column] += weight * data[at + column]


@kernel
def add_rows(sums: Array, width: int, numbers: Array, data: Array) -> None:
    for row in range(numbers.size):
        to, at = u64(numbers[row] * width), u64(row * width)
        for i in range(u64(width)):
            sums[to + i] += widen(data[at + i])


@kernel
def draw(out: Array, normal: bool, scale: float, key: Any, width: int, first_row: int, row_step: int) -> None:
    """Random rows `first_row`, `first_row + row_step`, … Each pair of elements is a hash of its place."""
    for row in range(out.size // width):
        for column in range(0, width, 2):
            place = u64(first_row + row * row_step) * u64(width) + u64(column)
            bits = mixed(key + place * u64(0x9E3779B97F4A7C15))
            u, v = (float(bits >> u64(32)) + 0.5) / 2.0**32, (float(u32(bits)) + 0.5) / 2.0**32
            if normal:
                radius, angle = np.sqrt(-2.0 * np.log(u)), f32(2.0 * np.pi * v)
                first, second = radius * np.cos(angle), radius * np.sin(angle)
            else:
                first, second = 2.0 * u - 1.0, 2.0 * v - 1.0
            out[row * width + column] = scale * first
            if column + 1 < width:
                out[row * width + column + 1] = scale * second
