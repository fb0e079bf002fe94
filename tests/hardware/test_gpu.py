import pytest

import momentumd as md
from tests.support import MIB, refused, wait_until
from tests.support.arrays import (
    MOMENTUM,
    STREAMED_ELEMENTS,
    TRAINABLE,
    assert_close,
    assert_follows_the_rule,
    ones,
)
from tests.support.daemons import xla_children

pytestmark = pytest.mark.gpu


def test_every_dtype_follows_the_rule_on_a_real_gpu(serve_on):
    _, client = serve_on("gpu")
    for dtype in TRAINABLE:
        assert_follows_the_rule(client, dtype, "gpu:0", dtype)


def test_virtual_devices_divide_a_real_gpu(serve_on):
    virtual = {"virtual_devices": [{"memory_limit_mb": [16, 64]}]}
    _, client = serve_on("gpu", gpu_options={"visible_device_list": "0", "experimental": virtual})
    assert [device.memory_limit_bytes for device in client.list_devices()] == [16 * MIB, 64 * MIB]
    grads = {"w": ones(STREAMED_ELEMENTS)}
    with refused(md.ResourceExhausted):
        client.parameters("model", grads, rule=MOMENTUM, device="gpu:0")
    assert_close(client.parameters("model", grads, rule=MOMENTUM, device="gpu:1").step(grads)["w"], 0.9)


def test_real_gpu_is_taken_again_after_its_process_crashes(serve_on):
    daemon, client = serve_on("gpu")
    lost = client.variable("lost", ones(2), device="gpu:0")
    (child,) = xla_children(daemon.pid, "GPU")
    child.kill()
    wait_until(lambda: not child.is_running())
    with refused(md.DataLoss):
        lost.read()
    assert_follows_the_rule(client, "new", "gpu:0")
