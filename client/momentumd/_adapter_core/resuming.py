"""A streaming trainer's checkpoints. Each fragment goes on from one, unless it has had a round since."""

import json
from collections.abc import Mapping
from dataclasses import astuple, replace

import numpy as np

from momentumd._adapter_core.diloco import InnerSteps, Position
from momentumd._adapter_core.fingerprint import digest_of
from momentumd._adapter_core.flight import Cargo, Outcome
from momentumd._adapter_core.pace import Pace
from momentumd._adapter_core.packing import Unpacker, packed, packed_text, text_in
from momentumd._adapter_core.replica import Replica
from momentumd._adapter_core.residuals import start_of
from momentumd._adapter_core.streaming import StreamingSteps, Work
from momentumd._objects.rounds import Turn
from momentumd_common.dtypes import BYTE, Array

_LABEL_BYTES = 1 << 14  # Enough for the longest trainer_id, however it is escaped.


def trainer_for(replica: Replica, pace: Pace) -> InnerSteps:
    return (ResumableStream if pace.streams else InnerSteps)(replica, pace)


class ResumableStream(StreamingSteps):
    """A position's digest is of the trainer's own weights. After a slash comes how each fragment stands."""

    _resumed: Array | None = None  # What a checkpoint carried, until its weights are known to be loaded.

    def position(self) -> Position:
        position = super().position()
        if self._is_resuming or not position.steps:
            return position
        place = [self._slot_steps, [astuple(work) for work in self._work], self._starts()]
        return Position(position.steps, f"{position.digest}/{json.dumps(place, separators=(',', ':'))}")

    def carried(self) -> Array:
        if self._resumed is not None and self._is_resuming:
            return self._resumed
        room = self._cargo_bytes()
        if not (flying := self._flying):
            return packed([super().carried()], self._carried_bytes())
        cargo = flying.cargo
        averaged = self._averaged()
        has_state = np.array([name in cargo.state for name in averaged], bool)
        sent = packed(
            [has_state, *(cargo.state.get(name, each) for name, each in averaged.items()), *cargo.changes.values()]
        )
        label = json.dumps([cargo.base, astuple(cargo.turn), cargo.weight, cargo.steps, sent.size])
        residuals = self._residuals().packed(flying.fragments[cargo.base % self.pace.fragments], cargo.residuals)
        flown = [packed_text(label, _LABEL_BYTES), sent[:room]] if room else []
        return packed([residuals, *flown], self._carried_bytes())

    def resume(self, position: Position, carried: Array | None = None) -> None:
        if position.steps and self._is_at(position):
            return
        self.stop_sending()
        if self._has_stepped:
            self.replica.fetch()
        super().resume(position, carried)
        self._resumed = carried if self._is_resuming and self._fits(carried) else None

    def _settle(self, before_forward: bool) -> bool:
        expected, is_resuming, carried, self._resumed = self._expected, self._is_resuming, self._resumed, None
        goes_on = expected is not None and expected.steps > 0 and self._has(expected)
        if expected and goes_on and is_resuming and not self.group.version and not any(self._unmoved(expected)):
            goes_on, self._expected = False, None  # The group is new, and takes them as it does any loaded weights.
        if not goes_on:
            self.stop_sending()
        kept = super()._settle(before_forward)
        if not (goes_on and kept):
            self.stop_sending()
            self.take_steps(0)
        elif expected and is_resuming:
            return self._go_on(expected, carried)
        return kept

    def _starts(self) -> list[str]:
        return [start_of(self.replica, fragment)[:8].hex() for fragment in self._fragments()]

    def _unmoved(self, position: Position) -> list[bool]:
        """Returns, for each fragment, whether the group has the values that it started from in a checkpoint."""
        _, works, saved = _place_in(position)
        # The position may be another process's, and its share of a fragment may be empty.
        same = self.replica.model.island.gather(
            [ours == theirs for ours, theirs in zip(self._starts(), saved, strict=True)]
        )
        version = self.group.version
        return [
            any(each[index] for each in same) and work.seen <= version and not self._turns(index, work.seen, version)
            for index, work in enumerate(works)
        ]

    def _go_on(self, position: Position, carried: Array | None) -> bool:
        """The model has a checkpoint's weights. Returns whether it keeps them all."""
        replica, count, unmoved = self.replica, self.pace.fragments, self._unmoved(position)
        self.take_steps(0)
        self._slot_steps, works, _ = _place_in(position)
        cargo = None if carried is None else self._cargo_in(carried)
        # Its round is still open, or is the last that its fragment has had.
        is_current = cargo and (unmoved[cargo.base % count] or 0 < self._version - cargo.base <= count)
        if replica.model.island.any(not is_current):
            cargo = None
        moved: dict[str, Array] = {}
        for index, fragment in enumerate(self._fragments()):
            if unmoved[index] or (cargo and cargo.base % count == index):
                self._work[index] = replace(works[index], seen=self._version)
                continue
            for name, window in fragment.items():
                if name not in moved:
                    moved[name] = replica.tensors[name].read().copy()
                moved[name][window] = replica.received[name][window]
        if moved:
            replica.write(moved, moved)
            replica.warn_of_loss("the checkpoint's steps on the fragments that have had a round since are dropped")
        if cargo:
            self._send_again(cargo)
        self._sum_steps()
        return not moved

    def _send_again(self, cargo: Cargo) -> None:
        link, fragment = self.replica.link, self._fragments()[cargo.base % self.pace.fragments]
        for name, residual in link.residuals(cargo.residuals).items():
            residual[fragment[name]] = cargo.residuals[name]
        if cargo.turn.trainer != link.trainer_id:  # Or its round would wait for this trainer twice.
            self.detach()
        self._refresh()
        self._launch(cargo, None)
        self._version = cargo.base
        link.note_landed(Outcome(cargo.base, is_applied=True))  # As it was at the checkpoint.

    def _cargo_in(self, carried: Array) -> Cargo | None:
        unpacker = Unpacker(carried)
        _, residuals = self._residuals().unpacked(unpacker)
        if not (label := text_in(unpacker.take(_LABEL_BYTES, BYTE))):
            return None
        base, turn, weight, steps, size_bytes = json.loads(label)
        fragment = self._fragments()[base % self.pace.fragments]
        like = {name: self.replica.received[name][window] for name, window in fragment.items()}
        if size_bytes != self._state_bytes() + sum(each.nbytes for each in like.values()):
            return None  # Tensors were unfrozen while it travelled.
        has_state = dict(zip(averaged := self._averaged(), unpacker.take(len(averaged), BYTE), strict=True))
        state = {name: unpacker.take(len(each), each.dtype) for name, each in averaged.items()}
        state = {name: each for name, each in state.items() if has_state[name]}
        changes = {name: unpacker.take(len(each), each.dtype) for name, each in like.items()}
        before = {name: residuals[name][window] for name, window in fragment.items() if name in residuals}
        return Cargo(base, Turn(*turn), weight, steps, changes, state, before, is_resumed=True)

    def _cargo_bytes(self) -> int:
        """With no overlap, nothing is on its way between two steps."""
        received = self.replica.received
        sizes = (sum(received[name][window].nbytes for name, window in each.items()) for each in self._fragments())
        return max(*sizes, 1) + self._state_bytes() if self.pace.overlap_steps else 0

    def _averaged(self) -> dict[str, Array]:
        return {name: self.replica.received[name] for name in self.replica.link.in_stored_order(self.replica.averaged)}

    def _state_bytes(self) -> int:
        return sum(1 + each.nbytes for each in self._averaged().values())

    def _carried_bytes(self) -> int:
        room = self._cargo_bytes()
        return super()._carried_bytes() + (room and _LABEL_BYTES + room)

    def _has(self, position: Position, weights: Mapping[str, Array] | None = None) -> bool:
        return super()._has(position._replace(digest=position.digest.partition("/")[0]), weights)

    def _digest_of_start(self, names: list[str]) -> bytes:
        """Each fragment has a start of its own, and is judged alone."""
        return digest_of([np.asarray(self.pace.fragments)])


def _place_in(position: Position) -> tuple[int, list[Work], list[str]]:
    slot_steps, works, starts = json.loads(position.digest.partition("/")[2])
    return slot_steps, [Work(*each) for each in works], starts
