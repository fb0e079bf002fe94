"""A DiLoCo trainer that sends one fragment of its model at a time, and trains on while that travels.

The round with base `v` is for fragment `v % fragments`. For every element, `received − local` is the work that this
trainer has yet to send. When a fragment comes back, it is mixed half and half with what the trainer has made of it
meanwhile, as in Streaming DiLoCo. If its round went by without this trainer, the unsent work moves to the new values.
"""

import time
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import momentumd as md
from momentumd._adapter_core.diloco import InnerSteps
from momentumd._adapter_core.fingerprint import digest_of
from momentumd._adapter_core.flight import Cargo, Flight
from momentumd._adapter_core.fragments import Fragment, turns_between
from momentumd._adapter_core.model import WHOLE
from momentumd._adapter_core.pace import Pace
from momentumd._adapter_core.replica import Lr, Replica
from momentumd._objects.rounds import Turn
from momentumd_common import dtypes
from momentumd_common.dtypes import Array
from momentumd_common.gradients import is_moderate


@dataclass
class Work:
    """How one fragment stands."""

    seen: int  # The version of its values in `received`.
    since: int  # The version at which its unsent work began.
    steps: int = 0  # Of that work.


class _Flying(NamedTuple):
    flight: Flight
    cargo: Cargo
    fragments: list[Fragment]  # As the model was cut when it left.
    fetched: list[int]  # Those whose values come back.
    answers: dict[tuple[int, str], Array]  # By fragment and tensor.
    state: dict[str, Array]  # The averaged tensors, if those do.


