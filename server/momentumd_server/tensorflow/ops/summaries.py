"""TensorFlow 1's scalar summaries, which are serialized `Summary` messages."""

import struct
from collections.abc import Iterator

import numpy as np

from momentumd_protos.dtypes import Array
from momentumd_server.tensorflow.framing import delimited, read_varint
from momentumd_server.tensorflow.ops.operands import require, same_shape
from momentumd_server.tensorflow.ops.table import op

_FIRST_FIELD = b"\x0a"  # A summary's values, and a value's tag.
_SIMPLE_VALUE = b"\x15"


def _field(body: bytes) -> bytes:
    return b"".join(delimited(1, [body]))


def _leading_fields(message: bytes) -> Iterator[bytes]:
    at = 0
    while message[at : at + 1] == _FIRST_FIELD:
        length, at = read_varint(message, at + 1)
        yield message[at : (at := at + length)]


@op("ScalarSummary")
def scalar_summary(tags: Array, values: Array) -> bytes:
    same_shape(tags, values)
    pairs = zip(tags.flat, values.astype(np.float32).flat, strict=True)
    return b"".join(_field((tag and _field(tag)) + _SIMPLE_VALUE + struct.pack("<f", value)) for tag, value in pairs)


@op("MergeSummary")
def merge_summaries(summaries: list[Array]) -> bytes:
    merged = b"".join(each for tensor in summaries for each in tensor.flat)
    values = list(_leading_fields(merged))
    require(b"".join(map(_field, values)) == merged, "an input is not a summary")
    tags = [tag for value in values for tag in _leading_fields(value) if tag]
    require(len(set(tags)) == len(tags), "two summaries have the same tag")
    return merged
