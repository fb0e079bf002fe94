"""The record of applied updates, which lets a retried one be applied once."""

import math
from collections.abc import Iterable

from momentumd_protos.errors import FailedPrecondition, Unavailable

APPLIED_PER_CLIENT_MAX = 100_000
# A retry's age is stamped before it connects, is relayed, or lies in a stalled task's socket. This much more time
# may pass before it arrives: twice a client's default timeout.
TRANSIT_S_MAX = 120


class ClientRecord:
    """Most clients send one update at a time. Theirs has no set, which would double its size."""

    __slots__ = ("_applied", "last_s", "oldest_unfinished", "unknown_before_s")

    def __init__(self, oldest_unfinished: int, last_s: float, applied: Iterable[int], unknown_before_s: float) -> None:
        self.oldest_unfinished = oldest_unfinished  # Lower numbers are never sent again.
        self.last_s = last_s  # When its last update was applied.
        self.unknown_before_s = unknown_before_s  # It may have had an earlier record, which ended at or before this.
        numbers = set(applied)
        self._applied = None if numbers == {oldest_unfinished} else numbers  # None stands for just that number.

    @property
    def applied(self) -> set[int] | tuple[int]:
        """All are at least `oldest_unfinished`."""
        return (self.oldest_unfinished,) if self._applied is None else self._applied

    def note(self, number: int, oldest_unfinished: int) -> None:
        oldest = max(min(oldest_unfinished, number), self.oldest_unfinished)
        if self._applied is None and number == oldest:
            self.oldest_unfinished = oldest
            return
        numbers = self._applied
        if numbers is None or oldest > self.oldest_unfinished:
            numbers = {each for each in self.applied if each >= oldest}
        if number >= oldest:
            numbers.add(number)
        self.oldest_unfinished, self._applied = oldest, None if numbers == {oldest} else numbers


class RetryRecord:
    def __init__(self, clients_max: int) -> None:
        self._clients_max = clients_max
        self.clients: dict[str, ClientRecord] = {}  # The longest silent comes first.
        self.forgotten_s = -math.inf  # No record that has been dropped had an update later than this.

    def is_applied(self, client: str, number: int, oldest_unfinished: int, age_s: float, arrived_s: float) -> bool:
        """Raises if that cannot be known. `age_s` is zero at an update's first try, which cannot be a repeat."""
        record = self.clients.get(client)
        if record is not None:
            if number in (applied := record.applied):
                return True
            if number < record.oldest_unfinished:
                raise FailedPrecondition(f"update {number} arrived after its sender gave up on it", "UPDATE_TOO_OLD")
            if len(applied) >= APPLIED_PER_CLIENT_MAX and oldest_unfinished <= record.oldest_unfinished < number:
                raise Unavailable(
                    f"update {number} is too far ahead of unfinished update {oldest_unfinished}", "OVERLOADED"
                )
        unknown_before_s = record.unknown_before_s if record else self.forgotten_s
        if age_s and arrived_s - TRANSIT_S_MAX - age_s <= unknown_before_s:
            raise FailedPrecondition(
                "this is a retry, but the record of its first try may have been dropped, so it is not applied; "
                "raise --max-clients",
                "RETRY_RECORD_EXPIRED",
            )
        return False

    def note(self, client: str, number: int, oldest_unfinished: int, now_s: float) -> None:
        if (record := self.clients.pop(client, None)) is None:
            record = ClientRecord(0, now_s, (), self.forgotten_s)
            if len(self.clients) >= self._clients_max:
                self.forgotten_s = max(self.forgotten_s, self.clients.pop(next(iter(self.clients))).last_s)
        self.clients[client] = record
        record.last_s = now_s
        record.note(number, oldest_unfinished)
