"""A TCP relay that counts bytes, delays them and can limit their rate, for kernels that have no `tc netem`."""

import contextlib
import math
import queue
import socket
import threading
import time
from collections.abc import Sequence

CHUNK_BYTES = 1 << 20
CHUNKS_IN_FLIGHT_MAX = 1024  # For each direction of a connection.
CONNECT_TIMEOUT_S = 5
CHUNK_S = 0.005  # At a limited rate, the longest that one chunk takes to send.
BACKLOG_S = 0.02  # How far a connection is read ahead of that rate, so that a late thread leaves no gap.

Address = tuple[str, int]
Line = queue.Queue[tuple[float, bytes]]  # When each chunk is due. An empty chunk ends the stream.


class Direction:
    """One way along a link. All connections share its rate."""

    def __init__(self, delay_s: float, bytes_per_s: float | None):
        self.delay_s = delay_s
        self.chunk_bytes = min(CHUNK_BYTES, math.ceil(bytes_per_s * CHUNK_S)) if bytes_per_s else CHUNK_BYTES
        self.carried_bytes = 0
        self._bytes_per_s = bytes_per_s or math.inf
        self._free_at_s = -math.inf
        self._lock = threading.Lock()

    def book(self, size_bytes: int, now_s: float) -> float:
        """Returns when the last of these bytes leaves, behind all that were booked before."""
        with self._lock:
            self.carried_bytes += size_bytes
            self._free_at_s = max(self._free_at_s, now_s) + size_bytes / self._bytes_per_s
            return self._free_at_s


class Relay:
    """One link. It forwards each (listen, destination) pair, adding half the round trip in each direction."""

    def __init__(
        self, routes: Sequence[tuple[Address, Address]], round_trip_s: float, bytes_per_s: float | None = None
    ):
        self.up = Direction(round_trip_s / 2, bytes_per_s)  # Towards the destinations.
        self.down = Direction(round_trip_s / 2, bytes_per_s)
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
            for source, sink, direction in ((near, far, self.up), (far, near, self.down)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                line: Line = queue.Queue(CHUNKS_IN_FLIGHT_MAX)
                sink_gone = threading.Event()
                threads.append(
                    threading.Thread(target=_receive, args=(source, line, direction, sink_gone), daemon=True)
                )
                threads.append(threading.Thread(target=_deliver, args=(line, sink, sink_gone), daemon=True))
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()


class Relays:
    """Several links in one process, each made from the arguments of a `Relay`."""

    def __init__(self, settings: Sequence[tuple[Sequence[tuple[Address, Address]], float, float | None]]):
        self._relays = [Relay(*each) for each in settings]

    def carried_bytes(self) -> list[int]:
        return [relay.up.carried_bytes + relay.down.carried_bytes for relay in self._relays]


def _receive(source: socket.socket, line: Line, direction: Direction, sink_gone: threading.Event) -> None:
    """Stops once the sink has gone, so that bytes for a dead process do not go on filling the link."""
    with contextlib.suppress(OSError):
        while not sink_gone.is_set() and (chunk := source.recv(direction.chunk_bytes)):
            sent_s = direction.book(len(chunk), time.monotonic())
            line.put((sent_s + direction.delay_s, chunk))
            _sleep_until(sent_s - BACKLOG_S)
    line.put((time.monotonic() + direction.delay_s, b""))


def _deliver(line: Line, sink: socket.socket, sink_gone: threading.Event) -> None:
    while True:  # Until the empty chunk, even if the sink has gone, so that the receiver never blocks.
        due_s, chunk = line.get()
        _sleep_until(due_s)
        try:
            if chunk:
                sink.sendall(chunk)
            else:
                sink.shutdown(socket.SHUT_WR)
        except OSError:
            sink_gone.set()
        if not chunk:
            return


def _sleep_until(due_s: float) -> None:
    if (wait_s := due_s - time.monotonic()) > 0:
        time.sleep(wait_s)
