"""The yardstick for a link: one TCP connection that carries a buffer up and then down again."""

import socket
import threading
import time

import numpy as np

from benchmarks.workloads import WrongResult


class PlainServer:
    """Serves one client."""

    def __init__(self, address: tuple[str, int], size_bytes: int):
        listener = socket.create_server(address)
        threading.Thread(target=self._echo, args=(listener, bytearray(size_bytes)), daemon=True).start()

    def _echo(self, listener: socket.socket, buffer: bytearray) -> None:
        with listener, listener.accept()[0] as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while _fill(connection, buffer):
                connection.sendall(buffer)


class PlainClient:
    """Has a Driver's methods, so that it takes its turns among them."""

    def __init__(self, address: tuple[str, int], size_bytes: int):
        self._connection = socket.create_connection(address)
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sent = np.random.default_rng(0).bytes(size_bytes)
        self._received = bytearray(size_bytes)

    def run(self, duration_s: float) -> list[float]:
        times_ms: list[float] = []
        while not times_ms or sum(times_ms) < duration_s * 1e3:
            started_s = time.perf_counter()
            self._connection.sendall(self._sent)
            if not _fill(self._connection, self._received):
                raise ConnectionError("the plain server hung up")
            times_ms.append((time.perf_counter() - started_s) * 1e3)
        return times_ms

    def check(self) -> None:
        if self._received != self._sent:
            raise WrongResult("the link changed the bytes")

    def close(self) -> None:
        self._connection.close()


def _fill(connection: socket.socket, buffer: bytearray) -> bool:
    """False if the stream ended first."""
    missing = memoryview(buffer)
    while missing:
        count = connection.recv_into(missing, 0, socket.MSG_WAITALL)
        if count == 0:
            return False
        missing = missing[count:]
    return True
