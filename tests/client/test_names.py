import numpy as np
import pytest

import momentumd as md
from tests.support import refused, together
from tests.support.arrays import SPLIT_ELEMENTS, SUBTRACT, assert_same, ones, ramp


def test_of_concurrent_creators_one_wins_and_all_see_its_whole_value(cluster, connect, transport, auto_client, name):
    clients = [connect(address, transport=transport) for address in cluster.addresses["ps"] * 3]

    def create(index):
        group = clients[index].parameters(name, {"w": ones(SPLIT_ELEMENTS) + index}, rule=SUBTRACT)
        return group.pull()["w"]

    (winner,) = np.unique(together(len(clients), create))
    assert 1 <= winner <= len(clients)
    auto_client.delete(name)


def test_deleted_name_is_gone(client, name):
    variable = client.variable(name, ones(2))
    client.delete(name)
    for use in (variable.read, lambda: client.variable(name), lambda: client.delete(name)):
        with refused(md.NotFound):
            use()


def test_remade_name_is_never_mistaken_for_the_old(client, name):
    old = client.parameters(name, {"w": ones(2)}, rule=SUBTRACT)
    old.push({"w": ones(2)})
    client.delete(name)
    new = client.parameters(name, {"w": ramp(2)}, rule=SUBTRACT)
    with refused(md.NotFound):
        old.push({"w": ones(2)})
    assert_same(new.pull()["w"], ramp(2))
    assert new.version == 0


def test_name_belongs_to_one_kind_of_object(auto_client, name):
    auto_client.variable(name, ones(2))
    with refused(md.InvalidArgument, "KIND_MISMATCH"):
        auto_client.parameters(name, {"w": ones(2)})
    with refused(md.InvalidArgument, "KIND_MISMATCH"):
        auto_client.table(name, 2, 1)


def test_name_may_be_any_text(auto_client, name):
    name += ' ../模型 "[/bold]"\n'
    auto_client.variable(name, ramp(2))
    assert_same(auto_client.variable(name).read(), ramp(2))
    auto_client.delete(name)


@pytest.mark.parametrize("bad", ["", "x" * 1025, "\ud800", 7], ids=["empty", "long", "surrogate", "number"])
def test_impossible_name_is_refused(auto_client, bad):
    with refused(md.InvalidArgument, "BAD_NAME"):
        auto_client.variable(bad, ones(2))


def test_failed_creation_leaves_the_name_free(client, name):
    with refused(md.ResourceExhausted):
        client.table(name, 2**40, 64)
    assert_same(client.variable(name, ramp(2), timeout_s=3).read(), ramp(2))
