"""Objects in processes forked from a server that has imported PyTorch, so that one starts in a moment."""

import multiprocessing.forkserver
from collections.abc import Callable
from typing import Any, Self

from benchmarks.processes import CALL_TIMEOUT_S, ChildFailed, serve

_CONTEXT = multiprocessing.get_context("forkserver")
# Otherwise each fork would import the last two itself: for its first optimizer, and for its first encrypted lane.
_CONTEXT.set_forkserver_preload(["benchmarks.diloco_trainer", "torch._dynamo", "momentumd_common.encrypted_socket"])


def stop_server() -> None:
    """Call it once all forks have ended. Otherwise the server lasts as long as this process."""
    multiprocessing.forkserver._forkserver._stop()  # The standard library has no public way.


class Forked:
    """`build(*arguments)` in a fork, with the calls of a `Remote`. It ends by SIGKILL."""

    def __init__(self, build: Callable[..., object], *arguments: object):
        self._pipe, far_end = _CONTEXT.Pipe()
        with far_end:
            self._process = _CONTEXT.Process(target=serve, args=(far_end,), daemon=True)
            self._process.start()
        self._name = build.__name__
        self._built = False
        self._pipe.send((build, arguments))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def wait_until_built(self) -> None:
        if not self._built:
            self._receive()
            self._built = True

    def submit(self, method: str, *arguments: object) -> None:
        """Does not wait for the object to be built."""
        self._pipe.send((method, arguments))

    def result(self) -> Any:
        self.wait_until_built()
        return self._receive()

    def raise_if_failed(self) -> None:
        """Does not wait. It drops results, so it is for calls that never return."""
        while self._pipe.poll():
            self._receive()
            self._built = True

    def _receive(self) -> Any:
        if not self._pipe.poll(CALL_TIMEOUT_S):
            raise ChildFailed(f"{self._name} gave no answer in {CALL_TIMEOUT_S} s")
        try:
            succeeded, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise ChildFailed(f"{self._name} died") from None
        if not succeeded:
            raise ChildFailed(f"{self._name} failed:\n{value}")
        return value
