"""Daemons on real accelerators. Run these tests with `pytest -m "gpu or tpu"`."""

from pathlib import Path

import pytest

# For each type: JAX's platform, and the device files of which a host with that hardware has one.
HARDWARE = {"gpu": ("cuda", ["/dev/nvidia0"]), "tpu": ("tpu", ["/dev/accel0", "/dev/vfio/0"])}


@pytest.fixture
def serve_on(daemons, connect):
    """Starts a daemon on real hardware of one type, and gives it with a client; or skips the test."""

    def serve(device_type, **config):
        platform, files = HARDWARE[device_type]
        if not any(Path(file).exists() for file in files):
            pytest.skip(f"this host has no {device_type.upper()}")
        flags = daemons.server_def({"ps": [daemons.address()]}, default_session_config=config)
        daemon = daemons.serve(*flags, env={"JAX_PLATFORMS": platform})
        client = connect(daemon.address, timeout_s=120)
        if not (devices := client.list_devices(device_type)):
            pytest.skip(f"the daemon lists no {device_type.upper()}: {daemon.log()}")
        assert not any(device.emulated for device in devices)
        return daemon, client

    return serve
