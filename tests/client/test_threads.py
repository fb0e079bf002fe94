from tests.support import PS_1, together
from tests.support.arrays import SPLIT_ELEMENTS, SUBTRACT, assert_same, ones, variable_pair


def test_one_client_serves_many_threads_and_loses_no_update(client, name):
    group = client.parameters(name, {"w": 0 * ones(8)}, rule=SUBTRACT)

    def train(_):
        steps = [group.step({"w": -ones(8)}) for _ in range(10)]
        assert all((values["w"] == values.version).all() for values in steps)
        return [values.version for values in steps]

    assert sorted(version for each in together(16, train) for version in each) == list(range(1, 161))


def test_unlocked_raw_ops_do_not_race(client, name):
    grad = ones(SPLIT_ELEMENTS)
    var, accum = variable_pair(client, name, grad)
    together(6, lambda _: client.resource_apply_momentum(var, accum, 1, grad, 1, use_locking=False))
    assert_same(accum.read(), 6 * grad)
    assert_same(var.read(), (1 - 21) * grad)


def test_reader_never_sees_half_an_update(client, name):
    grads = {"streamed": -ones(2 * SPLIT_ELEMENTS), "other dtype": -ones(3, "float64")}
    group = client.parameters(name, {key: 0 * grads[key] for key in grads}, rule=SUBTRACT, device=PS_1)

    def write_or_read(index):
        for _ in range(6):
            values = group.step(grads) if index < 2 else group.pull()
            assert all((value == values.version).all() for value in values.values())

    together(4, write_or_read)
    assert group.pull().version == 12
    client.delete(name)
