"""Lossy codes for float32 arrays. docs/protocol.md has their formats.

An array is cut into blocks, and each becomes a record whose size depends only on the block's length. So a payload's
size is known before it is read, and any run of blocks can be decoded alone. Every machine decodes the same bits.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from momentumd_common.dtypes import BYTE, Array, from_number
from momentumd_common.errors import InvalidArgument
from momentumd_protos.v1.request_pb2 import Span
from momentumd_protos.v1.rounds_pb2 import Coding

_PIECE_ELEMENTS = 1 << 17  # It stays in the cache from pass to pass.
_MAGNITUDE = 0x7FFFFFFF
# Scales are the upper halves of floats. Below the first they are zero, since machines differ over subnormal numbers.
# From the second on, a decoded number could be too large to square.
_SCALE_LEAST, _SCALE_REFUSED = (127 - 100) << 7, (127 + 56) << 7


def _scales_of(magnitudes: Array) -> Array:
    """Rounds up, so that nothing lies outside a block's range."""
    halves = (magnitudes.view(np.uint32) + np.uint32(0xFFFF)) >> np.uint32(16)
    return np.where(halves < _SCALE_LEAST, 0, halves).astype("<u2")


def _floats_of(scales: Array) -> Array:
    return (scales.astype(np.uint32) << np.uint32(16)).view(np.float32)


def _reciprocals(floats: Array) -> Array:
    reciprocals: Array = np.divide(1, floats, out=np.zeros_like(floats), where=floats > 0)
    return reciprocals


def _malformed(why: str) -> InvalidArgument:
    return InvalidArgument(f"a compressed payload is malformed: {why}; nothing was applied", "BAD_PAYLOAD")


