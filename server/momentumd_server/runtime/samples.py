"""Measures one step of a group now and then. Rounds are all measured, by their decider."""

import asyncio
import logging

from momentumd_common.norms import rough_squared_norm
from momentumd_protos.v1.rounds_pb2 import UpdateReport
from momentumd_server.concurrency import uninterrupted
from momentumd_server.devices.cpu import QUICK_BYTES_MAX
from momentumd_server.metrics.counters import Counters
from momentumd_server.runtime.ops import CheckedOp
from momentumd_server.runtime.store import StoredObject

log = logging.getLogger(__name__)

_INTERVAL_S = 1.0
_BYTES_PER_S = 20 << 20  # A larger gradient is measured less often, so that this takes under 1% of a core.


async def sample(op: CheckedOp, time_s: float, counters: Counters) -> None:
    """Call it under the lock, when the update is in the accounts and before its gradient is overwritten."""
    stored, size_bytes = op.stored, sum(access.nbytes for access in op.writes)
    stored.next_sample_s = time_s + max(_INTERVAL_S, size_bytes / _BYTES_PER_S)
    gradients = [access.data for access in op.writes if access.is_trained]
    if size_bytes > QUICK_BYTES_MAX:
        squared_norm = await uninterrupted(asyncio.to_thread(rough_squared_norm, gradients))
    else:
        squared_norm = rough_squared_norm(gradients)
    update = UpdateReport(
        version=stored.version,
        gradients=1,
        clipped=int(any(scale < 1 for scale in op.scales.values())),
        staleness=max(stored.version - 1 - op.seen_version, 0) if op.seen_version else 0,
        received_bytes=size_bytes,
        sent_bytes=sum(access.nbytes for access in op.reads),
    )
    note_update(stored, update, squared_norm, counters)


def note_update(stored: StoredObject, update: UpdateReport, squared_norm: float, counters: Counters) -> None:
    updates = stored.update_log.updates
    was_leap = bool(updates) and updates[-1].is_leap
    if stored.update_log.note(update, squared_norm):
        counters.norm_leaps += 1
        if not was_leap:
            message = "the norm of update %d of %s has leapt to %.3g"
            log.warning(message, update.version, stored.manifest, update.norm, extra={"event": "norm_leap"})
