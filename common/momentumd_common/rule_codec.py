"""The operator's rules to and from their messages. Decoding checks them."""

from momentumd_common.rule_definitions import Arguments, Definition
from momentumd_common.rules import Custom
from momentumd_protos.v1 import manifest_pb2 as pb


def encode_definition(definition: Definition) -> pb.RuleDefinition:
    return pb.RuleDefinition(**vars(definition))


def decode_definition(message: pb.RuleDefinition) -> Definition:
    parameters, defaults = tuple(message.parameters), Arguments(message.defaults)
    return Definition(message.name, message.digest, message.slots, message.counts_steps, parameters, defaults)


def encode_custom(rule: Custom) -> pb.Rule:
    definition = encode_definition(rule.definition) if rule.definition else None
    custom = pb.Custom(name=rule.name, lr=rule.lr, arguments=dict(rule.arguments), definition=definition)
    return pb.Rule(custom=custom, clip_norm=rule.clip_norm)


def decode_custom(message: pb.Rule) -> Custom:
    found = message.custom
    rule = Custom(found.name, found.lr, found.arguments, message.clip_norm if message.HasField("clip_norm") else None)
    return rule.defined_by(decode_definition(found.definition)) if found.HasField("definition") else rule
