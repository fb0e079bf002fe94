"""A trainer that takes many steps alone, and then one together."""

import time
import warnings
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

import momentumd as md
from momentumd._adapter_core.fingerprint import digest_of
from momentumd._adapter_core.fragments import Fragment, cut
from momentumd._adapter_core.group_setup import Wanted
from momentumd._adapter_core.pace import Pace
from momentumd._adapter_core.packing import packed_text, text_in
from momentumd._adapter_core.replica import Lr, Replica
from momentumd._adapter_core.residuals import Residuals
from momentumd._adapter_core.trainer import Trainer
from momentumd_common.dtypes import BYTE, Array

OUTER_RULE = md.Momentum(lr=0.7, momentum=0.9, nesterov=True)  # DiLoCo's.
# Residuals already delay a step, and with momentum too a run diverges. The rate makes up for their shrinking.
SPARSE_RULE = md.Momentum(lr=1.5, momentum=0)


def wanted_for_diloco(
    rule: md.Rule | None,
    rules: Mapping[str, md.Rule] | None,
    rounds: md.Rounds | Literal[False] | None,
    options: dict[str, Any],
) -> Wanted:
    """Without rounds every trainer's outer step is applied, which overshoots. So that has to be asked for."""
    if_new: dict[str, Any] = {"rule": SPARSE_RULE if options.get("compression") == "sparse" else OUTER_RULE}
    if rounds is None and options.get("max_staleness") is None:
        if_new["rounds"] = md.Rounds()
    return Wanted(rule, rules, options | ({} if rounds is None else {"rounds": rounds}), if_new)


class Position(NamedTuple):
    """Where a trainer is in its round."""

    steps: int
    digest: str  # Of the round's start and the trainer's own weights. Empty if it has taken no step.

    def __str__(self) -> str:
        return f"{self.steps} {self.digest}"

    @classmethod
    def parse(cls, text: str) -> "Position":
        steps, _, digest = text.partition(" ")
        if not steps.isdecimal():
            raise md.InvalidArgument("this state_dict is not a DiLoCo trainer's", "FOREIGN_STATE")
        return cls(int(steps), digest)


