"""DiLoCo for thin links in PyTorch: compression, fragments, overlap and rounds by time."""

import copy
import io
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import momentumd as md
import momentumd.torch as mdt
from momentumd._adapter_core import diloco as inner_steps
from momentumd._adapter_core import flight, streaming
from momentumd._adapter_core.fragments import cut
from tests.integration.adapters.torch_support import (
    EXACTLY,
    assert_holds_the_groups,
    assert_same_weights,
    data,
    diloco,
    inner_sgd,
    network,
    streaming_in_one_process,
    take_step,
    train,
)
from tests.support import refused, together, wait_until

pytestmark = pytest.mark.filterwarnings("error::momentumd.LoadedWeightsWarning", "error::momentumd.LateGradientWarning")

STREAMING = {"inner_steps": 6, "fragments": 3, "overlap_steps": 2}
MODES = {
    "int4": {"compression": "int4"},
    "sparse": {"compression": "sparse"},
    "fragments": {"inner_steps": 6, "fragments": 3},
    "overlap": {"overlap_steps": 2},
    "streaming": STREAMING,
    "streaming int4": STREAMING | {"compression": "int4"},
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def saved(model, optimizer):
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    return file.getvalue()


def load(model, optimizer, checkpoint):
    weights, state = torch.load(io.BytesIO(checkpoint))
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)


@pytest.mark.parametrize(("fragments", "overlap_steps"), [(3, 0), (3, 1), (3, 2), (1, 4), (6, 1)])
def test_two_trainers_equal_one_process(cluster, connect, name, fragments, overlap_steps):
    options = {"inner_steps": 6, "fragments": fragments, "overlap_steps": overlap_steps}
    models, batches = [network(seed) for seed in range(2)], data(2, 13, 4)
    optimizers = [diloco(connect(cluster.target), name, model, 2, **options) for model in models]
    together(2, lambda at: train(models[at], optimizers[at], batches[at]))
    references = streaming_in_one_process(network(), batches, **options)
    for model, reference in zip(models, references, strict=True):
        assert_same_weights(model, reference)
    together(2, lambda at: optimizers[at].finish())
    assert_same_weights(models[0], streaming_in_one_process(network(), batches, finishes=True, **options)[0])
    for model in models:
        assert_holds_the_groups(model, optimizers[0].group)


@pytest.mark.parametrize("count", [1, 2, 7, 64])
def test_fragments_are_even_and_cover_each_element_once(count):
    sizes = [5000, 3, 0, 70, 1, 900, 12]
    tensors = [SimpleNamespace(name=at, size=size, span=range(size)) for at, size in enumerate(sizes)]
    fragments = [
        [(name, at) for name, window in each.items() for at in range(sizes[name])[window]]
        for each in cut(tensors, count)
    ]
    assert max(map(len, fragments)) - min(map(len, fragments)) <= 1
    assert sorted(each for fragment in fragments for each in fragment) == [
        (name, at) for name, size in enumerate(sizes) for at in range(size)
    ]


@every_mode
def test_trainers_with_buffers_end_with_the_same_bits_as_a_late_joiner(cluster, connect, name, mode):
    models = [network(seed, normalised=True) for seed in range(3)]
    optimizers = [diloco(connect(cluster.target), name, model, 2, **mode) for model in models[:2]]

    def run(at):
        train(models[at], optimizers[at], data(2, 14, 4)[at])
        optimizers[at].finish()

    together(2, run)
    diloco(connect(cluster.target), name, models[2], 2, **mode)
    for model in models[1:]:
        assert_same_weights(model, models[0], **EXACTLY)
    exact = optimizers[0].group.pull()
    assert np.array_equal(exact["1.running_var"], models[0][1].running_var)
    assert np.array_equal(exact["0.weight"], models[0][0].weight.detach()) == ("compression" not in mode)


@pytest.mark.parametrize("fragments", [1, 3])
@pytest.mark.parametrize("pace", [{"overlap_steps": 2}, {"overlap_steps": 2, "inner_seconds": 1e-9}])
def test_trainers_that_stop_at_one_version_end_alike(cluster, connect, name, fragments, pace):
    """The second sends a fragment in the very step at which it sees that version, and the first does not."""
    models = [network(), network()]
    optimizers = [
        diloco(connect(cluster.target), name, model, None, 2 * fragments, fragments=fragments, **own)
        for model, own in zip(models, [{"overlap_steps": 1}, pace], strict=True)
    ]

    def run(at):
        while optimizers[at].group.version < 4:
            take_step(models[at], optimizers[at], data(2, 4)[at])
        optimizers[at].finish()

    together(2, run)
    assert [each.group.version for each in optimizers] == [4 + fragments] * 2
    assert_same_weights(*models, **EXACTLY)


