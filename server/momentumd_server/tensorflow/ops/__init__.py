"""Importing this fills the table of ops."""

from momentumd_server.tensorflow.ops import (  # noqa: F401
    assertions,
    binary,
    gathering,
    matrices,
    network,
    optimizers,
    passing,
    reductions,
    saving,
    searching,
    segments,
    shapes,
    slicing,
    state,
    strings,
    unary,
    variable_parts,
)
from momentumd_server.tensorflow.ops.table import OPS

__all__ = ["OPS"]
