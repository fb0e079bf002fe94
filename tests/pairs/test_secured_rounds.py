"""Rounds, on daemons that have a journal, TLS and tokens."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import momentumd as md
from tests.security.callers import Keys
from tests.support import refused, wait_until
from tests.support.arrays import SPLIT_ELEMENTS, ones

HALVING = md.Momentum(lr=1, momentum=0.5)


def full(value):
    return {"w": value * ones(SPLIT_ELEMENTS)}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return Keys(tmp_path_factory.mktemp("keys")).make()


@pytest.fixture(scope="module")
def secured(keys, tmp_path_factory):
    flags = [*keys.tls_flags, *keys.token_flags]
    with md.LocalCluster({"ps": 2}, state_dir=tmp_path_factory.mktemp("state"), args=flags) as cluster:
        yield cluster


@pytest.fixture
def attach(secured, keys, connect, name):
    def attach(token=keys.writer, initial=None, **options):
        client = connect(secured.target, token=token, tls=keys.trust, **options)
        if initial is None:
            return client.parameters(name)
        return client.parameters(name, initial, rule=HALVING, rounds=md.Rounds(2, timeout_s=60))

    return attach


@pytest.mark.parametrize(("victim", "transport"), [(0, "grpc"), (1, "master")])
def test_kill_keeps_the_closed_round_with_its_momentum_and_the_open_one_is_sent_again(
    secured, attach, victim, transport
):
    first, second = attach(initial=full(0), transport=transport), attach()
    assert len(first.devices["w"]) == 2
    first.push(full(1), wait=False)
    second.step(full(3))
    first.pull(newer_than=0)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(first.step, full(2))
        wait_until(lambda: second.round().arrived)
        secured.restart("ps", victim)
        assert not waiting.done()
        for values in (second.step(full(6)), waiting.result()):
            assert (set(values["w"]), values.version) == ({-2 - (1 + 4)}, 2)


def test_reader_who_is_first_after_a_kill_gets_the_round_and_lends_it_none_of_its_limits(secured, keys, attach):
    trainer, reader = attach(initial=full(0)), attach(keys.reader)

    def run_round():
        trainer.push(full(1), trainer_id="other", wait=False)
        return trainer.step(full(3))

    run_round()
    secured.restart("ps", 0)
    assert (set(reader.pull()["w"]), reader.round().version) == ({-2}, 1)
    with refused(md.PermissionDenied):
        reader.push(full(100), wait=False)
    assert not reader.round().arrived
    assert set(run_round()["w"]) == {-5}