def test_a_count_that_trainers_agree_on_keeps_the_overlapped_steps(cluster, connect, name):
    models = [network(normalised=True) for _ in range(2)]
    optimizers = [diloco(connect(cluster.target), name, model, 2, **STREAMING) for model in models]
    together(2, lambda at: train(models[at], optimizers[at], data(2, 14, 4)[at]))
    assert [int(model[1].num_batches_tracked) for model in models] == [14, 14]
    assert torch.equal(models[0][1].running_mean, models[1][1].running_mean)


def test_a_fragment_that_had_not_left_is_resumed_with_the_buffers_that_it_had(auto_client, name, monkeypatch):
    optimizer = diloco(auto_client, name, model := network(normalised=True), overlap_steps=2)
    with monkeypatch.context() as patch:
        patch.setattr(flight.Flight, "_run", lambda *_: None)
        train(model, optimizer, data(4, 4))
    checkpoint = saved(model, optimizer)
    load(model := network(1, True), optimizer := diloco(auto_client, name, model, overlap_steps=2), checkpoint)
    take_step(model, optimizer, data(4))
    assert optimizer.group.pull()["1.num_batches_tracked"] == 3


def test_a_checkpoint_from_before_a_restore_of_a_compressed_group_says_why_it_is_dropped(saving_cluster, connect, name):
    client, model = connect(saving_cluster.target), network()
    train(model, optimizer := diloco(client, name, model, compression="int4"), data(4, 4))
    client.save(name)
    client.restore(name)
    checkpoint = saved(model, optimizer)
    load(model, optimizer := diloco(client, name, model), checkpoint)
    with pytest.warns(md.LoadedWeightsWarning, match="a restore has given"):
        model(data(4))
    assert_holds_the_groups(model, optimizer.group)
    client.delete(name)


def test_training_goes_on_while_a_round_is_open(cluster, connect, name):
    models = [network(), network()]
    first, second = (
        diloco(connect(cluster.target), name, each, 2, inner_steps=8, fragments=2, overlap_steps=3) for each in models
    )
    train(models[0], first, data(6, 4))
    wait_until(lambda: len(second.group.round().arrived) == 1)
    train(models[1], second, data(7, 4))
    first._trainer._flying.flight.outcome()
    assert first.group.version == 0  # Until the step that takes it in.
    take_step(models[0], first, data(4))
    assert (first.group.version, first.group.applied) == (1, True)


@every_mode
@pytest.mark.parametrize("stop", [6, 7, 9])
@pytest.mark.parametrize("keeps_id", [True, False])
def test_a_resumed_run_equals_one_that_never_stopped(cluster, connect, name, mode, stop, keeps_id):
    batches, reference, model = data(16, 4), network(normalised=True), network(normalised=True)
    train(reference, unbroken := diloco(connect(cluster.target), f"{name}/unbroken", reference, **mode), batches)
    client = connect(cluster.target, trainer_id="a")
    train(model, optimizer := diloco(client, name, model, **mode), batches[:stop])
    checkpoint = saved(model, optimizer)
    client.close()
    model = network(1, normalised=True)
    optimizer = diloco(connect(cluster.target, trainer_id="a" if keeps_id else None), name, model, **mode)
    load(model, optimizer, checkpoint)
    train(model, optimizer, batches[stop:])
    assert_same_weights(model, reference, **EXACTLY)
    for each in (unbroken, optimizer):
        each.finish()
    assert_same_weights(model, reference, **EXACTLY)


@pytest.mark.parametrize("fate", ["unsent", "counted", "applied"])
def test_a_fragment_in_flight_counts_once_after_a_resume(cluster, connect, name, fate, monkeypatch):
    def start(group, trainer):
        client = connect(cluster.target, trainer_id=trainer)
        return client, (model := network()), diloco(client, group, model, 2, **MODES["streaming int4"])

    batches = data(2, 12, 4)
    unbroken = [start(f"{name}/unbroken", trainer)[1:] for trainer in "ab"]
    together(2, lambda at: train(*unbroken[at], batches[at]))
    (client, *first), (_, *second) = start(name, "a"), start(name, "b")
    with monkeypatch.context() as patch:
        if fate == "unsent":
            patch.setattr(flight.Flight, "_run", lambda *_: None)
        train(*first, batches[0, :3])
        checkpoint = saved(*first)
    wait_until(lambda: second[1].group.round().arrived == ["a"] * (fate != "unsent"))
    train(*second, batches[1, : (done := 3 * (fate == "applied"))])
    wait_until(lambda: second[1].group.round().version == (fate == "applied"))
    client.close()
    _, *first = start(name, "a")
    load(*first, checkpoint)
    together(2, lambda at: train(*(first, second)[at], batches[at, (3, done)[at] :]))
    for (model, _), (reference, _) in zip((first, second), unbroken, strict=True):
        assert_same_weights(model, reference)


