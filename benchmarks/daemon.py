"""A momentumd daemon in a child process."""

import select
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from benchmarks.processes import Child, reserve_port

READY_TIMEOUT_S = 120  # A first start compiles the kernels.


def state_directory() -> "tempfile.TemporaryDirectory[str]":
    """On the repository's disk: the sandbox keeps other temporary files in memory, where a sync is free."""
    parent = Path(__file__).parent / "results"
    parent.mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="state-", dir=parent)


def make_credentials(folder: Path, *hosts: str) -> list[str]:
    """Gives the daemon's flags."""
    certs = [sys.executable, "-m", "momentumd_server", "certs", "--out", str(folder)]
    certs += [f"--host={host}" for host in hosts or ["localhost"]]
    subprocess.run(certs, check=True, stdout=subprocess.DEVNULL)
    files = {"--tls-ca": "ca.pem", "--tls-cert": "daemon.pem", "--tls-key": "daemon.key", "--token-file": "token"}
    return [f"{flag}={folder / file}" for flag, file in files.items()]


def read_metric(metrics_port: int, name: str) -> float:
    """Of one series, which `name` gives with its labels."""
    with urllib.request.urlopen(f"http://127.0.0.1:{metrics_port}/metrics") as page:
        lines = page.read().decode().splitlines()
    (line,) = (line for line in lines if line.startswith(f"{name} "))
    return float(line.rpartition(" ")[2])


class Daemon(Child):
    """One task, ready to serve once its `with` block is entered."""

    def __init__(self, flags: Sequence[str] = (), *, address: str = "", prefix: Sequence[str] = ()):
        self._reserved = ExitStack()
        self.address = address or f"127.0.0.1:{reserve_port(self._reserved)}"
        serve = [sys.executable, "-m", "momentumd_server", "serve", "--listen", self.address, "--insecure"]
        if "--state-dir" not in flags:
            serve += ["--durability", "none"]
        self._started_s = time.perf_counter()
        super().__init__([*prefix, *serve, *flags], stdout=subprocess.PIPE)

    def __enter__(self) -> Self:
        output = self.process.stdout
        assert output is not None
        try:
            readable, _, _ = select.select([output], [], [], READY_TIMEOUT_S)
            if not readable or b"serving on" not in output.readline():
                raise self.failure("the daemon did not become ready")
        except BaseException:
            self.__exit__()
            raise
        self.ready_s = time.perf_counter() - self._started_s
        return self

    def __exit__(self, *exception: object) -> None:
        with self._reserved:
            super().__exit__(*exception)
