"""Every rule, over 100 steps, dense and sparse, on both back ends."""

import dataclasses

import numpy as np
import pytest
import torch

import momentumd as md

RULES = [
    md.Momentum(0.01, weight_decay=0.1, nesterov=True, clip_norm=3),
    md.Adagrad(0.1),
    md.Adagrad(0.1, lr_decay=0.05, weight_decay=0.1, initial_accumulator_value=0.3),
    md.Adam(0.01),
    md.Adam(0.01, (0.8, 0.9), eps=1e-3, weight_decay=0.1, amsgrad=True, clip_norm=3),
    md.AdamW(0.01, weight_decay=0.1),
    md.RMSprop(0.01),
    md.RMSprop(0.01, alpha=0.9, eps=1e-3, weight_decay=0.1, momentum=0.5),
    md.RMSprop(0.01, centered=True),
    md.RMSprop(0.01, momentum=0.5, centered=True, clip_norm=3),
]
SHAPES = {"matrix": (7, 5), "sometimes": (3,), "scalar": (), "empty": (0, 2), "last": (40,)}
pytestmark = pytest.mark.parametrize("device", ["/cpu:0", "/gpu:0"])


def optimizer_for(rule, parameters):
    arguments = {key: value for key, value in dataclasses.asdict(rule).items() if key not in ("clip_norm", "form")}
    return getattr(torch.optim, "SGD" if isinstance(rule, md.Momentum) else type(rule).__name__)(
        parameters, **arguments
    )


def step(rule, optimizer, parameters):
    if rule.clip_norm:
        torch.nn.utils.clip_grad_norm_(parameters, rule.clip_norm)
    optimizer.step()


def normal(random, shape, dtype="float32"):
    values = random.standard_normal(shape) + (1j * random.standard_normal(shape) if "complex" in dtype else 0)
    return np.asarray(values, dtype)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_a_group_follows_pytorch_though_tensors_are_left_out(accelerated_client, name, device, rule, dtype):
    random = np.random.default_rng(0)
    start = {key: normal(random, shape, dtype) for key, shape in SHAPES.items()}
    parameters = {key: torch.tensor(value, requires_grad=True) for key, value in start.items()}
    optimizer = optimizer_for(rule, parameters.values())
    group = accelerated_client.parameters(name, start, rule=rule, device=device)
    for number in range(100):
        grads = {key: normal(random, shape, dtype) for key, shape in SHAPES.items() if key != "sometimes" or number % 3}
        optimizer.param_groups[0]["lr"] = lr = rule.lr * 0.99**number
        for key, parameter in parameters.items():
            parameter.grad = torch.tensor(grads[key]) if key in grads else None
        step(rule, optimizer, parameters.values())
        values = group.step(grads, lr=lr)
    for key, parameter in parameters.items():
        np.testing.assert_allclose(values[key], parameter.detach(), rtol=0, atol=2e-5 if dtype == "float32" else 1e-10)


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_a_table_whose_rows_are_all_named_follows_pytorch(accelerated_client, name, device, rule):
    random = np.random.default_rng(1)
    start = normal(random, (6, 4))
    table = accelerated_client.table(name, init=start, rule=rule, device=device)
    weight = torch.tensor(start, requires_grad=True)
    optimizer = optimizer_for(rule, [weight])
    for _ in range(100):
        ids, grads = random.permutation([*range(6), 0, 0, 3]), normal(random, (9, 4))
        weight.grad = torch.zeros(6, 4).index_add_(0, torch.tensor(ids), torch.tensor(grads))
        step(rule, optimizer, [weight])
        table.push(ids, grads)
    np.testing.assert_allclose(table.gather(range(6)), weight.detach(), rtol=0, atol=2e-5)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(("rule", "kind"), [(md.Adam(0.01), "SparseAdam"), (md.Adagrad(0.1), "Adagrad")])
def test_a_table_follows_pytorchs_sparse_optimizers(accelerated_client, name, device, rule, kind):
    random = np.random.default_rng(2)
    embedding = torch.nn.Embedding.from_pretrained(torch.tensor(normal(random, (9, 4))), freeze=False, sparse=True)
    table = accelerated_client.table(name, init=embedding.weight.detach().numpy(), rule=rule, device=device)
    optimizer = getattr(torch.optim, kind)(embedding.parameters(), lr=rule.lr)
    for _ in range(100):
        ids, grads = random.integers(9, size=2), normal(random, (2, 4))
        optimizer.zero_grad()
        embedding(torch.tensor(ids)).backward(torch.tensor(grads))
        optimizer.step()
        table.push(ids, grads)
    np.testing.assert_allclose(table.gather(range(9)), embedding.weight.detach(), rtol=0, atol=2e-5)
