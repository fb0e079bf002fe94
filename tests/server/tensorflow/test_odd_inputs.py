"""Inputs on which ops once went wrong."""

import numpy as np
import pytest

import momentumd as md
from momentumd_protos.tensorflow.graph_pb2 import AttrValue
from momentumd_server.tensorflow import tensors
from momentumd_server.tensorflow.kernels import Kernel
from momentumd_server.tensorflow.ops import OPS
from momentumd_server.tensorflow.ops.table import Site
from tests.support import refused


@pytest.mark.parametrize("name", ["SegmentSum", "SegmentMin", "SegmentMean"])
def test_vast_number_of_empty_segments_is_refused(name):
    with refused(md.ResourceExhausted, "TOO_LARGE"):
        OPS[name].function(np.empty((2, 0), "f"), np.array([1, 2**40]))


def test_diagonal_of_strings_is_padded_with_empty_ones():
    assert OPS["Diag"].function(np.array([b"a", b"b"], object)).tolist() == [[b"a", b""], [b"", b"b"]]


@pytest.mark.parametrize(
    ("op", "name", "given"),
    [
        ("Const", "value", {"shape": {"unknown_rank": True}}),
        ("Const", "value", {}),
        ("Sum", "keep_dims", {"s": b"false"}),
        ("Squeeze", "squeeze_dims", {"i": 0}),
        ("Squeeze", "squeeze_dims", {"list": {"i": [0], "f": [0.5]}}),
        ("EnsureShape", "shape", {"list": {"shape": [{}]}}),
    ],
)
def test_attribute_of_the_wrong_type_is_refused(op, name, given):
    attrs = dict.fromkeys(["T", "dtype"], AttrValue(type=tensors.FLOAT)) | {name: AttrValue(**given)}
    with refused(md.InvalidArgument, "BAD_GRAPH", match=name):
        Kernel(op, attrs, Site("node", "/device:CPU:0", None, None))
