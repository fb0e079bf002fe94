"""Puts one task together, serves until it is told to stop, and drains."""

import asyncio
import enum
import logging
import os
import secrets
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

from momentumd_common.errors import FailedPrecondition
from momentumd_common.names import Address
from momentumd_server import process
from momentumd_server.backup.schedule import Schedule
from momentumd_server.backup.upload import Uploader
from momentumd_server.cluster.lane_pool import LanePools
from momentumd_server.cluster.peers import Peers
from momentumd_server.cluster.presence import Presence
from momentumd_server.cluster.roll_call import RollCaller
from momentumd_server.cluster.sessions import Sessions
from momentumd_server.config import TaskConfig
from momentumd_server.config.own_name import address_to_bind, wait_for_own_name
from momentumd_server.config.settings import Settings
from momentumd_server.daemon.protocols import Protocols
from momentumd_server.devices.inventory import Inventory
from momentumd_server.durability.directory import StateDirectory
from momentumd_server.durability.task_disk import TaskDisk
from momentumd_server.lanes.server import Lanes
from momentumd_server.metrics.counters import Counters
from momentumd_server.registry.names import Names
from momentumd_server.rpc.forwarder import Forwarder
from momentumd_server.rpc.grpc_server import GrpcServer
from momentumd_server.rpc.listeners import listen
from momentumd_server.rpc.master import Master
from momentumd_server.rpc.master_backups import MasterBackups
from momentumd_server.rpc.master_ops import TensorOps
from momentumd_server.rpc.worker import Worker
from momentumd_server.runtime.expiry import keep_expiring
from momentumd_server.runtime.runtime import DEFAULT_TIMEOUT_S, Runtime
from momentumd_server.status.health import Health, Phase
from momentumd_server.status.monitor import Monitor
from momentumd_server.status.sources import Sources
from momentumd_server.status.systemd import Systemd
from momentumd_server.tensorflow.gateway import TensorFlowGateway
from momentumd_server.tensorflow.owner import TensorFlowOwner
from momentumd_server.tracing.modules import load_rules

log = logging.getLogger(__name__)

_HOUSEKEEPING_S = 1.0
_WATCH_S = 0.5


class Ending(enum.Enum):
    STOPPED = enum.auto()
    UNSAVED = enum.auto()  # Its last updates could not be written.
    RELOAD = enum.auto()  # An accelerator crashed, and what it held must come back from the disk.


async def serve(settings: Settings, systemd: Systemd, announce: Callable[[str], None]) -> Ending:
    async with AsyncExitStack() as cleanup:
        daemon = Daemon(settings, systemd, cleanup)
        if not await daemon.start():
            return Ending.STOPPED
        announce(f"{daemon.config.task} serving on {daemon.config.listen}")
        return await daemon.run()


