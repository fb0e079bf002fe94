"""One run. The seed fixes the faults' order and each writer's choices; the timing is the machine's."""

import logging
import math
import random
import time
import warnings
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from unittest import mock

import momentumd as md
from tests.faults.faults import FAULTS
from tests.faults.model import Ledger, Violation
from tests.faults.network import ReplyDropper
from tests.faults.operations import OPERATIONS, Operator
from tests.faults.subjects import SUBJECTS, open_subjects
from tests.faults.tasks import start_tasks
from tests.faults.writers import Writer
from tests.support import TRANSPORTS, wait_until
from tests.support.daemons import Daemons

_WRITERS = (*TRANSPORTS, "auto")
_TIMEOUT_S = 90
_TRIES_MAX = 20  # At a fault that has to hit a moment.


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)  # Those that are proved to have fired.
    dropped_replies: Counter = field(default_factory=Counter)
    operations: Counter = field(default_factory=Counter)
    updates: int = 0
    reads: int = 0
    violations: list[Violation] = field(default_factory=list)
    seconds: float = 0

    def __str__(self):
        lines = [f"{count:8,} {name}" for name, count in [*sorted(self.faults.items()), *self.operations.items()]]
        lines.append(f"{self.dropped_replies.total():8,} dropped replies: {dict(self.dropped_replies)}")
        lines.append(f"{self.updates:8,} acknowledged updates and {self.reads:,} reads, in {self.seconds:.0f} s")
        lines.append(f"{len(self.violations):8,} violations")
        return "\n".join([*lines, *map(str, self.violations[:20])])


def run(
    folder, *, kills, dropped_replies, seed, faults=tuple(FAULTS), flags=(), operates=True, progress=lambda _: None
):
    """Goes on until each of `faults` has fired and both counts are reached, or until the first violation."""
    report, started_s = Report(), time.monotonic()
    ledgers = {name: Ledger(name, len(_WRITERS), seed) for name in SUBJECTS}
    with Daemons(folder) as daemons, ExitStack() as clients:
        tasks, addresses = start_tasks(daemons, folder, seed, flags)
        clients.enter_context(warnings.catch_warnings(action="ignore", category=md.LateGradientWarning))
        clients.enter_context(mock.patch.object(logging.getLogger("momentumd"), "disabled", True))
        dropper = clients.enter_context(ReplyDropper(seed))
        report.dropped_replies = dropper.dropped

        def connect(index, transport):
            return clients.enter_context(md.connect(addresses[index % 2], transport=transport, timeout_s=_TIMEOUT_S))

        writers = [
            Writer(index, connect(index, transport), ledgers, seed, report.violations)
            for index, transport in enumerate(_WRITERS)
        ]
        operator = Operator(connect(1, "auto"), writers, ledgers, folder, seed, report.violations)
        threads = [*writers, *[operator] * operates]
        for thread in threads:
            thread.start()
        try:
            for name, chance in _schedule(faults, kills, seed, report):
                dropper.allowed = math.ceil(dropped_replies * min((report.faults["kill"] + 1) / max(kills, 1), 1))
                _let_all_work(writers, report)
                if report.violations:
                    break
                report.faults.update(FAULTS[name](*chance.sample(tasks, 2), chance))
                progress(report)
            dropper.allowed = dropped_replies
            while dropper.dropped.total() < dropped_replies and not report.violations:
                _let_all_work(writers, report)
            while operates and len(operator.done) < len(OPERATIONS) and not report.violations:
                _let_all_work(writers, report)
            _let_all_work(writers, report)
        except BaseException:
            clients.close()  # Or the writers would wait for a daemon that may never come back.
            raise
        finally:
            for thread in threads:
                thread.stopping.set()
            for thread in threads:
                thread.join()
        # A new client has seen nothing, so only the model can tell it that something is missing.
        for subject in open_subjects(connect(0, "auto"), ledgers):
            report.violations += subject.read()
    report.updates, report.reads = sum(each.updates for each in writers), sum(each.reads for each in writers)
    report.operations = operator.done + Counter({"expired deadline": sum(each.expired for each in writers)})
    report.operations += Counter({"late gradient": ledgers["compressed"].late})
    report.seconds = time.monotonic() - started_s
    return report


def _schedule(faults, kills, seed, report):
    """Each fault until it has fired once, and then any, until there have been enough kills."""
    order = random.Random(f"{seed}/faults")
    for name in order.sample(faults, len(faults)):
        for attempt in range(_TRIES_MAX):
            if not report.faults[name]:
                yield name, random.Random(f"{seed}/{name}/{attempt}")
        assert report.faults[name], f"no {name} in {_TRIES_MAX} tries"
    while report.faults["kill"] < kills:
        yield order.choice(faults), random.Random(order.random())


def _let_all_work(writers, report):
    goals = [writer.updates + 3 for writer in writers]
    wait_until(
        lambda: report.violations or all(each.updates >= goal for each, goal in zip(writers, goals, strict=True)),
        2 * _TIMEOUT_S,
    )
