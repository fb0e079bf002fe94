"""Objects that live in child processes, which can be paused and are always cleaned up."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

import psutil

CALL_TIMEOUT_S = 300
EXIT_TIMEOUT_S = 10
LOG_TAIL_CHARACTERS = 4000
CHILD_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}


class ChildFailed(Exception):
    pass


def reserve_port(stack: contextlib.ExitStack) -> int:
    """A loopback port that a server may bind, and that the system gives to nobody else until `stack` closes."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return int(holder.getsockname()[1])


class Child:
    """A process and its descendants. Its output is kept, to be shown if it fails."""

    def __init__(self, command: Sequence[str], **popen_arguments: Any):
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 - closed on exit
        self._paused: list[psutil.Process] = []
        self.process = subprocess.Popen(
            command,
            env=os.environ | CHILD_ENVIRONMENT,
            **{"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log} | popen_arguments,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        family = self._family()
        try:
            self.resume()
            self.ask_to_exit()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(EXIT_TIMEOUT_S)
        finally:
            _signal_each(family, psutil.Process.kill)
            self.process.wait()
            self._log.close()

    def ask_to_exit(self) -> None:
        self.process.terminate()

    def pause(self) -> None:
        self._paused = self._family()
        _signal_each(self._paused, psutil.Process.suspend)

    def resume(self) -> None:
        _signal_each(self._paused, psutil.Process.resume)
        self._paused = []

    def failure(self, what: str) -> ChildFailed:
        self._log.seek(0)
        output = self._log.read()[-LOG_TAIL_CHARACTERS:]
        return ChildFailed(f"{what}\nThe end of its output:\n{output}" if output else what)

    def memory_mb(self, field: str) -> float:
        """A field of /proc/PID/status, such as VmRSS, in millions of bytes."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) * 1024 / 1e6

    def _family(self) -> list[psutil.Process]:
        if self.process.poll() is not None:
            return []
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]


def _signal_each(processes: list[psutil.Process], send: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            send(process)


class Remote(Child):
    """`build(*arguments)` in a new interpreter, started under the command `prefix`.

    Building goes on in the background, so that several children can start at once. If the object has a
    `close` method, it is called at the end.
    """

    def __init__(
        self, build: Callable[..., object], *arguments: object, prefix: Sequence[str] = (), python: str = sys.executable
    ):
        self._pipe, far_end = Pipe()
        with far_end:
            command = [*prefix, python, "-m", __name__, str(far_end.fileno())]
            super().__init__(command, pass_fds=[far_end.fileno()])
        self._name = build.__name__
        self._built = False
        self._pipe.send((build, arguments))

    def wait_until_built(self) -> None:
        if not self._built:
            self.result()
            self._built = True

    def call(self, method: str, *arguments: object) -> Any:
        self.submit(method, *arguments)
        return self.result()

    def submit(self, method: str, *arguments: object) -> None:
        self.wait_until_built()
        try:
            self._pipe.send((method, arguments))
        except ConnectionError:
            raise self.failure(f"{self._name} died with status {self.process.wait()}") from None

    def result(self) -> Any:
        if not self._pipe.poll(CALL_TIMEOUT_S):
            raise self.failure(f"{self._name} gave no answer in {CALL_TIMEOUT_S} s")
        try:
            succeeded, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise self.failure(f"{self._name} died") from None
        if not succeeded:
            raise self.failure(f"{self._name} failed:\n{value}")
        return value

    def ask_to_exit(self) -> None:
        self._pipe.close()


def as_built(remotes: Iterable[Remote]) -> Iterator[Remote]:
    """Each of `remotes`, as soon as it is built."""
    remotes = list(remotes)
    building = {remote._pipe: remote for remote in remotes if not remote._built}
    yield from [remote for remote in remotes if remote._built]
    while building:
        if not wait(building, CALL_TIMEOUT_S):
            raise next(iter(building.values())).failure(f"a child did not start in {CALL_TIMEOUT_S} s")
        remote = building.pop(next(pipe for pipe in building if pipe.poll()))
        remote.wait_until_built()
        yield remote


def serve(pipe: Connection) -> None:
    subject = None
    try:
        build, arguments = pipe.recv()
        subject = build(*arguments)
        pipe.send((True, None))
        while True:  # Until the parent closes the pipe.
            method, arguments = pipe.recv()
            pipe.send((True, getattr(subject, method)(*arguments)))
    except (EOFError, KeyboardInterrupt):
        pass
    except Exception:
        pipe.send((False, traceback.format_exc()))
    finally:
        if hasattr(subject, "close"):
            subject.close()


if __name__ == "__main__":
    try:
        serve(Connection(int(sys.argv[1])))
    finally:
        os._exit(0)  # The peers' exit handlers wait for partners that have gone.
