"""One trainer's copy of a group, held in its model's own tensors."""

import glob
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

import momentumd as md
from momentumd._adapter_core import fingerprint
from momentumd._adapter_core.fingerprint import Fingerprint, digest_of
from momentumd._adapter_core.group_setup import NEW_GROUP, Wanted, listed, open_group
from momentumd._adapter_core.link import Link
from momentumd._adapter_core.model import WHOLE, Model, Role, is_float, same_bits
from momentumd._adapter_core.rates import Rates
from momentumd_common import dtypes
from momentumd_common.dtypes import Array
from momentumd_common.rules import trains

Lr = float | Mapping[str, float] | None

_FLOAT32_EXACT = 2**24
_TINY_ELEMENTS = 1 << 13
_OUTWEIGHING = 2.0**60  # Beside a weight that is this many times theirs, the others' shares round to nothing.


class Replica:
    """Each tensor is in one of three lists, by its stored rule:

    - `stepped`: gradients or changes are sent, and the rule moves it.
    - `averaged`: the trainer's own value is sent.
    - `still`: it is frozen and has no rule, so an exchange does not move it.

    `way_out` tells a user of this adapter how to load the cluster's values into the model.
    """

    def __init__(self, client: md.Client, name: str, model: Model, wanted: Wanted, way_out: str) -> None:
        opened = open_group(client, name, model, wanted)
        self.model = model
        self.group, self.tensors, self._stored, _ = opened
        self.rates = Rates(opened)
        self.link = Link(opened, model.island, narrows=wanted.options.get("wire_dtype") is not None)
        self.sent, self.received, self.region = self.link.sent, self.link.received, self.link.region
        self.is_whole = False  # `received` is what the model was last given.
        self._stamps: list[int] | None = None  # When every tensor was last received.
        self._stamps_at_staging: list[int] | None = None  # In rounds, when state was last found fit to send.
        self._object_id = self.link.object_id  # Of the group that the model's values come from.
        self._round_to_outweigh: int | None = None  # Others' steps in it are for values that this trainer replaced.
        self._way_out = way_out
        self._infinite: set[str] = set()
        self._fingerprints = {name for name, tensor in self.tensors.items() if isinstance(tensor, Fingerprint)}
        self._floats = {name for name, tensor in self.tensors.items() if is_float(tensor.dtype)}
        self._held_as_floats = {name for name, at in self._stored.items() if is_float(at.dtype)} - self._floats
        self._sort()

    def _sort(self) -> None:
        self.stepped: list[str] = []
        self.averaged: list[str] = []
        self.still: list[str] = []
        for name, tensor in self.tensors.items():
            rule = self.rates.rule_of(name)
            if tensor.role is Role.STATE:
                self.averaged.append(name)
            elif tensor.role is Role.TRAINED or trains(rule) or not self._stored[name].pattern:
                self.stepped.append(name)
            else:
                (self.still if rule is None else self.averaged).append(name)
        self.moving = (*self.stepped, *self.averaged)

    def is_averaged(self, name: str) -> bool:
        """Whether a value that the trainer has moved is sent as it is. Only in rounds does its change give the same."""
        if self.tensors[name].role is Role.STATE:
            return True
        is_default = not self._stored[name].pattern
        return isinstance(self.rates.rule_of(name), md.Average) and not (is_default and self.group.rounds)

    def follow_rules(self) -> bool:
        """Takes in any `configure` that the group's handle knows of. True if there was one."""
        if self.model.island.count > 1:
            first, *others = self.model.island.gather((self.group.rules, self.group.rounds))
            if any(theirs != first for theirs in others):
                with self.unless_restored():
                    self.model.island.each(self.group.refresh)
                return self.follow_rules()
        old_default = self.rates.rules.get("")
        if not self.rates.follow():
            return False
        self._sort()
        self._configure(self.rates.followers(old_default))
        return True

    def start_training(self, names: Iterable[str]) -> None:
        """Gives a rule to those that were frozen, or averaged, until now."""
        rules = {}
        for name in names:
            if name not in self.tensors:
                raise md.FailedPrecondition(
                    f"{name!r} is being trained, but group {self.group.name!r} does not hold it; "
                    + NEW_GROUP.format(self.group.name),
                    "UNKNOWN_TENSOR",
                )
            stored, rule = self._stored[name], self.rates.rule_to_train(name)
            is_own = stored.pattern == glob.escape(stored.name)
            if is_own and not trains(had := self.rates.rule_of(name)) and rule != had:
                if rule is None:
                    raise md.FailedPrecondition(f"{name!r} has no rule to be trained by; pass a rule", "NO_RULE")
                rules[stored.pattern] = rule
        self._configure(rules)
        self._sort()

    def start_averaging(self, names: Collection[str]) -> None:
        """For still tensors that the program moves by itself, as it does a teacher's weights."""
        for name in names:
            if name not in self._floats:
                raise md.FailedPrecondition(
                    f"{name.removesuffix(fingerprint.SUFFIX)!r} has changed, but is fixed in group "
                    f"{self.group.name!r}; make it a buffer, or {NEW_GROUP.format(self.group.name)}",
                    "FROZEN_CHANGED",
                )
        self._configure({self._stored[name].pattern: md.Average() for name in names})

    def _configure(self, rules: Mapping[str, md.Rule]) -> None:
        if rules:
            with self.unless_restored():
                self.model.island.first(lambda: self.group.configure(rules=rules))
            self.follow_rules()

    @contextmanager
    def unless_restored(self) -> Iterator[None]:
        """Any read lifts the handle's own guard, though the model still holds the abandoned run."""
        is_unfinished = False
        if not self._was_restored():
            try:
                yield
                return
            except md.FailedPrecondition as error:
                if error.reason != "RESTORED":
                    raise
                is_unfinished = error.unfinished
        self.is_whole = False
        refusal = md.FailedPrecondition(
            f"group {self.group.name!r} has been restored from a backup, and this trainer's model is from before "
            f"that, so its update was refused; {self._way_out}",
            "RESTORED",
        )
        refusal.unfinished = is_unfinished
        raise refusal from None

    def _was_restored(self) -> bool:
        return self.model.island.any(self.link.object_id != self._object_id)

    def fetch(self, **options: Any) -> bool:
        """Receives every tensor, and leaves the model alone. True if the group has been restored meanwhile."""
        self.is_whole = False
        self.link.pull(tuple(self.tensors), **options)
        self.is_whole = True
        if was_restored := self._was_restored():
            self._object_id, self._round_to_outweigh = self.link.object_id, None
        if self._stamps is None and self.group.version and not self.model.island.index:
            self.link.inform(
                f"group {self.group.name!r} exists, and has had {self.group.version} updates, so its values are used "
                "and not the model's own; delete it, or choose another name, to start anew"
            )
        self._stamps = self.link.stamps()
        self.follow_rules()
        self._infinite = {name for name in self.stepped if not np.isfinite(self.received[name]).all()}
        return was_restored

    def load(self) -> None:
        """Gives the model all that was received."""
        if differing := self.differing(self._fingerprints):
            raise md.FailedPrecondition(
                f"the frozen {listed([name.removesuffix(fingerprint.SUFFIX) for name in differing])} differs from what "
                f"group {self.group.name!r} is trained on; load the same weights, or choose another group",
                "FROZEN_DIFFERS",
            )
        self.write(self.received, self.tensors)
        self.model.derive()

    def write(self, source: Mapping[str, Array], names: Iterable[str]) -> None:
        skipped = self._fingerprints.union(self.model.trained_elsewhere())
        values = {name: source[name] for name in names if name not in skipped}
        for name in self._held_as_floats & values.keys():
            values[name] = self._integers(name, values[name])
        self.model.write(values)

    def _integers(self, name: str, floats: Array) -> Array:
        """For a group that holds integers as float32. One that has not changed keeps the digits that this lacks."""
        local = self.tensors[name].read()
        unchanged = local.astype(floats.dtype) == floats
        if (np.abs(floats[~unchanged]) > _FLOAT32_EXACT).any():
            raise md.FailedPrecondition(
                f"group {self.group.name!r} holds {name!r} as float32, which cannot give such large integers back; "
                + NEW_GROUP.format(self.group.name),
                "DTYPE_MISMATCH",
            )
        return np.where(unchanged, local, np.rint(np.where(unchanged, 0, floats)).astype(local.dtype))

    def differs(self, name: str, window: slice = WHOLE) -> bool:
        """In this process's span."""
        return not same_bits(self.tensors[name].read(window), self.received[name][window])

    def differing(self, names: Iterable[str]) -> list[str]:
        """Those whose values in the model are not the ones received."""
        elsewhere = self.model.trained_elsewhere()
        return self.model.island.union([name for name in sorted(names) if name not in elsewhere and self.differs(name)])

    def stage_values(self, names: Iterable[str]) -> None:
        self.model.before_copies()
        for name in names:
            self.tensors[name].copy_to(self.sent[name])

    def stage_change(self, name: str) -> None:
        """`received − local`, which is a gradient."""
        self.require_whole()
        received, change = self.received[name], self.sent[name]
        with np.errstate(invalid="ignore"):
            self.tensors[name].subtract_from(received, change)
        if name in self._infinite:  # The difference of equal infinities is NaN.
            change[self.tensors[name].read() == received] = 0

    def require_whole(self) -> None:
        if not self.is_whole:
            raise md.FailedPrecondition(
                f"this trainer does not have the values of {self.group.name!r}, or its last exchange failed midway; "
                + self._way_out,
                "PULL_NEEDED",
            )

    def stage_state(self, names: Collection[str], timeout_s: float | None = None) -> list[str]:
        """Stages those of these averaged tensors that are to be sent, and gives their names."""
        if elsewhere := self.model.trained_elsewhere():
            names = [name for name in names if name not in elsewhere]
        self.stage_values(staged := list(names))
        if self.is_whole and not self.group.rounds:  # A value that has not changed here would overwrite a newer one.
            sent, received = self.sent, self.received
            changed = [name for name in staged if sent[name].tobytes() != received[name].tobytes()]
            staged = self.model.island.union(changed)
        if staged and self._stamps is not None:
            with self.unless_restored():
                superseded = self._superseded(staged, timeout_s)
            staged = [name for name in staged if name not in superseded]
        if not self.link.takes_nonfinite:
            self.model.island.each(lambda: self._refuse_new_nan([name for name in staged if name in self._floats]))
        return staged

    def _superseded(self, names: list[str], timeout_s: float | None) -> set[str]:
        """Those that another client has set since they were received. This trainer's would undo that."""
        island = self.model.island
        version, _ = self.link.glance(timeout_s=timeout_s)
        stamps = self.link.stamps()
        self._stamps_at_staging = stamps if self.group.rounds else None
        is_late = self.group.rounds and version > self.group.version  # Its step will be told so.
        if is_late or not island.any(stamps != self._stamps):
            return set()
        _, present = self.link.glance(names, timeout_s)
        return set(island.union([name for name in names if not same_bits(present[name], self.received[name])]))

    def _refuse_new_nan(self, names: list[str]) -> None:
        if not _has_nan([self.sent[name] for name in names]):
            return
        for name in names:
            if (np.isnan(self.sent[name]) > np.isnan(self.received[name])).any():
                raise md.InvalidArgument(f"{name!r} holds NaN, so nothing was sent; {self._way_out}", "NOT_FINITE")

    def weight_for(self, weight: float, base: int) -> float:
        return weight * _OUTWEIGHING if self._round_to_outweigh == base else weight

    def open_version(self) -> int:
        """Asks for the base of the open round."""
        with self.unless_restored():
            return self.link.glance()[0]

    def was_assigned(self) -> bool:
        """Whether the last answers from a group in rounds show an assignment since every tensor was received."""
        return self.model.island.any(self.link.stamps() != self._stamps)

    def exchange(
        self, gradients: Collection[str], values: Collection[str], lr: Callable[[], Lr], **options: Any
    ) -> None:
        """Sends what has been staged under those names, and gives the model the result."""
        wanted, was_new = self.moving, self.group.version == 0
        if "weight" in options:
            options["weight"] = self.weight_for(options["weight"], self.group.version)
        with self.unless_restored():
            self._step(gradients, values, wanted, lr, options)
        was_in_round = self.group.rounds is not None and self.group.applied
        was_assigned = self._stamps_at_staging not in (None, self.link.stamps())
        is_contested = bool(values) and self.model.island.any(was_in_round and was_assigned)
        self._take_result(wanted, was_new)
        if is_contested:
            warnings.warn(
                f"group {self.group.name!r} was assigned to while this trainer's step was in the round, so its older "
                f"values of {listed(values)} may have been averaged in; if those were assigned, check them, and "
                "assign them again with a trainer's own assign()",
                md.LateGradientWarning,
                stacklevel=2,
            )

    def _step(
        self,
        gradients: Collection[str],
        values: Collection[str],
        wanted: tuple[str, ...],
        lr: Callable[[], Lr],
        options: Mapping[str, Any],
    ) -> None:
        was_whole, self.is_whole = self.is_whole, False
        while True:
            try:
                self.link.step((*gradients, *values), values, wanted, lr=self.rates.for_step(lr()), **options)
                break
            except md.InvalidArgument as error:  # It was refused before any value came back.
                self.is_whole = was_whole
                if error.reason != "ROUND_MISMATCH":
                    raise
                self.model.island.each(self.group.refresh)
                if not self.follow_rules():
                    raise
                self.is_whole = False

    def _take_result(self, wanted: tuple[str, ...], was_new: bool) -> None:
        self.follow_rules()
        # Without rounds, another trainer can change still tensors only until the first update.
        may_be_assigned = self.link.stamps() != self._stamps if self.group.rounds else was_new
        if self.still and self.model.island.any(may_be_assigned):
            self.fetch()
            self.load()
            return
        if wanted is not self.moving and not set(wanted).issuperset(self.moving):
            self.link.pull(self.moving)
        self.is_whole, self._stamps = True, self.link.stamps()
        self.write(self.received, self.moving)

    def push(self, gradients: Collection[str], values: Collection[str], lr: Lr = None, **options: Any) -> None:
        with self.unless_restored():
            self.link.push((*gradients, *values), values, lr=self.rates.for_step(lr), **options)
        if not self.group.rounds:  # Or the next push would take these for another client's.
            for name in values:
                self.received[name][...] = self.sent[name]

    def assign(self, names: Collection[str], **options: Any) -> None:
        """Overwrites those tensors of the group from the model."""
        self.stage_values(names)
        with self.unless_restored():
            self.link.assign(tuple(names), **options)

    def _replace(self, names: Collection[str], **options: Any) -> None:
        """Assigns. Steps that the open round has counted cannot be taken out, so this trainer's will outweigh them."""
        self.assign(names, **options)
        with self.unless_restored():
            self._round_to_outweigh = self.link.round_with_arrivals()

    def assign_all(self) -> None:
        self.fetch()
        differing = self.differing(self.tensors)
        if self.group.version and not self.group.rounds:  # Other trainers no longer read still tensors.
            self.start_averaging([name for name in differing if name in self.still])
        if self.group.compression:  # The exact values are not those that were received.
            differing = list(dict.fromkeys([*differing, *self.stepped]))
        if differing:
            self._replace(differing)
        self.fetch()
        self.load()

    def settle_load(self, loaded: Collection[str], state: Collection[str]) -> bool:
        """Weights have been loaded into `loaded`, and perhaps into `state`. True if the model keeps them."""
        was_restored = self.fetch()
        if self.group.version == 0 and not was_restored and self.differing(loaded):
            try:
                self._replace(dict.fromkeys([*loaded, *state]), if_version=0)
            except md.FailedPrecondition as error:
                if error.reason != "STALE":
                    raise
            was_restored = self.fetch()
        differing = self.differing({*self.stepped, *self.still, *loaded})
        if not differing and not was_restored:
            return True
        self.load()  # If it refuses, training does not go on as the warning says.
        if lost := [name for name in loaded if name in differing]:
            self.warn_of_loss(f"the new values of {listed(lost)} are dropped")
        return False

    def warn_of_loss(self, what: str) -> None:
        cause = f"has been trained up to version {self.group.version}"
        if self.group.compression and self.link.was_restored:
            cause = f"is at version {self.group.version}, and a restore has given its trainers the exact values"
        warnings.warn(
            f"group {self.group.name!r} {cause}, so {what}, and training goes on from the cluster's values; "
            "assign() would overwrite those",
            md.LoadedWeightsWarning,
            stacklevel=2,
        )

    def base_was_replaced(self) -> bool:
        """Whether another trainer has assigned other weights since this round began. If so, they have been received."""
        if not self.group.rounds or not self.is_whole:
            return False
        island = self.model.island
        lateness = self.open_version() - self.group.version
        if not self.group.rounds or lateness > self.group.rounds.max_lateness:
            return False  # A step that is too late will be told so.
        if not self.was_assigned():
            return False
        weights, stamps = self._digest_of_weights(), self._stamps
        state = {name: self.received[name].copy() for name in self.averaged}
        if self.fetch() or island.any(self._digest_of_weights() != weights):
            return True
        self._stamps = stamps  # The model's state still comes from the earlier values, which `stage_state` must see.
        for name, value in state.items():
            self.received[name][...] = value
        return False

    def _digest_of_weights(self) -> bytes:
        weights = (self.received[name] for name, tensor in self.tensors.items() if tensor.role is not Role.STATE)
        return digest_of([np.asarray(self.group.version), *weights])


def _has_nan(arrays: list[Array]) -> bool:
    """Most are tiny, and are checked together."""
    tiny: list[Array] = []
    others: list[Array] = []
    for each in arrays:
        (tiny if each.dtype is dtypes.FLOAT32 and each.size < _TINY_ELEMENTS else others).append(each)
    return any(np.isnan(each).any() for each in ([np.concatenate(tiny), *others] if tiny else others))