class Codec(ABC):
    """`encode` takes what `gradients.is_moderate` does. `decode` takes what `check` has passed."""

    block: int  # Elements.
    _scales: int  # At the start of each record.

    def __init__(self, coding: Coding) -> None:
        self.coding = coding

    def size_bytes(self, count: int) -> int:
        blocks, rest = divmod(count, self.block)
        return blocks * self._record_bytes(self.block) + (self._record_bytes(rest) if rest else 0)

    def is_worthwhile(self, count: int) -> bool:
        return self.size_bytes(count) < 4 * count

    def encode(self, flat: Array) -> Array:
        payload = np.empty(self.size_bytes(flat.size), BYTE)
        for start, stop, records in self._pieces(payload, flat.size):
            self._encode(flat[start:stop].reshape(len(records), -1), records)
        return payload

    def decode(self, payload: Array, count: int) -> Array:
        flat = np.empty(count, np.float32)
        for start, piece in self.decoded(payload, count):
            flat[start : start + piece.size] = piece
        return flat

    def add_to(self, flat: Array, payload: Array) -> None:
        for start, piece in self.decoded(payload, flat.size):
            flat[start : start + piece.size] += piece

    def decoded(self, payload: Array, count: int) -> Iterator[tuple[int, Array]]:
        """Yields it in pieces, each with its start."""
        for start, stop, records in self._pieces(payload, count):
            yield start, self._decode(records, (stop - start) // len(records)).reshape(-1)

    def check(self, payload: Array, count: int) -> None:
        if payload.size != self.size_bytes(count):
            raise _malformed(f"{count} elements take {self.size_bytes(count)} bytes, not {payload.size}")
        for start, stop, records in self._pieces(payload, count):
            scales = self._scales_in(records)
            if ((scales >= _SCALE_REFUSED) | ((scales > 0) & (scales < _SCALE_LEAST))).any():
                raise _malformed("a scale is negative, not finite, or out of range")
            self._check(records, (stop - start) // len(records))

    def _pieces(self, payload: Array, count: int) -> Iterator[tuple[int, int, Array]]:
        """Yields ranges of elements whose blocks have one length, each with its records as rows."""
        whole, record_bytes = count - count % self.block, self._record_bytes(self.block)
        for start in range(0, whole, _PIECE_ELEMENTS):
            stop = min(start + _PIECE_ELEMENTS, whole)
            yield start, stop, payload[self.size_bytes(start) : self.size_bytes(stop)].reshape(-1, record_bytes)
        if whole < count:
            yield whole, count, payload[self.size_bytes(whole) :].reshape(1, -1)

    def _scales_in(self, records: Array) -> Array:
        return records[:, : 2 * self._scales].copy().view("<u2")

    @abstractmethod
    def _record_bytes(self, length: int) -> int: ...

    @abstractmethod
    def _encode(self, blocks: Array, records: Array) -> None: ...

    @abstractmethod
    def _decode(self, records: Array, length: int) -> Array: ...

    def _check(self, records: Array, length: int) -> None:  # noqa: B027
        """For what follows the scales."""


class _Integers(Codec):
    """Each element is a whole multiple of its block's scale."""

    _scales = 1
    _largest: int

    def _multiples(self, blocks: Array, records: Array) -> Array:
        """Puts the scales in."""
        magnitudes = (blocks.view(np.int32) & np.int32(_MAGNITUDE)).reshape(-1)
        largest = np.maximum.reduceat(magnitudes, np.arange(0, blocks.size, blocks.shape[1]))
        scales = _scales_of(largest.view(np.float32) / np.float32(self._largest))[:, None]
        records[:, :2] = scales.view(BYTE)
        scaled = np.multiply(
            blocks, _reciprocals(_floats_of(scales)), out=magnitudes.view(np.float32).reshape(blocks.shape)
        )
        multiples: Array = np.rint(scaled, out=scaled).astype(np.int8)
        return multiples

    def _scaled(self, multiples: Array, records: Array) -> Array:
        blocks = multiples.astype(np.float32)
        blocks *= _floats_of(self._scales_in(records))
        return blocks


class _Bytes(_Integers):
    block, _largest = 256, 127

    def _record_bytes(self, length: int) -> int:
        return 2 + length

    def _encode(self, blocks: Array, records: Array) -> None:
        records[:, 2:] = self._multiples(blocks, records).view(BYTE)

    def _decode(self, records: Array, length: int) -> Array:
        return self._scaled(records[:, 2:].view(np.int8), records)


class _Nibbles(_Integers):
    block, _largest = 64, 7

    def _record_bytes(self, length: int) -> int:
        return 2 + (length + 1) // 2

    def _encode(self, blocks: Array, records: Array) -> None:
        multiples = self._multiples(blocks, records)
        if blocks.shape[1] % 2:
            multiples = np.pad(multiples, ((0, 0), (0, 1)))
        pairs = multiples.view("<u2") & np.uint16(0x0F0F)
        records[:, 2:] = (pairs | (pairs >> np.uint16(4))).astype(BYTE)

    def _decode(self, records: Array, length: int) -> Array:
        packed = records[:, 2:].astype("<u2")
        pairs = ((packed << np.uint16(4)) & np.uint16(0x00F0)) | ((packed << np.uint16(8)) & np.uint16(0xF000))
        return self._scaled((pairs.astype("<u2", copy=False).view(np.int8) >> np.int8(4))[:, :length], records)


class _Largest(Codec):
    """Keeps the largest elements of a block, one for every `2**low_bits`, and makes the others zero.

    Each is a byte: the low bits of its place, its sign, and a level between the least and the greatest magnitude. The
    places' high bits are in unary (Elias and Fano's code), which takes two bits more for each.
    """

    block, _scales = 4096, 2

    def __init__(self, coding: Coding, low_bits: int) -> None:
        super().__init__(coding)
        self._low_bits = low_bits
        self._top_level = (1 << (7 - low_bits)) - 1

    def _kept(self, length: int) -> int:
        return -(-length >> self._low_bits)

    def _record_bytes(self, length: int) -> int:
        return 4 + self._kept(length) + (self._kept(length) + 3) // 4

    def _encode(self, blocks: Array, records: Array) -> None:
        rows, length = blocks.shape
        kept, lines = self._kept(length), np.arange(rows)[:, None]
        # With its place in a magnitude's last bits, no two are equal, and a partition of the numbers finds the places.
        keys = blocks.view(np.int32) & np.int32(_MAGNITUDE - (self.block - 1))
        keys |= np.arange(length, dtype=np.int32)
        keys.partition(length - kept, axis=1)
        places = np.sort(keys[:, length - kept :] & np.int32(self.block - 1), axis=1)
        values = blocks[lines, places]
        scales, levels = self._levels(np.abs(values))
        records[:, :4] = scales.view(BYTE)
        low = places & ((1 << self._low_bits) - 1)
        records[:, 4 : 4 + kept] = low | (levels << self._low_bits) | (np.signbit(values).astype(np.int32) << 7)
        marks = np.zeros((rows, 2 * kept), bool)
        marks[lines, (places >> self._low_bits) + np.arange(kept)] = True
        records[:, 4 + kept :] = np.packbits(marks, axis=1, bitorder="little")

    def _levels(self, magnitudes: Array) -> tuple[Array, Array]:
        """Returns the lowest level with the step between levels, and each magnitude's. They are a least-squares fit."""
        exact = magnitudes.astype(np.float64)
        least, mean = exact.min(axis=1, keepdims=True), exact.mean(axis=1, keepdims=True)
        step = (exact.max(axis=1, keepdims=True) - least) / self._top_level
        for _ in range(2):
            levels = np.clip(np.rint((exact - least) * _reciprocals(step)), 0, self._top_level)
            centred = levels - levels.mean(axis=1, keepdims=True)
            step = (centred * exact).sum(axis=1, keepdims=True) * _reciprocals((centred**2).sum(axis=1, keepdims=True))
            least = mean - step * levels.mean(axis=1, keepdims=True)
        least[magnitudes.min(axis=1) == 0] = 0  # What has not moved must stay as it is.
        levels[magnitudes == 0] = 0
        return _scales_of(np.maximum(np.hstack([least, step]), 0).astype(np.float32)), levels.astype(np.int32)

    def _marks(self, records: Array, kept: int) -> Array:
        return np.unpackbits(records[:, 4 + kept :], axis=1, bitorder="little").view(bool)

    def _places(self, records: Array, kept: int) -> Array:
        marks = self._marks(records, kept)
        high = (np.flatnonzero(marks) % marks.shape[1]).reshape(-1, kept) - np.arange(kept)
        places: Array = (high << self._low_bits) | (records[:, 4 : 4 + kept] & ((1 << self._low_bits) - 1))
        return places

    def _decode(self, records: Array, length: int) -> Array:
        kept, scales = self._kept(length), _floats_of(self._scales_in(records))
        entries = records[:, 4 : 4 + kept]
        magnitudes = scales[:, :1] + scales[:, 1:] * ((entries & 0x7F) >> self._low_bits).astype(np.float32)
        blocks = np.zeros((len(records), length), np.float32)
        values = np.where(entries & 0x80, -magnitudes, magnitudes)
        blocks[np.arange(len(records))[:, None], self._places(records, kept)] = values
        return blocks

    def _check(self, records: Array, length: int) -> None:
        kept = self._kept(length)
        if (np.count_nonzero(self._marks(records, kept), axis=1) != kept).any():
            raise _malformed(f"a block of {length} elements must mark {kept} places")
        places = self._places(records, kept)
        if (places[:, -1] >= length).any() or (np.diff(places, axis=1) <= 0).any():
            raise _malformed("places must rise, and lie within their block")


_INT8, _INT4 = _Bytes(Coding.INT8), _Nibbles(Coding.INT4)
GRADIENT_CODECS: dict[str, Codec] = {"int8": _INT8, "int4": _INT4, "sparse": _Largest(Coding.TOP_64, 6)}
# A mean of sparse gradients is less sparse than each of them.
ANSWER_CODECS: dict[str, Codec] = GRADIENT_CODECS | {"sparse": _Largest(Coding.TOP_128, 5)}
_BY_CODING = {codec.coding: codec for codec in (*GRADIENT_CODECS.values(), *ANSWER_CODECS.values())}


def codec_of(coding: Coding) -> Codec:
    if coding not in _BY_CODING:
        raise _malformed(f"this release knows no coding {coding}")
    return _BY_CODING[coding]


def span_bytes(span: Span, count: int) -> int:
    """Returns the size of so many elements, as that span has them."""
    return codec_of(span.coding).size_bytes(count) if span.coding else count * from_number(span.dtype).itemsize
