import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import momentumd as md
from tests.support import PS_0, PS_1, refused
from tests.support.arrays import SUBTRACT, assert_same, ones, ramp
from tests.support.daemons import run, tf_config

FORKING = """
import os, sys
import momentumd as md

target, name = sys.argv[1:]
with md.connect(target, timeout_s=20) as client:
    variable = client.variable(name, [1.0])
    if not (pid := os.fork()):
        try:
            variable.read()
        except md.FailedPrecondition as error:
            print(error, flush=True)
        with md.connect(target, timeout_s=20) as own:
            own.variable(name).assign([2.0])
        os._exit(0)
    print(os.waitpid(pid, 0)[1], variable.read())
"""


def test_import_is_light():
    done = run(sys.executable, "-c", "import sys, momentumd; print(*sys.modules)")
    loaded = {module.partition(".")[0] for module in done.stdout.split()}
    assert "momentumd" in loaded
    assert not loaded & {"momentumd_server", "numba", "jax", "torch", "tensorflow", "typer", "rich", "uvloop"}


def test_forked_child_is_told_to_connect_again_and_can(cluster, name):
    done = run(sys.executable, "-c", FORKING, cluster.target, name)
    assert done.returncode == 0, done.stderr
    advice, outcome = done.stdout.splitlines()
    assert "after a fork" in advice
    assert outcome == "0 [2.]", done.stderr


def test_tasks_on_this_host_are_reached_through_shared_memory(auto_client):
    assert {task: route.transport for task, route in auto_client.transports().items()} == {
        PS_0: "shm",
        PS_1: "shm",
    }


def test_any_task_is_a_master(cluster, connect, transport, auto_client, name):
    other = connect(f"grpc://{cluster.addresses['ps'][1]}", transport=transport)
    other.variable(name, ramp(3), device=PS_0)
    assert_same(auto_client.variable(name).read(), ramp(3))


def test_target_comes_from_momentumd_target_and_then_tf_config(cluster, connect, daemons, monkeypatch):
    with refused(md.InvalidArgument, "NO_TARGET"):
        connect(None)
    monkeypatch.setenv(*tf_config(cluster.addresses | {"chief": [daemons.address()]}, "chief").popitem())
    assert len(connect(None).list_devices()) == 2
    monkeypatch.setenv("MOMENTUMD_TARGET", silent := daemons.address())
    with refused(md.Unavailable, match=silent):
        connect(None, timeout_s=1)


def test_cluster_traffic_does_not_follow_http_proxy(cluster, connect, daemons, monkeypatch):
    for variable in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("grpc_proxy", f"http://{daemons.address()}")
    assert len(connect(cluster.target, timeout_s=5).list_devices()) == 2


@pytest.mark.parametrize("options", [{"transport": "pigeon"}, {"timeout_s": 0}, {"cluster": {}}])
def test_senseless_option_is_refused(cluster, connect, options):
    with refused(md.InvalidArgument):
        connect(cluster.target, **options)


def test_closing_ends_waiting_calls_and_keeps_what_was_created(client, auto_client, name):
    group = client.parameters(name, {"w": ones(2)}, rule=SUBTRACT)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(group.pull, newer_than=0, timeout_s=40)
        group.pull()
        client.close()
        assert isinstance(waiting.exception(20), md.Error)
    with refused(md.FailedPrecondition, "CLIENT_CLOSED"):
        group.pull()
    assert_same(auto_client.parameters(name).pull()["w"], ones(2))
