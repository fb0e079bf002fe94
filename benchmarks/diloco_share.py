"""The share of wall time that DiLoCo's trainers spend in inner steps, each behind a slow link of its own.

A pass is one exchange of every fragment. The window that is measured is a whole number of passes, as the first
trainer sees them, so that it holds as much waiting as any other would.
"""

import math
import random
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.diloco_site import Link, Site, probe
from benchmarks.diloco_trainer import GROUP, DiLoCoTrainer, trainer_name
from benchmarks.diloco_work import call_all, count_of, initial, model_shapes
from benchmarks.forks import Forked
from benchmarks.processes import CALL_TIMEOUT_S, ChildFailed
from benchmarks.resnet import Shapes
from benchmarks.workloads import WrongResult

LINK = Link(round_trip_s=0.05, bytes_per_s=100e6 / 8)
OVERLAP = 0.8  # Of the time between two fragments.
STRIPES = 10  # A step moves a tenth of every tensor, so that eight trainers leave the cores to the exchange.
SLOW, KILLED = 1, 2  # Which trainers, in an uneven case.
SLOWDOWN = 2
PASSES_PER_KILL = 3
POLL_S = 0.1


@dataclass(frozen=True)
class Case:
    label: str
    trainers: int
    passes: int
    warm_up_passes: int = 0
    compression: str | None = None
    fragments: int = 1  # With more than one, they overlap the inner steps.
    is_uneven: bool = False  # Slots end by the clock, one trainer is slow, and one is killed.
    pass_s: float = 20  # Of inner steps.
    step_s: float = 0.2

    def step_s_of(self, trainer: int) -> float:
        return self.step_s * (SLOWDOWN if self.is_uneven and trainer == SLOW else 1)

    def options_of(self, trainer: int) -> dict[str, Any]:
        """For its `DiLoCo`."""
        steps = round(self.pass_s / self.step_s_of(trainer))
        options: dict[str, Any] = {"inner_seconds": self.pass_s} if self.is_uneven else {"inner_steps": steps}
        if self.compression:
            options["compression"] = self.compression
        if self.fragments > 1:
            options |= {"fragments": self.fragments, "overlap_steps": round(OVERLAP * steps / self.fragments)}
        return options

    def shortened(self) -> "Case":
        return replace(self, passes=min(self.passes, PASSES_PER_KILL), pass_s=2, step_s=0.1)


_STREAMED = Case("2 trainers, int4, 4 fragments", 2, passes=2, warm_up_passes=1, compression="int4", fragments=4)
CASES = {
    "plain": Case("2 trainers, float32", 2, passes=1),
    "streamed": _STREAMED,
    "uneven": replace(
        _STREAMED, label="8 trainers, int4, 4 fragments, one slow and one killed", trainers=8, passes=6, is_uneven=True
    ),
}


class Span(NamedTuple):
    from_s: float
    until_s: float

    @property
    def seconds(self) -> float:
        return self.until_s - self.from_s

    def overlap_s(self, other: "Span") -> float:
        return max(min(self.until_s, other.until_s) - max(self.from_s, other.from_s), 0)


class Step(NamedTuple):
    started_s: float
    version: int


def computing_s(starts_s: Sequence[float], step_s: float, kills_s: Sequence[float], window: Span) -> float:
    """A step counts for `step_s` however long it took, so a busy machine cannot raise the share. A kill cuts it."""
    total_s = 0.0
    for start_s in starts_s:
        end_s = min([start_s + step_s, *(kill_s for kill_s in kills_s if kill_s >= start_s)])
        total_s += window.overlap_s(Span(start_s, end_s))
    return total_s


def away_s(starts_s: Sequence[float], kills_s: Sequence[float], window: Span) -> float:
    """From each kill until the trainer's next step, or until the next kill if that comes first."""
    total_s = 0.0
    for kill_s in kills_s:
        back_s = min((each for each in (*starts_s, *kills_s) if each > kill_s), default=math.inf)
        total_s += window.overlap_s(Span(kill_s, back_s))
    return total_s


