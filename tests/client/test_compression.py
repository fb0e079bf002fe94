"""Rounds with compression, on a group that is split over two tasks."""

import asyncio

import numpy as np
import pytest

import momentumd as md
import momentumd.aio
from momentumd._objects.compression import Compressor
from momentumd_common import dtypes
from tests.support import refused, together
from tests.support.compressed import SIZE, SUBTRACT, bits, noise

every_compression = pytest.mark.parametrize("compression", ["int8", "int4", "sparse"])


@pytest.fixture
def trainers(cluster, connect, name):
    def make(count, compression="int4", initial=None, transport="auto", rounds=None, **options):
        options = {"rule": SUBTRACT, "rounds": rounds or md.Rounds(count), "compression": compression} | options
        clients = [connect(cluster.target, trainer_id=f"t{each}", transport=transport) for each in range(count)]
        return [each.parameters(name, initial or {"w": np.zeros(SIZE, "float32")}, **options) for each in clients]

    return make


def residual(group, trainer="t0"):
    return group._handle.compressor.residual(trainer, "w")


@every_compression
def test_trainers_hold_the_same_bits_and_pull_is_exact(trainers, transport, compression):
    groups = trainers(2, compression, transport=transport)
    for version in (1, 2, 3):
        first, second = together(2, lambda at, version=version: groups[at].step(noise(version, at)))
        assert (bits(first), first.version) == (bits(second), version)
    exact = groups[0].pull()
    assert 0 < np.linalg.norm(exact["w"] - first["w"]) < np.linalg.norm(exact["w"])
    assert bits(groups[1].pull(held=True)) == bits(first)


@pytest.mark.parametrize("compression", ["int8", "int4"])
def test_nothing_is_lost_in_either_direction(trainers, compression):
    (group,) = trainers(1, compression)
    for step in range(3):
        group.step(noise(step))
    total = sum(noise(step)["w"] for step in range(3))
    assert abs(residual(group)).max() > 1e-3
    np.testing.assert_allclose(group.pull()["w"] - residual(group), -total, atol=1e-5)
    for _ in range(8):
        held = group.step({"w": np.zeros(SIZE, "float32")})
    np.testing.assert_allclose(held["w"], -total, atol=1e-5)


def test_a_sparse_gradient_comes_through_in_later_rounds(trainers):
    (group,) = trainers(1, "sparse")
    gradient = np.zeros(SIZE, "float32")
    gradient[:128] = 1
    assert np.count_nonzero(group.step({"w": gradient})["w"]) == 64
    assert np.count_nonzero(group.step({"w": gradient * 0})["w"]) == 128


@every_compression
def test_a_late_joiner_and_one_that_has_missed_rounds_get_the_same_bits(trainers, auto_client, name, compression):
    steady, sleeper = trainers(2, compression, rounds=md.Rounds(1))
    sleeper.pull(held=True)
    for missed in (1, 2, 70):
        for step in range(missed):
            values = steady.step(noise(step))
        assert bits(sleeper.pull(held=True)) == bits(values)
    joiner = auto_client.parameters(name)
    assert (joiner.compression, bits(joiner.pull(held=True))) == (compression, bits(values))


def test_a_residual_is_spent_only_when_its_gradient_is_applied(trainers):
    fast, slow = trainers(2, rounds=md.Rounds(1))
    fast.step(noise(0))
    with pytest.warns(md.LateGradientWarning):
        slow.step(noise(1))
    assert not residual(slow, "t1").any()
    slow.configure(rounds=md.Rounds(2))
    slow.push(noise(1), wait=False)
    assert not residual(slow, "t1").any()
    fast.step(noise(2))
    slow.pull()
    assert residual(slow, "t1").any()


def test_one_process_keeps_a_residual_for_each_of_its_trainers(trainers):
    (group,) = trainers(1, rounds=md.Rounds(2))
    for at, trainer in enumerate("ab"):
        group.push(noise(at), trainer_id=trainer, wait=False)
    exact = group.pull()["w"]
    left_out = (residual(group, "a") + residual(group, "b")) / 2
    np.testing.assert_allclose(exact - left_out, -(noise(0)["w"] + noise(1)["w"]) / 2, atol=1e-5)


@every_compression
def test_buffers_integers_and_doubles_travel_exactly(trainers, compression):
    sent = {each: noise(at, size=5000)["w"] for at, each in enumerate(("w", "mean", "set", "double"))}
    sent |= {"double": sent["double"].astype("float64"), "count": np.arange(5000) + 2**40}
    initial = {key: np.zeros_like(each) for key, each in sent.items()}
    (group,) = trainers(1, compression, initial, rules={"mean": md.Average(), "count": None})
    group.pull(held=True)
    values = group.step(sent, as_values=["count", "set"])
    assert not np.array_equal(values["w"], -sent["w"])
    for key, sign in (("mean", -1), ("double", -1), ("set", 1), ("count", 1)):
        assert np.array_equal(values[key], sign * sent[key])