class Daemon:
    def __init__(self, settings: Settings, systemd: Systemd, cleanup: AsyncExitStack) -> None:
        self.config = settings.config
        # For --exit-when-idle. Each says whether a service has a client now, and is asked several times a second.
        self.in_use: list[Callable[[], bool]] = []
        self._settings = settings
        self._cleanup = cleanup
        self._task = str(settings.config.task)
        self._rules = load_rules(settings.rule_modules)
        self._counters = Counters()
        self._health = Health(settings.limits.stall_s, systemd)
        self._monitor = Monitor(self._task, self._health, settings.security)
        self._names = Names()
        self._disk: TaskDisk | None = None
        self._schedule: Schedule | None = None  # Only the registrar has one.
        self._stopping = asyncio.Event()
        self._ending = Ending.STOPPED

    async def start(self) -> bool:
        """False if it was told to stop while it waited for its host's name."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, Ending.STOPPED)
        process.prepare()
        if not await wait_for_own_name(self.config.listen, self._settings.resolve_timeout_s, self._stopping):
            return False
        self._host = (await asyncio.to_thread(address_to_bind, self.config.listen)).host
        if self._host != self.config.listen.host:
            log.info("%s leads to loopback here, so this task listens on every address", self.config.listen.host)
        for listener in listen(Address(self._host, self.config.listen.port), "gRPC"):
            listener.close()  # It was only tried: gRPC does not say why it cannot bind.
        if self._settings.metrics_port is not None:  # First, so that probes are answered during a long recovery.
            self._monitor.listen(Address(self._host, self._settings.metrics_port))
        await self._load_state()
        await self._start_services()
        self._health.enter(Phase.SERVING)
        log.info("%s", self._settings.describe_state())
        if self._disk and self._disk.directory.is_new:
            log.info("there was no earlier state to recover")
        if self._settings.backups:
            log.info("%s", self._settings.backups)
        if self._rules:
            log.info("rules: %s", ", ".join(f"{name} ({each.digest})" for name, each in sorted(self._rules.items())))
        log.info("devices: %s", ", ".join(map(str, self._runtime.store.inventory.devices)))
        log.info("serving on %s", self.config.listen, extra={"event": "serving"})
        return True

    async def run(self) -> Ending:
        jobs = [
            self._keep_house(),
            self._watch_surroundings(),
            keep_expiring(self._runtime),
            *([self._keep_state(self._disk)] if self._disk else []),
        ]
        if self._settings.idle_exit_s is not None:
            jobs.append(self._presence.watch())
        if self._settings.idle_exit_s is not None or self._monitor.port:
            jobs.append(self._roll.run())
        if self._schedule:
            jobs.append(self._schedule.run())
        chores = [asyncio.create_task(job) for job in jobs]
        for chore in chores:
            chore.add_done_callback(_report_failure)
        await self._stopping.wait()
        log.info("stopping", extra={"event": "stopping"})
        self._health.enter(Phase.RELOADING if self._ending is Ending.RELOAD else Phase.STOPPING)
        self._presence.dismiss()
        self._services.stop()
        await self._server.announce_stop()
        drain_s = self._settings.limits.drain_s
        try:
            await asyncio.wait_for(self._runtime.drain(), drain_s)
        except TimeoutError:
            log.warning("%d requests did not finish in %g s", self._runtime.running, drain_s)
        self._tensorflow.abort_steps()
        for chore in chores:
            chore.cancel()
        if self._disk and not await self._disk.close() and self._ending is Ending.STOPPED:
            return Ending.UNSAVED
        return self._ending

    def _stop(self, ending: Ending) -> None:
        if ending is Ending.STOPPED or not self._stopping.is_set():
            self._ending = ending
        self._stopping.set()

    async def _load_state(self) -> None:
        settings, config = self._settings, self.config
        durability, directory = settings.durability, None
        if durability:
            directory = StateDirectory(durability.folder, self._task, durability.is_default)
        inventory = Inventory(config.task, config.devices, settings.limits.memory_bytes, config.cpu_threads)
        self._cleanup.push_async_callback(inventory.close)
        self._warming = asyncio.create_task(inventory.host.warm_up())
        released_tpus = directory.released_tpus() if directory else ()
        await inventory.start_accelerators(settings.emulation, released_tpus, settings.accelerators)
        tensorflow = TensorFlowOwner(is_kept=not (durability and durability.is_default))
        self._runtime = runtime = Runtime(
            self._task, inventory, settings.limits, self._counters, tensorflow.owner_of, self._rules
        )
        self._cleanup.callback(setattr, runtime.accelerators, "closing", True)
        if durability and directory:
            with inventory.recovering():
                self._disk = await TaskDisk.open(durability, directory, runtime, self._names)
            runtime.accelerators.on_crash = lambda: self._stop(Ending.RELOAD)
            self._counters.reset()  # Replayed requests are not traffic.

    async def _start_services(self) -> None:
        settings, runtime, counters, host = self._settings, self._runtime, self._counters, self._host
        lanes = Lanes(runtime, counters, settings.spin_s, encrypts=settings.security.files.tls is not None)
        self._cleanup.push_async_callback(lanes.stop)
        lanes.start(settings.lanes, Address(host, settings.lane_port))
        timeout_s = self.config.operation_timeout_s or DEFAULT_TIMEOUT_S
        self._server = GrpcServer(self._task, settings, timeout_s, counters.grpc)
        self.config = config = _bound(self.config, host, self._server)

        self._peers = peers = Peers(settings.security)
        self._cleanup.push_async_callback(peers.close)
        self._lane_pools = LanePools(peers, settings.security, settings.limits.stall_s)
        self._cleanup.push_async_callback(self._lane_pools.close)
        incarnation = secrets.token_hex(8)
        sessions = Sessions(config, incarnation, peers, settings.allowed_peers, settings.limits.sessions)
        self._services = services = Protocols(self._names, runtime, self._disk, sessions, peers, counters)
        stop = partial(self._stop, Ending.STOPPED)
        worker = Worker(config, incarnation, runtime, lanes.offer, counters, stop, self._monitor.port)
        self._presence = Presence(runtime, counters, self.in_use)
        self._roll = RollCaller(sessions, peers, self._presence, settings.idle_exit_s, stop)
        peers.local = worker.handlers() | services.handlers()
        peers.local |= self._presence.handlers() | self._roll.handlers()
        backups = self._disk.directory.backups if self._disk else None
        peers.local |= Uploader(self._task, backups, settings.backups.store if settings.backups else None).handlers()
        master = Master(config, sessions, peers, settings).handlers()
        master |= MasterBackups(sessions, peers).handlers()
        forwarder = Forwarder(sessions, peers, self._lane_pools, worker, settings.limits.stall_s)
        master |= forwarder.handlers() | TensorOps(sessions, forwarder.execute, dict(master)).handlers()
        if settings.backups and sessions.own_peers_by_seniority()[0].is_self:
            self._schedule = Schedule(settings.backups, sessions, peers, master)
        sources = Sources(runtime, counters, self._disk, services.rounds, self._roll, self._schedule)
        self._monitor.watch(sources, sessions.own_peers(), peers, master["GetStatus"])
        self._tensorflow = gateway = TensorFlowGateway(settings, config, runtime, sessions.checked_address, master)
        self._cleanup.push_async_callback(gateway.close)
        self.in_use.append(gateway.has_clients)
        await gateway.recover()
        await self._server.start(
            {**peers.local, **master}, gateway.grpc_handlers(counters.grpc, self._server.admit_user)
        )
        self._cleanup.push_async_callback(self._server.stop, 1.0)
        services.resume()

    async def _keep_state(self, disk: TaskDisk) -> None:
        """Once that is no longer possible it goes on serving reads, and its probes ask for a restart."""
        await disk.run()
        self._health.fail()
        await self._server.announce_stop()

    async def _keep_house(self) -> None:
        await self._warming
        process.settle()
        while True:
            await asyncio.sleep(_HOUSEKEEPING_S)
            self._services.rounds.sweep()
            self._runtime.memory.trim()
            self._lane_pools.sweep()
            await self._peers.close_idle()
            await self._tensorflow.sweep()

    async def _watch_surroundings(self) -> None:
        """The credentials, and the parent process."""
        parent_pid = self._settings.parent_pid
        while not parent_pid or os.getppid() == parent_pid:
            await asyncio.sleep(_WATCH_S)
            self._settings.security.refresh()
        log.info("the parent process has ended")
        self._stop(Ending.STOPPED)


def _report_failure(chore: "asyncio.Task[None]") -> None:
    if not chore.cancelled() and (error := chore.exception()):
        log.error("a background job has failed", exc_info=error)


def _bound(config: TaskConfig, host: str, server: GrpcServer) -> TaskConfig:
    """Binds, and puts the port that was chosen wherever the configuration has port 0."""
    try:
        port = server.bind(str(Address(host, config.listen.port)))
    except RuntimeError:
        raise FailedPrecondition(
            f"cannot listen on {config.listen}; another process may have that port", "CANNOT_LISTEN"
        ) from None
    own = config.cluster.tasks[config.task]
    cluster = config.cluster.with_address(config.task, Address(own.host, own.port or port))
    return replace(config, listen=Address(config.listen.host, port), cluster=cluster)
