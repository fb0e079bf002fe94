"""Parameter groups: step, push and pull."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from typing import Any, Literal, TypeAlias

import numpy as np

from momentumd._calls.cluster import RemoteCluster
from momentumd._objects import arrays
from momentumd._objects.buffers import FixedArrays
from momentumd._objects.compression import Compressed, Compressor
from momentumd._objects.group_layout import CallPlan, GroupLayout, narrowed, plan_call
from momentumd._objects.handle import Handle, reading
from momentumd._objects.held import HeldValues
from momentumd._objects.parts import Cover, Parts, Slice, checked_range, cover_of, gradients_in, with_values
from momentumd._objects.rates import Lr, rates_for
from momentumd._objects.rounds import LateGradientWarning, Participant, Terms
from momentumd._objects.values_ahead import ValuesAhead
from momentumd_common import dtypes
from momentumd_common.deadline import Deadline
from momentumd_common.dtypes import Array
from momentumd_common.errors import DeadlineExceeded, Error, FailedPrecondition, InvalidArgument, reworded
from momentumd_common.exchange import Exchange
from momentumd_common.layout import Manifest
from momentumd_common.regions import Region
from momentumd_common.rounds import checked_count
from momentumd_protos.v1.request_pb2 import Op, Reply
from momentumd_protos.v1.rounds_pb2 import RoundOp

_PLANS_KEPT = 16


class Values(dict[str, Array]):
    """A group's arrays by name. `version` is the number of updates that they have had."""

    version: int = 0


