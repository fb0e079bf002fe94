"""Moves this process's spans to a group and back."""

import os
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

import momentumd as md
from momentumd._adapter_core.flight import Cargo, Flight, Outcome, warn_of_earlier_gradient
from momentumd._adapter_core.group_setup import Opened
from momentumd._adapter_core.island import Island
from momentumd._objects.arrays import require_finite
from momentumd._objects.rounds import Terms
from momentumd_common.dtypes import Array

Names = tuple[str, ...]  # The model's.
Spans = dict[str, Array]
Windows = Mapping[str, tuple[slice, Array]]  # Parts of spans, each with its elements.


class Link:
    """`sent` and `received` hold each span, flat. Memory that is never used, as a frozen tensor's `sent`, is free."""

    def __init__(self, opened: Opened, island: Island, narrows: bool) -> None:
        self._group, self._tensors, self._stored, _ = opened
        self._handle = self._group._handle
        self._island = island
        self._narrows = narrows
        self._steps = 0
        self.trainer_id, self._key = island.first(lambda: (self._handle.cluster.trainer_id, os.urandom(8).hex()))
        self._buffers = self._group.buffers() if island.count == 1 else None
        self.region = self._buffers.grads.region if self._buffers else None  # The shared memory of both, if any.
        self.sent, self.received = (self._spans(side) for side in ("grads", "values"))
        self._arguments = lru_cache(16)(partial(_arguments_for, opened, self._buffers, self.sent, self.received))

    def _spans(self, side: str) -> Spans:
        if self._buffers is None:
            return {name: np.empty(len(self._tensors[name].span), at.dtype) for name, at in self._stored.items()}
        return {name: getattr(self._buffers, side)[at.name].reshape(-1) for name, at in self._stored.items()}

    @property
    def takes_nonfinite(self) -> bool:
        return self._handle.manifest.spec.allow_nonfinite

    @property
    def object_id(self) -> str:
        """It changes at the first read after a restore, whoever makes that."""
        return self._handle.manifest.id

    @property
    def was_restored(self) -> bool:
        """At any time."""
        return self._handle.manifest.restored

    def stamps(self) -> list[int]:
        """In rounds, only `assign` changes them. They are as of each task's last answer."""
        return [stamp for stamp, _ in self._handle.seen.values()]

    def inform(self, message: str) -> None:
        self._handle.cluster.inform(message)

    def residuals(self, names: Iterable[str]) -> Spans:
        """Returns what compression has left out of those spans so far. They are not copies."""
        spec, found = self._handle.manifest.spec, {}
        for name in names:
            stored, span = self._stored[name].name, self._tensors[name].span
            if spec.compresses(self._handle.layout.places[stored].bucket):
                found[name] = self._handle.compressor.residual(self.trainer_id, stored)[span.start : span.stop]
        return found

    def new_ticket(self) -> str:
        """It is the same in every process of the island."""
        self._steps += 1
        return f"{self._key}-{self._steps}"

    def launch(self, cargo: Cargo, grads: Windows, out: Windows, lr: Mapping[str, float] | None) -> Flight:
        """Starts a step in the background. It calls nothing that the island's other processes must join."""

        def slices(windows: Windows) -> dict[str, md.Slice]:
            return {
                self._stored[name].name: md.Slice(self._tensors[name].span.start + (window.start or 0), array)
                for name, (window, array) in windows.items()
            }

        gradients = {name: array for name, (_, array) in grads.items() if name not in cargo.state}
        if not self.takes_nonfinite:
            self._island.each(lambda: _require_finite(gradients))
        terms = Terms(cargo.weight if grads else 0, None, cargo.base, turn=cargo.turn, may_be_counted=cargo.is_resumed)
        terms.as_values, terms.zero_fill = [self._stored[name].name for name in cargo.state], True
        terms.share = self._share(cargo.turn.ticket) if self._island.count > 1 else None
        return Flight(self._group, slices(grads), slices(out), lr, terms)

    def note_landed(self, outcome: Outcome) -> None:
        self._handle.version, self._handle.applied = outcome

    def pull(self, names: Names, **options: Any) -> None:
        out, pull = self._arguments("values", names), partial(self._group.pull, **options)
        self._even_out(self._island.each(lambda: pull(out=out, partial=True, held=True).version), names)

    def glance(self, names: Collection[str] = (), timeout_s: float | None = None) -> tuple[int, Spans]:
        """The group's version, and copies of those spans. It brings the stamps and the group's rounds up to date."""
        spans = {name: np.empty_like(self.received[name]) for name in names}
        out = {self._stored[name].name: md.Slice(self._tensors[name].span.start, spans[name]) for name in names}

        def read() -> tuple[int, int]:
            version = self._handle.glance(out, self._group._connection.deadline(timeout_s))
            return version, self._handle.manifest.revision

        versions, revisions = zip(*self._island.each(read), strict=True)
        if len(set(revisions)) > 1:
            self._island.each(self._group.refresh)
        return max(versions), spans

    def round_with_arrivals(self) -> int | None:
        """The version of the open round, if any trainer has been counted in it."""
        state = self.open_round()
        return state.version if state and state.arrived else None

    def open_round(self, unless: Collection[str] = ("WRONG_MODE",)) -> md.Round | None:
        """None if the group is not in rounds, or if the question is refused for one of those reasons."""
        try:
            return self._island.first(self._group.round) if self._group.rounds else None
        except md.FailedPrecondition as error:
            if error.reason not in unless:
                raise
            return None

    def in_stored_order(self, names: Iterable[str]) -> list[str]:
        """It is the same for every trainer."""
        places = self._handle.layout.places
        return sorted(names, key=lambda name: (places[self._stored[name].name][:2], self._stored[name].name))

    def assign(self, names: Names, **options: Any) -> None:
        """Overwrites those tensors with `sent`."""
        values = self._at_first(names)
        self._island.first(lambda: self._group.assign(values, **options))

    def push(self, names: Names, as_values: Collection[str], **options: Any) -> None:
        terms = self._terms(names, as_values) | options
        if "share" not in terms and self._island.count > 1:  # Without rounds, each share would count as an update.
            grads = self._at_first(names)
            self._island.first(lambda: self._group.push(grads, **terms))
            return
        try:
            self._island.each(lambda: self._group.push(self._arguments("grads", names), **terms))
        except md.FailedPrecondition as error:
            if not self._has_left_rounds(error, options):
                raise
            self.push(names, as_values, **options)

    def step(self, names: Names, as_values: Collection[str], wanted: Names, **options: Any) -> None:
        """Sends `names`, and receives `wanted`."""
        try:
            # On a narrow wire a step's answer would be rounded, and a pull's is not.
            if self._narrows or (self._island.count > 1 and not self._group.rounds):
                self.push(names, as_values, **options)
                self.pull(wanted, timeout_s=options.get("timeout_s"))
                return
            grads, out = self._arguments("grads", names), self._arguments("values", wanted)
            step = partial(self._group.step, grads, out=out, partial=True, **self._terms(names, as_values), **options)
            self._even_out(self._island.each(lambda: step().version), wanted)
        except md.FailedPrecondition as error:
            if self._has_left_rounds(error, options):
                self.step(names, as_values, wanted, **options)
                return
            if error.reason != "ALREADY_IN_ROUND":
                raise
            warn_of_earlier_gradient(self._group.name, self.trainer_id)
            self.pull(wanted, newer_than=self._group.version)

    def _has_left_rounds(self, error: md.Error, options: Mapping[str, Any]) -> bool:
        """Whether the island's shares were refused for that. If so, all its processes now know."""
        if error.reason != "NO_ROUNDS" or options.get("share"):
            return False
        self._island.each(self._group.refresh)
        return True

    def _terms(self, names: Names, as_values: Collection[str]) -> dict[str, Any]:
        terms: dict[str, Any] = {"as_values": [self._stored[name].name for name in as_values], "zero_fill": True}
        island = self._island
        if island.count > 1 and self._group.rounds:
            if not self.takes_nonfinite:  # If one share were refused later, the others would wait for it.
                island.each(lambda: _require_finite({name: self.sent[name] for name in {*names} - {*as_values}}))
            terms["share"] = self._share(self.new_ticket())
        return terms

    def _share(self, key: str) -> md.Share:
        trainer_id = self.trainer_id if self._island.index else None  # The first process is the one that is attached.
        return md.Share(self._island.index, self._island.count, key, trainer_id)

    def _at_first(self, names: Names) -> Mapping[str, Any]:
        """Those of `sent`, whole, in the first process."""
        if self._island.count == 1:
            return self._arguments("grads", names)
        shares = self._island.collect({name: (self._tensors[name].span.start, self.sent[name]) for name in names})
        whole = {}
        for name in names if shares else ():
            spans = sorted((theirs[name] for theirs in shares), key=lambda each: each[0])
            whole[self._stored[name].name] = md.Slice(0, np.concatenate([span for _, span in spans]))
        return whole

    def _even_out(self, versions: list[int], names: Names) -> None:
        """A round can close between two processes' reads, if it does not wait for this trainer."""
        if self._group.rounds and len(set(versions)) > 1:
            self.pull(names)


def _require_finite(gradients: Spans) -> None:
    for name, gradient in gradients.items():
        require_finite(gradient, f"the gradient for {name!r}")


def _arguments_for(
    opened: Opened, buffers: md.Buffers | None, sent: Spans, received: Spans, side: str, names: Names
) -> Mapping[str, Any]:
    """A call's `grads` or `out`."""
    if buffers is not None:
        chosen: Mapping[str, Any] = getattr(buffers, side).only(opened.stored[name].name for name in names)
        return chosen
    spans = sent if side == "grads" else received
    return {opened.stored[name].name: md.Slice(opened.tensors[name].span.start, spans[name]) for name in names}
