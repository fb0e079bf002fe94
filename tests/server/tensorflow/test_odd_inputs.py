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


def test_constant_whose_value_is_no_tensor_is_refused():
    attrs = {"dtype": AttrValue(type=tensors.FLOAT), "value": AttrValue(shape={"unknown_rank": True})}
    with refused(md.InvalidArgument, "BAD_GRAPH"):
        Kernel("Const", attrs, Site("c", "/device:CPU:0", None, None)).run_if_quick([])
