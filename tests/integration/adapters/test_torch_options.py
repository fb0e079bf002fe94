"""Options are honoured or refused, and rounds go on whatever one trainer's step comes to."""

import copy

import pytest
import torch
from torch import nn

import momentumd as md
import momentumd.torch as mdt
from tests.integration.adapters.torch_support import (
    EXACTLY,
    assert_same_weights,
    data,
    diloco,
    diloco_in_one_process,
    inner_sgd,
    loss_of,
    network,
    stepper,
    train,
)
from tests.support import refused, together
from tests.support.rule_models import OWN_RULES


def sgd(lr):
    return md.Momentum(lr, momentum=0)


def weights():
    return nn.ParameterDict({"body": torch.zeros(1), "head": torch.zeros(1)})


def moves(model, optimizer):
    """How far a gradient of one takes each weight."""
    before = {name: each.item() for name, each in model.items()}
    for each in model.values():
        each.grad = torch.ones(1) if each.requires_grad else None
    optimizer.step()
    return pytest.approx([before[name] - each.item() for name, each in model.items()], abs=1e-6)


@pytest.mark.parametrize("is_own_handle", [True, False])
def test_the_optimizer_follows_configure(auto_client, name, is_own_handle):
    model = weights()
    optimizer = mdt.Optimizer(auto_client, name, model, sgd(1))
    group = optimizer.group if is_own_handle else auto_client.parameters(name)
    group.configure(rule=sgd(0.25))
    assert moves(model, optimizer) == [0.25, 0.25]
    assert optimizer.param_groups[0]["lr"] == 0.25
    optimizer.param_groups[0]["momentum"] = 0.5
    group.configure(rule=md.Momentum(0.25, 0.5))
    assert moves(model, optimizer) == [0.25, 0.25]  # With no momentum there was no velocity, so it starts from zero.
    assert moves(model, optimizer) == [0.375, 0.375]
    group.configure(rule=md.Adam(0.125))
    assert moves(model, optimizer) == [0.125, 0.125]
    assert "momentum" not in optimizer.param_groups[0]


def test_a_schedule_goes_on_from_a_configured_rate(auto_client, name):
    model = weights()
    optimizer = mdt.Optimizer(auto_client, name, model, sgd(1), rules={"body": sgd(0.5)})
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    assert moves(model, optimizer) == [0.5, 1]
    scheduler.step()
    assert moves(model, optimizer) == [0.25, 0.5]
    scheduler.step()
    optimizer.group.configure(rule=sgd(0.5))
    assert moves(model, optimizer) == [0.125, 0.125]


def test_an_unfrozen_layer_follows_the_default_rule(auto_client, name):
    model = weights()
    model["body"].requires_grad_(False)
    optimizer = mdt.Optimizer(auto_client, name, model, sgd(1))
    assert moves(model, optimizer) == [0, 1]
    optimizer.group.configure(rule=sgd(0.5))
    model.requires_grad_(True)
    assert moves(model, optimizer) == [0.5, 0.5]
    optimizer.group.configure(rule=sgd(0.25))
    assert moves(model, optimizer) == [0.25, 0.25]


def test_a_restart_may_bring_another_rate_but_not_another_rule(auto_client, name):
    model = weights()
    mdt.Optimizer(auto_client, name, model, sgd(1))
    assert moves(model, mdt.Optimizer(auto_client, name, model, sgd(0.5))) == [0.5, 0.5]
    assert moves(model, mdt.Optimizer(auto_client, name, model)) == [1, 1]
    inner = torch.optim.SGD(model.parameters(), 1)
    assert moves(model, mdt.DiLoCo(auto_client, name, model, inner, inner_steps=1, rule=sgd(0.25))) == [0.25, 0.25]
    with refused(md.InvalidArgument, "RULE_MISMATCH", match="'body'.*rule=None"):
        mdt.Optimizer(auto_client, name, model, md.Adam())


@pytest.mark.parametrize("option", [{"maximize": True}, {"dampening": 0.5}, {"betas": (0.5, 0.5)}])
def test_an_argument_that_the_rule_lacks_is_refused(auto_client, name, option):
    model = weights()
    with refused(md.InvalidArgument, "BAD_RULE", match=next(iter(option))):
        mdt.Optimizer(auto_client, name, model, sgd(1), param_groups=[{"params": model.parameters(), **option}])
    optimizer = mdt.Optimizer(auto_client, name, model, sgd(1), param_groups=[{"params": model.parameters(), "tag": 1}])
    optimizer.param_groups[0].update(option)
    with refused(md.InvalidArgument, "RULE_MISMATCH"):
        moves(model, optimizer)


