"""Changes the rules or rounds of a live group or table."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, TypeVar

from momentumd._objects.custom_rules import with_definitions
from momentumd._objects.handle import Handle
from momentumd_common.deadline import Deadline
from momentumd_common.errors import FailedPrecondition, InvalidArgument
from momentumd_common.layout import Kind, ObjectSpec
from momentumd_common.layout_codec import encode_manifest
from momentumd_common.rounds import Rounds
from momentumd_common.rules import Rule, checked_rule
from momentumd_protos.v1.master_pb2 import SettleRequest
from momentumd_protos.v1.worker_pb2 import Claim

T = TypeVar("T")


def needs_rounds() -> InvalidArgument:
    return InvalidArgument("compression is for groups in rounds; give rounds=momentumd.Rounds() too", "BAD_ROUNDS")


def _changed(old: T | None, given: T | Literal[False] | None) -> T | None:
    if given is None:
        return old
    return None if given is False else given


def configure(
    handle: Handle,
    deadline: Deadline,
    rule: Rule | None = None,
    rules: Mapping[str, Rule] | None = None,
    rounds: Rounds | Literal[False] | None = None,
    max_staleness: int | Literal[False] | None = None,
    reset_slots: bool = False,
    compression: str | Literal[False] | None = None,
) -> None:
    """The registrar records the change and brings the tasks to it, whatever becomes of this caller."""
    by_pattern = {**(rules or {}), **({"": rule} if rule is not None else {})}
    handle.cluster.updates.finish([handle.manifest.id], deadline)
    while True:
        handle.refresh(deadline)
        spec = with_definitions(handle.cluster, _with_rules(handle, by_pattern), deadline)
        spec = replace(
            spec, rounds=_changed(spec.rounds, rounds), max_staleness=_changed(spec.max_staleness, max_staleness)
        )
        if compression and not spec.rounds:
            raise needs_rounds()
        spec = replace(spec, compression=_changed(spec.compression, compression) if spec.rounds else None)
        try:
            _revise(handle, spec, reset_slots, deadline)
            return
        except FailedPrecondition as error:
            if error.reason != "REVISION_LOST" or not deadline.remaining_s():
                raise


def _with_rules(handle: Handle, by_pattern: Mapping[str, Rule]) -> ObjectSpec:
    spec = handle.manifest.spec
    if unknown := by_pattern.keys() - (patterns := {bucket.pattern for bucket in spec.buckets}):
        raise InvalidArgument(
            f"{handle.manifest} has no tensor under the pattern {min(unknown)!r}; it has {sorted(patterns)}", "BAD_RULE"
        )
    buckets = (replace(each, rule=checked_rule(by_pattern.get(each.pattern, each.rule))) for each in spec.buckets)
    return replace(spec, buckets=tuple(buckets))


def _terms_of(spec: ObjectSpec) -> object:
    """What goes into a gradient's request. Only the tasks need the rest of a rule, so it may change freely."""
    rules = [bucket.rule for bucket in spec.buckets]
    rates = [getattr(rule, "lr", None) for rule in rules]
    return (
        spec.rounds is not None,
        spec.max_staleness,
        [rule and rule.clip_norm for rule in rules],
        len(set(rates) - {None}) > 1 and rates,  # A step's `lr` keeps their proportions.
        spec.kind is Kind.TABLE and spec.counts_steps,  # Then a push goes to every shard.
    )


def _revise(handle: Handle, spec: ObjectSpec, reset_slots: bool, deadline: Deadline) -> None:
    """With nothing to change, it waits for a change that an earlier call left unfinished."""
    revised = old = handle.manifest
    if spec != old.spec or reset_slots:
        revision = old.revision + 1
        revised = replace(
            old,
            spec=spec,
            revision=revision,
            slots_revision=revision if reset_slots else old.slots_revision,
            terms_revision=old.terms_revision if _terms_of(spec) == _terms_of(old.spec) else revision,
        )
    claim = Claim(name=old.name, id=old.id, action=Claim.REVISE)
    if revised is not old:
        claim.MergeFrom(Claim(revised=encode_manifest(revised), revision_id=os.urandom(12).hex()))
    handle.cluster.call("Settle", SettleRequest(claim=claim), deadline)
    handle.take_revision(revised)
