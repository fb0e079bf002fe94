"""Asks the cluster what the operator's rules are."""

from dataclasses import replace

from momentumd._calls.cluster import RemoteCluster
from momentumd_common.deadline import Deadline
from momentumd_common.layout import Bucket, ObjectSpec
from momentumd_common.rule_codec import decode_definition
from momentumd_common.rule_definitions import find_definition
from momentumd_common.rules import Custom
from momentumd_protos.v1.master_pb2 import ClusterRequest


def with_definitions(cluster: RemoteCluster, spec: ObjectSpec, deadline: Deadline) -> ObjectSpec:
    """Returns an equal spec whose rules know their slots. One that knows already may have it from another cluster."""
    if not spec.custom_rules:
        return spec
    listed = cluster.call("ListRules", ClusterRequest(), deadline)
    definitions = {each.name: decode_definition(each) for each in listed.rules}

    def defined(bucket: Bucket) -> Bucket:
        if not isinstance(bucket.rule, Custom):
            return bucket
        return replace(bucket, rule=bucket.rule.defined_by(find_definition(definitions, bucket.rule.name, listed.task)))

    return replace(spec, buckets=tuple(map(defined, spec.buckets)))
