"""What is remembered of a group's closed rounds. It is part of the group's state, so it outlives any restart."""

from momentumd_common.rounds import TRAINERS_MAX
from momentumd_protos.v1 import rounds_pb2

_TRAINERS_KEPT = 2 * TRAINERS_MAX


class ClosedRounds:
    def __init__(self, saved: rounds_pb2.ClosedRounds | None = None) -> None:
        saved = saved or rounds_pb2.ClosedRounds()
        self.version = saved.version  # The one that the last round made.
        self.attempt = saved.attempt  # Its attempt. Zero if it only brought the shards to one version.
        self._applied = {each.trainer: (each.base, each.ticket) for each in saved.applied}  # The oldest first.
        self._unknown_below = saved.unknown_below

    def note(self, version: int, closing: rounds_pb2.RoundOp) -> None:
        self.version, self.attempt = version, closing.attempt
        for counted in closing.counted:
            self._applied.pop(counted.trainer, None)
            self._applied[counted.trainer] = max(version - 1 - counted.turns_missed, 0), counted.ticket
        while len(self._applied) > _TRAINERS_KEPT:
            self._unknown_below = max(self._unknown_below, self._applied.pop(next(iter(self._applied)))[0] + 1)

    def was_applied(self, trainer: str, ticket: str, base: int) -> bool | None:
        """None if that is no longer known."""
        if trainer not in self._applied:
            return None if base < self._unknown_below else False
        last_base, last_ticket = self._applied[trainer]
        return None if last_base > base else last_ticket == ticket

    def has_none_from(self, trainer: str, base: int) -> bool:
        """Whether it is certain that no gradient of that trainer, with that base or a later one, has been applied."""
        return self._applied[trainer][0] < base if trainer in self._applied else base >= self._unknown_below

    def saved(self) -> rounds_pb2.ClosedRounds | None:
        if not self.version:
            return None
        saved = rounds_pb2.ClosedRounds(version=self.version, attempt=self.attempt, unknown_below=self._unknown_below)
        for trainer, (base, ticket) in self._applied.items():
            saved.applied.add(trainer=trainer, ticket=ticket, base=base)
        return saved
