"""A stock TensorFlow client, on TensorFlow's own server or on momentumd.

A step is one call of a prepared callable on a session whose master is the server, with TensorFlow's fused
momentum ops. With `own_master`, a second server in the client's process is the master, as in between-graph
training, and each tensor travels in a call of its own. That only pays on the dense workload.
"""

import json
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from benchmarks.daemon import Daemon
from benchmarks.processes import Child, Remote, reserve_port
from benchmarks.workloads import (
    LR,
    MOMENTUM,
    SMALL,
    Arrays,
    GroupTrainer,
    GroupWorkload,
    TableTrainer,
    TableWorkload,
    Trainer,
    Workload,
)

v1 = tf.compat.v1


def start(workload: Workload, stack: ExitStack, *, on_momentumd: bool = False, own_master: bool = False) -> Trainer:
    ps, worker = (f"127.0.0.1:{reserve_port(stack)}" for _ in range(2))
    cluster = {"ps": [ps], "worker": [worker]} if own_master else {"ps": [ps]}
    _start_ps(cluster, stack, on_momentumd)
    target = _serve(cluster, "worker").target if own_master else f"grpc://{ps}"
    stack.enter_context(tf.Graph().as_default())
    stack.enter_context(tf.device("/job:ps/task:0"))
    session = stack.enter_context(v1.Session(target))
    if isinstance(workload, TableWorkload):
        return TableTrainer(workload, _Table(session, workload))
    return GroupTrainer(workload, _Group(session, workload, "worker" if own_master else "ps"))


def _start_ps(cluster: dict[str, list[str]], stack: ExitStack, on_momentumd: bool) -> Child:
    if not on_momentumd:
        server = stack.enter_context(Remote(_serve, cluster, "ps"))
        server.wait_until_built()
        return server
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "cluster.json")
    path.write_text(json.dumps(cluster))
    return stack.enter_context(Daemon(["--cluster", str(path), "--job=ps", "--task=0"], address=cluster["ps"][0]))


class IdleMemory:
    def measure_mb(self, on_momentumd: bool) -> float:
        """After a session has updated a small variable, since momentumd loads its TensorFlow services only then."""
        with ExitStack() as stack:
            address = f"127.0.0.1:{reserve_port(stack)}"
            server = _start_ps({"ps": [address]}, stack, on_momentumd)
            with tf.Graph().as_default(), v1.Session(f"grpc://{address}") as session:
                _Group(session, SMALL, "ps").push(SMALL.initial())
            time.sleep(1)
            return server.memory_mb("VmRSS")


def _serve(cluster: dict[str, list[str]], job: str) -> Any:
    return tf.distribute.Server(cluster, job_name=job, task_index=0, protocol="grpc")


def _callable(
    session: Any, feeds: Sequence[Any], *, fetches: Sequence[Any] = (), targets: Sequence[Any] = ()
) -> Callable[..., list[np.ndarray]]:
    # The public make_callable falls back to Session.run whenever there are feeds.
    options = CallableOptions(
        feed=[feed.name for feed in feeds],
        fetch=[fetch.name for fetch in fetches],
        target=[target.name for target in targets],
    )
    return session._make_callable_from_options(options)


def _variables(session: Any, arrays: Sequence[np.ndarray]) -> list[tuple[Any, Any]]:
    """A variable and its velocity for each array. Values are fed, to keep them out of the graph."""
    feeds = {v1.placeholder(tf.float32, array.shape): array for array in arrays}
    pairs = [(tf.Variable(feed), tf.Variable(tf.zeros(feed.shape))) for feed in feeds]
    session.run([variable.initializer for pair in pairs for variable in pair], feeds)
    return pairs


class _Group:
    def __init__(self, session: Any, workload: GroupWorkload, feeding_job: str):
        self._names = list(workload.shapes)
        pairs = _variables(session, list(workload.initial().values()))
        gradients, updates, updated_values = [], [], []
        for value, velocity in pairs:
            with tf.device(f"/job:{feeding_job}"):
                gradients.append(v1.placeholder(tf.float32, value.shape))
            updates.append(
                tf.raw_ops.ResourceApplyMomentum(
                    var=value.handle, accum=velocity.handle, lr=LR, grad=gradients[-1], momentum=MOMENTUM
                )
            )
            with tf.control_dependencies(updates[-1:]):
                updated_values.append(value.read_value())
        self._push = _callable(session, gradients, targets=updates)
        self._step = _callable(session, gradients, fetches=updated_values)
        self._pull = _callable(session, [], fetches=[value.read_value() for value, _ in pairs])

    def push(self, gradients: Arrays) -> None:
        self._push(*gradients.values())

    def step(self, gradients: Arrays, out: Arrays) -> None:
        for destination, value in zip(out.values(), self._step(*gradients.values()), strict=True):
            destination[...] = value

    def pull(self) -> Arrays:
        return dict(zip(self._names, self._pull(), strict=True))


class _Table:
    def __init__(self, session: Any, workload: TableWorkload):
        ((table, velocity),) = _variables(session, [workload.initial()])
        ids = v1.placeholder(tf.int64, [None])
        gradients = v1.placeholder(tf.float32, [None, workload.dim])
        update = tf.raw_ops.ResourceSparseApplyMomentum(
            var=table.handle, accum=velocity.handle, lr=LR, grad=gradients, indices=ids, momentum=MOMENTUM
        )
        self._gather = _callable(session, [ids], fetches=[table.sparse_read(ids)])
        self._push = _callable(session, [ids, gradients], targets=[update])

    def gather(self, ids: np.ndarray) -> np.ndarray:
        return self._gather(ids)[0]

    def push(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        self._push(ids, gradients)
