"""A round of federated averaging with momentum, over four trainers: momentumd, Flower and a Gloo all-reduce."""

import argparse
import importlib.util
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import sandbox
from benchmarks.daemon import Daemon
from benchmarks.federated_trainers import GlooTrainer, MomentumdTrainer
from benchmarks.federated_work import TRAINER_WEIGHTS, Outcome, Work, checked_median_ms
from benchmarks.processes import CALL_TIMEOUT_S, Child, Remote, as_built
from benchmarks.resnet import resnet50_shapes

FLOWER_PYTHON = Path(__file__).parent.parent / ".venv-flower/bin/python"
TIMED_ROUNDS, QUICK_TIMED_ROUNDS = 3, 1


def run_momentumd(work: Work, transport: str) -> list[Outcome]:
    with Daemon() as daemon:
        return _run_trainers(MomentumdTrainer, work, daemon.address, transport)


def run_gloo(work: Work) -> list[Outcome]:
    with tempfile.TemporaryDirectory() as folder:
        return _run_trainers(GlooTrainer, work, f"file://{folder}/store")


def run_flower(work: Work) -> list[Outcome]:
    with tempfile.TemporaryDirectory() as folder:
        work_file, outcome_file = Path(folder, "work"), Path(folder, "outcome")
        work_file.write_bytes(pickle.dumps(work))
        command = [str(FLOWER_PYTHON), "-m", "benchmarks.federated_flower", str(work_file), str(outcome_file)]
        with Child(command) as flower:
            try:
                if flower.process.wait(CALL_TIMEOUT_S):
                    raise flower.failure("Flower failed")
            except subprocess.TimeoutExpired:
                raise flower.failure(f"Flower did not finish in {CALL_TIMEOUT_S} s") from None
        return [pickle.loads(outcome_file.read_bytes())]


def _run_trainers(build: Callable[..., object], work: Work, *arguments: object) -> list[Outcome]:
    with ExitStack() as stack:
        trainers = [stack.enter_context(Remote(build, work, each, *arguments)) for each in range(len(TRAINER_WEIGHTS))]
        for trainer in list(as_built(trainers)):
            trainer.submit("run")
        return [trainer.result() for trainer in trainers]


SYSTEMS: dict[str, Callable[[Work], list[Outcome]]] = {
    "momentumd": partial(run_momentumd, transport="shm"),
    "momentumd-tcp": partial(run_momentumd, transport="tcp"),
    "flower": run_flower,
    "gloo": run_gloo,
}


def why_skipped(system: str) -> str | None:
    if system in ("flower", "gloo") and not sandbox.is_inside():
        return sandbox.PEERS_NEED_IT
    if system == "flower" and not FLOWER_PYTHON.exists():
        return "`make .venv-flower/installed` installs it."
    if system == "gloo" and not importlib.util.find_spec("torch"):
        return "PyTorch is not installed."
    return None


def measure(quick: bool) -> dict[str, float]:
    """Each system's median round in milliseconds, once its result has been checked. One that cannot run is left out."""
    work = Work(resnet50_shapes(), rounds=1 + (QUICK_TIMED_ROUNDS if quick else TIMED_ROUNDS))
    expected = work.expected_sample()
    medians_ms = {}
    for system, run in SYSTEMS.items():
        if reason := why_skipped(system):
            print(f"{system} is skipped. {reason}", file=sys.stderr)
        else:
            medians_ms[system] = checked_median_ms(system, run(work), expected)
    return medians_ms


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.federated", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="time one round: enough to show that all works")
    options = parser.parse_args()
    sandbox.enter("benchmarks.federated")
    for system, median_ms in measure(options.quick).items():
        print(f"{system:15}{median_ms:8.0f} ms a round")


if __name__ == "__main__":
    main()
