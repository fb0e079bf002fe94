"""A trainer process that uses `momentumd.torch.DiLoCo`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import momentumd as md
import momentumd.torch as mdt
from benchmarks.diloco_work import Trainer
from benchmarks.resnet import Shapes
from benchmarks.systems.momentumd_daemon import require_transport

GROUP = "model"


@dataclass(frozen=True)
class Route:
    """How a client reaches the daemon."""

    target: str
    transport: str
    keys: Path | None = None  # The folder of credentials, if the daemon has TLS.

    def connect(self, trainer_id: str) -> md.Client:
        secure = {"tls": md.TLS(ca=self.keys / "ca.pem"), "token": self.keys / "token"} if self.keys else {}
        return md.connect(self.target, transport=self.transport, trainer_id=trainer_id, **secure)


def trainer_name(index: int) -> str:
    return f"trainer-{index}"


class DiLoCoTrainer(Trainer):
    """`options` go to `DiLoCo`. Once built, the trainer is attached and holds the group's values."""

    def __init__(
        self, shapes: Shapes, index: int, route: Route, options: dict[str, Any], stripes: int = 1, step_s: float = 0
    ):
        super().__init__(shapes, index, stripes, step_s)
        self._client = route.connect(trainer_name(index))
        self.optimizer = mdt.DiLoCo(self._client, GROUP, self.model, self.inner, **options)
        require_transport(self._client, route.transport)

    def train(self, log: Path) -> NoReturn:
        """Steps until it is killed. Each step first adds a line to `log`: its start, and the group's version."""
        with log.open("a", buffering=1) as lines:
            self.inner.on_start = lambda started_s: lines.write(f"{started_s} {self.optimizer.group.version}\n")
            while True:
                self.optimizer.step()

    def finish(self) -> None:
        self.optimizer.finish()
