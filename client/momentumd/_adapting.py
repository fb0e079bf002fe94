"""What the adapters for PyTorch, JAX and Keras do alike."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

import momentumd as md
from momentumd_protos.dtypes import Array

OUTER_RULE = md.Momentum(lr=0.7, momentum=0.9, nesterov=True)  # DiLoCo's.


def checked_inner_steps(inner_steps: int) -> int:
    if not isinstance(inner_steps, int) or inner_steps < 1:
        raise md.InvalidArgument(f"inner_steps must be 1 or more, not {inner_steps!r}", "BAD_SPEC")
    return inner_steps


def change_as_gradient(received: Array, local: Array) -> Array:
    # A mask may hold infinities, whose difference is NaN.
    change: Array = np.subtract(received, local, out=np.zeros_like(received), where=received != local)
    return change


def step_or_rejoin(group: md.Group, gradients: Mapping[str, Array], **options: Any) -> md.Values:
    """A trainer that was counted in the open round before it restarted just waits for that round."""
    try:
        return group.step(gradients, **options)
    except md.FailedPrecondition as error:
        if error.reason != "ALREADY_IN_ROUND":
            raise
        warnings.warn(str(error), md.LateGradientWarning, stacklevel=2)
        assert group.rounds
        return group.pull(out=options.get("out"), newer_than=group.version, timeout_s=group.rounds.timeout_s)
