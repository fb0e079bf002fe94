"""Changes the rules or rounds of a live group or table."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, TypeVar

from momentumd._logic.deadline import Deadline
from momentumd._logic.handle import Handle
from momentumd_protos.errors import InvalidArgument
from momentumd_protos.layout_codec import encode_manifest
from momentumd_protos.rounds import Rounds
from momentumd_protos.rules import Rule, checked_rule
from momentumd_protos.v1.master_pb2 import SettleRequest
from momentumd_protos.v1.worker_pb2 import Claim

T = TypeVar("T")


def _changed(old: T | None, given: T | Literal[False] | None) -> T | None:
    if given is None:
        return old
    return None if given is False else given


async def configure(
    handle: Handle,
    deadline: Deadline,
    rule: Rule | None = None,
    rules: Mapping[str, Rule] | None = None,
    rounds: Rounds | Literal[False] | None = None,
    max_staleness: int | Literal[False] | None = None,
    reset_slots: bool = False,
) -> None:
    """The registrar's manifest is the one that counts. If this caller dies, the next update brings the tasks to it."""
    await handle.refresh(deadline)
    old, spec = handle.manifest, handle.manifest.spec
    by_pattern = {**(rules or {}), **({"": rule} if rule is not None else {})}
    if unknown := by_pattern.keys() - (patterns := {bucket.pattern for bucket in spec.buckets}):
        raise InvalidArgument(
            f"{old} has no tensor under the pattern {min(unknown)!r}; it has {sorted(patterns)}", "BAD_RULE"
        )
    spec = replace(
        spec,
        buckets=tuple(
            replace(each, rule=checked_rule(by_pattern.get(each.pattern, each.rule))) for each in spec.buckets
        ),
        rounds=_changed(spec.rounds, rounds),
        max_staleness=_changed(spec.max_staleness, max_staleness),
    )
    if spec != old.spec or reset_slots:
        revision = old.revision + 1
        revised = replace(
            old, spec=spec, revision=revision, slots_revision=revision if reset_slots else old.slots_revision
        )
        await handle.tell_tasks(revised, deadline, check_only=True)
        claim = Claim(name=old.name, id=old.id, action=Claim.REVISE, revised=encode_manifest(revised))
        await handle.session.call("Settle", SettleRequest(claim=claim), deadline)
        handle.manifest = revised
    await handle.tell_tasks(handle.manifest, deadline)
