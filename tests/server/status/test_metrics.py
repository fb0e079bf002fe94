"""The metrics' names, and that each moves when its cause does."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import momentumd as md
from momentumd_protos.v1.worker_pb2 import AttendRequest
from tests.support import MIB, PS_0, PS_1, refused, wait_until
from tests.support.arrays import SUBTRACT, ones
from tests.support.daemons import channel_to, fetch, metric, metrics_port, paused, rpc, scrape, xla_children

GRPC = "grpc_method grpc_service grpc_type"
# Names and labels are API: add to this table, and never change it.
PINNED = {
    "grpc_server_handled_total": f"grpc_code {GRPC}",
    "grpc_server_handling_seconds": f"{GRPC} le",
    "grpc_server_msg_received_total": GRPC,
    "grpc_server_msg_sent_total": GRPC,
    "grpc_server_started_total": GRPC,
    "momentumd_admitted_rows_total": "",
    "momentumd_evicted_rows_total": "reason",
    "momentumd_keyed_rows": "",
    "momentumd_waiting_keys": "",
    "momentumd_backup_age_seconds": "",
    "momentumd_backup_failures_total": "",
    "momentumd_backup_interval_seconds": "",
    "momentumd_build_info": "task version",
    "momentumd_device_memory_limit_bytes": "device",
    "momentumd_device_memory_used_bytes": "device",
    "momentumd_device_state": "device emulated state",
    "momentumd_event_loop_lag_seconds": "",
    "momentumd_in_flight_bytes": "",
    "momentumd_in_flight_limit_bytes": "",
    "momentumd_journal_bytes": "",
    "momentumd_journal_full": "",
    "momentumd_journal_records_total": "",
    "momentumd_journal_syncs_total": "",
    "momentumd_journal_unsynced_seconds": "",
    "momentumd_lane_connections": "lane",
    "momentumd_lane_fallbacks_total": "lane reason",
    "momentumd_clipped_gradients_total": "",
    "momentumd_late_counted_gradients_total": "",
    "momentumd_late_gradients_total": "",
    "momentumd_norm_leaps_total": "",
    "momentumd_loss_window_seconds": "",
    "momentumd_objects": "",
    "momentumd_peers": "state",
    "momentumd_queue_wait_seconds": "le resource",
    "momentumd_ready": "",
    "momentumd_repeated_updates_total": "",
    "momentumd_request_seconds": "le transport",
    "momentumd_requests_queued": "",
    "momentumd_requests_running": "",
    "momentumd_requests_total": "code transport",
    "momentumd_round_missing_trainers": "",
    "momentumd_round_open_seconds": "",
    "momentumd_round_seconds": "le",
    "momentumd_rounds_held_up": "",
    "momentumd_rounds_open": "",
    "momentumd_rounds_total": "",
    "momentumd_short_rounds_total": "",
    "momentumd_snapshot_age_seconds": "",
    "momentumd_snapshot_failures_total": "",
    "momentumd_snapshot_running": "",
    "momentumd_snapshots_total": "",
    "momentumd_stale_gradients_total": "",
    "momentumd_tensor_bytes_total": "direction transport",
    "momentumd_update_staleness": "le",
    "momentumd_updates_total": "kind",
    "momentumd_voided_rounds_total": "",
    "process_cpu_seconds_total": "",
    "process_max_fds": "",
    "process_open_fds": "",
    "process_resident_memory_bytes": "",
    "process_start_time_seconds": "",
    "process_virtual_memory_bytes": "",
}


@pytest.fixture
def daemon(daemons):
    return daemons.standalone("--metrics-port", 0)


def test_names_and_labels_are_pinned_and_more_names_make_no_more_series(daemons, connect, tmp_path):
    flags = ("--state-dir", tmp_path / "state", "--lanes", "tcp", "--backup-every", "1d")
    daemon = daemons.standalone("--metrics-port", 0, *flags)

    def series_after_using(*names):
        for name in names:
            client = connect(daemon.address, trainer_id=name)
            client.parameters(name, {name: ones(2)}, rule=SUBTRACT, rounds=md.Rounds(1)).step({name: ones(2)})
        return [(each.name, *sorted(each.labels.items())) for each in scrape(daemon.log())]

    first = series_after_using("first")
    assert series_after_using("second", "third") == first
    assert len(set(first)) == len(first)
    found = {}
    for family in text_string_to_metric_families(fetch(metrics_port(daemon.log()), "/metrics").text):
        labels = {label for sample in family.samples for label in sample.labels}
        found[family.name + "_total" * (family.type == "counter")] = " ".join(sorted(labels))
    assert found == PINNED


def test_every_metric_is_in_the_docs():
    page = (Path(__file__).parents[3] / "docs" / "monitoring.md").read_text()
    assert set(re.findall(r"`((?:momentumd|grpc_server)_\w+)`", page)) == {
        name for name in PINNED if not name.startswith("process_")
    }


def test_grpc_calls_are_counted_by_method_and_by_gos_name_for_their_code(daemon, connect):
    def counts(method, kind, *codes):
        labels = {"grpc_method": method, "grpc_type": kind}
        names = ("started_total", "msg_received_total", "msg_sent_total", "handling_seconds_count")
        return [
            *(metric(daemon.log(), f"grpc_server_{name}", **labels) for name in names),
            *(metric(daemon.log(), "grpc_server_handled_total", grpc_code=code, **labels) for code in codes),
        ]

    rpc(daemon.address, "ListDevices")
    with refused(md.InvalidArgument):
        rpc(daemon.address, "ListDevices", device_type="abacus")
    assert counts("ListDevices", "unary", "OK", "InvalidArgument") == [2, 2, 1, 2, 1, 1]

    variable = connect(daemon.address, transport="grpc").variable("v", ones(2))
    _, received, sent, _ = counts("ExecuteStream", "bidi_stream")
    variable.read()
    assert counts("ExecuteStream", "bidi_stream") == [1, received + 1, sent + 1, 0]


def test_call_that_its_caller_gives_up_counts_as_canceled(daemon):
    with channel_to(daemon.address) as channel:
        call = channel.unary_unary("/momentumd.v1.Worker/Attend").future(AttendRequest(hold=True).SerializeToString())
        wait_until(lambda: metric(daemon.log(), "grpc_server_started_total", grpc_method="Attend"))
        call.cancel()
    wait_until(lambda: metric(daemon.log(), "grpc_server_handled_total", grpc_method="Attend", grpc_code="Canceled"))


def test_staleness_is_the_updates_of_others_since_a_clients_last(daemon, connect):
    slow, fast = (connect(daemon.address).parameters("g", {"w": ones(1)}, rule=SUBTRACT) for _ in range(2))
    slow.step({"w": ones(1)})
    for _ in range(5):
        fast.step({"w": ones(1)})
    assert metric(daemon.log(), "momentumd_update_staleness_sum") == 0
    slow.step({"w": ones(1)})
    assert metric(daemon.log(), "momentumd_update_staleness_sum") == 5


def test_open_round_shows_its_stragglers_and_a_short_one_is_counted_and_logged(daemon, connect):
    def rounds(*names):
        return [metric(daemon.log(), f"momentumd_{name}") for name in names]

    group = connect(daemon.address).parameters("g", {"w": ones(1)}, rule=SUBTRACT, rounds=md.Rounds(3, 2, grace_s=1))

    def push(base, *trainers):
        for trainer in trainers:
            group.push({"w": ones(1)}, trainer_id=trainer, base_version=base, wait=False)

    push(0, "a")
    assert rounds("rounds_open", "round_missing_trainers", "rounds_total") == [1, 2, 0]
    (open_s,) = rounds("round_open_seconds")
    assert open_s > 0
    push(0, "b", "c")
    group.pull(newer_than=0)
    push(1, "a", "b")
    group.pull(newer_than=1)
    wait_until(lambda: rounds("rounds_open", "rounds_total", "short_rounds_total") == [0, 2, 1])
    assert rounds("round_seconds_sum")[0] >= open_s + 1
    assert "round 2 of group 'g' closed with only 2 trainers, without c" in daemon.log()


def test_requests_that_wait_for_memory_or_for_an_object_are_seen_waiting(daemons, connect):
    daemon = daemons.standalone("--metrics-port", 0, "--emulate", "gpu=1", "--max-in-flight", "3MiB")
    client = connect(daemon.address, transport="tcp")
    variable = client.variable("v", ones(MIB // 4 + MIB // 16), device="gpu:0")  # Two reads fit at once.
    (child,) = xla_children(daemon.pid, "GPU")
    with ThreadPoolExecutor() as threads, paused(child.pid):
        for _ in range(3):
            threads.submit(variable.read)
        wait_until(lambda: metric(daemon.log(), "momentumd_requests_queued") == 1)
    for resource in ("memory", "object"):
        assert metric(daemon.log(), "momentumd_queue_wait_seconds_sum", resource=resource) > 0


def test_every_task_counts_a_lost_peer_and_one_logs_its_loss_and_return():
    # A short idle time makes roll calls frequent. No client ever connects, so nothing exits.
    with md.LocalCluster({"ps": 3}, args=["--metrics-port", "0", "--exit-when-idle", "1"]) as cluster:

        def peers_are(up, down):
            logs = cluster.log("ps", 0), cluster.log("ps", 2)
            found = [[metric(log, "momentumd_peers", state=state) for state in ("up", "down")] for log in logs]
            return found == [[up, down]] * 2

        def calls_to_last():
            return metric(cluster.log("ps", 2), "grpc_server_started_total", grpc_method="CallRoll")

        wait_until(lambda: peers_are(2, 0))
        cluster.kill("ps", 1)
        wait_until(lambda: peers_are(1, 1))
        calls = calls_to_last()
        wait_until(lambda: calls_to_last() >= calls + 3)
        assert cluster.log().count(f"WARNING lost {PS_1}") == 1
        cluster.restart("ps", 1)
        wait_until(lambda: peers_are(2, 0))
        assert f"{PS_1} at {cluster.addresses['ps'][1]} is up" in cluster.log().rpartition("WARNING lost")[2]
        assert metric(cluster.log(), "grpc_server_started_total", grpc_method="CallRoll") == 0, f"{PS_0} alone calls"
