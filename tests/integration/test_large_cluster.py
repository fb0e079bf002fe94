"""Thirty-two daemons on this machine."""

import json

import numpy as np

import momentumd as md
from tests.support import device_name, refused, wait_until
from tests.support.arrays import ones
from tests.support.daemons import fetch, has_ended, metric, metrics_port, tf_config, xla_children

TASKS = 32
STARTING_AT_ONCE = 8  # On two slow cores, all together would keep the first from being ready for over a minute.
# Each emulated TPU takes a process with JAX in it, so only these tasks have one. benchmarks.scaling gives one to all.
WITH_TPU = [0, 10, 21, 31]


def test_thirty_two_tasks_list_their_devices_step_a_group_and_shut_their_tpus_down(daemons, connect):
    jobs = {"ps": [daemons.address() for _ in range(TASKS)]}
    tasks = []
    for first in range(0, TASKS, STARTING_AT_ONCE):
        for index in range(first, first + STARTING_AT_ONCE):
            flags = ["--metrics-port", 0, "--spin", 0, *(["--emulate", "tpu=1"] if index in WITH_TPU else [])]
            tasks.append(daemons.start(*flags, env=tf_config(jobs, index=index)))
        for task in tasks[first:]:
            task.ready()
    client = connect(tasks[17].address, timeout_s=90)
    assert [each.name for each in client.list_devices("cpu")] == [device_name(index) for index in range(TASKS)]
    assert [each.name for each in client.list_devices()] == [device_name(index, "TPU:0") for index in WITH_TPU]

    gradient = {"w": np.linspace(1, 2, TASKS * 2**16, dtype="float32")}
    groups = [
        client.parameters(kind, {"w": ones(gradient["w"].size)}, rule=md.Momentum(0.1, 0.9), device=f"/device:{kind}")
        for kind in ("CPU", "TPU")
    ]
    assert [len(group.devices["w"]) for group in groups] == [TASKS, len(WITH_TPU)]
    for group in groups:
        group.step(gradient)
        np.testing.assert_allclose(group.step(gradient)["w"], 1 - 0.29 * gradient["w"], rtol=1e-5)

    holders = [child for task in tasks for child in xla_children(task.pid, "TPU")]
    assert len(holders) == len(WITH_TPU)
    assert client.shutdown_tpu_system()
    assert all(map(has_ended, holders))
    np.testing.assert_allclose(groups[1].pull()["w"], 1 - 0.29 * gradient["w"], rtol=1e-5)
    with refused(md.FailedPrecondition, "TPU_SHUT_DOWN"):
        groups[1].step(gradient)

    targets = json.loads(fetch(metrics_port(tasks[5].log()), "/targets").text)
    assert [each["targets"] for each in targets] == [[f"127.0.0.1:{metrics_port(task.log())}"] for task in tasks]
    wait_until(lambda: metric(tasks[-1].log(), "momentumd_peers", state="up") == TASKS - 1, timeout_s=30)
