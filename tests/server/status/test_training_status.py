"""What `status` and the metrics tell of groups' updates and trainers."""

import json

import numpy as np
import pytest

import momentumd as md
from momentumd_common.codecs import GRADIENT_CODECS
from momentumd_protos.v1.rounds_pb2 import UpdateReport
from momentumd_protos.v1.worker_pb2 import StoredObject
from momentumd_server.runtime.update_log import UpdateLog
from momentumd_server.status.report import _updates
from tests.support import wait_until
from tests.support.compressed import SIZE, SUBTRACT, noise
from tests.support.daemons import cli, metric


@pytest.fixture
def cluster():
    with md.LocalCluster({"ps": 2}, args=["--metrics-port", "0"]) as cluster:
        yield cluster


def updates(cluster):
    (group,) = json.loads(cli("status", "--target", cluster.target, "--json").stdout)["objects"]
    return group["updates"]


def total(cluster, name):
    return sum(metric(cluster.log("ps", task), f"momentumd_{name}_total") for task in (0, 1))


def test_rounds_report_their_norms_clipping_lateness_and_bytes(cluster, auto_client):
    rounds = md.Rounds(2, max_lateness=1, clip_each=100 * SIZE**0.5)
    group = auto_client.parameters("model", noise(0), rule=SUBTRACT, rounds=rounds, compression="int8")
    group.pull(held=True)
    for number in range(8):
        group.push({"w": np.ones(SIZE, "float32")}, trainer_id="steady", weight=3, wait=False)
        if number == 5:
            group.push({"w": np.ones(SIZE, "float32")}, trainer_id="slow", base_version=4)
        else:
            group.push({"w": np.full(SIZE, 1e6 if number == 7 else 1, "float32")}, trainer_id="[bold]odd")
        group.pull(held=True)
    found = updates(cluster)
    assert [each["norm"] / SIZE**0.5 for each in found] == pytest.approx([1] * 7 + [25.75], rel=1e-2)
    assert [(each["version"], each["is_leap"], each["clipped"]) for each in found[-2:]] == [(7, False, 0), (8, True, 1)]
    assert [each["staleness"] for each in found] == [0] * 5 + [1, 0, 0]
    coded = GRADIENT_CODECS["int8"].size_bytes(SIZE)
    assert (found[1]["received_bytes"], found[1]["sent_bytes"]) == pytest.approx((2 * coded, coded), abs=8)
    assert [total(cluster, each) for each in ("norm_leaps", "clipped_gradients", "late_counted_gradients")] == [1, 1, 1]
    assert "has leapt" in cluster.log("ps", 0) + cluster.log("ps", 1)
    rows = [" ".join(line.split()) for line in cli("status", "--target", cluster.target).stdout.splitlines()]
    assert any(row.startswith("model ▁▁▁▁▁▁▁█ up to") and "a leap 1 of 16" in row for row in rows)
    assert any(row.startswith("model steady") and "75% 8 0 0 0" in row for row in rows)
    assert any(row.startswith("model [bold]odd") and "22% 7 0 0 1" in row for row in rows)


def test_steps_outside_rounds_are_sampled_on_every_task(cluster, auto_client):
    gradient = {"w": np.full(SIZE, 2, "float32")}
    group = auto_client.parameters("model", noise(0), rule=md.Momentum(0.1, clip_norm=1))
    wait_until(lambda: group.step(gradient) and len(updates(cluster)) > 1)
    first = updates(cluster)[0]
    assert first["norm"] == pytest.approx(2 * SIZE**0.5, rel=1e-3)
    assert (first["clipped"], first["received_bytes"], first["sent_bytes"]) == (1, 4 * SIZE, 4 * SIZE)


def test_a_norm_has_every_tasks_part_though_one_has_taken_more_samples():
    logs = [{1: 3, 10: 3, 20: 6}, {1: 4, 19: 8}, {}]
    parts = [StoredObject(updates=[UpdateReport(version=at, norm=norm) for at, norm in log.items()]) for log in logs]
    assert [(each.version, each.norm) for each in _updates(parts)] == [(1, 5), (10, 5), (20, 10)]


def test_only_a_norm_far_above_the_recent_ones_is_a_leap():
    log = UpdateLog()
    norms = [100, 1, 1, 0, 1, 1, 4.9, 5.1, float("nan")]
    assert [log.note(UpdateReport(), norm**2) for norm in norms] == [False] * 7 + [True] * 2
    assert json.dumps([each.norm for each in log.updates], allow_nan=False)
