"""What the tables of a report are made of."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from momentumd_server.logs import printable

ROWS_SHOWN = 200


class Tone(enum.StrEnum):
    PLAIN = "plain"
    GOOD = "good"
    WARNING = "warning"
    BAD = "bad"


@dataclass(frozen=True)
class Cell:
    text: str  # Printable, but not escaped for any markup.
    tone: Tone = Tone.PLAIN
    fraction: float | None = None  # From 0 to 1, for a bar before the text.
    series: tuple[float, ...] = ()  # Likewise, for a small plot.


Row: TypeAlias = Sequence[Cell]


@dataclass(frozen=True)
class Section:
    title: str
    headings: Sequence[str]
    rows: Sequence[Row]
    note: str = ""


def cell(text: object, tone: Tone = Tone.PLAIN, fraction: float | None = None) -> Cell:
    return Cell(printable(str(text)), tone, None if fraction is None else min(fraction, 1.0))


def left_out(count: int, if_none: str) -> str:
    if count > ROWS_SHOWN:
        return f"And {count - ROWS_SHOWN:,} more, which `momentumd status --json` lists."
    return "" if count else if_none
