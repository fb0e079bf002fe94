"""Runs TensorFlow's ops on a real runtime in this process."""

import asyncio
from contextlib import contextmanager

from momentumd_protos.names import TaskName
from momentumd_server.config import DeviceOptions
from momentumd_server.config.limits import Limits
from momentumd_server.devices.inventory import Inventory
from momentumd_server.monitoring.counters import Counters
from momentumd_server.runtime.runtime import Runtime
from momentumd_server.tensorflow.kernels import Kernel
from momentumd_server.tensorflow.ops.table import Facilities, Site
from momentumd_server.tensorflow.resources import Resources
from momentumd_server.tensorflow.storage import Storage

TASK = TaskName("ps", 0)


class Kernels:
    def __init__(self, runner, runtime, checkpoint_root):
        self.wait = runner.run
        self.runtime = runtime
        self.resources = Resources(Storage(runtime), TASK.job)
        self.facilities = Facilities(checkpoint_root, None)

    def site(self, name):
        return Site(name, TASK.device("CPU", 0), self.resources, self.facilities)

    def run(self, op, attrs, inputs):
        """`attrs` are AttrValue messages, and `inputs` a flat list of arrays."""
        return self.wait(Kernel(op, attrs, self.site(op)).run(inputs))


@contextmanager
def kernels(checkpoint_root=None, memory_bytes=1 << 30):
    inventory = Inventory(TASK, DeviceOptions(), memory_bytes, None)
    with asyncio.Runner() as runner:
        try:
            yield Kernels(
                runner, Runtime(str(TASK), inventory, Limits.for_machine(memory_bytes), Counters()), checkpoint_root
            )
        finally:
            runner.run(inventory.close())
