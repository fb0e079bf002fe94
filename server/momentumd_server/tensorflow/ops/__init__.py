"""Importing this fills the table of ops."""

from momentumd_server.tensorflow.ops import (  # noqa: F401
    accumulators,
    assertions,
    binary,
    fusions,
    gathering,
    lists,
    lookup,
    loop_storage,
    matrices,
    network,
    optimizers,
    passing,
    queues,
    reductions,
    sampling,
    saving,
    searching,
    segments,
    shapes,
    slicing,
    sparse,
    state,
    strings,
    summaries,
    unary,
    variable_parts,
)
from momentumd_server.tensorflow.ops.table import OPS

__all__ = ["OPS"]
