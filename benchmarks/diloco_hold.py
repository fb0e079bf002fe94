"""How long a round of DiLoCo holds two trainers up, on loopback: momentumd beside torchft."""

import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import sandbox
from benchmarks.diloco_site import Site
from benchmarks.diloco_torchft import TorchftTrainer
from benchmarks.diloco_trainer import DiLoCoTrainer
from benchmarks.diloco_work import Hold, Replay, call_all, model_shapes
from benchmarks.forks import Forked
from benchmarks.processes import Remote, reserve_port
from benchmarks.resnet import Shapes

TORCHFT_PYTHON = Path(__file__).parent.parent / ".venv-torchft/bin/python"
TRAINERS = 2
WARM_UP_ROUNDS, TIMED_ROUNDS, QUICK_TIMED_ROUNDS = 2, 7, 1


def start_momentumd(stack: ExitStack, shapes: Shapes, *, transport: str, deployed: bool) -> list[Forked]:
    route = Site(stack, secure=deployed, journal=deployed).direct(transport)
    options = {"inner_steps": 1}
    return [stack.enter_context(Forked(DiLoCoTrainer, shapes, each, route, options)) for each in range(TRAINERS)]


def start_torchft(stack: ExitStack, shapes: Shapes, *, in_one_bucket: bool) -> list[Remote]:
    port = reserve_port(stack)
    return [
        stack.enter_context(
            Remote(TorchftTrainer, shapes, each, TRAINERS, port, in_one_bucket, python=str(TORCHFT_PYTHON))
        )
        for each in range(TRAINERS)
    ]


Start = Callable[[ExitStack, Shapes], Sequence[Forked | Remote]]
OURS: dict[str, Start] = {
    "momentumd, TCP lane": partial(start_momentumd, transport="tcp", deployed=False),
    "momentumd, as deployed: TLS lane, journal": partial(start_momentumd, transport="tcp", deployed=True),
}
TORCHFT: dict[str, Start] = {
    "torchft, an all-reduce for each tensor": partial(start_torchft, in_one_bucket=False),
    "torchft, one bucket": partial(start_torchft, in_one_bucket=True),
}


def why_torchft_is_skipped() -> str | None:
    if not sandbox.is_inside():
        return sandbox.PEERS_NEED_IT
    if not TORCHFT_PYTHON.exists():
        return "`make .venv-torchft/installed` installs it."
    return None


def held_s(holds: Sequence[Hold]) -> float:
    """From when the last trainer has finished its inner step until the last can go on."""
    return max(each.until_s for each in holds) - max(each.from_s for each in holds)


def measure(*, quick: bool) -> dict[str, float]:
    """Each system's median in milliseconds, once its result has been checked."""
    systems = OURS | TORCHFT
    if reason := why_torchft_is_skipped():
        print(f"torchft is skipped. {reason}", file=sys.stderr)
        systems = OURS
    shapes = model_shapes(quick)
    rounds = WARM_UP_ROUNDS + (QUICK_TIMED_ROUNDS if quick else TIMED_ROUNDS)
    replay = Replay(shapes, TRAINERS, rounds)
    medians_ms = {}
    for system, start in systems.items():
        with ExitStack() as stack:
            trainers = start(stack, shapes)
            times_s = [held_s(call_all(trainers, "round")) for _ in range(rounds)]
            replay.require_equal(system, call_all(trainers, "sample"))
        medians_ms[system] = 1e3 * statistics.median(times_s[WARM_UP_ROUNDS:])
    return medians_ms
