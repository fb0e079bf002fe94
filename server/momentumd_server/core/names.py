"""The registrar's table: who has each name."""

import enum
from dataclasses import dataclass

from momentumd_protos.errors import FailedPrecondition, NotFound, ResourceExhausted
from momentumd_protos.layout import Manifest


class Answer(enum.Enum):
    ABSENT = enum.auto()
    READY = enum.auto()
    CLAIMED = enum.auto()
    BUSY = enum.auto()


@dataclass
class _Claim:
    manifest: Manifest
    until_s: float


class NameTable:
    def __init__(self, lease_s: float, names_max: int) -> None:
        self.lease_s = lease_s
        self._names_max = names_max
        # A name is in at most one of these two.
        self.ready: dict[str, Manifest] = {}
        self._claims: dict[str, _Claim] = {}
        self.doomed: dict[str, Manifest] = {}  # By id: nameless objects whose shards may still exist.

    def claim(self, name: str, proposal: Manifest | None, now_s: float) -> tuple[Answer, Manifest | None]:
        if name in self.ready:
            return Answer.READY, self.ready[name]
        if claim := self._claims.get(name):
            if proposal and proposal.id == claim.manifest.id:
                claim.until_s = now_s + self.lease_s
                return Answer.CLAIMED, claim.manifest
            if now_s < claim.until_s:
                return Answer.BUSY, None
            self.abandon(name, claim.manifest.id)
        if proposal is None:
            return Answer.ABSENT, None
        if len(self.ready) + len(self._claims) + len(self.doomed) >= self._names_max:
            raise ResourceExhausted(
                f"the cluster has its limit of {self._names_max} names; delete some, or raise --max-names",
                "TOO_MANY_NAMES",
            )
        self._claims[name] = _Claim(proposal, now_s + self.lease_s)
        return Answer.CLAIMED, proposal

    def adopt(self, manifest: Manifest) -> None:
        if manifest.name not in self.ready and manifest.name not in self._claims and manifest.id not in self.doomed:
            self.ready[manifest.name] = manifest

    def renew(self, name: str, object_id: str, now_s: float) -> None:
        self._claim_of(name, object_id).until_s = now_s + self.lease_s

    def commit(self, name: str, object_id: str) -> None:
        if name not in self.ready or self.ready[name].id != object_id:
            self.ready[name] = self._claim_of(name, object_id).manifest
            del self._claims[name]

    def abandon(self, name: str, object_id: str) -> None:
        if name in self._claims and self._claims[name].manifest.id == object_id:
            self.doomed[object_id] = self._claims.pop(name).manifest

    def delete(self, name: str, object_id: str) -> Manifest | None:
        """Frees the name. Gives the object whose shards must now go, if any may be left."""
        if name in self.ready and object_id in ("", self.ready[name].id):
            object_id = self.ready[name].id
            self.doomed[object_id] = self.ready.pop(name)
        elif not object_id:
            raise NotFound(f"there is no variable, group or table named {name!r}", "UNKNOWN_NAME")
        return self.doomed.get(object_id)

    def expire(self, now_s: float) -> None:
        """Gives up on creators that have been silent for long. One that is only slow may finish, if no rival comes."""
        for name, claim in list(self._claims.items()):
            if now_s > claim.until_s + 2 * self.lease_s:
                self.abandon(name, claim.manifest.id)

    def _claim_of(self, name: str, object_id: str) -> _Claim:
        if name not in self._claims or self._claims[name].manifest.id != object_id:
            raise FailedPrecondition(
                f"the claim to create {name!r} lapsed, or the registrar restarted; create it again", "CLAIM_LOST"
            )
        return self._claims[name]
