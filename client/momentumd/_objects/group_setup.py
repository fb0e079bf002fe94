"""Creates a parameter group, or attaches to one and checks that it is what the caller expects."""

from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from momentumd._calls.cluster import RemoteCluster
from momentumd._objects import arrays
from momentumd._objects.group import GroupHandle
from momentumd._objects.group_layout import GroupLayout
from momentumd._objects.handle import Loader, live_manifest, open_object, require_same
from momentumd._objects.revisions import needs_rounds
from momentumd._objects.warm_start import WarmStart
from momentumd_common.deadline import Deadline
from momentumd_common.dtypes import Array, DType
from momentumd_common.errors import InvalidArgument, NotFound
from momentumd_common.exchange import Exchange
from momentumd_common.layout import Bucket, Kind, Manifest, ObjectSpec, TensorSpec, checked_name
from momentumd_common.rounds import Rounds
from momentumd_common.rules import Rule, checked_rule
from momentumd_protos.v1.request_pb2 import Op


def open_group(
    cluster: RemoteCluster,
    name: str,
    initial: Mapping[str, Any] | None,
    deadline: Deadline,
    *,
    rule: Rule | None = None,
    rules: Mapping[str, Rule | None] | None = None,
    device: str = "",
    rounds: Rounds | None = None,
    max_staleness: int | None = None,
    allow_nonfinite: bool | None = None,
    wire_dtype: str | None = None,
    aliases: Mapping[str, str] | None = None,
    warm_start: str | None = None,
    compression: str | None = None,
) -> GroupHandle:
    if wire_dtype not in (None, "bfloat16"):
        raise InvalidArgument(f"wire_dtype must be None or 'bfloat16', not {wire_dtype!r}", "BAD_DTYPE")
    by_pattern = {"": checked_rule(rule)}
    by_pattern |= {checked_name(key, "a pattern"): checked_rule(each) for key, each in (rules or {}).items()}
    spec = loader = values = None
    if initial is not None:
        if not isinstance(initial, Mapping):
            raise InvalidArgument(f"`initial` must be a dict of arrays, not {type(initial).__name__}", "BAD_SPEC")
        values = {
            checked_name(key, "a tensor's name"): arrays.initial_array(value, f"initial[{key!r}]")
            for key, value in initial.items()
        }
        buckets = _buckets_of(values, by_pattern, aliases or {})
        spec = ObjectSpec(Kind.GROUP, buckets, bool(allow_nonfinite), rounds, max_staleness, compression=compression)
        if compression and not rounds:  # It may be stored with them.
            _require_rounds(cluster, name, deadline)
        loader = _loader(spec, values)
    origin = None if warm_start is None else WarmStart(cluster, warm_start, deadline)
    manifest = open_object(cluster, Kind.GROUP, name, deadline, spec, device, loader, origin)
    if values is not None:
        _require_same_tensors(manifest, values)
    _require_same_rules(manifest, by_pattern, patterns_given=rules is not None)
    options = {"rounds": rounds, "max_staleness": max_staleness, "allow_nonfinite": allow_nonfinite}
    for what, given in (*options.items(), ("compression", compression)):
        if given is not None:
            require_same(manifest, what, getattr(manifest.spec, what), given, "RULE_MISMATCH")
    return GroupHandle(cluster, manifest, bfloat16_wire=wire_dtype is not None)


def _require_rounds(cluster: RemoteCluster, name: str, deadline: Deadline) -> None:
    with suppress(NotFound):
        if live_manifest(cluster, name, deadline).spec.rounds:
            return
    raise needs_rounds()


def _pattern_for(name: str, by_pattern: Mapping[str, object]) -> str:
    """The first pattern that matches, or "" for the default rule."""
    return next((each for each in by_pattern if each == name or fnmatchcase(name, each)), "")


def _buckets_of(
    values: Mapping[str, Array], by_pattern: Mapping[str, Rule | None], aliases: Mapping[str, str]
) -> tuple[Bucket, ...]:
    others: dict[str, list[str]] = {name: [] for name in values}
    for alias, name in aliases.items():
        if name not in others:
            raise InvalidArgument(f"the alias {alias!r} is for {name!r}, which `initial` lacks", "UNKNOWN_TENSOR")
        others[name].append(checked_name(alias, "an alias"))
    tensors: dict[tuple[DType, str], list[TensorSpec]] = {}
    for name, value in values.items():
        tensor = TensorSpec(name, value.shape, tuple(others[name]))
        tensors.setdefault((value.dtype, _pattern_for(name, by_pattern)), []).append(tensor)
    if unused := by_pattern.keys() - {pattern for _, pattern in tensors} - {""}:
        raise InvalidArgument(
            f"the pattern {min(unused)!r} applies to no tensor; patterns are shell wildcards such as '*.bias'",
            "BAD_RULE",
        )
    buckets = (Bucket(dtype, by_pattern[pattern], tuple(each), pattern) for (dtype, pattern), each in tensors.items())
    return tuple(buckets)


def _loader(spec: ObjectSpec, values: Mapping[str, Array]) -> Loader:
    layout = GroupLayout(spec)
    flats = {name: value.ravel() for name, value in values.items()}

    def load(manifest: Manifest, exchange: Exchange, op: Op, index: int, start: int, stop: int) -> None:
        shard = manifest.shards[index]
        pieces = layout.pieces(shard.bucket, shard.start + start, shard.start + stop)
        exchange.write(op, index, [flats[piece.name][piece.start : piece.stop] for piece in pieces], start)

    return load


def _require_same_tensors(manifest: Manifest, values: Mapping[str, Array]) -> None:
    places = GroupLayout(manifest.spec).places
    for name in sorted(places.keys() ^ values.keys()):
        stored, given = ("present", "absent") if name in places else ("absent", "present")
        require_same(manifest, repr(name), stored, given, "SHAPE_MISMATCH")
    for name, value in values.items():
        require_same(manifest, f"the shape of {name!r}", places[name].shape, value.shape, "SHAPE_MISMATCH")
        require_same(manifest, f"the dtype of {name!r}", places[name].dtype, value.dtype, "DTYPE_MISMATCH")


def _require_same_rules(manifest: Manifest, by_pattern: Mapping[str, Rule | None], patterns_given: bool) -> None:
    for bucket in manifest.spec.buckets:
        for tensor in bucket.tensors:
            pattern = _pattern_for(tensor.name, by_pattern)
            left_out = not pattern and (by_pattern[""] is None or (bucket.pattern and not patterns_given))
            if not left_out:
                require_same(
                    manifest,
                    f"the rule of {tensor.name!r}",
                    bucket.rule,
                    by_pattern[pattern],
                    "RULE_MISMATCH",
                )
