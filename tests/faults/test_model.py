"""The model tells each kind of wrong read from a right one."""

import numpy as np
import pytest

from tests.faults.model import Ledger


@pytest.fixture
def history():
    """Two acknowledged updates, and one on its way."""
    ledger = Ledger("object", writers=2, seed=0)
    rows = np.array([ledger.send(0) for _ in range(3)])
    ledger.acknowledge(0)
    ledger.acknowledge(0)
    return ledger, rows


@pytest.mark.parametrize(
    ("times_applied", "expected"),
    [
        ([[1, 1, 0]], []),
        ([[1, 1, 1]], []),
        ([[1, 0, 0]], ["lost"]),
        ([[1, 2, 1]], ["doubled"]),
        ([[2, 0, 0]], ["mixed"]),
        ([[1, 1, 0], [1, 1, 1]], ["torn"]),
    ],
)
def test_sums_show_which_updates_were_applied(history, times_applied, expected):
    ledger, rows = history
    assert [each.kind for each in ledger.check_sums(times_applied @ rows, ledger.floor())] == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [([-3], []), ([-6], []), ([-1], ["lost"]), ([-10], ["doubled"]), ([-4], ["slot"]), ([-3, -6], ["torn"])],
)
def test_clock_shows_a_slot_that_fell_out_of_step(history, values, expected):
    ledger, _ = history
    assert [each.kind for each in ledger.check_clock(np.array(values), ledger.floor())] == expected
