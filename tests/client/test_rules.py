"""The federated rules and the operator's own give what NumPy gives, on every kind of object and both back ends."""

import dataclasses
import pickle

import numpy as np
import pytest

import momentumd as md
from momentumd_common.layout_codec import decode_rule, encode_rule
from tests.support import refused, together
from tests.support.arrays import BFLOAT16, ones, random
from tests.support.daemons import rpc
from tests.support.rule_models import OWN_RULES, Model

SIGNUM = md.Custom("signum", lr=0.1)
CORRECTED = md.Custom("corrected", 0.1, {"eps": 0.01, "first": 0.8}, clip_norm=3)
RULES = {
    "fed_adam": md.FedAdam(0.1, tau=0.5),
    "yogi": md.Yogi(0.1, (0.8, 0.9), initial_accumulator_value=0.5, clip_norm=3),
    "rmsprop": md.RMSprop(0.01, weight_decay=0.1, momentum=0.5, centered=True),
    "lion": md.Lion(0.1, weight_decay=0.1),
    "signum": SIGNUM,
    "corrected": CORRECTED,
    "bounded": md.Custom("bounded", 0.1),
    "everything": md.Custom("everything", 0.125),
}
SHAPE = (9, 5)
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
both_back_ends = pytest.mark.parametrize("device", ["/device:CPU:*", "/device:GPU:*"])


@pytest.fixture(scope="module")
def ruled_cluster():
    with md.LocalCluster({"ps": 2}, emulate={"gpu": 1, "tpu": 1}, args=OWN_RULES) as cluster:
        yield cluster


@pytest.fixture
def client(ruled_cluster, connect):
    return connect(ruled_cluster.target)


def grads(count, shape=SHAPE, dtype="float32"):
    return [random(shape, dtype, seed=1 + each) for each in range(count)]


@both_back_ends
@every_rule
def test_a_group_follows_the_rule(client, name, device, rule):
    model = Model(rule, start := random(SHAPE, "float32"))
    group = client.parameters(name, {"w": start}, rule=rule, device=device)
    assert group.rules == {"": rule}
    for grad in grads(12):
        model.step(grad)
        model.assert_matches(group.step({"w": grad})["w"])


@every_rule
@pytest.mark.parametrize("kind", ["/device:CPU:*", "/device:GPU:*", "keys"])
def test_a_table_follows_the_rule_in_the_rows_that_are_named(client, name, kind, rule):
    options = {"keys": "int64"} if kind == "keys" else {"rows": SHAPE[0], "device": kind}
    table = client.table(name, dim=SHAPE[1], rule=rule, init="normal", **options)
    model, rng = Model(rule, table.gather(np.arange(SHAPE[0]))), np.random.default_rng(0)
    for grad in grads(12, (3, SHAPE[1])):
        rows = rng.permutation(SHAPE[0])[:3]
        table.push(rows, grad)
        model.step(grad, rows)
    model.assert_matches(table.gather(np.arange(SHAPE[0])))


@both_back_ends
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-13), (BFLOAT16, 1e-2)], ids=["float64", "bfloat16"])
def test_a_custom_rule_works_in_the_precision_of_its_planes(client, name, device, dtype, tolerance):
    model = Model(RULES["everything"], start := random(SHAPE, dtype))
    group = client.parameters(name, {"w": start}, rule=model.rule, device=device)
    for grad in grads(4, dtype=dtype):
        model.step(grad)
        model.assert_matches(group.step({"w": grad})["w"], tolerance)


@both_back_ends
@pytest.mark.parametrize("rule", [RULES["yogi"], CORRECTED], ids=["yogi", "corrected"])
def test_a_round_applies_the_rule_to_the_mean(ruled_cluster, connect, name, device, rule):
    model = Model(rule, start := random(SHAPE, "float32"))
    options = {"rule": rule, "rounds": md.Rounds(2), "device": device}
    groups = [connect(ruled_cluster.target).parameters(name, {"w": start}, **options) for _ in range(2)]
    pairs = list(zip(grads(6)[::2], grads(6)[1::2], strict=True))

    def train(index):
        groups[index].pull()
        return [groups[index].step({"w": pair[index]})["w"] for pair in pairs][-1]

    found = together(2, train)
    for first, second in pairs:
        model.step((first + second) / 2)
    for each in found:
        model.assert_matches(each)


@both_back_ends
def test_new_arguments_keep_the_slots_and_another_function_resets_them(client, name, device):
    model = Model(CORRECTED, start := random(SHAPE, "float32"))
    group = client.parameters(name, {"w": start}, rule=CORRECTED, device=device)
    for rule in (CORRECTED, dataclasses.replace(CORRECTED, lr=0.05, arguments={"eps": 0.5}), SIGNUM, md.Lion(0.1)):
        group.configure(rule=rule)
        model = model if getattr(rule, "name", "") == "corrected" else Model(rule, model.values)
        model.rule = rule
        for grad in grads(3):
            model.step(grad)
            model.assert_matches(group.step({"w": grad})["w"])


