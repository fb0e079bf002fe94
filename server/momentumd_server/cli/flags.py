"""The flags that `serve` and `check` share, and what they become."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from momentumd_common.cluster import TASKS_MAX, errors_at
from momentumd_common.credentials import TLS
from momentumd_common.errors import InvalidArgument
from momentumd_common.names import PORT_MAX, Address
from momentumd_common.stores import open_store
from momentumd_server.cli.options import option
from momentumd_server.config import TaskConfig, load_task_config, parse_emulate, parse_size
from momentumd_server.config.accelerators import Emulation, Use
from momentumd_server.config.backups import BackupPlan
from momentumd_server.config.durability import Durability, Mode, default_parent
from momentumd_server.config.flag_values import parse_duration
from momentumd_server.config.limits import Limits
from momentumd_server.config.security import Security, SecurityFiles
from momentumd_server.config.settings import Settings
from momentumd_server.config.sources import DEFAULT_ADDRESS
from momentumd_server.logs import LogFormat
from momentumd_server.metrics.counters import LANES

_BARE_BYTES_LEAST = 10_000  # Nobody means a smaller number as bytes.


def _size(flag: str, help_text: str, panel: str = "Limits") -> Any:
    return option(flag, help_text, panel, metavar="SIZE")


def _count(flag: str, help_text: str) -> Any:
    return option(flag, help_text, "Limits", min=1)


def _seconds(flag: str, help_text: str, panel: str = "Limits") -> Any:
    return option(flag, help_text, panel, min=0.01, max=1e6, metavar="SECONDS")


def _port(flag: str, help_text: str) -> Any:
    return option(flag, help_text, "Network", min=0, max=65535, metavar="PORT")


@dataclass
class ServeFlags:
    server_def: Annotated[Path | None, option("--server-def", "A ServerDef: text, JSON or binary.", "Task")] = None
    cluster: Annotated[Path | None, option("--cluster", 'A ClusterDef, or {"ps": ["host:port"]}.', "Task")] = None
    slurm: Annotated[
        str | None, option("--slurm", "Deal this Slurm step's tasks to these jobs.", "Task", metavar="ps=N,worker=N")
    ] = None
    slurm_port: Annotated[
        int, option("--slurm-port", "The port of each node's first task.", "Task", min=1, max=65535, metavar="PORT")
    ] = DEFAULT_ADDRESS.port
    ps_tasks: Annotated[
        int | None,
        option(
            "--ps-tasks", "How many ps tasks there are, under Kubeflow's sparseCluster.", "Task", min=1, max=TASKS_MAX
        ),
    ] = None
    job: Annotated[str | None, option("--job", "This task's job.", "Task")] = None
    task: Annotated[int | None, option("--task", "This task's index.", "Task")] = None
    daemon_jobs: Annotated[
        str | None,
        option("--daemon-jobs", "The jobs that run momentumd; the rest are trainers.", "Task", metavar="JOBS"),
    ] = None
    parent_pid: Annotated[int | None, option("--parent-pid", "Stop when this parent process ends.", "Task")] = None
    exit_when_idle: Annotated[
        float | None, _seconds("--exit-when-idle", "Stop this long after the last client has gone.", "Task")
    ] = None
    rules: Annotated[
        list[str] | None,
        option("--rules", "A module or .py file whose functions are rules. Repeatable.", "Task", metavar="MODULE"),
    ] = None
    log_format: Annotated[LogFormat, option("--log-format", "Of the lines on standard error.", "Task")] = LogFormat.TEXT

    listen: Annotated[
        str | None, option("--listen", "Where to listen, if not on the task's address.", "Network", metavar="HOST:PORT")
    ] = None
    resolve_timeout: Annotated[
        float, _seconds("--resolve-timeout", "Wait this long for the task's own name to lead here.", "Network")
    ] = Settings.resolve_timeout_s
    lanes: Annotated[str, option("--lanes", "The lanes to offer: shm, tcp, both, or none.", "Network")] = "shm,tcp"
    lane_port: Annotated[int, _port("--lane-port", "The TCP lane's port; 0 picks a free one.")] = 0
    spin: Annotated[
        float,
        option(
            "--spin",
            "Poll this long for a lane's next message before sleeping.",
            "Network",
            min=0,
            max=0.1,
            metavar="SECONDS",
        ),
    ] = Settings.spin_s
    metrics_port: Annotated[int | None, _port("--metrics-port", "Serve metrics, probes and the status page here.")] = (
        None
    )
    allow_peer: Annotated[
        list[str] | None,
        option("--allow-peer", "Sessions' ClusterDefs may name this. Repeatable.", "Network", metavar="HOST[:PORT]"),
    ] = None

    tls_cert: Annotated[Path | None, option("--tls-cert", "This daemon's certificate.", "Security")] = None
    tls_key: Annotated[Path | None, option("--tls-key", "Its private key.", "Security")] = None
    tls_ca: Annotated[
        Path | None, option("--tls-ca", "The authority that signs tasks' and clients' certificates.", "Security")
    ] = None
    token_file: Annotated[
        Path | None, option("--token-file", "Tokens that may do anything, one a line.", "Security")
    ] = None
    read_token_file: Annotated[Path | None, option("--read-token-file", "Tokens that may only read.", "Security")] = (
        None
    )
    require_client_cert: Annotated[
        bool, option("--require-client-cert", "Ask for a certificate as well as a token.", "Security")
    ] = False
    no_tensorflow: Annotated[
        bool, option("--no-tensorflow", "Refuse stock TensorFlow, as a secured daemon does.", "Security")
    ] = False
    insecure: Annotated[
        bool, option("--insecure", "Without credentials, admit other users, and listen beyond loopback.", "Security")
    ] = False

    state_dir: Annotated[
        Path | None,
        option("--state-dir", "Keep the state here, not in $XDG_STATE_HOME/momentumd/JOB-INDEX-PORT.", "State"),
    ] = None
    durability: Annotated[
        Mode | None, option("--durability", "journal (the default) loses no acknowledged update.", "State")
    ] = None
    scratch: Annotated[
        bool, option("--scratch", "Have no default directory: keep state only if given --state-dir.", "State")
    ] = False
    sync_interval: Annotated[
        float,
        option(
            "--sync-interval",
            "Between syncs; 0 syncs before each acknowledgement.",
            "State",
            min=0,
            max=1e6,
            metavar="SECONDS",
        ),
    ] = 1.0
    snapshot_interval: Annotated[
        float | None, _seconds("--snapshot-interval", "Between snapshots: 300 with the journal, 30 without.", "State")
    ] = None

    backup_every: Annotated[
        str | None, option("--backup-every", "Take a backup this often, as in 10m.", "State", metavar="TIME")
    ] = None
    backup_keep: Annotated[int, option("--backup-keep", "How many of those to keep.", "State", min=1)] = 3
    backup_to: Annotated[
        str | None,
        option("--backup-to", "Keep them in this shared folder or object store.", "State", metavar="URL"),
    ] = None

    checkpoint_root: Annotated[
        Path | None, option("--checkpoint-root", "Where TensorFlow's save and restore ops may reach.", "State")
    ] = None

    accelerators: Annotated[
        Use | None,
        option("--accelerators", "Which real ones to take: by default auto, or none under `launch`.", "Devices"),
    ] = None
    emulate: Annotated[
        str, option("--emulate", "Devices to emulate on XLA's CPU platform.", "Devices", metavar="gpu=N,tpu=N")
    ] = ""
    emulate_memory: Annotated[
        str, _size("--emulate-memory", "Of each emulated device; a bare number is MiB.", "Devices")
    ] = "1024"

    memory_limit: Annotated[str | None, _size("--memory-limit", "Values and slots in host memory.")] = None
    max_in_flight: Annotated[str | None, _size("--max-in-flight", "Payloads and replies being worked on.")] = None
    max_request: Annotated[str | None, _size("--max-request", "One request's payload and reply.")] = None
    max_names: Annotated[int, _count("--max-names", "Variables, groups and tables.")] = Limits.names
    max_clients: Annotated[int, _count("--max-clients", "Clients whose updates are remembered.")] = Limits.clients
    max_connections: Annotated[int, _count("--max-connections", "gRPC connections, and lane connections.")] = (
        Limits.connections
    )
    max_calls: Annotated[int, _count("--max-calls", "gRPC calls at once.")] = Limits.calls
    max_sessions: Annotated[int, _count("--max-sessions", "Sessions' ClusterDefs remembered.")] = Limits.sessions
    stall_timeout: Annotated[float, _seconds("--stall-timeout", "Drop a transfer that stalls this long.")] = (
        Limits.stall_s
    )
    lease: Annotated[float, _seconds("--lease", "A silent creator keeps a name this long.")] = Limits.lease_s
    drain_timeout: Annotated[float, _seconds("--drain-timeout", "Time for requests after SIGTERM.")] = Limits.drain_s

    def settings(self) -> Settings:
        config = load_task_config(
            server_def=self.server_def,
            cluster=self.cluster,
            slurm=self.slurm,
            slurm_port=self.slurm_port,
            ps_tasks=self.ps_tasks,
            job=self.job,
            task=self.task,
            listen=self.listen,
            daemon_jobs=self.daemon_jobs,
            environ=os.environ,
        )
        tls = TLS(self.tls_ca, self.tls_cert, self.tls_key) if self.tls_ca or self.tls_cert or self.tls_key else None
        files = SecurityFiles(tls, self.token_file, self.read_token_file, self.require_client_cert)
        files.check(config.listen, self.insecure)
        unit = "MiB" if self.emulate_memory.strip().isdigit() else ""
        settings = Settings(
            config,
            self._limits(),
            Security(files, files.admits_only_owner(config.listen, self.insecure)),
            self._durability(config),
            Emulation(parse_emulate(self.emulate), _bytes("--emulate-memory", self.emulate_memory + unit) or 0),
            self._lanes(),
            self.lane_port,
            self.spin,
            self.metrics_port,
            frozenset(_allowed_peer(each) for listed in self.allow_peer or () for each in listed.split(",")),
            self.parent_pid,
            self.exit_when_idle,
            self._checkpoint_root(),
            self.resolve_timeout,
            serves_tensorflow=not (self.no_tensorflow or tls or self.token_file),
            accelerators=self.accelerators or Use.AUTO,
            backups=self._backups(config),
            rule_modules=tuple(self.rules or ()),
        )
        return settings if self.slurm is None else self._apart_from_other_ranks(settings)

    def _apart_from_other_ranks(self, settings: Settings) -> Settings:
        """Slurm gives every task the same flags, so each takes ports and a folder of its own from them."""
        config, durability = settings.config, settings.durability
        place = config.cluster.tasks[config.task].port - self.slurm_port

        def own(port: int, flag: str) -> int:
            if port + place > PORT_MAX:
                raise InvalidArgument(f"{flag}: {port} leaves no port for task {place} of this node", "BAD_FLAG")
            return port and port + place

        if self.listen:
            config = replace(config, listen=Address(config.listen.host, own(config.listen.port, "--listen")))
        if durability and not durability.is_default:
            durability = replace(durability, folder=durability.folder / f"{config.task.job}-{config.task.index}")
        return replace(
            settings,
            config=config,
            durability=durability,
            lane_port=own(self.lane_port, "--lane-port"),
            metrics_port=self.metrics_port and own(self.metrics_port, "--metrics-port"),
        )

    def _limits(self) -> Limits:
        limits = Limits.for_machine(
            _bytes("--memory-limit", self.memory_limit), _bytes("--max-in-flight", self.max_in_flight)
        )
        return replace(
            limits,
            request_bytes=_bytes("--max-request", self.max_request) or limits.request_bytes,
            names=self.max_names,
            clients=self.max_clients,
            connections=self.max_connections,
            calls=self.max_calls,
            sessions=self.max_sessions,
            stall_s=self.stall_timeout,
            lease_s=self.lease,
            drain_s=self.drain_timeout,
        )

    def _durability(self, config: TaskConfig) -> Durability | None:
        mode = self.durability or Mode.JOURNAL
        has_intervals = self.snapshot_interval or self.sync_interval != ServeFlags.sync_interval
        if mode is Mode.NONE:
            if self.state_dir or has_intervals:
                raise InvalidArgument("--durability none keeps nothing; drop --state-dir and the intervals", "BAD_FLAG")
            return None
        folder = self.state_dir.expanduser().absolute() if self.state_dir else self._default_folder(config)
        if folder is None:
            if self.durability or has_intervals:
                raise InvalidArgument(
                    "in a scratch cluster, --durability and its intervals need --state-dir", "BAD_FLAG"
                )
            return None
        snapshot_s = self.snapshot_interval or (300.0 if mode is Mode.JOURNAL else 30.0)
        return Durability(folder, mode, self.sync_interval, snapshot_s, is_default=self.state_dir is None)

    def _default_folder(self, config: TaskConfig) -> Path | None:
        """None where the port says nothing of whose state it is."""
        if self.scratch or not config.listen.port:
            return None
        parent, port = default_parent(), config.listen.port
        if self.slurm is not None:  # Every job has the same ports. One that is requeued keeps its numbers.
            job, step = os.environ.get("SLURM_JOB_ID", ""), os.environ.get("SLURM_STEP_ID", "")
            if not (job.isdecimal() and step.isdecimal()):
                return None
            parent, port = parent / f"slurm-{job}.{step}", config.cluster.tasks[config.task].port
        return parent / f"{config.task.job}-{config.task.index}-{port}"

    def _backups(self, config: TaskConfig) -> BackupPlan | None:
        if self.backup_every is None:
            if self.backup_to or self.backup_keep != ServeFlags.backup_keep:
                raise InvalidArgument("--backup-to and --backup-keep need --backup-every", "BAD_FLAG")
            return None
        with errors_at("--backup-every"):
            every_s = parse_duration(self.backup_every)
        if self._durability(config) is None:
            raise InvalidArgument("--backup-every needs a state directory; give --state-dir", "BAD_FLAG")
        with errors_at("--backup-to"):
            store = open_store(os.path.expanduser(self.backup_to)) if self.backup_to else None
        return BackupPlan(every_s, self.backup_keep, store)

    def _checkpoint_root(self) -> Path | None:
        root = self.checkpoint_root.expanduser().absolute() if self.checkpoint_root else None
        if root and root.exists() and not root.is_dir():
            raise InvalidArgument(f"--checkpoint-root: {root} is not a directory", "BAD_FLAG")
        return root

    def _lanes(self) -> frozenset[str]:
        names = frozenset(name.strip().lower() for name in self.lanes.split(",")) - {"", "none"}
        if names == {"both"}:
            return frozenset(LANES)
        if unknown := names.difference(LANES):
            raise InvalidArgument(f"--lanes: there is no lane {min(unknown)!r}; use shm, tcp, both or none", "BAD_FLAG")
        return names


def _bytes(flag: str, text: str | None) -> int | None:
    if text is None:
        return None
    with errors_at(flag):
        size = parse_size(text)
        if not 0 < size < 2**60:
            raise InvalidArgument(f"{text} is out of range", "BAD_SIZE")
        if size < _BARE_BYTES_LEAST and text.strip().isdigit():
            raise InvalidArgument(f"{size} would be bytes; add a unit, as in {size}GiB or {size}MiB", "BAD_SIZE")
    return size


def _allowed_peer(text: str) -> str:
    text = text.strip()
    with errors_at("--allow-peer"):
        if ":" in text.rpartition("]")[2]:
            return str(Address.parse(text))
        return Address.parse(f"{text}:1").host
