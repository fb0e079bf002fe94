"""Empty, scalar, non-contiguous and big-endian arrays work wherever an array is taken."""

import numpy as np
import pytest

from tests.support.arrays import SUBTRACT, assert_same, ramp, variable_pair

AWKWARD = {
    "empty": ramp(0),
    "no columns": ramp(3, 0),
    "scalar": np.array(3, "float32"),
    "transposed": ramp(3, 4).T,
    "strided backwards": ramp(12)[::-2],
    "broadcast and read-only": np.broadcast_to(ramp(3), (2, 3)),
    "big-endian": ramp(2, 3).astype(">f4"),
    "unaligned": np.frombuffer(b"\0" + ramp(5).tobytes(), "float32", offset=1),
}


def times(factor, array):
    return np.asarray(factor * array, "float32")


@pytest.mark.parametrize("array", AWKWARD.values(), ids=AWKWARD)
def test_awkward_array_works_as_value_and_gradient(client, name, array):
    var, accum = variable_pair(client, name, array)
    assert_same(var.read(), times(1, array))
    var.assign(times(5, array))
    client.resource_apply_momentum(var, accum, 1, array, 0)
    assert_same(var.read(), times(4, array))
    var.assign(array)
    assert_same(var.read(), times(1, array))

    group = client.parameters(f"{name}/group", {"w": times(3, array)}, rule=SUBTRACT)
    assert_same(group.step({"w": array})["w"], times(2, array))


def test_awkward_arrays_share_a_group(client, name):
    group = client.parameters(name, AWKWARD, rule=SUBTRACT)
    values = group.step({key: times(0.5, array) for key, array in AWKWARD.items()})
    for key, array in AWKWARD.items():
        assert_same(values[key], times(0.5, array))


def test_table_takes_awkward_ids_and_rows(client, name):
    table = client.table(name, init=ramp(4, 6).T, rule=SUBTRACT)
    ids = np.arange(6, dtype=">i2")[::-2]
    table.push(ids, ramp(4, 3).astype(">f4").T)
    assert_same(table.gather(ids), ramp(4, 6).T[ids] - ramp(4, 3).T)
