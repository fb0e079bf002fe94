import numpy as np
import pytest

import momentumd as md
from tests.support import PS_1, device_name, refused
from tests.support.arrays import MOMENTUM, SUBTRACT, assert_close, assert_same, ones, ramp

ROWS, DIM = 40_001, 8
START = ramp(ROWS, DIM)


@pytest.fixture
def table(client, name):
    """A table on both tasks, whose rule subtracts the gradient."""
    table = client.table(name, init=START, rule=SUBTRACT)
    assert sorted(table.devices) == [device_name(0), device_name(1)]
    yield table
    client.delete(name)


def everything_in(table):
    return table.gather(np.arange(table.rows))


def test_gather_gives_rows_in_the_shape_and_order_of_the_ids(table):
    for ids in ([ROWS - 1, 0, 3, 3], [[5, 2], [2, 8]], 7, []):
        assert_same(table.gather(ids), START[np.array(ids, int)])


def test_push_and_assign_change_only_their_rows(table):
    expected = START.copy()
    table.push([9, 2], ramp(2, DIM), lr=2)
    expected[[9, 2]] -= 2 * ramp(2, DIM)
    table.assign([4, 7, 4], ramp(3, DIM))
    expected[[7, 4]] = ramp(3, DIM)[1:]
    table.push([], ones((0, DIM)))
    assert_same(everything_in(table), expected)


def test_gradients_of_a_repeated_id_are_summed_first(client, name):
    table = client.table(name, init=ones((2, 1)), rule=MOMENTUM)
    table.push([0, 0], ones((2, 1)))
    assert_close(table.gather(0), 0.8)
    table.push([0], [[0]])
    assert_close(table.gather(0), 0.8 - 0.1 * 0.9 * 2)


def test_row_that_a_push_does_not_name_stays_still(client, name):
    table = client.table(name, init=ones((4, 1)), rule=MOMENTUM)
    table.push([0, 2], ones((2, 1)))
    table.push([0], ones((1, 1)))
    assert_close(everything_in(table).ravel(), [0.71, 1, 0.9, 1])


def test_assign_keeps_a_rows_momentum(client, name):
    table = client.table(name, 2, 1, rule=MOMENTUM)
    table.push([1], [[1]])
    table.assign([1], [[5]])
    table.push([1], [[0]])
    assert_close(table.gather(1), 5 - 0.09)


def test_rows_too_many_for_one_message_are_streamed(client, name):
    table = client.table(name, 40_000, 64, rule=SUBTRACT)
    ids, grads = np.random.default_rng(0).permutation(40_000), ramp(40_000, 64) + 1
    table.push(ids, grads)
    assert_same(table.gather(ids), -grads)
    client.delete(name)


def test_bad_row_for_one_task_changes_nothing_on_any(table):
    for ids, grads, reason in [
        ([0, ROWS], ones((2, DIM)), "INDEX_OUT_OF_RANGE"),
        ([0, -1], ones((2, DIM)), "INDEX_OUT_OF_RANGE"),
        ([0, 1], ones((2, DIM + 1)), "SHAPE_MISMATCH"),
        ([0, 1], ones((2, DIM), "float64"), "DTYPE_MISMATCH"),
        ([0, 1], [[1] * DIM, [np.nan] * DIM], "NOT_FINITE"),
    ]:
        with refused(md.InvalidArgument, reason):
            table.push(ids, grads)
    assert_same(everything_in(table), START)


def test_task_refuses_nan_rows(client, name):
    table = client.table(name, init=ramp(3, 1), rule=SUBTRACT, device=PS_1)
    with refused(md.InvalidArgument, "NOT_FINITE"):
        table.push([0, 1], [[1], [np.nan]])
    assert_same(everything_in(table), ramp(3, 1))


@pytest.mark.parametrize(("init", "deviation"), [("normal", 0.5), ("uniform", 0.5 / 3**0.5)])
def test_random_rows_depend_on_seed_and_name_but_not_on_placement(auto_client, name, init, deviation):
    def drawn(name, **options):
        rows = everything_in(auto_client.table(name, ROWS, DIM, init=init, init_scale=0.5, **options))
        auto_client.delete(name)
        return rows

    rows = drawn(name)
    assert (rows.mean(), rows.std()) == pytest.approx((0, deviation), abs=0.005)
    assert (abs(rows).max() <= 0.5) == (init == "uniform")
    assert len(np.unique(rows, axis=0)) == ROWS
    assert_same(drawn(name, device=PS_1), rows)
    assert not np.array_equal(drawn(name, seed=1), rows)
    assert not np.array_equal(drawn(f"{name}/other"), rows)


def test_attaching_takes_the_table_as_stored(auto_client, name):
    auto_client.table(name, init=ramp(3, 2), rule=MOMENTUM)
    assert_same(everything_in(auto_client.table(name)), ramp(3, 2))
    assert_same(everything_in(auto_client.table(name, 3, 2, init="normal")), ramp(3, 2))
    with refused(md.InvalidArgument, "SHAPE_MISMATCH"):
        auto_client.table(name, 4, 2)
    with refused(md.InvalidArgument, "RULE_MISMATCH"):
        auto_client.table(name, rule=SUBTRACT)