class StreamingSteps(InnerSteps):
    def __init__(self, replica: Replica, pace: Pace) -> None:
        super().__init__(replica, pace)
        self._require_rounds()
        self._flying: _Flying | None = None
        self.take_steps(0)

    # Steps

    @property
    def version(self) -> int:
        return self._version

    @property
    def is_sending(self) -> bool:
        return self._flying is not None

    def count(self, steps: int) -> None:
        self._slot_steps += max(steps, 0)
        for work in self._work:
            work.steps += max(steps, 0)
        self._sum_steps()

    def is_due(self) -> bool:
        if self._flying:
            self._slot_ends_s = self._flying.flight.ended_s + self.pace.slot_s
        self._has_slot_ended = self._is_over(self._slot_steps, self._version + bool(self._flying))
        return self._has_slot_ended or (self.is_sending and self._slot_steps >= self.pace.overlap_steps)

    def exchange(self, weight: float) -> None:
        self._prepare()
        self._land()
        if self._has_slot_ended:
            self._send(None, weight)
            if not self.pace.overlap_steps:
                self._land()

    def sync(self, lr: Lr, weight: float) -> None:
        self._prepare()
        # A fragment that has only just left is the first of these rounds. By time, others may not have sent it yet.
        has_just_sent = self.is_sending and not self._slot_steps
        self._land()
        for _ in self._work:
            if has_just_sent and not self.steps:
                break
            self._send(lr, weight)
            self._land()
        if self.steps or self._outdated(self._version):
            self.replica.fetch()
            self.replica.load()
        self.start_round()

    def stop_sending(self) -> None:
        flying, self._flying = self._flying, None
        if flying:
            flying.flight.abandon()

    def take_steps(self, steps: int) -> None:
        self._version = self.group.version  # The newest that has been merged.
        self._work = [Work(self._version, self._version, steps) for _ in range(self.pace.fragments)]
        self._slot_steps, self._has_slot_ended = 0, False
        self._sum_steps()

    def _sum_steps(self) -> None:
        flown = max(self._flying.cargo.steps, 1) + self._slot_steps if self._flying else 0
        self.steps = max(flown, *(work.steps for work in self._work))

    def _require_rounds(self) -> int:
        """Returns how many of its turns a fragment's work may miss."""
        if not self.group.rounds:
            raise md.FailedPrecondition(
                f"fragments and overlap_steps need rounds, which group {self.group.name!r} is not in", "NO_ROUNDS"
            )
        return self.group.rounds.max_lateness

    def _turns(self, index: int, first: int, last: int) -> int:
        return turns_between(index, len(self._work), first, last)

    def _outdated(self, version: int) -> list[int]:
        return [index for index, work in enumerate(self._work) if self._turns(index, work.seen, version)]

    # Out

    def _send(self, lr: Lr, weight: float) -> None:
        replica, link = self.replica, self.replica.link
        self._average_moved(self._watch.changed(replica.still))
        weight = self._shared_weight(weight)
        base = replica.open_version()
        if replica.was_assigned():
            self._take_assigned()
            base = self._version
        replica.follow_rules()
        index = base % len(self._work)
        fragment, work = self._fragments()[index], self._work[index]
        missed = self._turns(index, work.since, base)
        changes = {
            name: _less(replica.received[name][window], replica.tensors[name].read(window))
            for name, window in fragment.items()
        }
        is_too_late = missed > self._require_rounds()
        weight = 0 if is_too_late else replica.weight_for(self.pace.weight_of(weight, work.steps), base)
        turn = Turn(len(self._work), missed, link.new_ticket(), link.trainer_id)
        residuals = {name: each[fragment[name]].copy() for name, each in link.residuals(fragment).items()}
        staged = replica.stage_state(replica.averaged) if weight and index == len(self._work) - 1 else []
        state = {name: replica.sent[name].copy() for name in staged}
        self._launch(Cargo(base, turn, weight, work.steps, changes, state, residuals), lr)
        work.steps = self._slot_steps = 0
        self._sum_steps()

    def _launch(self, cargo: Cargo, lr: Lr) -> None:
        replica, fragments = self.replica, self._fragments()
        own = cargo.base % len(fragments)
        # One that has been frozen is left out, or the outer momentum would go on moving it.
        moved = replica.model.island.union(
            [name for name, change in cargo.changes.items() if name in self._trained or change.any()]
        )
        grads = {name: (fragments[own][name], cargo.changes[name]) for name in moved if cargo.weight}
        grads |= {name: (WHOLE, value) for name, value in cargo.state.items()}
        fetched = sorted({own, *self._outdated(cargo.base)})
        # A call has one range of a tensor, so that of one which is split reaches over all the fragments that come.
        windows: Fragment = dict.fromkeys(replica.averaged if len(fragments) - 1 in fetched else (), WHOLE)
        for name, window in (each for index in fetched for each in fragments[index].items()):
            windows[name] = slice(windows.get(name, window).start, window.stop)
        out = {name: (window, np.empty_like(replica.received[name][window])) for name, window in windows.items()}
        answers = {
            (index, name): out[name][1][window.start - windows[name].start :][: window.stop - window.start]
            for index in fetched
            for name, window in fragments[index].items()
        }
        state = {name: array for name, (window, array) in out.items() if window is WHOLE}
        flight = replica.link.launch(cargo, grads, out, replica.rates.for_step(lr))
        self._flying = _Flying(flight, cargo, fragments, fetched, answers, state)

    # Back

    def _land(self) -> None:
        if not (flying := self._flying):
            return
        replica, cargo = self.replica, flying.cargo
        own = cargo.base % len(self._work)
        try:
            with replica.unless_restored():
                outcomes = replica.model.island.each(flying.flight.outcome)
        except md.Error as error:  # After an interrupt, it is still on its way.
            self._flying = None
            self._work[own].steps += cargo.steps
            replica.is_whole &= isinstance(error, md.InvalidArgument)  # That is refused before anything happens.
            raise
        self._flying, replica.is_whole = None, False
        outcome = outcomes[0]._replace(version=min(each.version for each in outcomes))
        self._merge(flying, outcome.version, outcome.is_applied and bool(cargo.weight))
        replica.link.note_landed(outcome)
        replica.is_whole = True
        self._slot_ends_s = min(flying.flight.ended_s, time.monotonic()) + self.pace.slot_s
        self._sum_steps()
        if cargo.is_resumed:
            self.attach()

    def _merge(self, flying: _Flying, version: int, is_applied: bool) -> None:
        replica, cargo = self.replica, flying.cargo
        own, lateness = cargo.base % len(self._work), self._require_rounds()
        merged, lost_steps = dict(flying.state), 0
        for index in flying.fetched:
            work, is_sent = self._work[index], index == own and is_applied
            if index == own and not is_applied:
                work.steps += cargo.steps
            # A resumed gradient may have been applied, and forgotten since.
            is_doubtful = index == own and cargo.is_resumed
            is_kept = is_sent or (self._turns(index, work.since, version) <= lateness and not is_doubtful)
            if is_doubtful and not is_sent:
                for name, residual in replica.link.residuals(flying.fragments[index]).items():
                    residual[flying.fragments[index][name]] = 0
            for name, window in flying.fragments[index].items():
                if name not in merged:
                    merged[name] = replica.tensors[name].read().copy()
                local, new, received = merged[name][window], flying.answers[index, name], replica.received[name][window]
                if is_sent and work.steps:
                    _mix(local, new)
                elif is_kept and not is_sent:
                    local[...] = _wide(new) + _wide(_less(local, received))
                else:
                    local[...] = new
                received[...] = new
            if not is_kept and (index != own or cargo.turn.turns_missed > lateness):  # Else the group has warned.
                lost_steps = max(lost_steps, work.steps)
            self._work[index] = Work(
                version, version if is_sent or not is_kept else work.since, work.steps if is_kept else 0
            )
        for name, value in flying.state.items():
            replica.received[name][...] = value
            # Where all trainers agreed, as on a count of batches, this one's later value stands.
            if is_applied and name in cargo.state and self._slot_steps:
                local = replica.tensors[name].read().astype(value.dtype, copy=False)
                merged[name] = np.where(value == cargo.state[name], local, value)
        replica.write(merged, merged)
        self._version = version
        if lost_steps:
            warnings.warn(
                f"the rounds of group {self.group.name!r} have gone on without this trainer, so {lost_steps} of its "
                "steps on a fragment are dropped; give all trainers inner_seconds, or the rounds a max_lateness",
                md.LateGradientWarning,
                stacklevel=2,
            )

    def _take_assigned(self) -> None:
        """Another client has set some tensors. Work on those is dropped, and that on the others is kept."""
        replica = self.replica
        before = {name: digest_of([each]) for name, each in replica.received.items()}
        replica.fetch()
        changed = [name for name, each in replica.received.items() if digest_of([each]) != before[name]]
        replica.write(replica.received, replica.model.island.union(changed))
        replica.model.derive()
        self._version = self.group.version
        self._work = [Work(self._version, self._version, work.steps) for work in self._work]


def _wide(array: Array) -> Array:
    return array.astype(np.float32) if dtypes.is_half(array.dtype) else array


def _less(first: Array, second: Array) -> Array:
    """What a conversion of the model rounded off is no progress, and equal infinities do not differ."""
    dtype = min(first.dtype, second.dtype, key=lambda each: each.itemsize)
    rounded = [_wide(each.astype(dtype, copy=False)) for each in (first, second)]
    with np.errstate(invalid="ignore"):
        difference: Array = rounded[0] - rounded[1]
    if not is_moderate(difference):
        difference[rounded[0] == rounded[1]] = 0
    return difference.astype(first.dtype, copy=False)


def _mix(local: Array, new: Array) -> None:
    """Makes `local` the mean of both."""
    total = _wide(local)
    total += _wide(new)
    np.multiply(total, 0.5, out=local, casting="unsafe")