def test_half_precision_follows_its_float32_master(trainers):
    groups = trainers(2, "int8", {"w": np.ones(SIZE, dtypes.bfloat16())})
    for _ in range(20):  # Each is too small to move a bfloat16.
        first, second = together(2, lambda at: groups[at].step({"w": np.full(SIZE, 2**-10, dtypes.bfloat16())}))
    assert bits(first) == bits(second) == bits(groups[0].pull())
    assert first["w"][0] == 1 - 20 * 2**-10


def test_infinite_weights_stay_and_a_nan_gradient_is_refused(trainers):
    initial = np.zeros(SIZE, "float32")
    initial[::1000] = -np.inf
    (group,) = trainers(1, initial={"w": initial})
    group.pull(held=True)
    assert np.array_equal(np.isfinite(group.step(noise(0))["w"]), np.isfinite(initial))
    before = residual(group).copy()
    with refused(md.InvalidArgument, "NOT_FINITE"):
        group.step({"w": initial})
    assert np.array_equal(residual(group), before)


def test_shares_and_slices_that_cut_blocks_get_the_same_bits(trainers):
    first, second, whole = trainers(3, "sparse", rounds=md.Rounds(2))
    cuts = [0, 100_003, SIZE]

    def step(at, number):
        if at == 2:
            return whole.step(noise(number))["w"]
        start, stop = cuts[at : at + 2]
        out = np.empty(stop - start, "float32")
        grads, share = {"w": md.Slice(start, noise(number)["w"][start:stop])}, md.Share(at, 2, str(number), "island")
        (first, second)[at].step(grads, out={"w": md.Slice(start, out)}, partial=True, share=share, zero_fill=True)
        return out

    for number in range(3):
        *parts, expected = together(3, lambda at, number=number: step(at, number))
        assert np.array_equal(np.concatenate(parts), expected)
    assert np.array_equal(first.pull(held=True)["w"], expected)


def test_an_assignment_reaches_trainers_exactly_and_leaves_the_rest(trainers):
    (group,) = trainers(1, initial={key: np.zeros(SIZE, "float32") for key in "vw"})
    group.pull(held=True)
    before = group.step({"v": noise(0)["w"], **noise(1)})
    group.assign(noise(2))
    assert bits(group.pull(held=True)) == bits({"v": before["v"], **noise(2)})


def test_compression_can_be_configured_and_ends_with_the_rounds(trainers):
    admin, other = trainers(2, None, rounds=md.Rounds(1))
    for compression in ("sparse", "int8", False, "int4"):
        admin.configure(compression=compression)
        other.step(noise(0))
        values = other.step(noise(1), lr=0.7)
        assert bits(admin.pull(held=True)) == bits(values)
        assert (bits(admin.pull()) == bits(values)) == (not compression)
    admin.configure(rounds=False)
    assert (bits(other.step(noise(2))), admin.compression) == (bits(admin.pull()), None)


def test_a_malformed_payload_is_refused_with_nothing_changed(trainers, transport, monkeypatch):
    (group,) = trainers(1, transport=transport)
    compress = Compressor.compress

    def damaged(*arguments):
        compressed = compress(*arguments)
        list(compressed.spans.values())[-1][0][1][:2] = 0xFF
        return compressed

    with monkeypatch.context() as patch:
        patch.setattr(Compressor, "compress", damaged)
        with refused(md.InvalidArgument, "BAD_PAYLOAD"):
            group.step(noise(0))
    assert (group.round().arrived, group.pull()["w"].any(), residual(group).any()) == ([], False, False)
    assert group.step(noise(0)).version == 1


def test_wrong_options_are_refused(trainers, auto_client, name):
    with refused(md.InvalidArgument, "BAD_SPEC"):
        trainers(1, "int2")
    with refused(md.InvalidArgument, "BAD_ROUNDS"):
        auto_client.parameters(name, noise(0), rule=SUBTRACT, compression="int8")
    trainers(1, "int8")
    with refused(md.InvalidArgument, "RULE_MISMATCH"):
        auto_client.parameters(name, compression="int4")


def test_the_asyncio_client_compresses(trainers, cluster, name):
    (group,) = trainers(1)

    async def step():
        async with await momentumd.aio.connect(cluster.target) as client:
            handle = await client.parameters(name)
            await handle.pull(held=True)
            return await handle.step(noise(0), lr=0.7)

    assert bits(asyncio.run(step())) == bits(group.pull(held=True)) != bits(group.pull())


def test_a_group_on_accelerators_is_compressed_alike(accelerated_client, trainers, name):
    options = {"rule": SUBTRACT, "rounds": md.Rounds(1), "compression": "int4"}
    group = accelerated_client.parameters(name, {"w": np.zeros(SIZE, "float32")}, device="TPU", **options)
    group.pull(held=True)
    error = group.step(noise(0))["w"] + noise(0)["w"]
    assert 0.05 < error.std() < 0.2
