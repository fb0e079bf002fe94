"""What compression and streaming cost in held-out loss, against the bytes on a trainer's sockets."""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import momentumd as md
from benchmarks import forks
from benchmarks.diloco_language import LanguageTrainer, Text, Transformer
from benchmarks.diloco_site import Link, Site
from benchmarks.diloco_trainer import GROUP
from benchmarks.report import replace_block
from benchmarks.tables import Table

PAGE = Path(__file__).parent.parent / "docs" / "thin-links.md"
TRAINERS, INNER_STEPS, POINTS = 2, 12, 10


class Mode(NamedTuple):
    options: dict[str, Any]
    allowed: float | None = None  # How far above the first mode's loss it may end.


MODES = {
    "float32": Mode({}),
    "int8": Mode({"compression": "int8"}, 0.01),
    "int4": Mode({"compression": "int4"}, 0.01),
    "int4, 4 fragments, 2 steps of overlap": Mode({"compression": "int4", "fragments": 4, "overlap_steps": 2}, 0.01),
    "sparse": Mode({"compression": "sparse"}, 0.03),
    "float32, with no outer momentum": Mode({"rule": md.Momentum(lr=1, momentum=0)}),
}
Curves = dict[str, list[list[tuple[float, float]]]]  # By mode and seed: a trainer's bytes so far, and the loss.


def run_once(options: dict[str, Any], seed: int, rounds: int, text: Text) -> list[tuple[float, float]]:
    steps, judge, curve = rounds * INNER_STEPS, Transformer(text.letters), []
    options = options | {"inner_steps": INNER_STEPS, "rounds": md.Rounds(TRAINERS)}
    with ExitStack() as stack:
        site = Site(stack, secure=True, journal=False, links=[Link()] * TRAINERS)
        trainers = []
        for index in range(TRAINERS):
            arguments = (site.relayed(index), index, TRAINERS, seed, steps, options)
            trainers.append(stack.enter_context(forks.Forked(LanguageTrainer, *arguments)))
        for trainer in trainers:
            trainer.wait_until_built()
        group = stack.enter_context(site.direct("tcp").connect("judge")).parameters(GROUP)
        for point in range(POINTS):
            _call_all(trainers, "train", steps * (point + 1) // POINTS - steps * point // POINTS)
            if point == POINTS - 1:
                _call_all(trainers, "finish")
            judge.load_state_dict({name: torch.from_numpy(each) for name, each in group.pull().items()})
            with torch.no_grad():
                curve.append((sum(site.carried_bytes()) / TRAINERS, judge(text.held_out).item()))
    return curve


def _call_all(trainers: list[forks.Forked], method: str, *arguments: object) -> None:
    for trainer in trainers:
        trainer.submit(method, *arguments)
    for trainer in trainers:
        trainer.result()


def table_of(curves: Curves) -> Table:
    baseline_bytes, baseline = np.mean(curves["float32"], axis=0)[-1]
    rows = []
    for name, runs in curves.items():
        (size_bytes, loss), allowed = np.mean(runs, axis=0)[-1], MODES[name].allowed
        verdict = (
            "" if allowed is None else f"+{allowed:.0%}: {'met' if loss <= baseline * (1 + allowed) else 'MISSED'}"
        )
        by_seed = ", ".join(f"{run[-1][1]:.3f}" for run in runs)
        sizes = f"{size_bytes / 1e6:.1f}", f"{baseline_bytes / size_bytes:.1f}×"
        rows.append([name, *sizes, by_seed, f"{loss:.3f}", f"{loss / baseline - 1:+.1%}", verdict])
    return Table(
        "At the end of the run",
        ["mode", "MB", "fewer bytes", "loss by seed", "mean", "against float32", "target"],
        rows,
    )


def draw(curves: Curves, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    plot = figure.add_subplot(xscale="log", xlabel="MB through one trainer's sockets", ylabel="held-out loss")
    for name, runs in curves.items():
        sizes, losses = np.moveaxis(np.array(runs), 2, 0)
        (line,) = plot.plot(sizes.mean(axis=0) / 1e6, losses.mean(axis=0), marker=".", label=name)
        plot.fill_between(
            sizes.mean(axis=0) / 1e6, losses.min(axis=0), losses.max(axis=0), color=line.get_color(), alpha=0.2
        )
    plot.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.diloco_loss", description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=300, help="passes over the model")
    parser.add_argument("--write-docs", action="store_true", help=f"put the results in docs/{PAGE.name}")
    options, text = parser.parse_args(), Text.load()
    curves: Curves = {name: [] for name in MODES}
    for seed in range(options.seeds):
        for name, mode in MODES.items():
            curves[name].append(run_once(mode.options, seed, options.rounds, text))
            print(json.dumps({"mode": name, "seed": seed, "curve": curves[name][-1]}), flush=True)
    forks.stop_server()
    print(table := table_of(curves).markdown())
    if options.write_docs:
        draw(curves, picture := PAGE.with_suffix(".png"))
        replace_block(PAGE, "loss results", [f"![Held-out loss against bytes, for each mode]({picture.name})", table])


if __name__ == "__main__":
    main()
