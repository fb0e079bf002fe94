"""Rewrites the table of TensorFlow's op signatures from the installed TensorFlow.

A graph does not say what dtypes its edges have, nor which attributes were left at their defaults. The daemon needs
both, even of ops that it only passes on to a stock worker, and it does not import TensorFlow.
"""

import json
import math
from pathlib import Path

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

TABLE = Path(__file__).resolve().parent.parent / "server/momentumd_server/tensorflow/signatures.txt"
INTERNAL_OPS = ["_Arg", "_Retval", "_Send", "_Recv", "_HostSend", "_HostRecv", "_SwitchN", "_EagerConst", "_HostCast"]
INTERNAL_OPS += ["_FusedMatMul", "_UnaryOpsComposition", "_ReadVariablesOp", "_VarHandlesOp", "ShutdownTPUSystem"]
INTERNAL_OPS += ["_MklSwish", "_MklFusedMish", "_MklLayerNorm", "_MklFusedBatchMatMulV2"]


def argument(arg) -> str:
    dtype = f"{arg.type_list_attr}..." if arg.type_list_attr else arg.type_attr or str(arg.type)
    return f"{arg.number_attr + '*' if arg.number_attr else ''}{'&' if arg.is_ref else ''}{dtype}"


def default(value):
    """Anything but a plain number, flag or string is given as a message, in hex."""
    kind = value.WhichOneof("value")
    if kind in ("i", "b") or (kind == "f" and math.isfinite(value.f)):
        return getattr(value, kind)
    return value.s.decode() if kind == "s" else [value.SerializeToString(deterministic=True).hex()]


def line(op) -> str:
    return "|".join(
        [
            op.name,
            " ".join(map(argument, op.input_arg)),
            " ".join(f"{each.name}:{argument(each)}" for each in op.output_arg),
            "stateful" if op.is_stateful else "",
            json.dumps(
                {each.name: default(each.default_value) for each in op.attr if each.HasField("default_value")},
                separators=(",", ":"),
            ),
        ]
    )


def table() -> str:
    names = {*INTERNAL_OPS, *dir(tf.raw_ops)}
    ops = [op_def_registry.get(name) for name in sorted(names)]
    return "".join(f"{line(op)}\n" for op in ops if op)


if __name__ == "__main__":
    TABLE.write_text(table())
