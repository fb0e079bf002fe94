"""The registrar's table: who has each name."""

import enum
from typing import NamedTuple

from momentumd_protos.errors import FailedPrecondition, NotFound, ResourceExhausted
from momentumd_protos.layout import Manifest


class Answer(enum.Enum):
    ABSENT = enum.auto()
    READY = enum.auto()
    CLAIMED = enum.auto()
    BUSY = enum.auto()


class Stage(enum.Enum):
    GONE = enum.auto()
    CLAIMED = enum.auto()
    READY = enum.auto()
    DOOMED = enum.auto()  # It has lost its name, but its shards may still exist.


class Change(NamedTuple):
    manifest: Manifest
    before: Stage
    after: Stage
    replaced: Manifest | None = None  # Its earlier revision.


class NameTable:
    def __init__(self, lease_s: float, names_max: int) -> None:
        self.lease_s = lease_s
        self._names_max = names_max
        # A name is in at most one of these two.
        self.ready: dict[str, Manifest] = {}
        self.claimed: dict[str, Manifest] = {}
        self.doomed: dict[str, Manifest] = {}  # By id.
        self._leases: dict[
            str, float
        ] = {}  # When each claim ends. One that has none is given one when it is asked for.
        self.changes: list[Change] = []  # Not yet made durable. The caller takes them, or calls `undo`.

    def put(self, manifest: Manifest, stage: Stage) -> Stage:
        """Sets an object's stage with no check, and gives the one that it had."""
        tables = {
            Stage.READY: (self.ready, manifest.name),
            Stage.CLAIMED: (self.claimed, manifest.name),
            Stage.DOOMED: (self.doomed, manifest.id),
        }
        before = Stage.GONE
        for each, (table, key) in tables.items():
            if key in table and table[key].id == manifest.id:
                before = each
                del table[key]
        self._leases.pop(manifest.id, None)
        if stage in tables:
            table, key = tables[stage]
            table[key] = manifest
        return before

    def entries(self) -> list[tuple[Manifest, Stage]]:
        tables = ((self.doomed, Stage.DOOMED), (self.claimed, Stage.CLAIMED), (self.ready, Stage.READY))
        return [(manifest, stage) for table, stage in tables for manifest in table.values()]

    def undo(self) -> None:
        while self.changes:
            change = self.changes.pop()
            self.put(change.replaced or change.manifest, change.before)

    def claim(self, name: str, proposal: Manifest | None, now_s: float) -> tuple[Answer, Manifest | None]:
        if holder := self.ready.get(name):
            if not (proposal and proposal.restored) or proposal.id == holder.id:
                return Answer.READY, holder
        elif holder := self.claimed.get(name):
            if proposal and proposal.id == holder.id:
                self.renew(name, holder.id, now_s)
                return Answer.CLAIMED, holder
            if now_s < self._lease_end_s(holder, now_s):
                return Answer.BUSY, None
        elif proposal and len(self.ready) + len(self.claimed) + len(self.doomed) >= self._names_max:
            raise ResourceExhausted(
                f"the cluster has its limit of {self._names_max} names; delete some, or raise --max-names",
                "TOO_MANY_NAMES",
            )
        if proposal is None:
            return Answer.ABSENT, None
        if holder:
            self._move(holder, Stage.DOOMED)
        self._move(proposal, Stage.CLAIMED)
        self.renew(name, proposal.id, now_s)
        return Answer.CLAIMED, proposal

    def adopt(self, manifest: Manifest) -> None:
        if manifest.name not in self.ready and manifest.name not in self.claimed and manifest.id not in self.doomed:
            self._move(manifest, Stage.READY)

    def renew(self, name: str, object_id: str, now_s: float) -> None:
        self._leases[self._claim_of(name, object_id).id] = now_s + self.lease_s

    def commit(self, name: str, object_id: str) -> None:
        if name not in self.ready or self.ready[name].id != object_id:
            self._move(self._claim_of(name, object_id), Stage.READY)

    def revise(self, revised: Manifest) -> None:
        current = self.ready.get(revised.name)
        if current != revised:
            if not current or not current.is_layout_of(revised) or revised.revision != current.revision + 1:
                raise FailedPrecondition(
                    f"{revised} was changed by another client meanwhile; try again", "REVISION_LOST"
                )
            self.put(revised, Stage.READY)
            self.changes.append(Change(revised, Stage.READY, Stage.READY, replaced=current))

    def abandon(self, name: str, object_id: str) -> None:
        if name in self.claimed and self.claimed[name].id == object_id:
            self._move(self.claimed[name], Stage.DOOMED)

    def delete(self, name: str, object_id: str) -> Manifest | None:
        """Frees the name. Gives the object whose shards must now go, if any may be left."""
        if name in self.ready and object_id in ("", self.ready[name].id):
            object_id = self.ready[name].id
            self._move(self.ready[name], Stage.DOOMED)
        elif not object_id:
            raise NotFound(f"there is no variable, group or table named {name!r}", "UNKNOWN_NAME")
        return self.doomed.get(object_id)

    def forget(self, object_id: str) -> None:
        if object_id in self.doomed:
            self._move(self.doomed[object_id], Stage.GONE)

    def expire(self, now_s: float) -> None:
        """Gives up on creators that have been silent for long. One that is only slow may finish, if no rival comes."""
        for manifest in list(self.claimed.values()):
            if now_s > self._lease_end_s(manifest, now_s) + 2 * self.lease_s:
                self._move(manifest, Stage.DOOMED)

    def _move(self, manifest: Manifest, stage: Stage) -> None:
        self.changes.append(Change(manifest, self.put(manifest, stage), stage))

    def _lease_end_s(self, manifest: Manifest, now_s: float) -> float:
        return self._leases.setdefault(manifest.id, now_s + self.lease_s)

    def _claim_of(self, name: str, object_id: str) -> Manifest:
        if name not in self.claimed or self.claimed[name].id != object_id:
            raise FailedPrecondition(
                f"the claim to create {name!r} lapsed, or the registrar restarted; create it again", "CLAIM_LOST"
            )
        return self.claimed[name]
