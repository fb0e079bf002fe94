"""Tasks and clients. Everything above the sockets is the product's own code."""

import asyncio
import shutil
from dataclasses import replace
from functools import cache, partial

from momentumd._calls.cluster import RemoteCluster
from momentumd._calls.updates import Updates
from momentumd_common.cluster import Cluster
from momentumd_common.errors import Error
from momentumd_common.names import TaskName
from momentumd_protos.v1 import worker_pb2
from momentumd_server.cluster.peers import Peer
from momentumd_server.cluster.sessions import Sessions, View
from momentumd_server.config import DeviceOptions, TaskConfig
from momentumd_server.config.durability import Durability
from momentumd_server.config.limits import Limits
from momentumd_server.config.settings import Settings
from momentumd_server.daemon.protocols import Protocols
from momentumd_server.devices.cpu import CpuBackend
from momentumd_server.devices.inventory import Inventory
from momentumd_server.durability.directory import StateDirectory
from momentumd_server.durability.task_disk import TaskDisk
from momentumd_server.metrics.counters import Counters
from momentumd_server.registry.names import Names
from momentumd_server.rpc.loop_transport import LoopTransport
from momentumd_server.rpc.master import Master
from momentumd_server.rpc.master_backups import MasterBackups
from momentumd_server.rpc.worker import Worker
from momentumd_server.runtime.runtime import Runtime
from tests.simulation.network import SimulatedPeers
from tests.simulation.threads import SimulatedThreads, block_on
from tests.simulation.world import Process

TASKS = [f"/job:ps/task:{index}" for index in range(3)]
LIMITS = Limits(memory_bytes=1 << 20, in_flight_bytes=1 << 20, request_bytes=1 << 20, lease_s=1.0)
_CLUSTER = Cluster.of({"ps": [f"127.0.0.1:{index + 1}" for index in range(len(TASKS))]})


class _Everything(set):
    def __contains__(self, _):
        return True


@cache
def _backend():
    """Which kernels have run before must not change a run, so all count as warm."""
    backend = CpuBackend(1)
    backend._warm = _Everything()
    return backend


class Task:
    def __init__(self, world, network, folder, name, mode, clients_max):
        self.name = name
        self.folder = folder / name.rpartition(":")[2]
        self.process = self.runtime = self.disk = self.names = self.registrar = None
        self._world = world
        self._network = network
        self._durability = Durability(self.folder, mode, sync_s=1.0, snapshot_s=1e9)
        self._limits = replace(LIMITS, clients=clients_max)

    @property
    def is_serving(self):
        return self.process.is_alive and self._network.servers.get(self.name, [None])[0] is self.process

    def start(self):
        self.process = Process(self._world, self.name)
        self.process.create_task(self._serve()).add_done_callback(self._note_failure)

    def lose_disk(self):
        self.process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    async def snapshot(self):
        try:
            await self.disk.save()
            self._world.fired["snapshot"] += 1
        except Error:
            pass

    async def _serve(self):
        own = TaskName.parse(self.name)
        config = TaskConfig(own, _CLUSTER, _CLUSTER.tasks[own], frozenset({"ps"}))
        inventory, counters, self.names = Inventory(own, DeviceOptions(), LIMITS.memory_bytes, 1), Counters(), Names()
        inventory.host = _backend()
        self.counters = counters
        self.runtime = runtime = Runtime(self.name, inventory, self._limits, counters)
        directory = StateDirectory(self.folder, self.name)
        self.disk = await TaskDisk.open(self._durability, directory, runtime, self.names)
        peers = SimulatedPeers(self._network)
        sessions = Sessions(config, self.name, peers, (), 1)
        services = Protocols(self.names, runtime, self.disk, sessions, peers, counters)
        peers.local = Worker(config, self.name, runtime, None, counters, None, 0).handlers() | services.handlers()
        master = Master(config, sessions, peers, Settings(config, self._limits, None, None)).handlers()
        self._network.servers[self.name] = (
            self.process,
            peers.local | master | MasterBackups(sessions, peers).handlers(),
        )
        self.registrar = services._registry._driver._machine
        services.resume()
        while True:
            await asyncio.sleep(1)
            services.rounds.sweep()

    def _note_failure(self, serving):
        self._world.failures.append(serving.exception())


class _Running:
    def __init__(self, task):
        self._task = task
        self.close = task.cancel

    def wait(self, patience):
        block_on(asyncio.wait([self._task], timeout=patience.remaining_s()))
        return self._task.done()

    def result(self, peer, deadline):
        return block_on(self._task)


class _Transport(LoopTransport):
    def __init__(self, process, network, master):
        peers = SimulatedPeers(network)
        members = {str(task): Peer(task, str(task), address) for task, address in _CLUSTER.tasks.items()}

        def execute(peer, message, deadline):
            return peers.call_once(peer, "Execute", message, deadline)

        super().__init__(View(members, members[TASKS[0]]), execute, {}, process)
        self.opened = []  # Its OpenRequests.
        self._ask_master = partial(peers.call_once, members[master])

    def call(self, method, request, deadline):
        if method == "Open":
            self.opened.append(request)
        return block_on(self._ask_master(method, request, deadline))

    def _start(self, call):
        return _Running(self._loop.create_task(call))


class SimulatedClient(RemoteCluster):
    def __init__(self, process, network, master):
        transport, threads = _Transport(process, network, master), SimulatedThreads(process)
        super().__init__(transport, threads, Updates(), worker_pb2.Session(), process.name)
        self.names = {task: TaskName.parse(task) for task in TASKS}
        self.warnings = []

    def warn(self, warning):
        self.warnings.append(str(warning))
