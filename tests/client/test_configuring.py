"""Changing a live object's rule, and several tables in one exchange."""

import numpy as np
import pytest

import momentumd as md
from tests.support import refused
from tests.support.daemons import scrape

ONES = {"w": np.ones(2, "float32")}


@pytest.mark.parametrize("device", ["/cpu:0", "/gpu:0"])
def test_slots_outlive_a_new_rate_but_not_a_reset_or_another_kind_of_rule(accelerated_client, name, device):
    group = accelerated_client.parameters(name, ONES, rule=md.Momentum(0.1), device=device)
    other = accelerated_client.parameters(name)
    group.step(ONES)
    other.configure(rule=md.Momentum(0.01))
    assert group.step(ONES)["w"] == pytest.approx(0.881)
    assert group.rules == {"": md.Momentum(0.01)}
    other.configure(reset_slots=True)
    assert group.step(ONES)["w"] == pytest.approx(0.871)
    other.configure(rule=md.Adam(0.5))
    assert group.step(ONES)["w"] == pytest.approx(0.371, abs=1e-6)
    with refused(md.InvalidArgument, "RULE_MISMATCH"):
        accelerated_client.parameters(name, rule=md.Momentum(0.1))


def test_a_rule_whose_slots_do_not_fit_changes_nothing(connect, name):
    with md.LocalCluster(args=["--memory-limit", "10000"]) as cluster:
        client = connect(cluster.target)
        table = client.table(name, 100, 10, rule=md.Momentum(1))
        with refused(md.ResourceExhausted, "OUT_OF_MEMORY"):
            table.configure(rule=md.Adam())
        assert client.table(name).rule == md.Momentum(1)
        table.configure(rule=md.Average())
        assert client.list_devices()[0].memory_used_bytes == 4000


def test_each_pattern_takes_its_own_rate(auto_client, name):
    start, rule = {"w": [0.0], "b": [0.0]}, md.Momentum(1, 0)
    group = auto_client.parameters(name, start, rule=rule, rules={"b": rule})
    assert group.step({"w": [1], "b": [1]}, lr={"b": 0.25}) == {"w": -1, "b": -0.25}
    with refused(md.InvalidArgument, "BAD_RULE"):
        group.step({"w": [1]}, lr={"bias": 1})


def test_several_tables_take_one_request_on_each_task(cluster, client, name):
    def requests():
        return sum(each.value for each in scrape(cluster.log()) if each.name == "momentumd_requests_total")

    users, items = (client.table(f"{name}-{dim}", 10, dim, rule=md.Momentum(1, 0)) for dim in (2, 3))
    before = requests()
    client.push([(users, [0, 1, 1], np.ones((3, 2), "float32")), (items, [4, 5], np.ones((2, 3), "float32"))])
    user_rows, item_rows = client.gather([(users, [1, 0, 2]), (items, [[5], [4]])])
    assert requests() == before + 2
    assert (user_rows[:, 0].tolist(), item_rows.tolist()) == ([-2, -1, 0], [[[-1] * 3]] * 2)
    with refused(md.InvalidArgument, "INDEX_OUT_OF_RANGE"):
        client.push([(users, [0], np.ones((1, 2), "float32")), (items, [10], np.ones((1, 3), "float32"))])
    assert users.gather([0])[0, 0] == -1
