"""A TCP relay that delays bytes without limiting their rate, for kernels that have no `tc netem`."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Sequence

CHUNK_BYTES = 1 << 20
CHUNKS_IN_FLIGHT_MAX = 1024  # For each direction of a connection.
CONNECT_TIMEOUT_S = 5

Address = tuple[str, int]
Line = queue.Queue[tuple[float, bytes]]  # When each chunk is due. An empty chunk ends the stream.


class Relay:
    """Forwards each (listen, destination) pair, adding half the round trip in each direction."""

    def __init__(self, routes: Sequence[tuple[Address, Address]], round_trip_s: float):
        self._delay_s = round_trip_s / 2
        self._listeners = [socket.create_server(listen) for listen, _ in routes]
        for listener, (_, destination) in zip(self._listeners, routes, strict=True):
            threading.Thread(target=self._accept, args=(listener, destination), daemon=True).start()

    def addresses(self) -> list[Address]:
        return [listener.getsockname() for listener in self._listeners]

    def close(self) -> None:
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)  # Wakes the thread in accept.
            listener.close()

    def _accept(self, listener: socket.socket, destination: Address) -> None:
        with contextlib.suppress(OSError):
            while True:  # Until the listener is closed.
                near, _ = listener.accept()
                threading.Thread(target=self._join, args=(near, destination), daemon=True).start()

    def _join(self, near: socket.socket, destination: Address) -> None:
        with (
            near,
            contextlib.suppress(OSError),
            socket.create_connection(destination, CONNECT_TIMEOUT_S) as far,
        ):
            far.settimeout(None)
            threads = []
            for source, sink in ((near, far), (far, near)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                line: Line = queue.Queue(CHUNKS_IN_FLIGHT_MAX)
                threads.append(threading.Thread(target=self._receive, args=(source, line), daemon=True))
                threads.append(threading.Thread(target=_deliver, args=(line, sink), daemon=True))
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    def _receive(self, source: socket.socket, line: Line) -> None:
        with contextlib.suppress(OSError):
            while chunk := source.recv(CHUNK_BYTES):
                line.put((time.monotonic() + self._delay_s, chunk))
        line.put((time.monotonic() + self._delay_s, b""))


def _deliver(line: Line, sink: socket.socket) -> None:
    while True:  # Until the empty chunk, even if the sink has gone, so that the receiver never blocks.
        due_s, chunk = line.get()
        if (wait_s := due_s - time.monotonic()) > 0:
            time.sleep(wait_s)
        with contextlib.suppress(OSError):
            if chunk:
                sink.sendall(chunk)
            else:
                sink.shutdown(socket.SHUT_WR)
        if not chunk:
            return