def test_options_that_cannot_hold_are_refused(auto_client, name):
    model = weights()
    with refused(md.InvalidArgument, "BAD_RULE", match="'tail'"):
        diloco(auto_client, name, model, rules={"tail": sgd(1)})
    with refused(md.InvalidArgument, match="frozen"):
        diloco(auto_client, name, model, frozen="skip")
    diloco(auto_client, name, model)
    with refused(md.InvalidArgument, "RULE_MISMATCH", match="rounds"):
        mdt.DiLoCo(auto_client, name, model, inner_sgd(model), inner_steps=1, rounds=False)


def scaled_steps(model, optimizer, batches, overflows_at=None):
    scaler = torch.amp.GradScaler("cpu")
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch) * (torch.inf if step == overflows_at else 1)).backward()
        if step % 2:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == (2**16 if overflows_at is None else 2**15)


def test_a_step_that_the_scaler_skips_adds_nothing_to_its_round(cluster, connect, name):
    models, batches = [network(), network()], data(3, 4)
    optimizers = [stepper(connect(cluster.target), name, model, 2) for model in models]
    together(2, lambda index: scaled_steps(models[index], optimizers[index], batches, index))
    reference = network()
    train(reference, inner_sgd(reference), batches)
    assert_same_weights(*models, **EXACTLY)
    assert_same_weights(models[0], reference)


def test_an_inner_step_that_the_scaler_skips_still_counts(auto_client, name):
    model, batches = network(), data(3, 4)
    scaled_steps(model, diloco(auto_client, name, model), batches, overflows_at=2)
    assert_same_weights(model, diloco_in_one_process(network(), [batches[:2]]))


@pytest.mark.parametrize("options", [{"weight": 0}, {}])
def test_a_trainer_with_no_data_is_counted(cluster, connect, name, options):
    models = [network(normalised=True) for _ in range(2)]
    reference = copy.deepcopy(models[0])
    optimizers = [stepper(connect(cluster.target), name, model, 2, missing_gradients="skip") for model in models]
    loss_of(models[0], data(4)).backward()
    together(2, lambda index: optimizers[index].step(**options if index else {}))
    train(reference, inner_sgd(reference), data(1, 4))
    assert_same_weights(models[1], reference)


def test_by_default_a_round_waits_for_the_trainers_that_are_there(cluster, connect, name):
    models, batches = [network(seed) for seed in range(4)], data(4, 6, 4)
    optimizers = [mdt.DiLoCo(connect(cluster.target), name, each, inner_sgd(each), inner_steps=3) for each in models]
    assert isinstance(optimizers[0], torch.optim.Optimizer)
    together(4, lambda index: train(models[index], optimizers[index], batches[index]))
    assert_same_weights(models[3], diloco_in_one_process(network(), batches))
    for optimizer in optimizers[1:]:
        optimizer.finish()
    train(models[0], optimizers[0], batches[0])
    assert optimizers[0].group.version == 4


def test_a_scheduler_can_take_diloco_itself(auto_client, name):
    model = weights()
    inner = torch.optim.SGD(model.parameters(), 1)
    optimizer = mdt.DiLoCo(auto_client, name, model, inner, inner_steps=9, rounds=False)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    moves(model, optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    scheduler.step()
    assert moves(model, optimizer) == [0.5, 0.5]
    assert (optimizer.steps_since_sync, optimizer.group.rounds) == (2, None)


def test_a_custom_rule_takes_a_schedule_and_leaves_a_groups_name_alone(connect, tmp_path):
    model, rule = weights(), md.Custom("signum", 0.5, {"beta": 0.5})
    with md.LocalCluster(args=OWN_RULES) as cluster:
        params = [{"params": [model["body"]], "name": "body"}, {"params": [model["head"]], "lr": 0.25}]
        optimizer = mdt.Optimizer(connect(cluster.target), "model", model, rule, param_groups=params)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        assert moves(model, optimizer) == [0.5, 0.25]
        schedule.step()
        torch.save(optimizer.state_dict(), tmp_path / "saved")
        optimizer.load_state_dict(torch.load(tmp_path / "saved", weights_only=True))
        assert moves(model, optimizer) == [0.25, 0.125]
        assert optimizer.param_groups[0]["name"] == "body"
