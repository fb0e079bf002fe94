"""What the examples share: flags, progress, a loss plot and a report."""

import argparse
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import momentumd as md
from examples.files import BadFile

Curve = dict[float, float]

console = Console(highlight=False, markup=False, soft_wrap=True)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parser_for(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m examples.{name}", description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("build", name), help="the folder for the results")
    parser.add_argument("--daemons", type=count, default=2, help="parameter servers to start")
    return parser


def progress_bars() -> Progress:
    return Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)


def write_results(out: Path, title: str, axes: tuple[str, str], curves: Mapping[str, Curve], **figures: Any) -> None:
    """Writes `loss.png`, and `report.json` with the same curves and the `figures`."""
    # Imported here, since trainer processes draw nothing.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    plot = figure.add_subplot(title=title, xlabel=axes[0], ylabel=axes[1])
    for label, curve in curves.items():
        plot.plot(list(curve), list(curve.values()), marker=".", label=label)
    plot.xaxis.set_major_locator(MaxNLocator(integer=True))
    plot.grid(alpha=0.3)
    plot.legend()
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "loss.png", dpi=120)
    (out / "report.json").write_text(json.dumps(figures | {"curves": curves}, indent=2) + "\n")
    console.print(f"The plot and the report are in {out}")


def run(main: Callable[[], None]) -> None:
    """Runs an example, and ends with one line for an error that its user can mend."""
    sys.stdout.reconfigure(errors="replace")  # The terminal may lack a letter from the user's file.
    try:
        main()
    except (BadFile, md.Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
