"""What each bucket's update uses this once: the caller's learning rates, and the scale that clips its gradient."""

from collections.abc import Mapping
from typing import TypeAlias

from momentumd_protos.dtypes import Array
from momentumd_protos.errors import InvalidArgument
from momentumd_protos.layout import Manifest
from momentumd_protos.norms import squared_norm
from momentumd_protos.rules import checked_rate, clip_scale
from momentumd_protos.v1.rounds_pb2 import Rate

Lr: TypeAlias = float | Mapping[str, float] | None  # One for all, or one for each pattern; "" is the default rule's.


def rates_for(manifest: Manifest, lr: Lr, grads: Mapping[str, Array] | None) -> list[Rate]:
    """Without `grads` nothing is clipped."""
    buckets = manifest.spec.buckets
    if isinstance(lr, Mapping) and (unknown := lr.keys() - {bucket.pattern for bucket in buckets}):
        raise InvalidArgument(
            f"lr names the pattern {min(map(repr, unknown))}, which {manifest} does not have", "BAD_RULE"
        )
    clipped = [bucket for bucket in buckets if bucket.rule and bucket.rule.clip_norm is not None] if grads else []
    norm = squared_norm(
        grads[each.name] for bucket in clipped for each in bucket.tensors if grads and each.name in grads
    )
    rates = []
    for index, bucket in enumerate(buckets):
        given = lr.get(bucket.pattern) if isinstance(lr, Mapping) else lr
        scale = clip_scale(bucket.rule, norm) if clipped else None
        rates.append(Rate(bucket=index, lr=None if given is None else checked_rate(given, "lr"), scale=scale))
    return rates
