"""python -m tests.limits overload|soak"""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path

from tests.limits.loads import assert_nothing_grew, overload, soak
from tests.support import MIB, TRANSPORTS
from tests.support.daemons import Daemons

_CAP_BYTES = 2 << 30


def full_overload(folder):
    """The clients need up to 7 GB of their own for shared memory."""
    peaks = []
    for transport, shared in itertools.product(TRANSPORTS, [False, True]):
        with Daemons(folder) as daemons:
            daemon = daemons.standalone("--memory-limit", "2GiB", "--metrics-port", 0)
            started_s = time.monotonic()
            peaks.append(overload(daemon, transport, shared, clients=64, size_bytes=100_000_000))
            who = "one shared client" if shared else "64 clients"
            print(f"{transport}, {who}: peak {peaks[-1] // MIB} MiB, {time.monotonic() - started_s:.0f} s", flush=True)
    assert max(peaks) < _CAP_BYTES


def full_soak(folder):
    with Daemons(folder) as daemons:
        daemon = daemons.standalone()
        before, after = soak(daemon, updates=1_000_000, reconnects=10_000)
        print(
            f"before: {before}\nafter: {after}\ngrowth: {after.anonymous_bytes / before.anonymous_bytes - 1:.1%}",
            flush=True,
        )
        assert_nothing_grew(daemon, before, after)


def main():
    loads = {"overload": full_overload, "soak": full_soak}
    parser = argparse.ArgumentParser(description="Loads a daemon that it starts itself, and checks what it uses.")
    parser.add_argument("load", choices=loads)
    for variable in [each for each in os.environ if each == "TF_CONFIG" or each.startswith("MOMENTUMD_")]:
        del os.environ[variable]
    with tempfile.TemporaryDirectory(prefix="momentumd-limits-") as folder:
        loads[parser.parse_args().load](Path(folder))


main()
