"""Runs the benchmark in namespaces of its own.

The peers listen on every interface without authentication, and Ray has code that asks cloud metadata
servers about the machine; in here the only interface is loopback. When the first process ends, however
it ends, the kernel ends the others and frees their shared memory and network devices.
"""

import os
import shutil
import signal
import subprocess
import sys

_INSIDE = "BENCHMARKS_SANDBOX"
PEERS_NEED_IT = "The peers run only in a sandbox, which takes unshare, ip, and root or user namespaces."


def is_inside() -> bool:
    return _INSIDE in os.environ


def enter(module: str) -> None:
    """Replace this process with `python -m module` in a sandbox. Returns inside, or if none can be made."""
    if is_inside():
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
        os.environ["TMPDIR"] = "/dev/shm"  # So that temporary files go with the sandbox too.
        # The first process of a namespace ignores every signal that it has no handler for.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        return
    unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if os.geteuid() != 0:
        unshare.append("--map-root-user")
    if not (shutil.which("unshare") and shutil.which("ip")):
        return
    if subprocess.run([*unshare, "true"], capture_output=True).returncode == 0:
        command = [*unshare, sys.executable, "-m", module, *sys.argv[1:]]
        os.execvpe("unshare", command, os.environ | {_INSIDE: "1"})
