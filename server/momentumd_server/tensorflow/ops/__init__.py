"""Importing this fills the table of ops."""

from momentumd_server.tensorflow.ops import passing, state
from momentumd_server.tensorflow.ops.table import OPS

__all__ = ["OPS", "passing", "state"]
