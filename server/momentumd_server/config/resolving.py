"""Waits for a task's own name. A scheduler may publish it, or move it here, only after the process has started."""

import asyncio
import errno
import logging
import socket
import time
from contextlib import suppress

from momentumd_protos.errors import FailedPrecondition
from momentumd_protos.names import Address

log = logging.getLogger(__name__)

_RETRY_S = 0.5


async def wait_for_own_name(address: Address, timeout_s: float, stopping: asyncio.Event) -> bool:
    """Returns True once the host is this machine, or False if `stopping` is set first."""
    if address.is_ip:
        return True
    until_s, reported = time.monotonic() + timeout_s, ""
    while obstacle := await asyncio.to_thread(_obstacle, address.host):
        if time.monotonic() >= until_s:
            raise FailedPrecondition(
                f"cannot listen on {address}: after {timeout_s:g} s, {obstacle}; "
                "check the task's index, or give --listen or a longer --resolve-timeout",
                "CANNOT_LISTEN",
            )
        if obstacle != reported:
            log.warning("%s; waiting up to %g s for that to change", reported := obstacle, timeout_s)
        with suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), _RETRY_S)
            return False
    return True


def _obstacle(host: str) -> str | None:
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except OSError as error:
        return f"{host} does not resolve ({error.strerror})"
    for family, kind, _, _, endpoint in found:
        try:
            with socket.socket(family, kind) as probe:
                probe.bind(endpoint)
        except OSError as error:
            if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                continue
        return None  # Any other failure is for the real bind to report.
    return f"{host} is at {', '.join(sorted({str(each[4][0]) for each in found}))}, which is not this machine"