class GroupHandle(Handle):
    def __init__(self, cluster: RemoteCluster, manifest: Manifest, bfloat16_wire: bool = False) -> None:
        self.layout = GroupLayout(manifest.spec)
        self.version = 0
        self.applied = True  # Whether the last gradient was.
        self._gradients = 0
        self._places = self.layout.places
        self._labels = {name: f"the gradient for {name!r}" for name in self._places}
        self._bfloat16_wire = bfloat16_wire
        self.participant = Participant(self)
        super().__init__(cluster, manifest)

    def bind(self, manifest: Manifest) -> None:
        super().bind(manifest)
        self._just_restored = self.successor is not None
        self.participant.unsettled = []  # They were for the values that a restore has replaced.
        self.compressor, self._held = Compressor(self.layout), HeldValues()
        self._checks_finite = len(self.seen) > 1 and not manifest.spec.allow_nonfinite
        self._plan = lru_cache(_PLANS_KEPT)(partial(_plan, manifest, self.layout))

    def take_revision(self, manifest: Manifest) -> None:
        super().take_revision(manifest)
        self._plan = lru_cache(_PLANS_KEPT)(partial(_plan, self.manifest, self.layout))

    @property
    def compresses(self) -> bool:
        spec = self.manifest.spec
        return bool(spec.compression and spec.rounds and self.cluster.has_memory)

    def compress(self, grads: Mapping[str, Array], trainer: str) -> Compressed | None:
        return self.compressor.compress(self.manifest, grads, trainer) if self.compresses else None

    def devices_by_tensor(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {name: [] for name in self._places}
        for shard, device in zip(self.manifest.shards, self.devices, strict=True):
            for piece in self.layout.pieces(shard.bucket, shard.start, shard.start + shard.size):
                found[piece.name].append(device)
        return found

    def push(self, grads: Mapping[str, Any], lr: Lr, terms: Terms, deadline: Deadline) -> None:
        region = None if type(grads) is dict else self._region_of(grads, None)
        self._send(self._flat_grads(grads, terms.as_values), None, region, lr, terms, deadline)

    def step(
        self,
        grads: Mapping[str, Any],
        lr: Lr,
        terms: Terms,
        out: Mapping[str, Any] | None,
        deadline: Deadline,
        is_partial: bool = False,
    ) -> Values:
        flats, narrow = self._flat_grads(grads, terms.as_values), self._bfloat16_wire
        region = self._region_of(grads, out) if type(out) is FixedArrays else None
        may_overlap = out is not None and region is None
        out, outs, indirect = self._outs_for(out, narrow, is_partial)
        if may_overlap:
            arrays.require_apart(grads, flats, out)
        ahead = None
        # In a region, the task would write before the verdict is known.
        if self.manifest.spec.rounds and not region and not self.compresses:
            ahead = ValuesAhead(self.cluster, partial(self._reads, outs, None, narrow))
        try:
            version = self._send(flats, outs, region, lr, terms, deadline, ahead)
            if version is None:
                version = self._pull_after_step(outs, region, narrow, ahead, deadline)
        finally:
            if ahead:
                ahead.drop()
        if self.participant.unsettled:
            self._review_quietly(version, deadline)
        return self._values(out, outs, indirect, version)

    def assign(self, values: Mapping[str, Any], if_version: int | None, deadline: Deadline) -> None:
        region, flats = self._region_of(values, None), self._flat_inputs(values)
        exchanges = self._plan_for(flats, None, region, False).exchanges(flats, None, region, self.seen)
        for exchange in exchanges:
            exchange.op.kind = Op.ASSIGN
        if if_version is not None:
            exchanges[0].op.base_version = checked_count(if_version, "if_version", 0, 2**62)
        self.run(exchanges, deadline, is_judged=if_version is not None)

    def pull(
        self,
        out: Mapping[str, Any] | None,
        newer_than: int | None,
        deadline: Deadline,
        is_partial: bool = False,
        held: bool = False,
    ) -> Values:
        region = None if out is None else self._region_of(None, out)
        out, outs, indirect = self._outs_for(out, False, is_partial)
        newer_than = None if newer_than is None or newer_than < 0 else checked_count(newer_than, "newer_than", 0, 2**62)

        def read() -> int:
            # Restored values are news, though their version is lower.
            awaited = None if self._just_restored else newer_than
            if rounds := self.manifest.spec.rounds:
                if awaited is not None:
                    deadline.default_to(rounds.timeout_s)
                unsettled = self.participant.unsettled
                if unsettled and awaited is not None and awaited >= unsettled[-1].contribution.base:
                    self.participant.settle(deadline)
                elif unsettled:
                    self.participant.look_if_in_rounds(deadline)  # This caller may just have filled the round.
            return (self._pull_held if held else self._pull)(outs, region, False, awaited, deadline)

        version = reading([self], read)
        self._review_quietly(version, deadline)
        self._just_restored = False
        return self._values(out, outs, indirect, version)

    def glance(self, out: Mapping[str, Any], deadline: Deadline) -> int:
        """Fills flat arrays, and gives the version. The next gradient keeps its base, and a restore is an error."""
        if rounds := self.manifest.spec.rounds:
            deadline.default_to(rounds.timeout_s)
        _, outs, _ = self._outs_for(out, False, True)
        return self._pull(outs, None, False, None, deadline)

    def _send(
        self,
        grads: Mapping[str, Array],
        outs: Mapping[str, Array] | None,
        region: Region | None,
        lr: Lr,
        terms: Terms,
        deadline: Deadline,
        ahead: ValuesAhead | None = None,
    ) -> int | None:
        """The version of the values in `outs`, or None if they have not come yet."""
        base = self.version if terms.base_version is None else terms.base_version
        self.applied = False
        self._gradients += 1
        while True:
            rounds = self.manifest.spec.rounds
            try:
                if not rounds and terms.share:
                    raise FailedPrecondition(f"{self.manifest} takes shares only in rounds", "NO_ROUNDS")
                if not rounds:
                    return self._apply(grads, outs, region, lr, base, deadline)
                if terms.wait:
                    deadline.default_to(rounds.timeout_s)
                upload, rates = partial(self.upload, region, deadline), rates_for(self.manifest, lr, None)
                applied = self.participant.contribute(grads, upload, rates, terms, base, ahead, deadline)
                if applied is not None:
                    self.applied = applied
                    return None
            except FailedPrecondition as error:
                if error.reason == "STALE" and not error.unfinished:
                    self._warn_of_stale()
                    return None
                if error.reason != "WRONG_MODE" or error.unfinished:
                    raise
            if not deadline.remaining_s():
                raise DeadlineExceeded(f"{self.manifest} is being configured; nothing was applied", "RECONFIGURED")
            self.refresh(deadline)

    def _review_quietly(self, version: int, deadline: Deadline) -> None:
        """The call has succeeded. What cannot be found out now is asked at the next."""
        with suppress(Error):
            self.participant.review(version if self.manifest.spec.rounds else math.inf, deadline)

    def _warn_of_stale(self) -> None:
        self.cluster.warn(LateGradientWarning(f"a gradient for {self.manifest} was too old to apply"))

    def _note_finished(self, gradient: int, failure: Error | None) -> None:
        if gradient == self._gradients:
            self.applied = failure is None
        if failure and failure.reason == "STALE":
            self._warn_of_stale()

    def _apply(
        self,
        grads: Mapping[str, Array],
        outs: Mapping[str, Array] | None,
        region: Region | None,
        lr: Lr,
        base: int,
        deadline: Deadline,
    ) -> int:
        spec = self.manifest.spec
        plan = self._plan_for(grads, outs, region, self._bfloat16_wire)
        exchanges = plan.exchanges(grads, outs, region, self.seen)
        rates = () if lr is None and not spec.clips else rates_for(self.manifest, lr, grads)
        for exchange in exchanges if rates else ():
            exchange.op.rates.extend(rates)
        is_judged = spec.max_staleness is not None  # By the first task alone, or shards would disagree.
        if is_judged:
            exchanges[0].op.base_version = checked_count(base, "base_version", 0, 2**62)
        try:
            replies = self.run(exchanges, deadline, is_judged)
        except BaseException:
            exchanges[0].on_finish = partial(self._note_finished, self._gradients)
            raise
        if not rates and not is_judged:
            plan.recycle(exchanges)
        self.applied = True
        return self._version_of(replies)

    def _version_of(self, replies: Sequence[Reply]) -> int:
        """Killed trainers leave shards at different versions, so staleness is measured on the one that judges it."""
        if len(replies) == 1 or self.manifest.spec.max_staleness is not None:
            return replies[0].versions[0]
        return min(reply.versions[0] for reply in replies)

    def upload(
        self, region: Region | None, deadline: Deadline, grads: Mapping[str, Array] | Compressed, staging: RoundOp
    ) -> None:
        if isinstance(grads, Compressed):
            exchanges = grads.exchanges(self)
        else:
            in_place = region and all(np.may_share_memory(flat, region.memory) for flat in islice(grads.values(), 1))
            region = region if in_place else None
            plan = self._plan_for(grads, None, region, self._bfloat16_wire)
            exchanges = plan.exchanges(grads, None, region, self.seen)
        for exchange in exchanges:
            exchange.op.kind = Op.STAGE
            exchange.op.round.CopyFrom(staging)
        self.run(exchanges, deadline)

    def _pull_after_step(
        self,
        outs: Mapping[str, Array],
        region: Region | None,
        narrow: bool,
        ahead: ValuesAhead | None,
        deadline: Deadline,
    ) -> int:
        _, decided = self.seen[self.manifest.shards[0].task]
        try:
            with suppress(DeadlineExceeded):  # It has waited for as long as the round did.
                versions = {reply.versions[0] for reply in self.run(ahead.exchanges, deadline)} if ahead else ()
                if len(versions) == 1 and min(versions) >= decided and not self.compresses:  # Not so if it was late.
                    return min(versions)
            return self._pull_held(outs, region, narrow, None, deadline)
        except Error as error:
            if not self.applied or error.reason == "RESTORED":
                raise
            failure = reworded(
                error, "the gradient was applied, so do not send it again, but its values did not come: "
            )
            failure.unfinished = True
            raise failure from None

    def _pull_held(
        self, outs: Mapping[str, Array], region: Region | None, narrow: bool, newer_than: int | None, deadline: Deadline
    ) -> int:
        """Without compression, trainers hold the exact values."""
        while True:
            if not self.compresses:
                version = self._pull(outs, region, narrow, newer_than, deadline)
                if not self.compresses:
                    return version
            try:
                return self._held.read(self, outs, newer_than, deadline)
            except FailedPrecondition as error:
                if error.reason != "WRONG_MODE" or not deadline.remaining_s():
                    raise
            self.refresh(deadline)

    def _pull(
        self, outs: Mapping[str, Array], region: Region | None, narrow: bool, newer_than: int | None, deadline: Deadline
    ) -> int:
        """In rounds, every part is of one round: tasks that are still applying the last one are read again."""
        replies: dict[str, Reply] = {}
        behind, awaited = set(self.seen), newer_than
        while True:
            exchanges = [each for each in self._reads(outs, region, narrow) if each.task in behind]
            if awaited is not None:
                for exchange in exchanges if self.manifest.spec.max_staleness is None else exchanges[:1]:
                    exchange.op.newer_than = awaited
            for exchange, reply in zip(exchanges, self.run(exchanges, deadline), strict=True):
                replies[exchange.task] = reply
            newest = max(reply.versions[0] for reply in replies.values())
            behind, awaited = {task for task, reply in replies.items() if reply.versions[0] < newest}, newest - 1
            # After a restart, a look makes the decider finish that round.
            if not behind or not self.participant.look_if_in_rounds(deadline):
                return self._version_of(list(replies.values()))

    def _reads(self, outs: Mapping[str, Array], region: Region | None, narrow: bool) -> list[Exchange]:
        return self._plan_for(None, outs, region, narrow).exchanges(None, outs, region, self.seen)

    def _plan_for(
        self, grads: Mapping[str, Array] | None, outs: Mapping[str, Array] | None, region: Region | None, narrow: bool
    ) -> CallPlan:
        moved: list[_Moved] = []
        for flats in (grads, outs):
            if flats is None:
                moved.append(None)
            elif type(flats) is Parts:
                moved.append(flats.cover)
            elif len(flats) == len(self._places):
                moved.append(True)
            else:
                moved.append(frozenset(flats))
        return self._plan(*moved, narrow, region is not None)

    def _outs_for(
        self, out: Mapping[str, Any] | None, narrow: bool, is_partial: bool
    ) -> tuple[Mapping[str, Array], Mapping[str, Array], list[str]]:
        """The caller's arrays; those to receive into; and the names of those that must then be copied to the first."""
        places = self._places
        if out is None:
            out, new_flats = self.layout.views(np.empty(self.layout.bucket_at[-1], dtypes.BYTE))
            if not narrow:
                return out, new_flats, []
        if (
            type(out) is FixedArrays
            and out.layout is self.layout
            and not narrow
            and (is_partial or len(out.arrays) == len(places))
        ):
            return out.arrays, out.flats, []
        is_mapping = type(out) is dict or isinstance(out, Mapping)
        if not is_mapping or out.keys() - places.keys() or not (is_partial or len(out) == len(places)):
            raise InvalidArgument(
                f"`out` must be a dict with exactly the names of {self.manifest}, or with `partial` some of them",
                "BAD_OUT",
            )
        own, flats, starts, indirect = {}, {}, {}, []
        for name, array in out.items():
            place, what = places[name], f"out[{name!r}]"
            shape = place.shape
            if type(array) is Slice:
                starts[name], shape = checked_range(array, place.stop - place.start, what)
                array = array.array
            flat = arrays.flat_output(array, shape, place.dtype, what)
            dtype = narrowed(place.dtype) if narrow else place.dtype
            if flat is None or dtype != place.dtype:
                flat = np.empty(array.size, dtype)
                indirect.append(name)
            own[name], flats[name] = array, flat
        return own, Parts(flats, cover_of(flats, starts)) if starts else flats, indirect

    def _values(self, out: Mapping[str, Array], outs: Mapping[str, Array], indirect: list[str], version: int) -> Values:
        for name in indirect:
            out[name][...] = outs[name].reshape(out[name].shape)
        values = Values(out)
        values.version = self.version = version
        return values

    def _region_of(self, grads: object, out: object) -> Region | None:
        """The shared memory that holds all that this call sends and receives, if there is one."""
        given = out if grads is None else grads
        if type(given) is not FixedArrays or self._bfloat16_wire:
            return None
        for side, at in ((grads, 0), (out, self.layout.bucket_at[-1])):
            if side is not None and not (
                type(side) is FixedArrays
                and side.layout is self.layout
                and (side.region, side.at) == (given.region, at)
            ):
                return None
        return given.region

    def _flat_grads(self, grads: Mapping[str, Any], as_values: Collection[str]) -> Mapping[str, Array]:
        flats = self._flat_inputs(grads)
        if as_values:
            flats = with_values(flats, as_values)
        if self._bfloat16_wire:
            narrow = {name: flat.astype(narrowed(flat.dtype), copy=False) for name, flat in gradients_in(flats).items()}
            flats = Parts({**flats, **narrow}, flats.cover) if type(flats) is Parts else narrow
        if self._checks_finite:
            for name, flat in gradients_in(flats).items():
                if not self.manifest.spec.buckets[self._places[name].bucket].rule:
                    raise InvalidArgument(f"{name!r} of {self.manifest} has no rule", "NO_RULE")
                arrays.require_finite(flat, self._labels[name])
        return flats

    def _flat_inputs(self, given: Mapping[str, Any]) -> Mapping[str, Array]:
        if type(given) is FixedArrays and given.layout is self.layout:
            return given.flats
        if type(given) is not dict and not isinstance(given, Mapping):
            raise InvalidArgument(f"gradients must be a dict of arrays, not {type(given).__name__}", "BAD_GRADIENTS")
        flats, starts = {}, {}
        for name, array in given.items():
            place = self._places.get(name)
            if place is None:
                known = f"use its names, such as {list(self._places)[:3]}"
                raise InvalidArgument(f"{self.manifest} has no tensor named {name!r:.80}; {known}", "UNKNOWN_TENSOR")
            shape = place.shape
            if type(array) is Slice:
                starts[name], shape = checked_range(array, place.stop - place.start, self._labels[name])
                array = array.array
            flats[name] = arrays.flat_input(array, shape, place.dtype, self._labels[name])
        return Parts(flats, cover_of(flats, starts)) if starts else flats


# True is every tensor, which spares the usual step from hashing their names.
_Moved: TypeAlias = Cover | frozenset[str] | Literal[True] | None


def _plan(
    manifest: Manifest, layout: GroupLayout, pushed: _Moved, pulled: _Moved, narrow: bool, in_place: bool
) -> CallPlan:
    def cover(moved: _Moved) -> Cover | None:
        if moved is None or isinstance(moved, Cover):
            return moved
        return layout.whole(layout.places if moved is True else moved)

    return plan_call(manifest, layout, cover(pushed), cover(pulled), narrow, in_place)
