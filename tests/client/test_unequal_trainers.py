"""Late gradients, a clip on each trainer, and what a round tells of its trainers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import momentumd as md
from tests.support import refused, together, wait_until
from tests.support.compressed import SIZE, SUBTRACT


def full(value):
    return {"w": np.full(SIZE, value, "float32")}


def only_value(values):
    assert values["w"].min() == pytest.approx(values["w"].max(), rel=0.02)
    return pytest.approx(float(values["w"][0]), rel=0.02)


@pytest.fixture(params=[None, "int8"])
def trainers(cluster, connect, name, request):
    def make(count, rounds, initial=None, **options):
        options |= {"rule": SUBTRACT, "rounds": rounds, "compression": request.param}
        clients = [connect(cluster.target, trainer_id=f"t{each}") for each in range(count)]
        return [each.parameters(name, initial or full(0), **options) for each in clients]

    return make


def test_a_late_gradient_joins_the_open_round_at_its_rate(trainers):
    first, second, slow = trainers(3, md.Rounds(2, max_lateness=1))
    together(2, lambda at: (first, second)[at].step(full(1)))
    with ThreadPoolExecutor() as threads:
        late = threads.submit(slow.step, full(6), lr=100, weight=3)
        wait_until(lambda: first.round().arrived == ["t2"])
        assert [only_value(first.step(full(2), lr=2)), only_value(late.result())] == [-11, -11]
    assert (slow.applied, slow.version) == (True, 2)
    records = first.round().trainers
    assert [(each.name, each.counted, each.late) for each in records] == [("t0", 2, 0), ("t1", 1, 0), ("t2", 1, 1)]
    assert [each.share for each in records] == [0.375, 0.25, 0.375]


def test_a_late_trainer_that_needs_no_turn_gets_the_values_of_the_round_that_it_was_in(trainers):
    fast, slow = trainers(2, md.Rounds(1, max_lateness=1))
    slow.step(full(1))
    fast.pull()
    fast.step(full(1))
    values = slow.step(full(1))
    assert (values.version, only_value(values)) == (3, -3)


def test_a_gradient_past_the_limit_or_a_second_from_one_base_is_not_applied(trainers):
    fast, slow = trainers(2, md.Rounds(1, max_lateness=2))
    fast.push(full(1))
    with pytest.warns(md.LateGradientWarning):
        fast.step(full(1))
    for _ in range(2):
        fast.step(full(1))
    with pytest.warns(md.LateGradientWarning):
        assert only_value(slow.step(full(50))) == -3
    assert [(each.counted, each.missed) for each in fast.round().trainers] == [(3, 1), (0, 1)]


def test_an_island_can_be_late(trainers):
    fast, *island = trainers(3, md.Rounds(1, max_lateness=1))
    fast.step(full(1))

    def step(at):
        part = md.Slice(at * 1000, np.full((1000, SIZE - 1000)[at], 2, "float32"))
        return island[at].step({"w": part}, share=md.Share(at, 2, "key", "island"))

    assert [only_value(each) for each in together(2, step)] == [-3, -3]


def test_one_bad_trainer_cannot_spoil_a_round(trainers):
    initial = full(0) | {"mean": np.zeros(3, "float32")}
    groups = trainers(2, md.Rounds(2, clip_each=2 * SIZE**0.5), initial, rules={"mean": md.Average()})
    values, _ = together(2, lambda at: groups[at].step(full((1, 1e6)[at]) | {"mean": np.full(3, 8e6, "float32")}))
    assert (only_value(values), values["mean"].tolist()) == (-1.5, [-8e6] * 3)
    assert [each.clipped for each in groups[0].round().trainers] == [0, 1]


@pytest.mark.parametrize("options", [{"max_lateness": -1}, {"max_lateness": 1.5}, {"clip_each": 0}])
def test_impossible_rounds_are_refused(options):
    with refused(md.InvalidArgument, "BAD_ROUNDS"):
        md.Rounds(2, **options)
