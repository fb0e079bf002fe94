"""What tests share."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Barrier

import pytest

TRANSPORTS = ("shm", "tcp", "grpc", "master")
PS_0, PS_1 = "/job:ps/task:0", "/job:ps/task:1"
MIB = 2**20


def wait_until(condition, timeout_s=20):
    """The first true result of `condition()`."""
    until_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < until_s, f"{condition} is still false after {timeout_s} s"
        time.sleep(0.01)
    return result


@contextmanager
def refused(kind, reason=None, match=None):
    """`pytest.raises`, which also checks the error's stable reason."""
    with pytest.raises(kind, match=match) as caught:
        yield caught
    assert reason in (None, caught.value.reason)


def together(count, work):
    """The results of `work(index)` on `count` threads that start at the same moment."""
    barrier = Barrier(count)

    def run(index):
        barrier.wait(20)
        return work(index)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(run, range(count)))


def device_name(task, device="CPU:0", job="ps"):
    return f"/job:{job}/replica:0/task:{task}/device:{device}"


def memfds_of(pid):
    """The inodes of the shared regions that a process has open or mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    found = {int(line.split()[4]) for line in lines if "memfd:momentumd" in line}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd:momentumd" in os.readlink(link):
                found.add(link.stat().st_ino)
    return found
