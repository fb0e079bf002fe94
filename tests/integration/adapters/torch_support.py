"""Small models, and the training that one process gives them."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import momentumd as md
import momentumd.torch as mdt
from tests.integration.adapters.streaming_reference import StreamingReference

EXACTLY = {"rtol": 0, "atol": 0}


def network(seed=0, normalised=False):
    torch.manual_seed(seed)
    middle = [nn.BatchNorm1d(8)] if normalised else []
    return nn.Sequential(nn.Linear(5, 8), *middle, nn.Tanh(), nn.Linear(8, 2))


def data(*shape):
    return torch.randn(*shape, 5, generator=torch.Generator().manual_seed(1))


def loss_of(model, inputs):
    return (model(inputs)[:, :2] - inputs[:, :2]).square().mean()


def take_step(model, optimizer, inputs, **options):
    optimizer.zero_grad()
    loss_of(model, inputs).backward()
    optimizer.step(**options)


def train(model, optimizer, batches):
    for batch in batches:
        take_step(model, optimizer, batch)


def assert_same_weights(model, reference, **tolerances):
    assert_close(model.state_dict(), reference.state_dict(), **tolerances)


def assert_holds_the_groups(model, group):
    values = {name: torch.from_numpy(value) for name, value in group.pull().items()}
    assert_close(dict(model.state_dict()), values, **EXACTLY)


def inner_sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, 0.5)


def diloco(client, name, model, size=1, inner_steps=3, **options):
    return mdt.DiLoCo(client, name, model, inner_sgd(model), inner_steps=inner_steps, rounds=md.Rounds(size), **options)


def stepper(client, name, model, size=1, **options):
    return mdt.Optimizer(client, name, model, md.Momentum(0.05, 0.5), rounds=md.Rounds(size), **options)


def mean_of(tensors):
    """As the cluster takes it of state. Integers are rounded, and exact where all agree."""
    first, *others = (each.detach().to_dense() for each in tensors)
    if all(torch.equal(first, each) for each in others):
        return first.clone()
    mean = torch.stack([first, *others]).double().mean(0)
    return (mean if first.is_floating_point() else mean.round()).to(first.dtype)


def set_state(model, state):
    """`load_state_dict`, for buffers that cannot be copied into too."""
    for name, buffer in model.named_buffers():
        if name in state:
            owner, _, key = name.rpartition(".")
            value = state[name].to_dense().clone()
            setattr(model.get_submodule(owner), key, value.to_sparse() if buffer.is_sparse else value)
    buffers = dict(model.named_buffers())
    model.load_state_dict({name: each for name, each in state.items() if name not in buffers}, strict=False)


class OuterStep:
    """DiLoCo's, by PyTorch's own optimizer, for models in this process."""

    def __init__(self, model):
        self.start = copy.deepcopy(model)
        self._optimizer = torch.optim.SGD(self.start.parameters(), 0.7, 0.9, nesterov=True)

    @torch.no_grad()
    def __call__(self, models):
        for weight, *local in zip(*(each.parameters() for each in [self.start, *models]), strict=True):
            weight.grad = weight - sum(local) / len(local) if local[0].requires_grad else None
        self._optimizer.step()
        states = [each.state_dict() for each in models]
        state = {name: mean_of([each[name] for each in states]) for name in states[0]}
        state |= {
            name: each for name, each in self.start.named_parameters(remove_duplicate=False) if each.grad is not None
        }
        for model in [self.start, *models]:
            set_state(model, state)


def diloco_in_one_process(model, batches, inner_steps=3, inner=inner_sgd):
    """`batches` are by trainer and step."""
    outer = OuterStep(model)
    copies = [copy.deepcopy(model) for _ in batches]
    inners = [inner(each) for each in copies]
    for first in range(0, len(batches[0]), inner_steps):
        for each, optimizer, own in zip(copies, inners, batches, strict=True):
            train(each, optimizer, own[first : first + inner_steps])
        outer(copies)
    return copies[0]


def streaming_in_one_process(model, batches, finishes=False, **options):
    """Every trainer's model."""
    copies = [copy.deepcopy(model) for _ in batches]
    inners = [inner_sgd(each) for each in copies]
    flats = [
        {name: each.detach().numpy().reshape(-1) for name, each in one.named_parameters() if each.requires_grad}
        for one in copies
    ]
    reference = StreamingReference(flats[0], **options)
    for step in range(len(batches[0])):
        for each, optimizer, own in zip(copies, inners, batches, strict=True):
            take_step(each, optimizer, own[step])
        reference.after_step(flats)
    if finishes:
        reference.finish(flats)
    return copies
