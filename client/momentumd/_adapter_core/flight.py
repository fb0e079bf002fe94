"""One fragment on its way to the cluster and back, while training goes on."""

import copy
import math
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import NamedTuple

import momentumd as md
from momentumd._objects.rounds import Terms, Turn
from momentumd_common.dtypes import Array

_CANCELLED_S = 10.0


@dataclass
class Cargo:
    """What is sent. A checkpoint has it, so that it can be sent again. The arrays are windows, by tensor."""

    base: int
    turn: Turn
    weight: float
    steps: int  # Of the work in it.
    changes: dict[str, Array]
    state: dict[str, Array]  # The averaged tensors that go with it, whole.
    residuals: dict[str, Array]  # As they were when it left.
    is_resumed: bool = False  # It comes from a checkpoint, so it may have been counted already.


class Outcome(NamedTuple):
    version: int
    is_applied: bool


def warn_of_earlier_gradient(group: str, trainer: str) -> None:
    warnings.warn(
        f"the open round of group {group!r} already has a gradient from trainer {trainer!r}, which counts in place of "
        "this one; that is usual after a restart or an interrupt, and otherwise two trainers share a trainer_id",
        md.LateGradientWarning,
        stacklevel=3,
    )


class Flight:
    def __init__(
        self,
        group: md.Group,
        grads: Mapping[str, md.Slice],
        out: Mapping[str, md.Slice],
        lr: Mapping[str, float] | None,
        terms: Terms,
    ) -> None:
        self.ended_s = math.inf
        # A loop may end by the group's version, in every process at the same step. So only this copy's moves meanwhile.
        self._handle = copy.copy(group._handle)
        self._deadline = group._connection.deadline(None)
        self._future: Future[Outcome] = Future()
        self._handle.cluster.check_usable()
        self._handle.cluster.threads.in_background(lambda: self._run(lambda: self._exchange(grads, out, lr, terms)))

    def outcome(self) -> Outcome:
        """Waits for it."""
        return self._future.result()

    def abandon(self) -> None:
        """If it has been counted, it stays in its round."""
        self._deadline.cancel()
        wait([self._future], _CANCELLED_S)

    def _run(self, exchange: Callable[[], Outcome]) -> None:
        try:
            outcome = exchange()
        except BaseException as error:
            self.ended_s = -math.inf
            self._future.set_exception(error)
        else:
            self.ended_s = time.monotonic()
            self._future.set_result(outcome)

    def _exchange(
        self, grads: Mapping[str, md.Slice], out: Mapping[str, md.Slice], lr: Mapping[str, float] | None, terms: Terms
    ) -> Outcome:
        handle = self._handle
        try:
            return Outcome(handle.step(grads, lr, terms, out, self._deadline, is_partial=True).version, handle.applied)
        except md.FailedPrecondition as error:
            if error.reason == "ALREADY_IN_ROUND" and terms.turn:
                warn_of_earlier_gradient(handle.manifest.name, terms.turn.trainer)
            # A checkpoint's fragment is forgotten if its trainer went on, and so had the verdict, before it stopped.
            elif not (error.reason == "ROUND_FORGOTTEN" and terms.may_be_counted):
                raise
        return Outcome(handle.pull(out, terms.base_version, self._deadline, is_partial=True, held=True).version, False)
