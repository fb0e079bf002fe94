"""Blocking gRPC to one task: plain calls, and exchanges that are made there or forwarded from there."""

from typing import Any

import grpc
from google.protobuf.message import Message

from momentumd._logic.deadline import Deadline
from momentumd._logic.fabric import Exchange
from momentumd._transport.streams import StreamPool
from momentumd_protos import wire
from momentumd_protos.names import Address
from momentumd_protos.v1.request_pb2 import Reply
from momentumd_protos.v1.worker_pb2 import Route


class Channel:
    def __init__(self, address: Address, peer: str) -> None:
        self.address = address
        self.peer = peer  # How errors name the other end.
        self._channel = grpc.insecure_channel(f"dns:///{address}", wire.CHANNEL_OPTIONS)
        self._streams = StreamPool()
        self._stubs: dict[str, Any] = {}

    def close(self) -> None:
        self._streams.close()
        self._channel.close()

    def call(self, method: str, request: Message, deadline: Deadline, expected_task: str = "") -> Any:
        metadata = [(wire.TASK_KEY, expected_task)] if expected_task else None
        try:
            call = self._stub(method).future(request.SerializeToString(), deadline.remaining_s(), metadata)
            with deadline.aborting(call.cancel):
                return wire.METHODS[method].reply.FromString(call.result())
        except grpc.RpcError as failure:
            raise wire.error_from_rpc(failure, self.peer) from None
        except (grpc.FutureCancelledError, ValueError):
            raise wire.unreachable(self.peer, "the call was cancelled, or its channel closed") from None

    def exchange(self, exchange: Exchange, deadline: Deadline, route: Route | None = None, peer: str = "") -> Reply:
        """With `route`, this task is a master that forwards the request to `peer`."""
        stub = self._stub("ForwardStream" if route else "ExecuteStream")
        return self._streams.exchange(stub, exchange, deadline, route, peer or self.peer)

    def _stub(self, name: str) -> Any:
        if name not in self._stubs:
            method = wire.METHODS[name]
            self._stubs[name] = (self._channel.stream_stream if method.streams else self._channel.unary_unary)(
                method.path
            )
        return self._stubs[name]
