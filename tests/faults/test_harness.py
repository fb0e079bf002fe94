"""A short run of the harness, and proof that it notices when a safeguard is taken away."""

import itertools

from momentumd._transport.network import Network
from tests.faults.faults import FAULTS
from tests.faults.harness import run
from tests.faults.operations import OPERATIONS
from tests.faults.tasks import FRONT_HOST
from tests.support import TRANSPORTS
from tests.support.daemons import under_tls


def kinds(report):
    return {violation.kind for violation in report.violations}


def test_no_update_is_lost_or_doubled_and_no_read_is_torn_under_every_fault(tmp_path):
    report = run(tmp_path, kills=6, dropped_replies=100, seed=1)
    assert not report.violations, str(report)
    assert report.faults.keys() == FAULTS.keys()
    assert report.operations.keys() == {*OPERATIONS, "expired deadline", "late gradient"}
    assert report.dropped_replies.keys() == set(TRANSPORTS)
    assert report.dropped_replies.total() == 100


def test_nor_under_tls_with_its_encrypted_lane(tmp_path):
    faults = ["kill with replies on the way", "cut", "partition"]
    with under_tls(tmp_path / "keys", FRONT_HOST):
        report = run(tmp_path, kills=1, dropped_replies=60, seed=2, faults=faults, operates=False)
    assert not report.violations, str(report)
    assert report.faults.keys() >= set(faults)
    assert report.dropped_replies["tcp"]


def test_without_the_journal_the_harness_finds_lost_updates(tmp_path):
    flags = ["--durability", "snapshot", "--snapshot-interval", 3600]
    report = run(tmp_path, kills=1, dropped_replies=0, seed=1, faults=["kill"], flags=flags, operates=False)
    assert "lost" in kinds(report), str(report)


def test_without_deduplication_the_harness_finds_doubled_updates(tmp_path, monkeypatch):
    real, tries = Network.exchange, itertools.count()

    def as_another_client(network, exchange, deadline):
        if (update := exchange.request.update).client:
            update.client = f"try-{next(tries)}"
        return real(network, exchange, deadline)

    monkeypatch.setattr(Network, "exchange", as_another_client)
    report = run(tmp_path, kills=0, dropped_replies=20, seed=1, faults=[], operates=False)
    assert "doubled" in kinds(report), str(report)
