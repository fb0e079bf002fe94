"""How soon a daemon with 1 GiB of state answers again, when it is killed while taking updates."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import momentumd as md
from benchmarks.daemon import Daemon, state_directory
from benchmarks.workloads import WrongResult

GROUPS = 8
GROUP_ELEMENTS = 16 << 20  # As float32 and with a slot, 128 MiB.
RULE = md.Momentum(lr=1, momentum=1)  # n gradients of 1 leave -n(n+1)/2, if the slot comes back too.
TIMEOUT_S = 120

# The elements in a gradient, and how many of them fill the journal to where the next snapshot would trim it.
JOURNALS = {"large updates": (GROUP_ELEMENTS, 15), "small updates": (256, 10_000)}


def measure(*, quick: bool) -> dict[str, float]:
    with state_directory() as folder:
        flags = ["--state-dir", folder]
        with Daemon(flags) as daemon, md.connect(daemon.address) as client:
            for index in range(GROUPS):
                client.parameters(f"state-{index}", {"w": np.zeros(GROUP_ELEMENTS, np.float32)}, rule=RULE)
            client.parameters("small", {"w": np.zeros(256, np.float32)}, rule=RULE)
            client.save(timeout_s=TIMEOUT_S)
        return {
            label: _seconds_to_answer(flags, elements, 2 if quick else updates)
            for label, (elements, updates) in JOURNALS.items()
        }


def _seconds_to_answer(flags: list[str], elements: int, updates: int) -> float:
    grads = {"w": np.ones(elements, np.float32)}
    with (
        ThreadPoolExecutor(1) as thread,
        Daemon(flags) as daemon,
        md.connect(daemon.address, timeout_s=TIMEOUT_S) as client,
    ):
        small = client.parameters("small")
        group = client.parameters("state-0") if elements == GROUP_ELEMENTS else small
        for _ in range(updates):
            group.push(grads)
        last = thread.submit(group.push, grads)
        killed_s = time.perf_counter()
        daemon.process.kill()
        daemon.process.wait()
        with Daemon(flags, address=daemon.address):
            small.pull()
            seconds = time.perf_counter() - killed_s
            last.result()
            values = group.pull()
    if values.version != updates + 1 or not np.allclose(values["w"], -(updates + 1) * (updates + 2) / 2, rtol=1e-3):
        raise WrongResult(f"{updates + 1} updates came back as {values['w'][0]}, at version {values.version}")
    return seconds
