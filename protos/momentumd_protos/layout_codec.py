"""Rules, specs and manifests to and from their messages. Decoding checks them."""

from collections.abc import Iterable

from momentumd_protos import dtypes
from momentumd_protos.errors import InvalidArgument
from momentumd_protos.layout import Bucket, Kind, Manifest, ObjectSpec, Shard, TensorSpec
from momentumd_protos.rules import Momentum, Rule
from momentumd_protos.v1 import manifest_pb2 as pb


def encode_rule(rule: Rule | None) -> pb.Rule | None:
    if rule is None:
        return None
    return pb.Rule(
        momentum=pb.Momentum(
            lr=rule.lr,
            momentum=rule.momentum,
            nesterov=bool(rule.nesterov),
            keras_form=rule.form == "keras",
            weight_decay=rule.weight_decay,
        )
    )


def decode_rule(message: pb.Rule) -> Rule | None:
    if not message.HasField("momentum"):
        if message.ByteSize():
            raise InvalidArgument("the rule is one that this release does not have; upgrade it", "BAD_RULE")
        return None
    found = message.momentum
    return Momentum(
        found.lr,
        found.momentum,
        found.nesterov,
        "keras" if found.keras_form else "tensorflow",
        found.weight_decay,
    )


def encode_spec(spec: ObjectSpec) -> pb.ObjectSpec:
    message = pb.ObjectSpec(kind=spec.kind.name, allow_nonfinite=spec.allow_nonfinite)
    for bucket in spec.buckets:
        message.buckets.add(
            dtype=dtypes.NUMBER[bucket.dtype],
            rule=encode_rule(bucket.rule),
            tensors=[pb.TensorSpec(name=tensor.name, shape=tensor.shape) for tensor in bucket.tensors],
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
            tuple(TensorSpec(tensor.name, tuple(tensor.shape)) for tensor in bucket.tensors),
            bucket.pattern,
        )
        for bucket in message.buckets
    )
    return ObjectSpec(Kind(message.kind), buckets, message.allow_nonfinite)


def encode_manifest(manifest: Manifest) -> pb.Manifest:
    return pb.Manifest(
        id=manifest.id,
        name=manifest.name,
        spec=encode_spec(manifest.spec),
        shards=[pb.Shard(**vars(shard)) for shard in manifest.shards],
        registrar=manifest.registrar,
        created_ns=manifest.created_ns,
        restored=manifest.restored,
    )


def decode_shards(messages: Iterable[pb.Shard]) -> tuple[Shard, ...]:
    return tuple(
        Shard(each.task, each.device_type, each.device_index, each.bucket, each.start, each.size) for each in messages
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
    )
