"""Trainers of a group with compression hold the same bits, whatever happens to its tasks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import momentumd as md
from tests.support import refused, together, wait_until
from tests.support.compressed import SIZE, SUBTRACT, bits, noise


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def durable(state):
    with md.LocalCluster({"ps": 2}, state_dir=state) as cluster:
        yield cluster


@pytest.fixture
def trainers(durable, connect, name):
    def make(rounds, compression="int4"):
        clients = [connect(durable.target, trainer_id=f"t{each}") for each in range(2)]
        options = {"rule": SUBTRACT, "rounds": rounds, "compression": compression}
        groups = [each.parameters(name, {"w": np.zeros(SIZE, "float32")}, **options) for each in clients]
        for group in groups:
            group.pull(held=True)
        return groups

    yield make
    connect(durable.target).delete(name)


def restart_all(durable):
    for task in (0, 1):
        durable.restart("ps", task)


def test_an_answer_after_a_kill_is_the_one_from_before_it(durable, trainers):
    early, late = trainers(md.Rounds(1), "int8")
    for steps in (1, 2, 4):  # The file is added to, and then written afresh.
        for step in range(steps):
            values = early.step(noise(step), lr=0.7)
        restart_all(durable)
        assert bits(late.pull(held=True)) == bits(values) != bits(late.pull())


@pytest.mark.parametrize("is_read_first", [True, False])
def test_kills_and_reads_change_no_bit_of_a_run(durable, connect, name, trainers, is_read_first):
    group, _ = trainers(md.Rounds(1))
    options = {"rule": SUBTRACT, "rounds": md.Rounds(1), "compression": "int4"}
    client = connect(durable.target)
    twin = client.parameters(f"{name}/twin", {"w": np.zeros(SIZE, "float32")}, **options)
    expected = [bits(twin.step(noise(step), lr=0.7)) for step in range(3)]
    client.delete(twin.name)
    for step in range(2):
        group.push(noise(step), lr=0.7, base_version=step)
        if is_read_first:
            group.pull(held=True)
        restart_all(durable)
    assert bits(group.step(noise(2), lr=0.7, base_version=2)) == expected[2]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_voided_round_gets_the_same_bytes_again(durable, trainers, victim):
    groups = trainers(md.Rounds(2))
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(groups[0].step, noise(0))
        wait_until(lambda: groups[1].round().arrived)
        durable.restart("ps", victim)
        assert bits(groups[1].step(noise(1))) == bits(waiting.result())
    left_out = sum(group._handle.compressor.residual(f"t{at}", "w") for at, group in enumerate(groups))
    np.testing.assert_allclose(2 * groups[0].pull()["w"] - left_out, -noise(0)["w"] - noise(1)["w"], atol=1e-5)


def test_a_late_gradient_counts_once_through_kills(durable, trainers):
    fast, slow = trainers(md.Rounds(1, max_lateness=3), None)
    fast.step(noise(0))
    fast.configure(rounds=md.Rounds(2, max_lateness=3))
    slow.push(noise(1), wait=False)
    durable.restart("ps", 1)
    together(2, lambda at: slow.pull(newer_than=1) if at else fast.step(noise(1)))
    restart_all(durable)
    with pytest.warns(md.LateGradientWarning):
        slow.push(noise(1), base_version=0)
    np.testing.assert_allclose(fast.pull()["w"], -noise(0)["w"] - noise(1)["w"], atol=1e-5)


@pytest.mark.parametrize(
    "harm", [lambda data: data[: len(data) // 2], lambda data: data[:200] + b"harm" + data[204:], lambda _: b""]
)
def test_without_a_sound_record_trainers_get_the_exact_values(durable, state, trainers, harm):
    first, second = trainers(md.Rounds(1))
    for step in range(2):
        first.step(noise(step), lr=0.7)
    wait_until(lambda: len(list(state.glob("**/*.held"))) == 2)
    for path in state.glob("**/*.held"):
        path.write_bytes(harm(path.read_bytes()))
    restart_all(durable)
    assert bits(first.pull(held=True)) == bits(second.pull(held=True)) == bits(first.pull())
    assert bits(first.step(noise(2), lr=0.7)) == bits(second.pull(held=True)) != bits(first.pull())


@pytest.mark.parametrize("change", [{"compression": False}, {"rounds": False}])
def test_held_values_leave_the_disk_when_compression_ends(state, trainers, change):
    wait_until(lambda: not list(state.glob("**/*.held")))
    group, _ = trainers(md.Rounds(1))
    assert len(list(state.glob("**/*.held"))) == 2
    group.configure(**change)
    wait_until(lambda: not list(state.glob("**/*.held")))


def test_a_restore_gives_all_the_exact_values_and_drops_residuals(durable, connect, trainers, name, tmp_path):
    groups, admin = trainers(md.Rounds(2), "sparse"), connect(durable.target)
    together(2, lambda at: groups[at].step(noise(at)))
    saved = groups[0].pull()
    admin.save(name)
    admin.export(name, tmp_path / "values.safetensors")
    assert (tmp_path / "values.safetensors").read_bytes().endswith(saved["w"].tobytes())
    together(2, lambda at: groups[at].step(noise(at)))
    admin.restore(name)
    with refused(md.FailedPrecondition, "RESTORED"):
        groups[0].step(noise(0))
    assert [bits(group.pull(held=True)) for group in groups] == [bits(saved)] * 2
    zeros = {"w": np.zeros(SIZE, "float32")}
    assert [bits(each) for each in together(2, lambda at: groups[at].step(zeros))] == [bits(saved)] * 2
