"""The federated benchmark's systems do the same work, and its check notices one that does not."""

import dataclasses

import pytest

from benchmarks import federated
from benchmarks.federated_work import Outcome, Work, checked_median_ms
from benchmarks.workloads import WrongResult

WORK = Work({"weight": (40, 30), "bias": (40,)}, rounds=3)


@pytest.mark.parametrize("system", ["momentumd", "flower", "gloo"])
def test_system_gives_the_replays_values(system):
    outcomes = federated.SYSTEMS[system](WORK)
    assert {len(each.ends_s) for each in outcomes} == {WORK.rounds}
    assert checked_median_ms(system, outcomes, WORK.expected_sample()) > 0


def test_a_missed_round_is_noticed():
    short = dataclasses.replace(WORK, rounds=2).expected_sample()
    with pytest.raises(WrongResult):
        checked_median_ms("lazy", [Outcome([0, 1], short)], WORK.expected_sample())
