"""However late a retry is, it is not applied a second time. The clock is the test's, so that hours can pass."""

import time

import pytest

import momentumd as md
from momentumd_protos.v1.manifest_pb2 import Manifest, ObjectSpec
from momentumd_protos.v1.request_pb2 import Op, Request, Span
from momentumd_protos.v1.tensor_pb2 import DT_FLOAT
from momentumd_server.runtime.replies import OwnCarrier
from tests.support import refused
from tests.support.kernels import TASK, kernels
from tests.support.lanes import dense_update


class Task:
    """Holds one group, and remembers one client."""

    def __init__(self, wait, runtime):
        self.now_s = 1e9
        self._wait, self._runtime = wait, runtime
        bucket = {"dtype": DT_FLOAT, "rule": {"momentum": {"lr": 1}}, "tensors": [{"name": "w", "shape": [1]}]}
        spec = ObjectSpec(kind=ObjectSpec.GROUP, buckets=[bucket])
        manifest = Manifest(id="g", name="g", spec=spec, shards=[{"task": str(TASK), "device_type": "CPU", "size": 1}])
        create = Op(kind=Op.CREATE, object_id="g", manifest=manifest, writes=[Span()])
        wait(runtime.execute(Request(ops=[create]), OwnCarrier()))

    @property
    def version(self):
        return self._runtime.store.find("g").version

    def update(self, client, age_s=0, upload_s=0):
        request, carrier = dense_update("g", 1), OwnCarrier(bytes(4))
        request.update.client, request.update.number, request.update.age_s = client, 1, age_s

        async def receive_slowly(*arguments):
            self.now_s += upload_s
            await OwnCarrier.receive(carrier, *arguments)

        carrier.receive = receive_slowly
        self._wait(self._runtime.execute(request, carrier))


@pytest.fixture
def task(monkeypatch):
    """It has applied an update from "forgotten", and then dropped that record."""
    with kernels(clients=1) as each:
        task = Task(each.wait, each.runtime)
        monkeypatch.setattr(time, "time", lambda: task.now_s)
        task.update("forgotten")
        task.update("other")
        yield task


@pytest.mark.parametrize(("on_the_way_s", "in_the_task_s"), [(0, 0), (8, 0), (120, 0), (0, 8), (0, 7200), (120, 7200)])
def test_a_late_retry_from_a_forgotten_client_is_refused(task, on_the_way_s, in_the_task_s):
    task.now_s += 5 + on_the_way_s
    with refused(md.FailedPrecondition, "RETRY_RECORD_EXPIRED"):
        task.update("forgotten", age_s=5, upload_s=in_the_task_s)
    assert task.version == 2


def test_a_retry_whose_first_try_came_long_after_the_forgetting_is_applied(task):
    task.now_s += 600
    task.update("new", age_s=5, upload_s=7200)
    assert task.version == 3
