"""Writes an object's values to one safetensors file, without holding them in memory."""

import os
from pathlib import Path
from typing import IO

import numpy as np

from momentumd._logic.deadline import Deadline
from momentumd._logic.group import GroupHandle
from momentumd._logic.handle import settled_state
from momentumd._logic.session import Session
from momentumd._logic.table import TableHandle
from momentumd._logic.variable import VariableHandle
from momentumd_protos.dtypes import BYTE
from momentumd_protos.errors import InvalidArgument
from momentumd_protos.layout import Kind, Manifest, checked_name
from momentumd_protos.layout_codec import decode_manifest
from momentumd_protos.saved_files import safetensors_header
from momentumd_protos.v1.master_pb2 import OpenRequest

_WINDOW_BYTES = 16 << 20


async def export(session: Session, name: str, path: Path, deadline: Deadline) -> None:
    """A group's tensors keep their names. A table's is `weight`, as in torch.nn.Embedding; a variable's, its name."""
    manifest = decode_manifest((await settled_state(session, OpenRequest(name=checked_name(name)), deadline)).manifest)
    draft = path.parent / f".{path.name}.{os.urandom(4).hex()}.draft"
    try:
        with draft.open("x+b") as file:
            await _write(session, manifest, file, deadline)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise InvalidArgument(f"cannot write {path}: {error.strerror}", "BAD_OUT") from None
    finally:
        if draft.exists():
            draft.unlink()


async def _write(session: Session, manifest: Manifest, file: IO[bytes], deadline: Deadline) -> None:
    spec = manifest.spec
    only_name = {Kind.TABLE: "weight", Kind.VARIABLE: manifest.name}.get(spec.kind)
    # The widest elements come first, so that every tensor is aligned.
    buckets = sorted(spec.buckets, key=lambda bucket: -bucket.dtype.itemsize)
    tensors = [
        (only_name or tensor.name, bucket.dtype, tensor.shape) for bucket in buckets for tensor in bucket.tensors
    ]
    file.write(header := safetensors_header(tensors, {"format": "pt"}))
    if spec.kind is Kind.VARIABLE:
        file.write((await VariableHandle(session, manifest).read(deadline)).ravel().view(BYTE).data)
    elif spec.kind is Kind.TABLE:
        table = TableHandle(session, manifest)
        step = max(_WINDOW_BYTES // (table.dim * table.dtype.itemsize + 8), 1)
        for first in range(0, table.rows, step):
            file.write((await table.gather(np.arange(first, min(first + step, table.rows)), deadline)).view(BYTE).data)
            deadline.extend()
    else:
        file.flush()
        size_bytes = len(header) + sum(bucket.size * bucket.dtype.itemsize for bucket in buckets)
        if hasattr(os, "posix_fallocate"):  # Writing through a mapping to a full disk would kill the process.
            os.posix_fallocate(file.fileno(), 0, size_bytes)
        memory, out, at = np.memmap(file, BYTE, "r+", shape=size_bytes), {}, len(header)
        for name, dtype, shape in tensors:
            out[name] = np.ndarray(shape, dtype, memory, at)
            at += out[name].nbytes
        await GroupHandle(session, manifest).pull(out, None, deadline)  # One pull, so it is of one moment.
        memory.flush()
