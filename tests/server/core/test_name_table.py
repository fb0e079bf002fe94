import numpy as np
import pytest

import momentumd as md
from momentumd_protos.layout import Bucket, Kind, Manifest, ObjectSpec, Shard, TensorSpec
from momentumd_server.core.names import Answer, NameTable
from tests.support import refused


def manifest(object_id, name="w"):
    spec = ObjectSpec(Kind.VARIABLE, (Bucket(np.dtype("float32"), None, (TensorSpec("", ()),)),))
    return Manifest(object_id, name, spec, (Shard("task", "CPU", 0, 0, 0, 1),))


@pytest.fixture
def names():
    table = NameTable(lease_s=10, names_max=3)
    assert table.claim("w", manifest("first"), now_s=0) == (Answer.CLAIMED, manifest("first"))
    return table


def test_nobody_sees_an_object_until_it_is_committed(names):
    assert names.claim("w", None, 1) == names.claim("w", manifest("second"), 1) == (Answer.BUSY, None)
    names.commit("w", "first")
    names.commit("w", "first")
    assert names.claim("w", manifest("second"), 1) == (Answer.READY, manifest("first"))


def test_a_repeated_claim_is_still_its_creators(names):
    assert names.claim("w", manifest("first"), 9)[0] is Answer.CLAIMED


def test_a_rival_takes_over_only_once_the_lease_has_ended(names):
    names.renew("w", "first", 8)
    assert names.claim("w", manifest("second"), 17)[0] is Answer.BUSY
    assert names.claim("w", manifest("second"), 19)[0] is Answer.CLAIMED
    assert list(names.doomed) == ["first"]
    with refused(md.FailedPrecondition, "CLAIM_LOST"):
        names.commit("w", "first")


def test_an_abandoned_claim_is_reclaimed_with_no_rival(names):
    names.expire(29)
    assert not names.doomed
    names.expire(31)
    assert list(names.doomed) == ["first"]


def test_a_repeated_delete_spares_the_names_next_object(names):
    names.commit("w", "first")
    assert names.delete("w", "first") == manifest("first")
    names.claim("w", manifest("second"), 1)
    names.commit("w", "second")
    names.delete("w", "first")
    assert names.ready["w"].id == "second"


def test_names_are_limited(names):
    names.claim("a", manifest("2", "a"), 0)
    names.claim("b", manifest("3", "b"), 0)
    with refused(md.ResourceExhausted, "TOO_MANY_NAMES"):
        names.claim("c", manifest("4", "c"), 0)
