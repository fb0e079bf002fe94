from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

import momentumd as md
from momentumd_server.core.retries import TRANSIT_S_MAX, ClientRecord, RetryRecord
from tests.support import refused

PAUSES_S, TRANSITS_S = st.floats(0.01, 300), st.floats(0, TRANSIT_S_MAX - 0.01)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(1, 4), st.integers(0, 3), PAUSES_S, TRANSITS_S)))
def test_no_order_of_tries_applies_an_update_twice(tries):
    record, applied, first_s, now_s = RetryRecord(clients_max=2), Counter(), {}, 0.0
    for client, number, behind, pause_s, transit_s in tries:
        now_s += pause_s
        age_s, oldest = now_s - first_s.setdefault((client, number), now_s), max(number - behind, 1)
        now_s += transit_s
        try:
            if not record.is_applied(client, number, oldest, age_s, now_s):
                applied[client, number] += 1
                record.note(client, number, oldest, now_s)
        except md.FailedPrecondition:
            pass
    assert set(applied.values()) <= {1}
    assert len(record.clients) <= 2


def test_a_retry_whose_first_try_never_arrived_is_applied():
    assert not RetryRecord(2).is_applied("a", 1, 1, age_s=5, arrived_s=100)


def test_a_retry_from_a_forgotten_client_is_refused():
    record = RetryRecord(1)
    record.note("a", 1, 1, now_s=100)
    record.note("b", 1, 1, now_s=101)
    with refused(md.FailedPrecondition, "RETRY_RECORD_EXPIRED"):
        record.is_applied("a", 1, 1, age_s=2, arrived_s=102)
    assert not record.is_applied("a", 2, 2, age_s=2, arrived_s=300)


def test_finished_updates_are_not_remembered():
    record = RetryRecord(1)
    for number in range(1, 1000):
        record.note("a", number, number, now_s=number)
    assert set(record.clients["a"].applied) == {999}


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6))))
def test_a_clients_record_holds_what_a_plain_set_would(updates):
    record, oldest, applied = ClientRecord(0, 0, (), 0), 0, set()
    for number, oldest_unfinished in updates:
        record.note(number, oldest_unfinished)
        oldest = max(oldest, min(oldest_unfinished, number))
        applied = {each for each in applied | {number} if each >= oldest}
        record = ClientRecord(record.oldest_unfinished, 0, record.applied, 0) if number % 2 else record  # A restart.
        assert (record.oldest_unfinished, set(record.applied)) == (oldest, applied)