@both_back_ends
def test_a_custom_rule_takes_a_complex_number_as_two_real_ones(client, name, device):
    group = client.parameters(name, {"w": np.zeros(1, np.complex64)}, rule=md.Custom("signum", 0.5), device=device)
    assert group.step({"w": np.complex64([3 - 4j])})["w"].item() == -0.5 + 0.5j


def test_a_new_xla_process_knows_the_custom_rules(client, name):
    group = client.parameters(name, {"w": ones(1)}, rule=md.Custom("signum", 0.25), device="/device:TPU:*")
    group.step({"w": ones(1)})
    assert client.shutdown_tpu_system()
    client.initialize_tpu_system()
    assert group.step({"w": -0.5 * ones(1)})["w"].item() == 0.5  # The slot outweighs this gradient.


def test_a_step_brings_its_own_rate_to_a_custom_rule(client, name):
    group = client.parameters(name, {"w": ones(2)}, rule=SIGNUM)
    assert group.step({"w": ones(2)}, lr=0.25)["w"].tolist() == [0.75, 0.75]


def test_a_lower_tau_does_not_make_the_kept_slot_negative(client, name):
    group = client.parameters(name, {"w": ones(2)}, rule=md.FedAdam(tau=1))
    group.step({"w": 0 * ones(2)})
    group.configure(rule=md.FedAdam(tau=0.001))
    assert group.step({"w": 0 * ones(2)})["w"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("rule", "error", "words"),
    [
        (md.Custom("absent", 0.1), md.FailedPrecondition, "no rule 'absent' .it has bounded, corrected"),
        (md.Custom("signum", 0.1, {"gamma": 1}), md.InvalidArgument, "no argument 'gamma'; it has beta"),
        (md.Custom("corrected", 0.1), md.InvalidArgument, "needs the argument 'eps'"),
    ],
)
def test_an_unknown_rule_or_argument_changes_nothing(client, name, rule, error, words):
    with pytest.raises(error, match=words):
        client.table(name, 4, 2, rule=rule)
    group = client.parameters(name, {"w": ones(2)}, rule=SIGNUM)
    with pytest.raises(error, match=words):
        group.configure(rule=rule)
    assert client.parameters(name).rules == {"": SIGNUM}


def test_a_caller_with_no_client_names_a_custom_rule(ruled_cluster, name):
    manifest = rpc(ruled_cluster.target, "CreateTable", name=name, rows=2, dim=2, rule=encode_rule(SIGNUM))
    assert manifest.spec.buckets[0].rule.custom.definition.slots == 1


def test_a_stored_custom_rule_is_the_value_that_was_given(client, name):
    (stored,) = client.parameters(name, {"w": ones(2)}, rule=CORRECTED).rules.values()
    assert (stored.slots, stored.counts_steps) == (2, True)
    assert {stored, CORRECTED, pickle.loads(pickle.dumps(stored))} == {CORRECTED}
    assert dataclasses.replace(stored, lr=1) == md.Custom("corrected", 1, {"first": 0.8, "eps": 0.01}, 3)
    with refused(md.InvalidArgument, "RULE_MISMATCH"):
        client.parameters(name, rule=dataclasses.replace(CORRECTED, arguments={"eps": 1}))


@pytest.mark.parametrize("rule", [*RULES.values(), md.Yogi(initial_accumulator_value=0)], ids=[*RULES, "from zero"])
def test_a_rule_comes_back_from_its_message(rule):
    assert decode_rule(encode_rule(rule)) == rule


@pytest.mark.parametrize(
    "make",
    [
        lambda: md.Custom("a.b", 0.1),
        lambda: md.Custom(print, 0.1),
        lambda: md.Custom("a", -1),
        lambda: md.Custom("a", 0.1, [0.9]),
        lambda: md.Custom("a", 0.1, {"beta": "0.9"}),
        lambda: md.Custom("a", 0.1, {"beta": np.nan}),
        lambda: md.Custom("a", 0.1, {"step": 1}),
        lambda: md.FedAdam(initial_accumulator_value=-1),
        lambda: md.Yogi(betas=(0.9, 1)),
        lambda: md.Lion(betas=0.9),
        lambda: md.RMSprop(alpha=1.5),
    ],
)
def test_a_rule_with_bad_arguments_cannot_be_made(make):
    with refused(md.InvalidArgument, "BAD_RULE"):
        make()
