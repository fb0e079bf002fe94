"""Memory that two processes share, and that neither can pull from under the other."""

import fcntl
import functools
import mmap
import os
import weakref
from typing import Any

import numpy as np

from momentumd_protos.dtypes import BYTE, Array
from momentumd_protos.errors import InvalidArgument

ALIGNMENT_BYTES = 64


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT_BYTES) * ALIGNMENT_BYTES


class Region:
    """A sealed memfd. It has no name to leak, and is not counted against /dev/shm. Untouched pages cost nothing."""

    def __init__(self, size: int) -> None:
        if not hasattr(os, "memfd_create"):
            raise OSError("this system has no memfd_create")
        self.fd = os.memfd_create("momentumd", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self.fd)
        os.ftruncate(self.fd, max(size, 1))
        fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        self.mapping = mmap.mmap(self.fd, 0)
        self.memory: Array = np.frombuffer(self.mapping, BYTE)


def map_sealed(fd: int) -> Array:
    """Maps a region. It is unmapped when the last view of it goes.

    Touching a page that has been truncated away, or a huge page that cannot be had, kills a process with SIGBUS.
    So only an ordinary memfd that can never shrink is accepted.
    """
    try:
        status = os.fstat(fd)
        if status.st_dev == _memfd_device() and fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            return np.frombuffer(mmap.mmap(fd, 0), BYTE)
    except (OSError, ValueError, OverflowError) as error:
        raise InvalidArgument(f"the shared memory cannot be mapped: {error}", "BAD_REGION") from None
    raise InvalidArgument("shared memory must be a memfd that is sealed against shrinking", "BAD_REGION")


def forget_pages(memory: Array) -> None:
    """Takes a mapped region's pages out of this process's resident memory. Their contents stay."""
    base: Any = memory.base
    getattr(base, "obj", base).madvise(mmap.MADV_DONTNEED)


@functools.cache
def _memfd_device() -> int:
    with open(os.memfd_create("momentumd"), "rb") as file:
        return os.fstat(file.fileno()).st_dev
