"""Draws `momentumd status` in a terminal."""

import dataclasses
import io
import json
import os
import sys
import time
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from momentumd_common.errors import DeadlineExceeded, Unavailable
from momentumd_protos.v1.master_pb2 import ClusterRequest
from momentumd_server.cli.output import print_json
from momentumd_server.cli.remote import Remote
from momentumd_server.logs import printable
from momentumd_server.status.cells import Cell, Tone
from momentumd_server.status.report import Report, Reporter
from momentumd_server.status.sections import headline, sections

_BAR_CHARS = 10
_PLOT_CHARS, _HEIGHTS = 32, "▁▂▃▄▅▆▇█"
_LOOK_S = 5.0  # A watcher wants to hear soon that the master has gone.
_STYLES = {Tone.PLAIN: "", Tone.GOOD: "green", Tone.WARNING: "yellow", Tone.BAD: "bold red"}


def show(remote: Remote, as_json: bool) -> None:
    report = Reporter().report(remote.call("GetStatus", ClusterRequest()), time.monotonic())
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        _console().print(_drawn(report))
        # Last, where a long report cannot scroll them away.
        for task in report.tasks:
            for name, state in task.rounds.items():
                if state.arrived or state.trouble:
                    print(printable(f"{name}: {state}"))


def watch(remote: Remote, interval_s: float, as_json: bool) -> None:
    """Redraws a terminal. Anything else gets one report after another, as JSON on a line each if asked."""
    console, looks = _console(), _looks(remote, interval_s)
    try:
        if as_json:
            for look in looks:
                print(json.dumps({"error": look} if isinstance(look, str) else dataclasses.asdict(look)), flush=True)
        elif console.is_terminal:
            with Live(console=console, screen=True, auto_refresh=False) as screen:
                for look in looks:
                    screen.update(_drawn(look), refresh=True)
        else:
            for look in looks:
                console.print(_drawn(look), "")
    except KeyboardInterrupt:
        pass
    except BrokenPipeError:  # As after `| head`. Python would try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _looks(remote: Remote, interval_s: float) -> Iterator[Report | str]:
    """Each is a report, or why there is none. A master that restarts does not end the watch."""
    reporter = Reporter()
    client, timeout_s = remote.client, min(remote.timeout_s, _LOOK_S)
    while True:
        try:
            asked_s = time.monotonic()
            yield reporter.report(client.call("GetStatus", ClusterRequest(), timeout_s=timeout_s), asked_s)
        except (Unavailable, DeadlineExceeded) as error:
            yield str(error)
        time.sleep(interval_s)


def _console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Bars and names may not be in the terminal's encoding.
        sys.stdout.reconfigure(errors="replace")
    return Console(width=None if sys.stdout.isatty() else 10_000)


def _drawn(look: Report | str) -> RenderableType:
    """Of Text throughout, so that a name is never read as markup."""
    clock = Text(time.strftime("  at %H:%M:%S"), "dim")
    if isinstance(look, str):
        return _text(Cell(printable(look), Tone.BAD)) + clock
    parts: list[RenderableType] = [_text(headline(look)) + clock]
    for section in sections(look):
        if not section.rows:
            continue
        table = Table(*(Column(heading, overflow="fold") for heading in section.headings), box=None, pad_edge=False)
        for row in section.rows:
            table.add_row(*map(_text, row))
        parts += [Text(f"\n{section.title}", "bold underline"), table, *([Text(section.note)] if section.note else [])]
    return Group(*parts)


def _text(cell: Cell) -> Text:
    bar = ""
    if cell.fraction is not None:
        filled = round(cell.fraction * _BAR_CHARS)
        bar = f"{'█' * filled}{'░' * (_BAR_CHARS - filled)} "
    elif series := cell.series:
        width = -(-len(series) // _PLOT_CHARS)
        peaks = (max(series[at : at + width]) for at in range(0, len(series), width))
        bar = "".join(_HEIGHTS[round(peak * (len(_HEIGHTS) - 1))] for peak in peaks) + " "
    return Text.assemble((bar + cell.text, _STYLES[cell.tone]))
