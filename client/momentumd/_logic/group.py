"""Parameter groups: step, push and pull."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from momentumd._logic import arrays
from momentumd._logic.buffers import FixedArrays
from momentumd._logic.deadline import Deadline
from momentumd._logic.group_layout import GroupLayout, TaskPlan, plan_step
from momentumd._logic.handle import Handle
from momentumd._logic.session import Session
from momentumd_protos import dtypes
from momentumd_protos.dtypes import Array
from momentumd_protos.errors import InvalidArgument
from momentumd_protos.layout import Manifest
from momentumd_protos.regions import Region
from momentumd_protos.rules import checked_rate
from momentumd_protos.v1.request_pb2 import UpdateId

_PLANS_KEPT = 16
_NOTHING: dict[str, Array] = {}


class Values(dict[str, Array]):
    """A group's arrays by name. `version` is the number of updates that all of them have had."""

    version: int = 0


class GroupHandle(Handle):
    def __init__(self, session: Session, manifest: Manifest, bfloat16_wire: bool = False) -> None:
        self.layout = GroupLayout(manifest.spec)
        self.version = 0
        self._places = self.layout.places
        self._labels = {name: f"the gradient for {name!r}" for name in self._places}
        self._bfloat16_wire = bfloat16_wire
        super().__init__(session, manifest)

    def bind(self, manifest: Manifest) -> None:
        super().bind(manifest)
        self._pulled_since_restore = False
        self._checks_finite = len(self.seen) > 1 and not manifest.spec.allow_nonfinite
        self._plan = functools.lru_cache(_PLANS_KEPT)(functools.partial(_plan, manifest, self.layout))

    def devices_by_tensor(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {name: [] for name in self._places}
        for shard, device in zip(self.manifest.shards, self.devices, strict=True):
            for piece in self.layout.pieces(shard.bucket, shard.start, shard.start + shard.size):
                found[piece.name].append(device)
        return found

    async def push(
        self, grads: Mapping[str, Any], lr: float | None, deadline: Deadline, update: UpdateId | None = None
    ) -> None:
        region = self._region_of(grads, None)
        await self._exchange(self._flat_grads(grads), None, region, lr, None, deadline, update)

    async def step(
        self,
        grads: Mapping[str, Any] | None,
        lr: float | None,
        out: Mapping[str, Array] | None,
        newer_than: int | None,
        deadline: Deadline,
        update: UpdateId | None = None,
    ) -> Values:
        """With no `grads`, a pull."""
        flats = None if grads is None else self._flat_grads(grads)
        region = None if out is None else self._region_of(grads, out)
        if out is None:
            out = self.layout.views(np.empty(self.layout.bucket_at[-1], dtypes.BYTE))
        outs, indirect = self._flat_outs(out, narrow=self._bfloat16_wire and grads is not None)
        if flats is None:
            version = await self.reading(lambda: self._pull(outs, region, newer_than, deadline))
        else:
            version = await self._exchange(flats, outs, region, lr, None, deadline, update)
        for name in indirect:
            out[name][...] = outs[name].reshape(self._places[name].shape)
        values = Values({name: out[name] for name in self._places})
        values.version = self.version = version
        return values

    async def _pull(
        self, outs: Mapping[str, Array], region: Region | None, newer_than: int | None, deadline: Deadline
    ) -> int:
        # Restored values are news, though their version is lower.
        is_news = self.successor is self.manifest and not self._pulled_since_restore
        version = await self._exchange(None, outs, region, None, None if is_news else newer_than, deadline, None)
        self._pulled_since_restore = True
        return version

    async def _exchange(
        self,
        grads: Mapping[str, Array] | None,
        outs: Mapping[str, Array] | None,
        region: Region | None,
        lr: float | None,
        newer_than: int | None,
        deadline: Deadline,
        update: UpdateId | None,
    ) -> int:
        pushed = None if grads is None else len(grads) == len(self._places) or frozenset(grads)
        narrow = self._bfloat16_wire and grads is not None
        exchanges = []
        for plan in self._plan(pushed, outs is not None, narrow, region is not None):
            exchange = plan.exchange(grads or _NOTHING, outs or _NOTHING)
            exchange.region = region
            op = exchange.request.ops[0]
            op.seen_stamp, op.seen_version = self.seen[plan.task]
            if lr is not None:
                op.lr = checked_rate(lr, "lr")
            if newer_than is not None and newer_than >= 0:
                op.newer_than = newer_than
            if update:
                exchange.request.update.CopyFrom(update)
            exchanges.append(exchange)
        replies = await self.run(exchanges, deadline)
        return min(reply.versions[0] for reply in replies)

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

    def _flat_grads(self, grads: Mapping[str, Any]) -> Mapping[str, Array]:
        flats: dict[str, Array]
        if type(grads) is FixedArrays and grads.layout is self.layout:
            flats = grads.flats
        elif type(grads) is dict or isinstance(grads, Mapping):
            flats = {}
            for name, grad in grads.items():
                place = self._places.get(name)
                if place is None:
                    raise InvalidArgument(f"{self.manifest} has no tensor named {name!r:.80}", "UNKNOWN_TENSOR")
                flats[name] = arrays.flat_input(grad, place.shape, place.dtype, self._labels[name])
        else:
            raise InvalidArgument(f"gradients must be a dict of arrays, not {type(grads).__name__}", "BAD_GRADIENTS")
        if self._bfloat16_wire:
            flats = {name: flat.astype(_narrowed(flat.dtype), copy=False) for name, flat in flats.items()}
        if self._checks_finite:
            for name, flat in flats.items():
                if not self.manifest.spec.buckets[self._places[name].bucket].rule:
                    raise InvalidArgument(f"{name!r} of {self.manifest} has no rule", "NO_RULE")
                arrays.require_finite(flat, self._labels[name])
        return flats

    def _flat_outs(self, out: Mapping[str, Array], narrow: bool) -> tuple[Mapping[str, Array], list[str]]:
        """The arrays to receive into, and the names of those that must then be copied to `out`."""
        if type(out) is FixedArrays and out.layout is self.layout and not narrow:
            return out.flats, []
        if not isinstance(out, Mapping) or out.keys() != self._places.keys():
            raise InvalidArgument(f"`out` must be a dict with exactly the names of {self.manifest}", "BAD_OUT")
        flats, indirect = {}, []
        for name, place in self._places.items():
            flat = arrays.flat_output(out[name], place.shape, place.dtype, f"out[{name!r}]")
            dtype = _narrowed(place.dtype) if narrow else place.dtype
            if flat is None or dtype != place.dtype:
                flat = np.empty(place.stop - place.start, dtype)
                indirect.append(name)
            flats[name] = flat
        return flats, indirect


def _narrowed(dtype: dtypes.DType) -> dtypes.DType:
    return dtypes.bfloat16() if dtype == dtypes.FLOAT32 else dtype


def _plan(
    manifest: Manifest,
    layout: GroupLayout,
    pushed: frozenset[str] | bool | None,
    pulls: bool,
    narrow: bool,
    in_place: bool,
) -> list[TaskPlan]:
    """`pushed` is True for every tensor, which spares the usual step from hashing their names."""
    names = layout.places if isinstance(pushed, bool) else pushed
    wire_dtypes = [_narrowed(bucket.dtype) if narrow else bucket.dtype for bucket in manifest.spec.buckets]
    return plan_step(manifest, layout, names, pulls, wire_dtypes, in_place)
