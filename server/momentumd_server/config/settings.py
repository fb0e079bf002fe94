"""Everything that a daemon is started with."""

from dataclasses import dataclass, field
from pathlib import Path

from momentumd_server.config import TaskConfig
from momentumd_server.config.accelerators import Emulation, Use
from momentumd_server.config.backups import BackupPlan
from momentumd_server.config.durability import Durability, Mode
from momentumd_server.config.limits import Limits
from momentumd_server.config.security import Security


@dataclass(frozen=True)
class Settings:
    config: TaskConfig
    limits: Limits
    security: Security
    durability: Durability | None
    emulation: Emulation = field(default_factory=Emulation)
    lanes: frozenset[str] = frozenset({"shm", "tcp"})
    lane_port: int = 0
    spin_s: float = 0.002
    metrics_port: int | None = None
    allowed_peers: frozenset[str] = frozenset()  # Hosts, and host:port pairs.
    parent_pid: int | None = None
    idle_exit_s: float | None = None
    checkpoint_root: Path | None = None
    resolve_timeout_s: float = 60.0
    serves_tensorflow: bool = False
    accelerators: Use = Use.AUTO
    backups: BackupPlan | None = None
    rule_modules: tuple[str, ...] = ()  # Names, or paths of .py files.

    def describe_state(self) -> str:
        durability = self.durability
        if not durability:
            return "state: scratch; nothing is kept when this task stops. To keep it, give --state-dir"
        how = "a journal" if durability.mode is Mode.JOURNAL else f"a snapshot every {durability.snapshot_s:g} s"
        note = ". TensorFlow's variables are kept only with --state-dir" if durability.is_default else ""
        return f"state: kept in {durability.folder}, with {how}{note}"
