"""Tables whose rows go round the virtual GPUs of two physical ones."""

import numpy as np
import pytest

import momentumd as md
from tests.support import MIB, TRANSPORTS, refused
from tests.support.arrays import MOMENTUM, assert_close, assert_same, momentum_step, random
from tests.support.daemons import Daemons

DIM = 256  # With its slot, a row is 2 KiB.
LIMITS_MIB = [[1, 4], [4]]


class Host:
    def __init__(self, daemons, folder):
        devices = [{"memory_limit_mb": each} for each in LIMITS_MIB]
        config = {"gpu_options": {"experimental": {"virtual_devices": devices}}}
        server_def = daemons.server_def({"ps": [daemons.address()]}, default_session_config=config)
        self._start = lambda: daemons.serve(*server_def, "--emulate", "gpu=2", "--state-dir", folder)
        self.daemon = self._start()

    def restart(self):
        self.daemon.popen.kill()
        self.daemon.exit_code()
        self.daemon = self._start()


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("virtual")
    with Daemons(folder) as daemons:
        yield Host(daemons, folder / "state")


def used_mib(client):
    return [each.memory_used_bytes / MIB for each in client.list_devices("gpu")]


def test_sharded_table_follows_its_rule_on_every_transport_and_over_a_kill(host, connect, name):
    values, slots = random((768, DIM)).astype(float), np.zeros((768, DIM))
    client = connect(host.daemon.address)
    table = client.table(name, init=values.astype("float32"), rule=MOMENTUM)
    ids, distinct = [767, 0, 4, 0, 2], [767, 0, 4, 2]

    def push_and_check(table, seed):
        table.push(ids, grads := random((5, DIM), seed=seed))
        summed = np.stack([grads[0], grads[1] + grads[3], grads[2], grads[4]])
        values[distinct], slots[distinct] = momentum_step(MOMENTUM, values[distinct], slots[distinct], summed)
        assert_close(table.gather(range(768)), values)

    for seed, transport in enumerate(TRANSPORTS):
        push_and_check(connect(host.daemon.address, transport=transport).table(name), seed)
        if seed == 1:
            client.save()  # So that recovery has both a snapshot and a journal to read.
    before = table.gather(range(768))
    host.restart()
    assert_same(table.gather(range(768)), before)
    assert used_mib(client) == [0.5, 0.5, 0.5]
    push_and_check(table, 9)
    client.delete(name)
    assert used_mib(client) == [0, 0, 0]


def test_table_passes_over_a_gpu_that_is_too_small_and_one_that_fits_nowhere_takes_nothing(host, connect, name):
    client = connect(host.daemon.address)
    table = client.table(name, 3072, DIM, rule=MOMENTUM)
    assert used_mib(client) == [0, 3, 3]
    with refused(md.ResourceExhausted):
        client.table(f"{name}/second", 2048, DIM, rule=MOMENTUM, device="/device:GPU:*")
    with refused(md.ResourceExhausted):
        table.configure(rule=md.Adam(0.1), reset_slots=True)  # Its second slot does not fit.
    assert used_mib(client) == [0, 3, 3]
    table.push([0, 3071], np.ones((2, DIM), "float32"))
    assert_close(table.gather([0, 1, 3071])[:, 0], [-0.1, 0, -0.1])
    client.delete(name)
