"""The two lanes to a task. Each keeps a pool of connections, and opens one for every thread that needs it."""

import socket
import weakref
from contextlib import suppress

from momentumd._calls.threads import Threads
from momentumd._transport.channel import Channel
from momentumd._transport.copies import copy_arrays
from momentumd._transport.lane_socket import LaneSocket
from momentumd_common import frames
from momentumd_common.deadline import Deadline
from momentumd_common.exchange import Exchange
from momentumd_common.frames import Cursor
from momentumd_common.regions import Region
from momentumd_protos.v1.request_pb2 import Reply
from momentumd_protos.v1.worker_pb2 import Fallback, LaneOffer, OfferLanesRequest

_DIAL_TIMEOUT_S = 2.0  # A firewall that drops packets must not use up the call's time.
_SCRATCH_BYTES_LEAST = 16 << 20


class LaneUnusable(Exception):
    def __init__(self, reason: Fallback.Reason, detail: object) -> None:
        super().__init__(str(detail))
        self.reason = reason


class Lane:
    name: str

    def __init__(self, channel: Channel, threads: Threads) -> None:
        self._channel = channel
        self._threads = threads
        self._idle: list[LaneSocket] = []
        self._idle_in_place: weakref.WeakKeyDictionary[Region, list[LaneSocket]] = weakref.WeakKeyDictionary()

    def close(self) -> None:
        self._idle.clear()
        self._idle_in_place.clear()

    def probe(self, deadline: Deadline) -> None:
        """Opens a first connection, or raises LaneUnusable."""
        raise NotImplementedError

    def has_idle(self, exchange: Exchange) -> bool:
        return bool(self._idle)

    def send(self, exchange: Exchange, deadline: Deadline) -> LaneSocket:
        """Raises LaneUnusable, having sent nothing, if it needs another connection and cannot have one."""
        raise NotImplementedError

    def exchange(self, exchange: Exchange, deadline: Deadline) -> Reply:
        """Sends the request, unless it is pending, and receives its reply."""
        raise NotImplementedError

    def _dial(self, offer: LaneOffer, timeout_s: float) -> socket.socket:
        raise NotImplementedError

    def _open(self, connection: LaneSocket, offer: LaneOffer, region: Region | None, deadline: Deadline) -> Reply:
        return connection.open(offer.ticket, region.fd if region else None, deadline)

    def _connect(self, region: Region | None, deadline: Deadline) -> LaneSocket:
        offer = self._channel.call("OfferLanes", OfferLanesRequest(), deadline)
        brief = Deadline(min(_DIAL_TIMEOUT_S, max(deadline.remaining_s() / 2, 1e-3)))
        try:
            connection = LaneSocket(self._dial(offer, brief.timeout_s), offer.spin_s, self._channel.peer)
        except OSError as error:
            raise LaneUnusable(Fallback.UNREACHABLE, error) from None
        brief.extend()
        try:
            reply = self._open(connection, offer, region, brief)
        except OSError as error:
            raise LaneUnusable(Fallback.UNREACHABLE, str(error) or "no answer") from None
        if reply.HasField("failure"):
            raise LaneUnusable(Fallback.REFUSED, reply.failure.message)
        return connection


class TcpLane(Lane):
    name = "tcp"

    def probe(self, deadline: Deadline) -> None:
        self._idle.append(self._connect(None, deadline))

    def send(self, exchange: Exchange, deadline: Deadline) -> LaneSocket:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect(None, deadline)
        connection.send(exchange.request.SerializeToString(), frames.byte_views([array for _, array in exchange.send]))
        return connection

    def exchange(self, exchange: Exchange, deadline: Deadline) -> Reply:
        data = Cursor(frames.byte_views([array for _, array in exchange.receive])) if exchange.receive else None
        connection: LaneSocket = exchange.pending or self.send(exchange, deadline)
        exchange.pending = None
        reply = connection.receive(data, deadline)
        self._idle.append(connection)
        return reply

    def _dial(self, offer: LaneOffer, timeout_s: float) -> socket.socket:
        if not offer.tcp_port:
            raise LaneUnusable(Fallback.NOT_OFFERED, "the task does not offer it")
        if self._channel.identity.tls and not offer.HasField("encryption"):  # As behind a proxy that ends TLS.
            raise LaneUnusable(Fallback.NOT_OFFERED, "the task offers it only in the clear, and this client uses TLS")
        connected = socket.create_connection((self._channel.address.host, offer.tcp_port), timeout_s)
        frames.tune_lane_socket(connected)
        return connected

    def _open(self, connection: LaneSocket, offer: LaneOffer, region: Region | None, deadline: Deadline) -> Reply:
        if offer.HasField("encryption"):
            return connection.open_encrypted(offer.encryption, deadline)
        return super()._open(connection, offer, region, deadline)


class SharedMemoryLane(Lane):
    """A connection is tied to one region: its own scratch memory, or a trainer's `Buffers`."""

    name = "shm"

    def probe(self, deadline: Deadline) -> None:
        self._idle.append(self._with_scratch(0, deadline))

    def has_idle(self, exchange: Exchange) -> bool:
        return bool(self._idle_in_place.get(exchange.region) if exchange.region else self._idle)

    def send(self, exchange: Exchange, deadline: Deadline) -> LaneSocket:
        if region := exchange.region:
            connection = self._tied_to(region, deadline)
            region.borrowers.append(connection)
        else:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._with_scratch(exchange.extent, deadline)
            if connection.scratch.memory.size < exchange.extent:
                connection = self._with_scratch(exchange.extent, deadline)
            copy_arrays(connection.scratch, exchange.send, self._threads, deadline, inward=True)
        connection.send(exchange.request.SerializeToString(), ())
        return connection

    def exchange(self, exchange: Exchange, deadline: Deadline) -> Reply:
        connection: LaneSocket = exchange.pending or self.send(exchange, deadline)
        exchange.pending = None
        reply = connection.receive(None, deadline)
        if region := exchange.region:
            region.borrowers.remove(connection)
            self._idle_in_place.setdefault(region, []).append(connection)
        else:
            if exchange.receive:
                copy_arrays(connection.scratch, exchange.receive, self._threads, deadline, inward=False)
            self._idle.append(connection)
        return reply

    def _tied_to(self, region: Region, deadline: Deadline) -> LaneSocket:
        """Connections from before the region was detached have its old memory, and are dropped."""
        try:
            while (connection := self._idle_in_place[region].pop()).generation != region.generation:
                connection.close()
        except LookupError:
            connection = self._connect(region, deadline)
            connection.generation = region.generation
        return connection

    def _with_scratch(self, size_bytes: int, deadline: Deadline) -> LaneSocket:
        try:
            scratch = Region(max(_SCRATCH_BYTES_LEAST, 1 << size_bytes.bit_length()))
        except OSError as error:
            raise LaneUnusable(Fallback.NO_MEMORY, error) from None
        connection = self._connect(scratch, deadline)
        connection.scratch = scratch
        return connection

    def _dial(self, offer: LaneOffer, timeout_s: float) -> socket.socket:
        if not offer.socket_name:
            raise LaneUnusable(Fallback.NOT_OFFERED, "the task does not offer it")
        connected = socket.socket(socket.AF_UNIX)
        connected.settimeout(timeout_s)
        with suppress(OSError):
            connected.connect("\0" + offer.socket_name)
            return connected
        connected.close()
        raise OSError("the task is on another host, or in another container")
