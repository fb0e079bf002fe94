"""Exchanges over gRPC. A stream is kept for the next one, because starting a call costs as much as a small step."""

import queue
import threading
from collections.abc import Iterable, Iterator
from itertools import chain
from time import monotonic
from typing import Any

import grpc

from momentumd._logic.deadline import Deadline
from momentumd._logic.fabric import Exchange
from momentumd_protos import frames, wire
from momentumd_protos.frames import Cursor
from momentumd_protos.v1.request_pb2 import Reply
from momentumd_protos.v1.worker_pb2 import Frame, Route

_WATCH_S = 0.05
_IDLE_S = 10.0


class _Stream:
    def __init__(self, stub: Any) -> None:
        self._outbox: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self._call = stub(chain.from_iterable(iter(self._outbox.get, None)))
        self.deadline: Deadline | None = None  # Of the exchange that is using it.
        self.used_s = monotonic()

    def end(self) -> None:
        self._call.cancel()
        self._outbox.put(None)

    def exchange(self, exchange: Exchange, route: Route | None, deadline: Deadline) -> Reply | None:
        """None if the stream ends with no whole reply."""
        head = Frame(request=exchange.request, route=route).SerializeToString()
        payload = frames.byte_views([array for _, array in exchange.send])
        data = Cursor(frames.byte_views([array for _, array in exchange.receive]))
        at_once = exchange.request.payload_bytes <= frames.UNASKED_BYTES_MAX
        self._outbox.put([frames.encode_frame(payload, head) if at_once else head])
        for message in self._call:
            frame, received = frames.decode_frame(message)
            data.write(received)
            if frame.HasField("reply"):
                return None if data.remaining else frame.reply
            if frame.go_ahead:
                self._outbox.put(_upload(payload, deadline))
            deadline.extend()
        return None


def _upload(payload: list[memoryview], deadline: Deadline) -> Iterator[bytes]:
    for chunk in Cursor(payload).chunks(frames.CHUNK_BYTES):
        yield frames.encode_frame(chunk)
        deadline.extend()


class StreamPool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[str, list[_Stream]] = {}  # By task, the longest idle first.
        self._busy: set[_Stream] = set()
        self._watching = False
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()
        self.end_streams()

    def exchange(self, stub: Any, exchange: Exchange, deadline: Deadline, route: Route | None, peer: str) -> Reply:
        stream = self._take(stub, exchange.task, deadline, peer)
        reply = None
        try:
            reply = stream.exchange(exchange, route, deadline)
        except grpc.RpcError as failure:
            ours = failure.code() is grpc.StatusCode.CANCELLED and not deadline.remaining_s()
            raise (wire.no_answer(peer) if ours else wire.error_from_rpc(failure, peer)) from None
        finally:
            with self._lock:
                self._busy.discard(stream)
                if reply is None or self._closed.is_set():
                    stream.end()
                else:
                    stream.deadline, stream.used_s = None, monotonic()
                    self._idle.setdefault(exchange.task, []).append(stream)
        if reply is None:
            raise wire.unreachable(peer, "its reply was cut short")
        return reply

    def _take(self, stub: Any, task: str, deadline: Deadline, peer: str) -> _Stream:
        with self._lock:
            try:
                stream = self._idle[task].pop() if self._idle.get(task) else _Stream(stub)
            except ValueError:
                raise wire.unreachable(peer, "its channel was closed") from None
            stream.deadline = deadline
            self._busy.add(stream)
            if not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, name="momentumd-deadlines", daemon=True).start()
        return stream

    def _watch(self) -> None:
        """gRPC's own deadline cannot move, and belongs to a whole call; so ours are kept here."""
        while not self._closed.wait(_WATCH_S):
            self.end_streams()
            with self._lock:
                self._watching = bool(self._busy or any(self._idle.values()))
                if not self._watching:
                    return

    def end_streams(self, idle_s: float = _IDLE_S) -> None:
        """Ends those that are late or have lain idle."""
        closed = self._closed.is_set()
        with self._lock:
            for stream in self._busy:
                if closed or (stream.deadline and not stream.deadline.remaining_s()):
                    stream.end()
            for streams in self._idle.values():
                while streams and (closed or monotonic() - streams[0].used_s > idle_s):
                    streams.pop(0).end()
