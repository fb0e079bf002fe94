"""How a task keeps its state."""

import enum
from dataclasses import dataclass
from pathlib import Path


class Mode(enum.StrEnum):
    JOURNAL = "journal"
    SNAPSHOT = "snapshot"  # Only creations, deletions and names are journaled.


@dataclass(frozen=True)
class Durability:
    folder: Path
    mode: Mode
    sync_s: float  # Zero syncs before each acknowledgement.
    snapshot_s: float
