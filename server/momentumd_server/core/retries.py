"""The record of applied updates, which lets a retried one be applied once."""

import math
from collections import OrderedDict
from dataclasses import dataclass, field

from momentumd_protos.errors import FailedPrecondition, Unavailable

APPLIED_PER_CLIENT_MAX = 100_000


@dataclass(slots=True)
class ClientRecord:
    oldest_unfinished: int  # Lower numbers are never sent again.
    last_s: float  # When its last update was applied.
    applied: set[int] = field(default_factory=set)  # All are at least `oldest_unfinished`.
    unknown_before_s: float = -math.inf  # It may have had an earlier record, which ended at or before this time.


class RetryRecord:
    def __init__(self, clients_max: int) -> None:
        self._clients_max = clients_max
        self.clients: OrderedDict[str, ClientRecord] = OrderedDict()  # The longest silent comes first.
        self.forgotten_s = -math.inf  # No record that has been dropped had an update later than this.

    def is_applied(self, client: str, number: int, oldest_unfinished: int, age_s: float, now_s: float) -> bool:
        """Raises if that cannot be known. `age_s` is zero at an update's first try, which cannot be a repeat."""
        record = self.clients.get(client)
        if record is not None:
            if number in record.applied:
                return True
            if number < record.oldest_unfinished:
                raise FailedPrecondition(f"update {number} arrived after its sender gave up on it", "UPDATE_TOO_OLD")
            if len(record.applied) >= APPLIED_PER_CLIENT_MAX and oldest_unfinished <= record.oldest_unfinished < number:
                raise Unavailable(
                    f"update {number} is too far ahead of unfinished update {oldest_unfinished}", "OVERLOADED"
                )
        # The margin is for the time that this try has spent on the way.
        if age_s and now_s - 2 * age_s - 1 <= (record.unknown_before_s if record else self.forgotten_s):
            raise FailedPrecondition(
                "this is a retry, but the record of its first try may have been dropped, so it is not applied; "
                "raise --max-clients",
                "RETRY_RECORD_EXPIRED",
            )
        return False

    def note(self, client: str, number: int, oldest_unfinished: int, now_s: float) -> None:
        record = self.clients.get(client)
        if record is None:
            record = self.clients[client] = ClientRecord(0, now_s, unknown_before_s=self.forgotten_s)
            if len(self.clients) > self._clients_max:
                self.forgotten_s = max(self.forgotten_s, self.clients.popitem(last=False)[1].last_s)
        else:
            self.clients.move_to_end(client)
        record.last_s = now_s
        oldest_unfinished = min(oldest_unfinished, number)
        if oldest_unfinished > record.oldest_unfinished:
            record.oldest_unfinished = oldest_unfinished
            if len(record.applied) == 1 and oldest_unfinished - 1 in record.applied:  # One update at a time.
                record.applied.clear()
            else:
                record.applied = {each for each in record.applied if each >= oldest_unfinished}
        if number >= record.oldest_unfinished:
            record.applied.add(number)
