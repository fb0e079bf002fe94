import contextlib
import random
import socket
from concurrent.futures import ThreadPoolExecutor

from benchmarks.relay import Relay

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
