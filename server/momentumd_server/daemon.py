"""Puts one task together, serves until it is told to stop, and drains."""

import asyncio
import logging
import os
import secrets
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace

from momentumd_protos.errors import FailedPrecondition
from momentumd_protos.names import Address
from momentumd_server import process
from momentumd_server.config import TaskConfig
from momentumd_server.core.names import NameTable
from momentumd_server.devices.inventory import Inventory
from momentumd_server.monitoring.counters import Counters
from momentumd_server.rpc.forwarding import Forwarder
from momentumd_server.rpc.grpc_server import GrpcServer
from momentumd_server.rpc.lanes import Lanes
from momentumd_server.rpc.listening import listen
from momentumd_server.rpc.master import Master
from momentumd_server.rpc.master_ops import tensor_handlers
from momentumd_server.rpc.peers import Peers
from momentumd_server.rpc.registrar import Registrar
from momentumd_server.rpc.sessions import Sessions
from momentumd_server.rpc.worker import Worker
from momentumd_server.runtime.runtime import DEFAULT_TIMEOUT_S, Runtime
from momentumd_server.settings import Settings

log = logging.getLogger(__name__)

_HOUSEKEEPING_S = 1.0


async def serve(settings: Settings, announce: Callable[[str], None]) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    process.prepare()
    config, limits = settings.config, settings.limits
    task, incarnation, counters = str(config.task), secrets.token_hex(8), Counters()
    async with AsyncExitStack() as cleanup:
        for listener in listen(config.listen, "gRPC"):  # gRPC does not say why it cannot bind.
            listener.close()
        inventory = Inventory(config.task, config.devices, limits.memory_bytes, config.cpu_threads)
        cleanup.push_async_callback(inventory.close)
        await inventory.start_accelerators(settings.emulation)
        runtime = Runtime(task, inventory, limits, counters)
        cleanup.callback(setattr, runtime.accelerators, "closing", True)

        lanes = Lanes(runtime, counters, settings.spin_s)
        cleanup.push_async_callback(lanes.stop)
        lanes.start(settings.lanes, Address(config.listen.host, settings.lane_port))
        if settings.metrics_port is not None:
            _serve_metrics(Address(config.listen.host, settings.metrics_port), runtime, counters)
        server = GrpcServer(task, limits, config.operation_timeout_s or DEFAULT_TIMEOUT_S)
        config = _bound(config, server)

        peers = Peers()
        cleanup.push_async_callback(peers.close)
        sessions = Sessions(config, incarnation, peers, settings.allowed_peers, limits.sessions)
        identity = f"{task}@{config.cluster.tasks[config.task]}"
        registrar = Registrar(identity, NameTable(limits.lease_s, limits.names), sessions, peers)
        worker = Worker(config, incarnation, runtime, lanes, counters, stopping.set)
        peers.local = worker.handlers() | registrar.handlers()
        master = Master(config, sessions, peers).handlers()
        forwarding = Forwarder(sessions, peers, worker).handlers()
        await server.start({**peers.local, **master, **forwarding, **tensor_handlers(sessions, peers, master)})
        cleanup.push_async_callback(server.stop, 1.0)

        async def keep_house() -> None:
            await inventory.host.warm_up()
            process.settle()
            while True:
                await asyncio.sleep(_HOUSEKEEPING_S)
                runtime.staging.trim()
                await registrar.sweep()
                await peers.close_idle()

        chores = [asyncio.create_task(keep_house()), asyncio.create_task(_outlive(settings.parent_pid, stopping))]
        log.info("devices: %s", ", ".join(map(str, inventory.devices)))
        announce(f"{task} serving on {config.listen}")
        await stopping.wait()

        log.info("stopping")
        for chore in chores:
            chore.cancel()
        await server.announce_stop()
        try:
            await asyncio.wait_for(runtime.drain(), limits.drain_s)
        except TimeoutError:
            log.warning("%d requests did not finish in %g s", runtime.running, limits.drain_s)


def _bound(config: TaskConfig, server: GrpcServer) -> TaskConfig:
    """Binds, and puts the port that was chosen wherever the configuration has port 0."""
    try:
        port = server.bind(str(config.listen))
    except RuntimeError:
        raise FailedPrecondition(
            f"cannot listen on {config.listen}; another process may have that port", "CANNOT_LISTEN"
        ) from None
    own = config.cluster.tasks[config.task]
    cluster = config.cluster.with_address(config.task, Address(own.host, own.port or port))
    return replace(config, listen=Address(config.listen.host, port), cluster=cluster)


def _serve_metrics(address: Address, runtime: Runtime, counters: Counters) -> None:
    from prometheus_client import start_http_server

    from momentumd_server.monitoring.metrics import make_registry

    try:
        server, _ = start_http_server(address.port, address.host, make_registry(runtime, counters))
    except OSError as error:
        raise FailedPrecondition(f"cannot listen on {address} for metrics: {error.strerror}", "CANNOT_LISTEN") from None
    log.info("metrics on http://%s/metrics", Address(address.host, server.server_port))


async def _outlive(parent_pid: int | None, stopping: asyncio.Event) -> None:
    if parent_pid:
        while os.getppid() == parent_pid:
            await asyncio.sleep(0.25)
        log.info("the parent process has ended")
        stopping.set()
