"""Faults that hold a real daemon still."""

import errno
import os
from contextlib import contextmanager

from tests.support import wait_until


@contextmanager
def stuck_reading(path):
    """Makes a file a pipe until the context ends. Gives a function that waits for a reader to be stuck on it."""
    content, kept, writers = path.read_bytes(), path.with_name("kept"), []
    os.link(path, kept)
    os.mkfifo(pipe := path.with_name("pipe"))
    pipe.replace(path)

    def has_reader():
        try:
            writers.append(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
        except OSError as error:
            assert error.errno == errno.ENXIO
        return writers

    try:
        yield lambda: wait_until(has_reader)
    finally:
        kept.replace(path)
        for writer in writers:
            os.set_blocking(writer, True)
            os.write(writer, content)
            os.close(writer)
