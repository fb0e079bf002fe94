"""Rules, specs and manifests to and from their messages. Decoding checks them."""

from collections.abc import Iterable
from dataclasses import fields

from momentumd_common import dtypes
from momentumd_common.errors import InvalidArgument
from momentumd_common.keys import Keys
from momentumd_common.layout import Bucket, Kind, Manifest, ObjectSpec, Shard, TensorSpec
from momentumd_common.rounds import Rounds
from momentumd_common.rule_codec import decode_custom, encode_custom
from momentumd_common.rules import RULES, Custom, Momentum, Rule
from momentumd_protos.v1 import manifest_pb2 as pb


def encode_rule(rule: Rule | None) -> pb.Rule | None:
    if rule is None:
        return None
    if isinstance(rule, Custom):
        return encode_custom(rule)
    values = {each.name: getattr(rule, each.name) for each in fields(rule) if each.name != "clip_norm"}  # type: ignore[arg-type]
    if "form" in values:
        values |= {"keras_form": values.pop("form") == "keras", "slotless": not rule.slots}
    kind = next(name for name, each in RULES.items() if type(rule) is each)
    return pb.Rule(clip_norm=rule.clip_norm, **{kind: values})


def decode_rule(message: pb.Rule) -> Rule | None:
    kind = message.WhichOneof("kind")
    if kind is None:
        if message.ByteSize():
            raise InvalidArgument("the rule has no kind that this release knows; give one, or upgrade it", "BAD_RULE")
        return None
    if kind == "custom":
        return decode_custom(message)
    found = getattr(message, kind)
    present = (each.name for each in found.DESCRIPTOR.fields if not each.containing_oneof or found.HasField(each.name))
    values = {name: getattr(found, name) for name in present}
    if "keras_form" in values:
        values["form"] = "keras" if values.pop("keras_form") else "tensorflow"
    if message.HasField("clip_norm") and values:
        values["clip_norm"] = message.clip_norm
    is_slotless = values.pop("slotless", False)
    rule = RULES[kind](**values)
    return rule.with_idle_slot() if isinstance(rule, Momentum) and not (rule.slots or is_slotless) else rule


def _encode_keys(keys: Keys) -> pb.Keys:
    return pb.Keys(**vars(keys) | {"storage_dtype": dtypes.NUMBER[keys.storage_dtype]})


def _decode_keys(message: pb.Keys) -> Keys:
    return Keys(
        message.type,
        message.max_rows or None,
        message.admit_after,
        message.expire_after_s or None,
        dtypes.from_number(message.storage_dtype),
        message.init,
        message.init_scale,
        message.seed,
    )


def decode_rounds(message: pb.Rounds) -> Rounds:
    clip_each = message.clip_each if message.HasField("clip_each") else None
    size, quorum = message.size or None, message.quorum or None
    return Rounds(size, quorum, message.grace_s, message.timeout_s or 3600, message.max_lateness, clip_each)


def encode_spec(spec: ObjectSpec) -> pb.ObjectSpec:
    message = pb.ObjectSpec(
        kind=spec.kind.name,
        allow_nonfinite=spec.allow_nonfinite,
        rounds=pb.Rounds(**vars(spec.rounds)) if spec.rounds else None,
        max_staleness=spec.max_staleness,
        keys=_encode_keys(spec.keys) if spec.keys else None,
        compression=spec.compression,
    )
    for bucket in spec.buckets:
        message.buckets.add(
            dtype=dtypes.NUMBER[bucket.dtype],
            rule=encode_rule(bucket.rule),
            tensors=[
                pb.TensorSpec(name=tensor.name, shape=tensor.shape, aliases=tensor.aliases) for tensor in bucket.tensors
            ],
            pattern=bucket.pattern,
        )
    return message


def decode_spec(message: pb.ObjectSpec) -> ObjectSpec:
    if message.kind not in [kind.value for kind in Kind]:
        raise InvalidArgument("an object must be a VARIABLE, a GROUP or a TABLE", "BAD_SPEC")
    buckets = tuple(
        Bucket(
            dtypes.from_number(bucket.dtype),
            decode_rule(bucket.rule),
            tuple(TensorSpec(tensor.name, tuple(tensor.shape), tuple(tensor.aliases)) for tensor in bucket.tensors),
            bucket.pattern,
        )
        for bucket in message.buckets
    )
    max_staleness = message.max_staleness if message.HasField("max_staleness") else None
    rounds = decode_rounds(message.rounds) if message.HasField("rounds") else None
    keys = _decode_keys(message.keys) if message.HasField("keys") else None
    compression = message.compression or None
    return ObjectSpec(Kind(message.kind), buckets, message.allow_nonfinite, rounds, max_staleness, keys, compression)


def encode_manifest(manifest: Manifest) -> pb.Manifest:
    return pb.Manifest(
        id=manifest.id,
        name=manifest.name,
        spec=encode_spec(manifest.spec),
        shards=[pb.Shard(**vars(shard)) for shard in manifest.shards],
        registrar=manifest.registrar,
        created_ns=manifest.created_ns,
        restored=manifest.restored,
        revision=manifest.revision,
        slots_revision=manifest.slots_revision,
        terms_revision=manifest.terms_revision,
    )


def decode_shards(messages: Iterable[pb.Shard]) -> tuple[Shard, ...]:
    return tuple(
        Shard(each.task, each.device_type, each.device_index, each.bucket, each.start, each.size, each.is_counters)
        for each in messages
    )


def decode_manifest(message: pb.Manifest) -> Manifest:
    shards = decode_shards(message.shards)
    return Manifest(
        message.id,
        message.name,
        decode_spec(message.spec),
        shards,
        message.registrar,
        message.created_ns,
        message.restored,
        message.revision,
        message.slots_revision,
        message.terms_revision,
    )
