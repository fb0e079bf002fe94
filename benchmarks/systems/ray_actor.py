"""A Ray actor.

The small and sparse workloads go through a compiled graph, which halved their time against ordinary actor
calls. The dense one was a little faster with an ordinary call. Tensors travel as NumPy arrays, which the
receiver reads from the object store without a copy.
"""

import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

# Ray reads these when it is imported. The first keeps it on loopback, with no search for an outside address.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  # As for the other servers; the default is 15.

import numpy as np
import ray
import torch
from ray.dag import InputNode

from benchmarks.systems.torch_state import make_state
from benchmarks.workloads import Arrays, GroupTrainer, TableTrainer, TableWorkload, Trainer, Workload

OBJECT_STORE_BYTES = 1 << 30
HEALTH_TIMEOUT_MS = 600_000  # The cluster is paused while other systems are timed.
CHANNEL_BYTES = 8 << 20  # Room for the largest message of a compiled graph.
CALL_TIMEOUT_S = 60

Call = Callable[..., Any]  # Takes the name of a method of the server, and its arguments.


def start(workload: Workload, stack: ExitStack) -> Trainer:
    cores = len(os.sched_getaffinity(0))
    home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    # Without this file, Ray asks three clouds' metadata servers where it runs, even with usage stats off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = home
    ray.init(
        address="local",
        num_cpus=cores,
        num_gpus=0,
        resources={"TPU": 0},
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=home,
        _system_config={"health_check_timeout_ms": HEALTH_TIMEOUT_MS},
    )
    stack.callback(ray.shutdown)
    # Ray gives an actor's kernels as many threads as it has CPUs.
    actor = ray.remote(_Server).options(num_cpus=cores, enable_task_events=False).remote(workload)
    if isinstance(workload, TableWorkload):
        return TableTrainer(workload, _Table(_compiled_call(actor)))
    call = _ordinary_call(actor) if workload.pulls else _compiled_call(actor)
    return GroupTrainer(workload, _Group(call, list(workload.shapes)))


def _ordinary_call(actor: Any) -> Call:
    return lambda *request: ray.get(actor.serve.remote(request), timeout=CALL_TIMEOUT_S)


def _compiled_call(actor: Any) -> Call:
    with InputNode() as request:
        graph = actor.serve.bind(request)
    compiled = graph.experimental_compile(_buffer_size_bytes=CHANNEL_BYTES, _max_inflight_executions=1)
    return lambda *request: ray.get(compiled.execute(request), timeout=CALL_TIMEOUT_S)


def _tensors(arrays: Iterable[np.ndarray]) -> list[torch.Tensor]:
    return [torch.from_numpy(array) for array in arrays]


class _Server:
    def __init__(self, workload: Workload):
        self._state: Any = make_state(workload)

    def serve(self, request: tuple[Any, ...]) -> Any:
        method, *arguments = request
        return getattr(self, method)(*arguments)

    def push(self, gradients: list[np.ndarray]) -> None:
        self._state.update(_tensors(gradients))

    def pull(self) -> list[np.ndarray]:
        return [value.numpy() for value in self._state.values]

    def step(self, gradients: list[np.ndarray]) -> list[np.ndarray]:
        self.push(gradients)
        return self.pull()

    def gather(self, ids: np.ndarray) -> np.ndarray:
        return self._state.gather(torch.from_numpy(ids)).numpy()

    def push_rows(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        self._state.update(torch.from_numpy(ids), torch.from_numpy(gradients))


class _Group:
    def __init__(self, call: Call, names: list[str]):
        self._call = call
        self._names = names

    def push(self, gradients: Arrays) -> None:
        self._call("push", list(gradients.values()))

    def step(self, gradients: Arrays, out: Arrays) -> None:
        values = self._call("step", list(gradients.values()))
        torch._foreach_copy_(_tensors(out.values()), _tensors(values))

    def pull(self) -> Arrays:
        return dict(zip(self._names, self._call("pull"), strict=True))


class _Table:
    def __init__(self, call: Call):
        self._call = call

    def gather(self, ids: np.ndarray) -> np.ndarray:
        return self._call("gather", ids)

    def push(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        self._call("push_rows", ids, gradients)