def test_a_checkpoints_fragment_that_has_been_forgotten_is_not_called_lost_or_sent_twice(cluster, connect, name):
    client, model = connect(cluster.target, trainer_id="a"), network()
    train(model, optimizer := diloco(client, name, model, **MODES["streaming int4"]), data(2, 4))
    train(model, optimizer, data(6, 4))  # So that the fragment which leaves now has a residual.
    checkpoint = saved(model, optimizer)
    train(model, optimizer, data(2, 4))
    optimizer._trainer._flying.flight.outcome()
    values = optimizer.group.pull()
    optimizer = diloco(connect(cluster.target, trainer_id="a"), name, model := network(1), **MODES["streaming int4"])
    load(model, optimizer, checkpoint)
    with pytest.warns(md.LoadedWeightsWarning, match="fragments"):
        model(data(4))
    trainer = optimizer._trainer
    fragment = trainer._fragments()[0]
    residuals = trainer.replica.link.residuals(fragment)
    assert any(residuals[each][window].any() for each, window in fragment.items())
    trainer._land()
    assert not any(residuals[each][window].any() for each, window in fragment.items())
    np.testing.assert_equal(dict(optimizer.group.pull()), dict(values))


def test_an_old_checkpoint_keeps_its_work_on_the_fragments_that_have_had_no_round(auto_client, name):
    optimizer = diloco(auto_client, name, model := network(), **MODES["fragments"])
    train(model, optimizer, data(7, 4))
    checkpoint, before = saved(model, optimizer), nn.utils.parameters_to_vector(model.parameters()).detach()
    train(model, optimizer, data(1, 4))
    optimizer = diloco(auto_client, name, model := network(1), **MODES["fragments"])
    load(model, optimizer, checkpoint)
    with pytest.warns(md.LoadedWeightsWarning, match="fragments"):
        model(data(4))
    assert (nn.utils.parameters_to_vector(model.parameters()) != before).sum() == before.numel() // 3


@every_mode
@pytest.mark.parametrize("loads_first", [True, False])
def test_a_checkpoint_starts_a_new_group_if_the_old_one_is_gone(auto_client, name, mode, loads_first):
    train(old := network(), optimizer := diloco(auto_client, f"{name}/old", old, **mode), data(10, 4))
    checkpoint, model = saved(old, optimizer), copy.deepcopy(old) if loads_first else network(1)
    load(model, optimizer := diloco(auto_client, name, model, **mode), checkpoint)
    model(data(4))
    assert_same_weights(model, old, **EXACTLY)
    assert_holds_the_groups(model, optimizer.group)


@every_mode
def test_other_weights_can_be_evaluated_in_mid_round(cluster, connect, name, mode):
    batches, reference, model = data(12, 4), network(), network()
    train(reference, diloco(connect(cluster.target), f"{name}/plain", reference, **mode), batches)
    optimizer = diloco(connect(cluster.target), name, model, **mode)
    for batch in batches:
        take_step(model, optimizer, batch)
        own = copy.deepcopy(model.state_dict())
        model.load_state_dict(network(5).state_dict())
        model.load_state_dict(own)
    assert_same_weights(model, reference, **EXACTLY)


@every_mode
def test_a_restore_stops_a_trainer_until_it_pulls(saving_cluster, connect, name, mode):
    client, model = connect(saving_cluster.target), network()
    train(model, optimizer := diloco(client, name, model, **mode), data(6, 4))
    optimizer.sync()
    client.save(name)
    train(model, optimizer, data(3, 4))
    client.restore(name)
    with refused(md.FailedPrecondition, "RESTORED"):
        train(model, optimizer, data(6, 4))
    optimizer.pull()
    assert_holds_the_groups(model, optimizer.group)
    train(model, optimizer, data(6, 4))
    optimizer.finish()
    assert optimizer.group.applied
    client.delete(name)


