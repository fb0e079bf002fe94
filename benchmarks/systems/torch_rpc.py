"""PyTorch RPC over TensorPipe.

A step is one `rpc_sync` to a module-level function, which spares an RRef's lookup, with the tensors in a
list. On TCP it uses the `basic` channel, which beat `mpt_uv`. One kernel thread, passive OpenMP waits and
huge pages were no faster than the defaults once the allocator keeps its memory.
"""

import ctypes
import os
import tempfile
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.distributed import rpc

from benchmarks.processes import Remote
from benchmarks.systems.torch_state import make_state
from benchmarks.workloads import Arrays, GroupTrainer, TableTrainer, TableWorkload, Trainer, Workload

SERVER, CLIENT = RANKS = ("server", "client")
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # From malloc.h.

_state: Any = None  # In the server process.


def start(workload: Workload, stack: ExitStack, *, tcp_only: bool = False) -> Trainer:
    rendezvous = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
    server = stack.enter_context(Remote(_serve, workload, rendezvous, tcp_only))
    _join(CLIENT, rendezvous, tcp_only)
    server.wait_until_built()
    if isinstance(workload, TableWorkload):
        return TableTrainer(workload, _Table())
    return GroupTrainer(workload, _Group(list(workload.shapes)))


def _join(name: str, rendezvous: str, tcp_only: bool) -> None:
    _keep_freed_memory()
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    carriers = {"_transports": ["uv"], "_channels": ["basic"]} if tcp_only else {}
    options = rpc.TensorPipeRpcBackendOptions(init_method=rendezvous, **carriers)
    rpc.init_rpc(name, rank=RANKS.index(name), world_size=len(RANKS), rpc_backend_options=options)


def _keep_freed_memory() -> None:
    """RPC allocates every tensor that it receives; by default, it faults the pages in each time."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
    libc.mallopt(M_TOP_PAD, 64 << 20)


def _serve(workload: Workload, rendezvous: str, tcp_only: bool) -> None:
    global _state
    _state = make_state(workload)
    _join(SERVER, rendezvous, tcp_only)


def _update(*arguments: Any) -> None:
    _state.update(*arguments)


def _values() -> list[torch.Tensor]:
    return _state.values


def _step(gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    _state.update(gradients)
    return _state.values


def _gather(ids: torch.Tensor) -> torch.Tensor:
    return _state.gather(ids)


def _tensors(arrays: Arrays) -> list[torch.Tensor]:
    return [torch.from_numpy(array) for array in arrays.values()]


class _Group:
    def __init__(self, names: list[str]):
        self._names = names

    def push(self, gradients: Arrays) -> None:
        rpc.rpc_sync(SERVER, _update, (_tensors(gradients),))

    def step(self, gradients: Arrays, out: Arrays) -> None:
        values = rpc.rpc_sync(SERVER, _step, (_tensors(gradients),))
        torch._foreach_copy_(_tensors(out), values)

    def pull(self) -> Arrays:
        values = rpc.rpc_sync(SERVER, _values)
        return {name: value.numpy() for name, value in zip(self._names, values, strict=True)}


class _Table:
    def gather(self, ids: np.ndarray) -> np.ndarray:
        return rpc.rpc_sync(SERVER, _gather, (torch.from_numpy(ids),)).numpy()

    def push(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        rpc.rpc_sync(SERVER, _update, (torch.from_numpy(ids), torch.from_numpy(gradients)))
