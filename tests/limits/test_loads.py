"""Small versions of `python -m tests.limits`."""

import pytest

from tests.limits.loads import assert_nothing_grew, overload, soak
from tests.support import MIB, TRANSPORTS
from tests.support.daemons import Daemons


@pytest.fixture(scope="module")
def warm_daemon(tmp_path_factory):
    """With its peak memory after one push."""
    with Daemons(tmp_path_factory.mktemp("daemon")) as daemons:
        daemon = daemons.standalone("--max-in-flight", "16MiB", "--metrics-port", 0)
        yield daemon, overload(daemon, "grpc", shared=False, clients=1, size_bytes=8 * MIB)


@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_pushes_far_over_the_allowance_all_finish_in_bounded_memory(warm_daemon, transport, shared):
    daemon, warm_bytes = warm_daemon
    peak_bytes = overload(daemon, transport, shared, clients=24, size_bytes=8 * MIB)
    assert peak_bytes - warm_bytes < 24 * 8 * MIB / 2


def test_updates_and_reconnects_leave_nothing_behind(daemons):
    daemon = daemons.standalone()
    assert_nothing_grew(daemon, *soak(daemon, updates=4000, reconnects=100))
