"""Blocking gRPC to one task: plain calls, and exchanges that are made there or forwarded from there."""

import threading
from collections.abc import Iterator
from typing import Any, cast

import grpc
from google.protobuf.message import Message

from momentumd._logic.deadline import Deadline
from momentumd._logic.fabric import Exchange
from momentumd_protos import frames, wire
from momentumd_protos.frames import Cursor
from momentumd_protos.names import Address
from momentumd_protos.v1.request_pb2 import Reply
from momentumd_protos.v1.worker_pb2 import Frame, Route


class Channel:
    def __init__(self, address: Address, peer: str) -> None:
        self.address = address
        self.peer = peer  # How errors name the other end.
        self._channel = grpc.insecure_channel(f"dns:///{address}", wire.CHANNEL_OPTIONS)
        self._stubs: dict[str, Any] = {}

    def close(self) -> None:
        self._channel.close()

    def call(self, method: str, request: Message, deadline: Deadline, expected_task: str = "") -> Any:
        metadata = [(wire.TASK_KEY, expected_task)] if expected_task else None
        return wire.METHODS[method].reply.FromString(
            self._unary(method, request.SerializeToString(), deadline, self.peer, metadata)
        )

    def exchange(self, exchange: Exchange, deadline: Deadline, route: Route | None = None, peer: str = "") -> Reply:
        """With `route`, this task is a master that forwards the request to `peer`."""
        peer = peer or self.peer
        head = Frame(request=exchange.request, route=route).SerializeToString()
        payload = frames.byte_views([array for _, array in exchange.send])
        data = Cursor(frames.byte_views([array for _, array in exchange.receive]))
        if max(exchange.request.payload_bytes, data.remaining) <= frames.UNARY_BYTES_BEST:
            method = "Forward" if route else "Execute"
            frame, received = frames.decode_frame(
                self._unary(method, frames.encode_frame(payload, head), deadline, peer)
            )
            data.write(received)
        else:
            frame = self._stream("ForwardStream" if route else "ExecuteStream", head, payload, data, deadline, peer)
        if data.remaining or not frame.HasField("reply"):
            raise wire.unreachable(peer, "its reply was cut short")
        return frame.reply

    def _stub(self, name: str) -> Any:
        if name not in self._stubs:
            method = wire.METHODS[name]
            self._stubs[name] = (self._channel.stream_stream if method.streams else self._channel.unary_unary)(
                method.path
            )
        return self._stubs[name]

    def _unary(self, method: str, message: bytes, deadline: Deadline, peer: str, metadata: Any = None) -> bytes:
        try:
            if not deadline.cancellable:  # A future costs a thread hop.
                return cast(bytes, self._stub(method)(message, timeout=deadline.remaining_s(), metadata=metadata))
            call = self._stub(method).future(message, timeout=deadline.remaining_s(), metadata=metadata)
            with deadline.aborting(call.cancel):
                return cast(bytes, call.result())
        except grpc.RpcError as failure:
            raise wire.error_from_rpc(failure, peer) from None
        except (grpc.FutureCancelledError, ValueError):
            raise wire.unreachable(peer, "the call was cancelled, or its channel closed") from None

    def _stream(
        self, method: str, head: bytes, payload: list[memoryview], data: Cursor, deadline: Deadline, peer: str
    ) -> Frame:
        go_ahead, finished = threading.Event(), threading.Event()

        def upload() -> Iterator[bytes]:
            yield head
            for chunk in Cursor(payload).chunks(frames.CHUNK_BYTES):
                go_ahead.wait()
                if finished.is_set():
                    return
                yield frames.encode_frame(chunk)
                deadline.extend()

        def watch() -> None:
            # gRPC's own deadline cannot move, and a transfer that makes progress must go on.
            while (remaining_s := deadline.remaining_s()) and not finished.wait(remaining_s):
                pass
            call.cancel()

        try:
            call = self._stub(method)(upload())
        except ValueError:
            raise wire.unreachable(peer, "its channel was closed") from None
        threading.Thread(target=watch, name="momentumd-deadline", daemon=True).start()
        frame = Frame()
        try:
            with deadline.aborting(call.cancel):
                for message in call:
                    frame, received = frames.decode_frame(message)
                    data.write(received)
                    go_ahead.set()
                    deadline.extend()
        except grpc.RpcError as failure:
            raise (wire.error_from_rpc(failure, peer) if deadline.remaining_s() else wire.no_answer(peer)) from None
        finally:
            finished.set()
            go_ahead.set()
        return frame