def test_an_assignment_replaces_a_streaming_trainers_work_on_that_tensor_only(auto_client, name):
    optimizer = diloco(auto_client, name, model := network(), inner_steps=4, fragments=4, rule=md.Momentum(1, 0))
    train(reference := network(), inner_sgd(reference), data(5, 4))
    train(model, optimizer, data(5, 4)[:4])
    auto_client.parameters(name).assign({"2.bias": np.float32([7, 7])})
    take_step(model, optimizer, data(5, 4)[4])
    reference[2].bias.data.fill_(7)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("max_lateness", [0, 4])
def test_work_whose_rounds_went_by_is_kept_up_to_max_lateness(cluster, connect, name, max_lateness, recwarn):
    def start():
        model = nn.Linear(4, 1, bias=False)
        nn.init.zeros_(model.weight)
        options = {"rule": md.Momentum(1, 0), "rounds": md.Rounds(1, max_lateness=max_lateness), "fragments": 2}
        inner = torch.optim.SGD(model.parameters(), 1)
        return model, mdt.DiLoCo(connect(cluster.target), name, model, inner, inner_steps=2, **options)

    def step(model, optimizer, size):
        model.weight.grad = torch.full((1, 4), -size)
        optimizer.step()

    fast, slow = start(), start()
    for _ in range(4):
        step(*fast, 1.0)
    fast[1].finish()
    step(*slow, 100.0)
    slow[1].finish()
    assert slow[0].weight.tolist() == [[104 if max_lateness else 4] * 4]
    assert [each.category for each in recwarn] == [md.LateGradientWarning] * (not max_lateness)


@pytest.mark.parametrize("options", [{}, {"fragments": 2}, {"fragments": 2, "overlap_steps": 1}])
def test_rounds_by_time_weight_each_trainer_by_its_steps(cluster, connect, name, options, monkeypatch):
    clock = threading.local()
    for module in (inner_steps, streaming):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: getattr(clock, "now_s", 0)))
    # A fragment's round ends at once by its trainer's clock.
    monkeypatch.setattr(
        flight.Flight,
        "ended_s",
        property(lambda each: each.sent_s, lambda each, _: vars(each).setdefault("sent_s", getattr(clock, "now_s", 0))),
        raising=False,
    )
    models = [network(), network()]
    optimizers = [
        diloco(connect(cluster.target, trainer_id=trainer), name, model, 2, None, inner_seconds=6000, **options)
        for trainer, model in zip(("fast", "slow"), models, strict=True)
    ]

    def run(at):
        for clock.now_s in range(0, 18_001, (1000, 3000)[at])[1:]:
            take_step(models[at], optimizers[at], data(4))

    together(2, run)
    wait_until(lambda: optimizers[0].group.round().version == 3 * options.get("fragments", 1))
    assert [each.share for each in optimizers[0].group.round().trainers] == pytest.approx([0.75, 0.25])


def test_a_joiner_by_time_does_not_keep_a_round_waiting(cluster, connect, name):
    models = [network(), network()]
    first = diloco(connect(cluster.target), name, models[0], 2, 1, inner_seconds=1e6, overlap_steps=1)
    take_step(models[0], first, data(4))
    wait_until(lambda: first.group.round().arrived)
    joiner = diloco(connect(cluster.target), name, models[1], 2, None, inner_seconds=1e6)
    take_step(models[1], joiner, data(4))
    assert joiner.group.version == 1


def test_adam_counts_one_step_for_a_pass_over_a_split_tensor(auto_client, name):
    models = [nn.Linear(8, 1, bias=False) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    for fragments, model in zip((1, 4), models, strict=True):
        optimizer = diloco(auto_client, f"{name}/{fragments}", model, 1, 4, fragments=fragments, rule=md.Adam(0.1))
        for size in (1, -3, 2):
            model.weight.grad = torch.full((1, 8), float(size))
            optimizer.inner.step()
            optimizer.sync()
    assert_same_weights(*models)


def test_a_nan_is_refused_before_its_fragment_leaves(auto_client, name):
    optimizer = diloco(auto_client, name, model := network(), **STREAMING)
    with refused(md.InvalidArgument, "NOT_FINITE"):
        train(model, optimizer, data(2, 4) * torch.nan)
    optimizer.pull()
    optimizer.state.clear()
    train(model, optimizer, data(4, 4))
    assert optimizer.group.applied


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"inner_seconds": 0},
        {"inner_steps": 2, "fragments": 3},
        {"inner_steps": 6, "fragments": 3, "overlap_steps": 3},
    ],
)
def test_a_pace_that_cannot_be_kept_is_refused(auto_client, name, options):
    with refused(md.InvalidArgument, "BAD_SPEC"):
        mdt.DiLoCo(auto_client, name, model := network(), inner_sgd(model), **options)
