"""Some hundreds of seeds, and proof that they notice when a safeguard is taken away."""

import asyncio
import sys
from collections import Counter

import pytest

from momentumd._backups.restore import _Restore
from momentumd._calls.updates import SplitUpdate
from momentumd._objects.rounds import _Gradient
from momentumd_protos.v1.master_pb2 import DeleteRequest
from momentumd_protos.v1.registry_pb2 import RegistryChange
from momentumd_protos.v1.rounds_pb2 import RoundReply
from momentumd_server.machine.events import Answer
from momentumd_server.registry import registrar
from momentumd_server.rounds.decider import Decider
from momentumd_server.rounds.held_changes import HeldFile
from momentumd_server.rounds.part import Part
from momentumd_server.runtime.closed_rounds import ClosedRounds
from momentumd_server.runtime.holds import Holds
from momentumd_server.runtime.retries import RetryRecord
from tests.simulation.model import Violation
from tests.simulation.run import simulate
from tests.support.daemons import run

SEEDS = range(300)
FAULTS = {
    *("crash", "crash at a record", "crash at a file", "lost disk", "pause", "partition", "full disk", "full memory"),
    *("late request", "doubled request", "dropped request", "dropped reply", "killed client", "Ctrl-C", "deadline"),
}


@pytest.mark.timeout(1200)
def test_no_seed_breaks_a_promise_and_every_fault_fires():
    fired = sum((simulate(seed).fired for seed in SEEDS), Counter())
    assert {name for name, count in fired.items() if count >= 5} >= FAULTS | {
        "backup",
        "export",
        "restore",
        "refresh of changes",
        "compressed answer",
        "late gradient",
    }


def test_a_seed_replays_exactly_in_another_process():
    digests = [simulate(seed).digest() for seed in (5, 6, 6)]
    assert digests[0] != digests[1] == digests[2]
    done = run(sys.executable, "-m", "tests.simulation", "--seed", 6, env={"PYTHONHASHSEED": "12345"})
    assert "seeds 6 to 6" in done.stdout
    assert digests[1] in done.stdout


def test_a_group_may_be_replaced_while_its_mean_goes_to_the_disk(monkeypatch):
    to_thread, prepare, interrupted = asyncio.to_thread, Part.prepare, []

    async def with_a_slow_disk(function, *arguments, **options):
        await asyncio.sleep(0.5 * (getattr(function, "__name__", "") == "keep_mean"))
        return await to_thread(function, *arguments, **options)

    async def watched(part, move):
        try:
            return await prepare(part, move)
        finally:
            interrupted.append(move.folded and part._stored.failure)

    monkeypatch.setattr(asyncio, "to_thread", with_a_slow_disk)
    monkeypatch.setattr(Part, "prepare", watched)
    assert any(simulate(seed) and any(interrupted) for seed in SEEDS)


def restore_deletes_the_live_objects_first(patch):
    real = _Restore._load

    def load(restore, replaces):
        for each in restore._objects:
            restore._cluster.call("Delete", DeleteRequest(name=each.manifest.name), restore._deadline)
        real(restore, replaces)

    patch.setattr(_Restore, "_load", load)


def a_registrar_with_a_new_disk_recalls_nothing(patch):
    patch.setattr(registrar, "recalled", lambda *_, **__: RegistryChange())


def leaving_rounds_gives_no_verdict(patch):
    real = Decider._open_verdict

    def verdict(decider, *arguments):
        is_leaving = decider._revised and not decider._revised.revised.spec.HasField("rounds")
        return Answer(RoundReply(verdict="ENDED")) if is_leaving else real(decider, *arguments)

    patch.setattr(Decider, "_open_verdict", verdict)


def tasks_save_while_steps_go_on(patch):
    patch.setattr(Holds, "blocks", lambda *_: False)


def a_half_step_is_not_kept(patch):
    patch.setattr(SplitUpdate, "_must_be_finished", lambda _: False)


def a_forgotten_sender_is_taken_for_a_new_one(patch):
    real = RetryRecord.is_applied
    patch.setattr(RetryRecord, "is_applied", lambda record, sender, _: real(record, sender, 2**63))


def a_residual_is_spent_whatever_the_verdict(patch):
    patch.setattr(_Gradient, "hear", lambda gradient, _: gradient.compressed and gradient.compressed.note_applied())


def held_values_are_not_kept(patch):
    patch.setattr(HeldFile, "write", lambda *_: None)


def a_retry_is_taken_for_a_late_gradient(patch):
    patch.setattr(ClosedRounds, "has_none_from", lambda *_: True)


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [
        (restore_deletes_the_live_objects_first, {"reset"}),
        (a_registrar_with_a_new_disk_recalls_nothing, {"reset", "untrue"}),
        (leaving_rounds_gives_no_verdict, {"doubled"}),
        (tasks_save_while_steps_go_on, {"torn"}),
        (a_half_step_is_not_kept, {"torn"}),
        (a_forgotten_sender_is_taken_for_a_new_one, {"doubled"}),
        (a_residual_is_spent_whatever_the_verdict, {"stray"}),
        (held_values_are_not_kept, {"diverged"}),
        (a_retry_is_taken_for_a_late_gradient, {"doubled"}),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_those_seeds_find_a_fault_that_is_put_in(fault, kinds, monkeypatch):
    fault(monkeypatch)
    for seed in SEEDS:
        try:
            simulate(seed)
        except Violation as violation:
            if violation.kind in kinds:
                print(f"seed {seed}: {violation}")
                return
    pytest.fail("no seed noticed")
