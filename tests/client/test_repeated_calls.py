"""Both ends reuse what they worked out for the last call of the same shape. None of it may go stale."""

import numpy as np
import psutil
import pytest

import momentumd as md
from tests.support import MIB, PS_0, refused, wait_until

PLAIN = md.Momentum(lr=1.0, momentum=0.0)


def test_what_one_call_was_given_does_not_reach_the_next(client, name):
    group = client.parameters(name, {"a": np.zeros(2, "f"), "b": np.zeros(2, "f")}, rule=PLAIN, device=PS_0)
    both = {"a": np.ones(2, "f"), "b": np.ones(2, "f")}
    for grads, lr in ((both, None), (both, None), (both, 10), (both, None), ({"b": both["b"]}, None), (both, None)):
        group.push(grads, lr=lr)
    group.configure(rule=md.Momentum(lr=100.0, momentum=0.0))
    group.push(both)
    values = group.pull()
    assert (values["a"].tolist(), values["b"].tolist(), values.version) == ([-114] * 2, [-115] * 2, 7)


def test_the_same_number_of_other_rows_is_checked_and_updated_anew(client, name):
    table = client.table(name, 5000, 8, rule=md.Momentum(lr=1.0, momentum=0.5), device=PS_0)
    expected, slots, random = np.zeros((5000, 8)), np.zeros((5000, 8)), np.random.default_rng(0)
    for distinct in (1000, 1000, 3, 1000):
        ids = random.integers(distinct, size=1000)
        np.testing.assert_allclose(table.gather(ids), expected[ids])
        table.push(ids, np.ones((1000, 8), "f"))
        rows, counts = np.unique(ids, return_counts=True)
        slots[rows] = slots[rows] / 2 + counts[:, None]
        expected[rows] -= slots[rows]
    np.testing.assert_allclose(table.gather(np.arange(5000)), expected)


@pytest.mark.parametrize(("tensor", "at"), [("a", 0), ("a", -1), ("c", 0), ("c", 1_234_567), ("c", -1)])
def test_nan_anywhere_in_a_large_gradient_is_refused(client, name, tensor, at):
    sizes = {"a": 700_001, "b": 3, "c": 2_000_000}
    group = client.parameters(name, {key: np.zeros(size, "f") for key, size in sizes.items()}, rule=PLAIN, device=PS_0)
    grads = {key: np.ones(sizes[key], "f") for key in "ac"}
    group.push(grads)
    grads[tensor][at] = np.nan
    with refused(md.InvalidArgument, "NOT_FINITE", match=repr(tensor)):
        group.push(grads)
    assert [np.unique(each).tolist() for each in group.pull().values()] == [[-1], [0], [-1]]
    client.delete(name)


@pytest.mark.parametrize("at", [0, 1_234_567, -1])
def test_nan_anywhere_in_many_rows_is_refused(client, name, at):
    table = client.table(name, 50_000, 50, rule=PLAIN, device=PS_0)
    ids, grads = np.arange(50_000), np.ones((50_000, 50), "f")
    table.push(ids, grads)
    grads.flat[at] = np.nan
    with refused(md.InvalidArgument, "NOT_FINITE"):
        table.push(ids, grads)
    assert np.unique(table.gather(ids)).tolist() == [-1]
    client.delete(name)


def test_a_deleted_object_gives_its_memory_back_to_the_system():
    with md.LocalCluster() as cluster, md.connect(cluster.target) as client:
        table = client.table("rows", MIB, 64, init="uniform")
        table.gather([0])
        daemon = psutil.Process(cluster.pids["ps"][0])
        before_bytes = daemon.memory_info().rss
        client.delete("rows")
        wait_until(lambda: daemon.memory_info().rss < before_bytes - 128 * MIB)


def test_clients_that_repeat_one_call_each_get_their_own_gradient_applied(cluster, connect, transport, name):
    first, second = (
        connect(cluster.target, transport=transport).parameters(name, {"w": np.zeros(2, "f")}, rule=PLAIN, device=PS_0)
        for _ in range(2)
    )
    expected = 0
    for size in range(1, 6):
        for group, gradient in ((first, size), (second, 100 * size)):
            expected -= gradient
            assert group.step({"w": np.full(2, gradient, "f")})["w"].tolist() == [expected] * 2
    with refused(md.InvalidArgument, "NOT_FINITE"):
        first.step({"w": np.full(2, np.inf, "f")})
    assert second.pull()["w"].tolist() == [expected] * 2


def test_repeated_calls_follow_an_object_that_another_client_gives_new_slots(cluster, connect, client, name):
    one = {"w": np.ones(2, "f")}
    group = client.parameters(name, {"w": np.zeros(2, "f")}, rule=md.Momentum(lr=1.0, momentum=1.0), device=PS_0)
    other = connect(cluster.target).parameters(name)
    for expected in (-1, -3, -6):
        group.push(one)
        assert group.pull()["w"].tolist() == [expected] * 2
    other.configure(reset_slots=True)
    for expected in (-7, -9, -12):
        group.push(one)
        assert group.pull()["w"].tolist() == other.pull()["w"].tolist() == [expected] * 2


def test_repeated_adam_steps_count_on(client, name):
    group = client.parameters(name, {"w": np.zeros(2, "f")}, rule=md.Adam(lr=1.0), device=PS_0)
    for steps in range(1, 6):  # Corrected for its bias, a constant gradient moves by lr.
        np.testing.assert_allclose(group.step({"w": np.ones(2, "f")})["w"], -steps, rtol=1e-4)
