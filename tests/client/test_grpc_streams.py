"""Streams on the caller's thread, and those with gRPC's own threads that take their place if they must."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import momentumd as md
from momentumd._transport import duplex
from tests.support import PS_0, refused, wait_until
from tests.support.arrays import STREAMED_ELEMENTS, SUBTRACT, ones
from tests.support.daemons import metric, paused


@pytest.fixture(scope="module")
def daemon():
    with md.LocalCluster(args=["--metrics-port", "0"]) as cluster:
        yield cluster


@pytest.fixture(params=[duplex.ThreadlessDuplex, duplex.ThreadedDuplex])
def client(request, daemon, connect, monkeypatch):
    opened = []

    def open_and_note(*arguments):
        opened.append(stream := duplex.open_duplex(*arguments))
        return stream

    if request.param is duplex.ThreadedDuplex:
        monkeypatch.setattr(duplex, "ThreadlessDuplex", lambda: None)  # As if its arguments had changed.
    monkeypatch.setattr("momentumd._transport.channel.open_duplex", open_and_note)
    yield connect(daemon.target, transport="grpc")
    assert set(map(type, opened)) == {request.param}


def running_streams(daemon):
    started, ended = (
        metric(daemon.log(), f"grpc_server_{each}_total", grpc_method="ExecuteStream")
        for each in ("started", "handled")
    )
    return started - ended


@pytest.mark.parametrize("size", [3, STREAMED_ELEMENTS])
def test_steps_go_on_after_a_refusal(client, name, size):
    group = client.parameters(name, {"w": ones(size)}, rule=SUBTRACT, device=PS_0)
    assert np.unique(group.step({"w": ones(size)})["w"]).tolist() == [0]
    with refused(md.InvalidArgument, "NOT_FINITE"):
        group.step({"w": ones(size) * np.nan})
    assert np.unique(group.step({"w": ones(size)})["w"]).tolist() == [-1]
    client.delete(name)


def test_short_deadline_holds_after_a_long_one(client, daemon, name):
    variable = client.variable(name, ones(3))
    variable.read(timeout_s=1000)
    with paused(daemon.pids["ps"][0]):
        started_s = time.monotonic()
        with refused(md.DeadlineExceeded, "NO_ANSWER"):
            variable.read(timeout_s=0.2)
        assert time.monotonic() - started_s < 2
    assert variable.read().tolist() == [1, 1, 1]


def test_closing_ends_the_streams_that_wait_and_those_that_are_idle(client, daemon, name):
    group = client.parameters(name, {"w": ones(3)}, rule=SUBTRACT)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(group.pull, newer_than=5)
        wait_until(lambda: group.pull() and running_streams(daemon) >= 2)
        client.close()
        assert isinstance(waiting.exception(10), md.Error)
    wait_until(lambda: not running_streams(daemon), timeout_s=5)


def test_ctrl_c_ends_a_wait_and_leaves_the_client_usable(client, daemon, name):
    group = client.parameters(name, {"w": ones(3)}, rule=SUBTRACT)

    def interrupt():
        wait_until(lambda: metric(daemon.log(), "momentumd_requests_running"))
        os.kill(os.getpid(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            group.pull(newer_than=5)
    finally:
        signal.signal(signal.SIGUSR1, before)
    wait_until(lambda: not metric(daemon.log(), "momentumd_requests_running"), timeout_s=5)
    assert group.step({"w": ones(3)})["w"].tolist() == [0, 0, 0]