class InnerSteps(Trainer):
    def __init__(self, replica: Replica, pace: Pace) -> None:
        super().__init__(replica)
        self.pace = pace
        self.steps = 0
        self._slot_ends_s = time.monotonic() + pace.slot_s
        self._cut: tuple[list[str], list[Fragment]] = [], cut([], pace.fragments)
        self._trained_in_round: frozenset[str] = frozenset()
        self._expected: Position | None = None  # If the weights that get loaded are these, the round goes on.
        self._is_resuming = False  # That position is a checkpoint's.
        self._set_aside: tuple[str, ...] = ()  # The model's own values of these are in `replica.sent`.

    @property
    def version(self) -> int:
        """Of the values that this trainer has last taken in."""
        return self.group.version

    @property
    def is_sending(self) -> bool:
        return False

    def stop_sending(self) -> None:
        """Gives up whatever is on its way."""

    def enter(self) -> bool:
        self.stop_sending()
        replica, was_restored = self.replica, False
        # A whole copy is slow on a thin link, and a run that is under way must not wait for it. Changes are quick.
        if self.group.compression and self.group.rounds and not replica.is_whole and self._has_begun():
            was_restored = replica.fetch()
        was_restored |= super().enter()
        self.start_round()
        self._fall_in()
        return was_restored

    def _has_begun(self) -> bool:
        state = self.replica.link.open_round(unless=("WRONG_MODE", "RESTORED"))
        return bool(state and state.version)

    def _fall_in(self) -> None:
        """By time, this trainer's first slot ends when the others' does."""
        state = self.replica.link.open_round() if self.pace.inner_seconds else None
        if state and state.arrived:
            self._slot_ends_s = time.monotonic()
        elif state and state.age_s < self.pace.slot_s and set(state.missing) - {self.replica.link.trainer_id}:
            self._slot_ends_s = time.monotonic() + self.pace.slot_s - state.age_s

    def join(self) -> None:
        """Starts from the group's values. The model's may be a checkpoint's, whose position is still to come."""
        self.enter()
        self._put_aside()
        self.replica.load()

    def position(self) -> Position:
        if self._is_resuming and self._expected:
            return self._expected
        self.replica.model.refresh()
        return Position(self.steps, self._digest() if self.steps else "")

    def note_load(self) -> None:
        if not self.is_unsettled and self.steps and self.replica.is_whole:  # It may be undone, as after an evaluation.
            self._expected = self.position()
            self._put_aside()
        super().note_load()

    def carried(self) -> Array:
        """Returns the bytes that a checkpoint must keep for this process. There may be none."""
        return self._residuals().packed({}, {})

    def state_dict(self) -> dict[str, Array]:
        position = packed_text(str(self.position()), 128 * (1 + self.pace.fragments))
        return {
            "position": position,
            "carried": np.append(self.carried(), np.uint8(0)),
        }  # Some formats refuse an empty one.

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not {"position", "carried"} <= state.keys():
            raise md.InvalidArgument("this state_dict is not a DiLoCo trainer's", "FOREIGN_STATE")
        position, carried = (np.asarray(state[key], BYTE) for key in ("position", "carried"))
        self.resume(Position.parse(text_in(position)), carried[:-1])

    def goes_on(self) -> bool:
        """Returns whether the model has the weights of a checkpoint from mid-round. If not, its position is dropped."""
        if self._expected and self._expected.steps and self._has(self._expected):
            self.settle(before_forward=True)
            return True
        self._expected, self._is_resuming, self._load_noted = None, False, False
        return False

    def resume(self, position: Position, carried: Array | None = None) -> None:
        """Takes a checkpoint's position. Its weights may have been loaded, or be loaded next."""
        replica = self.replica
        self._take_residuals(carried)
        if self._is_at(position):
            return
        self._expected, self._is_resuming, self._load_noted = position, True, True
        self.steps = position.steps
        if not self._has_stepped and self._set_aside and self._has(position, replica.sent):
            replica.write(replica.sent, self._set_aside)
            replica.model.derive()

    def pull(self) -> None:
        self.stop_sending()
        super().pull()
        self.start_round()

    def assign(self) -> None:
        self.stop_sending()
        super().assign()
        self.start_round()

    def before_step(self, before_forward: bool = False) -> bool:
        """False if the model's weights have been replaced, so that gradients are stale."""
        is_current = self.settle(before_forward)
        self._refresh()
        if not self._trained_in_round >= self._trained:
            self._trained_in_round |= self._trained
        self._has_stepped, self._set_aside = True, ()
        return is_current

    def after_step(self, weight: float, steps: int = 1) -> None:
        self.count(steps)
        if self.is_due():
            self.exchange(weight)

    def count(self, steps: int) -> None:
        self.steps += steps

    def is_due(self) -> bool:
        """Whether it is time for `exchange`. Every process of the island must ask."""
        return self._is_over(self.steps, 0)

    def exchange(self, weight: float) -> None:
        self.sync(None, weight)

    def _is_over(self, slot_steps: int, base: int) -> bool:
        if slot_steps >= self.pace.slot_steps(base):
            return True
        is_timed = self.pace.inner_seconds is not None and slot_steps > 0
        return is_timed and self.replica.model.island.any(time.monotonic() >= self._slot_ends_s)

    def _prepare(self) -> None:
        self.replica.require_whole()
        self._has_stepped |= not self._load_noted  # Weights that were moved by hand are this trainer's progress.
        self.before_step()

    def sync(self, lr: Lr, weight: float) -> None:
        replica = self.replica
        self._prepare()
        replica.follow_rules()
        weight = self.pace.weight_of(self._shared_weight(weight), self.steps)
        self._average_moved(self._watch.changed(replica.still))
        if self._base_was_replaced():
            weight = 0
        changes, values = list[str](), list[str]()
        if weight:
            # One that has been frozen is left out, or the outer momentum would go on moving it.
            resting = [name for name in replica.stepped if name not in self._trained_in_round]
            left_out = set(resting) - set(replica.differing(resting))
            changes = [name for name in replica.stepped if name not in left_out]
            for name in changes:
                replica.stage_change(name)
            values = replica.stage_state(replica.averaged)
        replica.exchange(changes, values, lambda: lr, weight=weight if changes or values else 0)
        self.start_round()

    def finish(self, weight: float) -> None:
        """Sends the steps since the last round, and leaves. Weights that were loaded last, such as the best, stay."""
        replica = self.replica
        if self.steps and self._has_stepped and self._set_aside and self._expected and not self._has(self._expected):
            loaded = {name: replica.tensors[name].read().copy() for name in self._set_aside}
            replica.write(replica.sent, self._set_aside)
            self.sync(None, weight)
            self.note_load()
            replica.write(loaded, loaded)
            replica.model.derive()
        elif self.steps:
            self.sync(None, weight)
        self.detach()

    def _settle(self, before_forward: bool) -> bool:
        expected, is_resuming = self._expected, self._is_resuming
        self._expected, self._is_resuming = None, False
        if expected and expected.steps and self._has(expected):
            self._has_stepped = True
            # The digest leaves still tensors out.
            loaded = self.replica.differing(self.replica.still)
            return self.replica.settle_load(loaded, ()) if loaded else True
        was_loaded = is_resuming and self.replica.differing([*self.replica.stepped, *self.replica.still])
        kept = super()._settle(before_forward)
        if is_resuming and self.steps and (not kept or self.group.version):
            self.steps = 0
            if not was_loaded:
                self.replica.warn_of_loss("the checkpoint's steps in an earlier round are dropped")
        return kept

    def take_steps(self, steps: int) -> None:
        """The model has had so many since the values that were last received."""
        self.steps = steps

    def start_round(self) -> None:
        self.take_steps(0)
        self._slot_ends_s = time.monotonic() + self.pace.slot_s
        self._trained_in_round = frozenset()
        self._expected, self._is_resuming, self._set_aside = None, False, ()

    def _is_at(self, position: Position) -> bool:
        """An island's checkpoint may have only one process's position, and all must decide alike."""
        return self.replica.model.island.any(position == self.position())

    def _put_aside(self) -> None:
        self._set_aside = self.replica.moving
        self.replica.stage_values(self._set_aside)

    def _has(self, position: Position, weights: Mapping[str, Array] | None = None) -> bool:
        """A checkpoint of an island has the digest of one process's share, or each its own."""
        return self.replica.model.island.any(self._digest(weights) == position.digest)

    def _digest(self, weights: Mapping[str, Array] | None = None) -> str:
        replica = self.replica
        names = sorted(name for name in replica.stepped if replica.rates.rule_of(name))
        local = (replica.tensors[name].read() if weights is None else weights[name] for name in names)
        return (self._digest_of_start(names) + digest_of(local)).hex()

    def _digest_of_start(self, names: list[str]) -> bytes:
        return digest_of(self.replica.received[name] for name in names)

    def _fragments(self) -> list[Fragment]:
        replica = self.replica
        if self._cut[0] != replica.stepped:
            tensors = [replica.tensors[name] for name in replica.link.in_stored_order(replica.stepped)]
            self._cut = list(replica.stepped), cut(tensors, self.pace.fragments)
        return self._cut[1]

    def _residuals(self) -> Residuals:
        return Residuals(self.replica, self._fragments())

    def _carried_bytes(self) -> int:
        return self._residuals().size_bytes

    def _fits(self, carried: Array | None) -> bool:
        return carried is not None and carried.size == self._carried_bytes()

    def _take_residuals(self, carried: Array | None) -> None:
        if carried is not None and self._fits(carried):
            self._residuals().load(carried)
        elif self._carried_bytes():
            warnings.warn(
                "the checkpoint was made with another compression, fragments or overlap_steps, or by another process "
                "of an island, so this process starts with no residuals and with nothing in flight",
                md.LoadedWeightsWarning,
                stacklevel=2,
            )