class Run:
    """One case's daemon, links and trainers. They last until `stack` closes."""

    def __init__(self, stack: ExitStack, case: Case, shapes: Shapes):
        self._stack, self._case, self._shapes = stack, case, shapes
        self._logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._site = Site(stack, secure=True, journal=True, links=[LINK] * case.trainers)
        self._kills_s: list[float] = []
        # The group is created past the links, which only saves the time of that upload.
        with Forked(DiLoCoTrainer, shapes, case.trainers, self._site.direct("tcp"), case.options_of(0)) as founder:
            call_all([founder], "finish")
        self._trainers = [self._start(index) for index in range(case.trainers)]

    def measure(self) -> dict[str, Any]:
        case = self._case
        for trainer in self._trainers:
            trainer.wait_until_built()
        self._site.require_carried(4 * count_of(self._shapes))
        for index, trainer in enumerate(self._trainers):
            trainer.submit("train", self._log(index))
        window = self._follow_passes()
        found = self._shares(window) | self._ask_daemon()
        return {"label": case.label, "pass_s": window.seconds / case.passes} | found

    def _start(self, index: int) -> Forked:
        case, route = self._case, self._site.relayed(index)
        self._log(index).touch()
        arguments = (self._shapes, index, route, case.options_of(index), STRIPES, case.step_s_of(index))
        return self._stack.enter_context(Forked(DiLoCoTrainer, *arguments))

    def _follow_passes(self) -> Span:
        case = self._case
        chance = random.Random(0)
        from_s = until_s = self._wait_for_passes(case.warm_up_passes)
        for index in range(case.passes):
            if case.is_uneven and index % PASSES_PER_KILL == 0:
                time.sleep(chance.uniform(0, case.pass_s))
                self._kill_and_restart()
            until_s = self._wait_for_passes(case.warm_up_passes + index + 1)
        return Span(from_s, until_s)

    def _kill_and_restart(self) -> None:
        self._trainers[KILLED].raise_if_failed()
        self._trainers[KILLED].kill()
        self._kills_s.append(time.monotonic())
        self._trainers[KILLED] = self._start(KILLED)
        self._trainers[KILLED].submit("train", self._log(KILLED))

    def _wait_for_passes(self, passes: int) -> float:
        """Returns when the first trainer began its first step after that many."""
        version = passes * self._case.fragments
        deadline_s = time.monotonic() + CALL_TIMEOUT_S
        while time.monotonic() < deadline_s:
            for trainer in self._trainers:
                trainer.raise_if_failed()
            for step in self._steps(0):
                if step.version >= version:
                    return step.started_s
            time.sleep(POLL_S)
        raise ChildFailed(f"{self._case.label}: the group did not reach version {version} in {CALL_TIMEOUT_S} s")

    def _shares(self, window: Span) -> dict[str, float]:
        case = self._case
        starts_s = [[step.started_s for step in self._steps(index)] for index in range(case.trainers)]
        busy_s = [
            computing_s(starts, case.step_s_of(index), self._kills_s if index == KILLED else (), window)
            for index, starts in enumerate(starts_s)
        ]
        whole_s = case.trainers * window.seconds
        shares = {"computing": sum(busy_s) / whole_s}
        if case.is_uneven:
            shares["while_present"] = sum(busy_s) / (whole_s - away_s(starts_s[KILLED], self._kills_s, window))
            shares["slow_computing"] = busy_s[SLOW] / window.seconds
        return shares

    def _ask_daemon(self) -> dict[str, float]:
        """Checks that the rounds have moved the weights, and returns what they made of the slow trainer."""
        with self._site.direct("tcp").connect("observer") as client:
            group = client.parameters(GROUP)
            found = {}
            if self._case.is_uneven:
                (slow,) = (each for each in group.round().trainers if each.name == trainer_name(SLOW))
                found = {"slow_counted": slow.counted, "slow_weight": slow.share}
            values = group.pull()
        for index, start in enumerate(initial(self._shapes)):
            if not 0 < abs(values[str(index)] - start.numpy()).max() < math.inf:
                raise WrongResult(f"{self._case.label}: the rounds left tensor {index} as it was, or not finite")
        return found

    def _log(self, trainer: int) -> Path:
        return self._logs / trainer_name(trainer)

    def _steps(self, trainer: int) -> list[Step]:
        *lines, _unfinished = self._log(trainer).read_text().split("\n")
        return [Step(float(started_s), int(version)) for started_s, version in map(str.split, lines)]


def measure_case(case: Case, shapes: Shapes) -> dict[str, Any]:
    with ExitStack() as stack:
        return Run(stack, case, shapes).measure()


def measure(*, quick: bool) -> dict[str, Any]:
    shapes = model_shapes(quick)
    link = probe(LINK)
    cases = {name: measure_case(case.shortened() if quick else case, shapes) for name, case in CASES.items()}
    return {"link": link, "cases": cases}
