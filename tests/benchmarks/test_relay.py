import contextlib
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.relay import Direction, Relay

TIMEOUT_S = 30


def read_to_end(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as stream:
        return stream.read()


def reply_in_reverse(listener: socket.socket) -> None:
    listener.settimeout(TIMEOUT_S)
    with listener.accept()[0] as connection:
        connection.settimeout(TIMEOUT_S)
        connection.sendall(read_to_end(connection)[::-1])


def test_relay_delivers_bytes_intact_and_then_the_end_of_the_stream() -> None:
    message = random.Random(0).randbytes(5_000_001)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        contextlib.closing(Relay([(("127.0.0.1", 0), listener.getsockname())], 0.002)) as relay,
        ThreadPoolExecutor(1) as pool,
        socket.create_connection(relay.addresses()[0], TIMEOUT_S) as connection,
    ):
        pool.submit(reply_in_reverse, listener)
        connection.sendall(message)
        connection.shutdown(socket.SHUT_WR)
        assert read_to_end(connection) == message[::-1]
        assert (relay.up.carried_bytes, relay.down.carried_bytes) == (len(message), len(message))


def test_bytes_queue_behind_each_other_and_an_idle_link_saves_nothing_up() -> None:
    direction = Direction(delay_s=0, bytes_per_s=1000)
    assert [direction.book(500, now_s) for now_s in (0, 0, 10)] == [0.5, 1, 10.5]


def test_connections_share_the_links_rate() -> None:
    size_bytes, bytes_per_s = 200_000, 2e6
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        contextlib.closing(Relay([(("127.0.0.1", 0), listener.getsockname())] * 2, 0, bytes_per_s)) as relay,
        ThreadPoolExecutor(2) as pool,
    ):

        def upload(address: tuple[str, int]) -> None:
            with socket.create_connection(address, TIMEOUT_S) as connection:
                connection.sendall(bytes(size_bytes))

        listener.settimeout(TIMEOUT_S)
        started_s = time.monotonic()
        pool.map(upload, relay.addresses())
        for _ in relay.addresses():
            with listener.accept()[0] as connection:
                assert len(read_to_end(connection)) == size_bytes
        assert time.monotonic() - started_s >= 2 * size_bytes / bytes_per_s


def test_a_sender_learns_that_its_receiver_has_gone() -> None:
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        contextlib.closing(Relay([(("127.0.0.1", 0), listener.getsockname())], 0.002, 1e7)) as relay,
        socket.create_connection(relay.addresses()[0], TIMEOUT_S) as connection,
    ):
        listener.settimeout(TIMEOUT_S)
        listener.accept()[0].close()
        with pytest.raises(ConnectionError):
            connection.sendall(bytes(50_000_000))
