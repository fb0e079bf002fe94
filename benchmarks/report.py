"""Where results go: a JSON file, the terminal and the docs."""

import contextlib
import json
import os
import platform
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import rich.box
import rich.console
import rich.table

from benchmarks.tables import diloco_tables, main_tables, tabulate
from benchmarks.targets import Results

RESULTS_DIRECTORY = Path(__file__).parent / "results"
PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
PACKAGES = ("momentumd", "grpcio", "numba", "numpy", "torch", "ray", "tensorflow", "torchrec")


def describe_machine() -> dict[str, Any]:
    versions = {"Python": platform.python_version(), "Linux": platform.release()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "versions": versions,
        "congestion_control": Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip(),
    }


def save(results: Results) -> Path:
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    path = RESULTS_DIRECTORY / time.strftime("%Y%m%d-%H%M%S.json")
    path.write_text(json.dumps(results))
    return path


def show(results: Results) -> None:
    console = rich.console.Console()
    if not console.is_terminal:
        console.width = 120  # In a log, a row stays on one line.
    for table in tabulate(results):
        shown = rich.table.Table(title=table.title, title_justify="left", box=rich.box.SIMPLE_HEAD)
        for index, heading in enumerate(table.header):
            shown.add_column(heading, justify="right" if index else "left")
        for row in table.rows:
            shown.add_row(*row, style="bold red" if "MISSED" in row else None)
        console.print(shown)


def write_docs(results: Results, page: Path = PAGE) -> None:
    """DiLoCo's results have a block of their own. A block stays as it is if the run has nothing for it."""
    for block, tables in (("results", main_tables(results)), ("diloco results", diloco_tables(results))):
        if not tables:
            continue
        pictures = _draw_steps(results, page) if block == "results" else []
        published = [table.markdown() for table in tables if table.is_published]
        replace_block(page, block, [_describe_run(results), *pictures, *published])


def replace_block(page: Path, block: str, paragraphs: list[str]) -> None:
    opening, closing = f"<!-- {block} -->", f"<!-- /{block} -->"
    before, _, rest = page.read_text().partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"{page} needs {opening} and then {closing}")
    page.write_text(before + "\n\n".join([opening, *paragraphs, closing]) + after)


def _describe_run(results: Results) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{package} {version}" for package, version in machine["versions"].items())
    text = f"`{results['command']}` on {machine['cores']} cores of {machine['cpu']}, with {versions}."
    if control := machine.get("congestion_control"):
        text += f" TCP's congestion control is `{control}`."
    return text


def _draw_steps(results: Results, page: Path) -> list[str]:
    """Returns the Markdown that shows the picture, if the run has steps to draw."""
    steps = {workload: systems for workload, systems in results.get("steps", {}).items() if systems}
    if not steps:
        return []
    from benchmarks import plot  # Only this needs Matplotlib.

    picture = page.with_suffix(".png")
    plot.draw(steps, picture)
    return [f"![The time of a step for each system and workload]({picture.name})"]
