"""Embeddings in tables give what torch.nn's give."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import momentumd as md
import momentumd.torch as mdt
from tests.support import refused

ROWS, DIM = 12, 3
PLAIN = md.Momentum(0.1, momentum=0)


@pytest.fixture
def initial():
    weight = torch.randn(ROWS, DIM, generator=torch.Generator().manual_seed(0))
    weight[0] = 0  # As PyTorch makes a padding row.
    return weight


def stored(module):
    return torch.from_numpy(module.table.gather(range(ROWS)))


def assert_trains_alike(module, reference, local, *inputs):
    for _ in range(3):
        outputs = []
        for each, optimizer in ((module, mdt.TableOptimizer(module)), (reference, local)):
            optimizer.zero_grad()
            outputs.append(each(*inputs))
            outputs[-1].sin().sum().backward()
            optimizer.step()
        assert_close(*outputs)
    assert_close(stored(module), reference.weight.detach())


@pytest.mark.parametrize("padding_idx", [None, 0, -ROWS, np.int64(-ROWS)])
@pytest.mark.parametrize("ids", [[[1, 5, 5], [0, 11, 1]], 7, []])
def test_embedding_matches_pytorchs(auto_client, name, initial, ids, padding_idx):
    module = mdt.Embedding(auto_client, name, init=initial, rule=md.Adagrad(0.1), padding_idx=padding_idx)
    reference = nn.Embedding.from_pretrained(initial, freeze=False, padding_idx=padding_idx)
    local = torch.optim.Adagrad(reference.parameters(), 0.1)
    assert_trains_alike(module, reference, local, torch.tensor(ids, dtype=torch.int64))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding_idx", [None, 0])
@pytest.mark.parametrize(("ids", "offsets"), [([[1, 5, 5], [0, 11, 1]], None), ([3, 0, 3, 9], [0, 0, 3]), ([], [0])])
def test_bag_matches_pytorchs(auto_client, name, initial, mode, padding_idx, ids, offsets):
    options = {"mode": mode, "padding_idx": padding_idx}
    module = mdt.EmbeddingBag(auto_client, name, init=initial, rule=PLAIN, **options)
    reference = nn.EmbeddingBag.from_pretrained(initial, freeze=False, **options)
    inputs = [torch.tensor(each, dtype=torch.int32) for each in (ids, offsets) if each is not None]
    assert_trains_alike(module, reference, torch.optim.SGD(reference.parameters(), 0.1), *inputs)


def test_bag_takes_weights_and_a_last_offset(auto_client, name, initial):
    options = {"mode": "sum", "include_last_offset": True}
    module = mdt.EmbeddingBag(auto_client, name, init=initial, rule=PLAIN, **options)
    reference = nn.EmbeddingBag.from_pretrained(initial, freeze=False, **options)
    inputs = torch.tensor([2, 2, 7]), torch.tensor([0, 1, 3]), torch.tensor([0.5, 2.0, -1.0])
    assert_trains_alike(module, reference, torch.optim.SGD(reference.parameters(), 0.1), *inputs)


def test_gradients_accumulate_over_passes_and_tied_modules_into_one_update(auto_client, name):
    first = mdt.Embedding(auto_client, name, ROWS, DIM, rule=md.Momentum(1.0), init="zeros")
    tied = mdt.Embedding(auto_client, name)
    other = mdt.Embedding(auto_client, f"{name}/other", ROWS, 1, rule=PLAIN, init="zeros")
    optimizer = mdt.TableOptimizer(nn.ModuleList([first, tied, other]), lr=1.0)
    torch.optim.lr_scheduler.ConstantLR(optimizer, factor=0.5)
    first(torch.tensor(3)).sum().backward()
    optimizer.zero_grad()
    for _ in range(2):
        sum(each.sum() for each in mdt.embed([(each, torch.tensor([4])) for each in (first, tied, other)])).backward()
    optimizer.step()
    optimizer.step()
    assert first.table.gather([3, 4]).tolist() == [[0] * DIM, [-2] * DIM]
    assert other.table.gather([4]).tolist() == [[-1]]


def test_output_follows_the_tables_dtype_and_then_the_modules(auto_client, name):
    module = mdt.Embedding(auto_client, name, ROWS, DIM, rule=md.Momentum(0.5), init="zeros", dtype=torch.bfloat16)
    assert module(torch.tensor([1])).dtype == torch.bfloat16
    output = module.float()(torch.tensor([1]))
    output.sum().backward()
    mdt.TableOptimizer(module).step()
    assert (output.dtype, module(torch.tensor(1)).tolist()) == (torch.float32, [-0.5] * DIM)
    assert module.state_dict() == {}


def test_frozen_tables_keep_no_gradient_and_bad_ids_are_named(auto_client, name):
    module = mdt.Embedding(auto_client, name, ROWS, DIM, freeze=True)
    assert not module(torch.tensor([1])).requires_grad
    with refused(md.InvalidArgument, "INDEX_OUT_OF_RANGE", match="id 12"):
        module(torch.tensor([3, ROWS]))


def twins(client, name, initial):
    """A model with a table, its two optimizers, and the same in PyTorch alone."""
    models = []
    for first in (
        mdt.Embedding(client, name, init=initial, rule=PLAIN),
        nn.Embedding.from_pretrained(initial.clone(), freeze=False),
    ):
        torch.manual_seed(0)
        models.append(nn.Sequential(first, nn.Linear(DIM, 1)))
    model, reference = models
    optimizers = [torch.optim.SGD(model.parameters(), 0.1), mdt.TableOptimizer(model)]
    return (model, optimizers), (reference, [torch.optim.SGD(reference.parameters(), 0.1)])


def assert_twins(model, reference):
    assert_close(stored(model[0]), reference[0].weight.detach())
    assert_close(model[1].state_dict(), reference[1].state_dict())


def test_scaling_clipping_and_zero_grad_see_the_rows(auto_client, name, initial):
    pair, norms = twins(auto_client, name, initial), []
    for model, optimizers in pair:
        scaler = torch.amp.GradScaler("cpu")
        for step, factor in enumerate([1, torch.inf, 1, 1]):
            model(torch.tensor([9])).sum().backward()
            model.zero_grad(set_to_none=step % 2 == 0)
            for ids in ([1, 5, 5], [5, 2]):
                scaler.scale(model(torch.tensor(ids)).square().sum() * factor).backward()
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15, "one step was skipped"
    assert_close(norms[:4], norms[4:], equal_nan=True)
    assert norms[0] > 0.5
    assert_twins(pair[0][0], pair[1][0])


def test_a_compiled_model_trains_its_table(auto_client, name, initial):
    pair = twins(auto_client, name, initial)
    for model, optimizers in pair:
        compiled = torch.compile(model, backend="aot_eager")
        for ids in ([1, 5, 5], [5, 2, 3]):
            model.zero_grad()
            compiled(torch.tensor(ids)).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    assert_twins(pair[0][0], pair[1][0])


def test_copies_read_the_same_table_and_have_their_own_gradients(cluster, connect, name, initial):
    client, ids = connect(cluster.target), torch.tensor([1, 2])
    (model, _), (reference, _) = twins(client, name, initial)
    model(ids).sum().backward()
    assert list(model.state_dict()) == ["1.weight", "1.bias"]
    model.load_state_dict(model.state_dict())
    pickled = pickle.dumps(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickled)):
        assert_close(twin(ids), reference(ids))
        assert (twin[0].gradients(), twin[0].client) == (None, client)
    assert model[0].gradients()[0].tolist() == [1, 2]
    client.close()
    alone = pickle.loads(pickled)
    with alone[0].client:
        assert_close(alone(ids), reference(ids))
    alone[0].connect(connect(cluster.target))
    assert_close(alone(ids), reference(ids))


def test_embed_calls_each_module_with_one_exchange(auto_client, name, initial, monkeypatch):
    bag = mdt.EmbeddingBag(auto_client, name, init=initial, rule=PLAIN, padding_idx=2)
    rows = mdt.Embedding(auto_client, name)
    rows.register_forward_hook(lambda module, inputs, output: 2 * output)
    ids = torch.tensor([[1, 2, 3]])
    lookups = [(bag, ids), (bag, ids[0], torch.tensor([0, 1])), (rows, ids + 1)]
    expected = [module(*arguments) for module, *arguments in lookups]
    monkeypatch.delattr(md.Table, "gather")
    assert_close(mdt.embed(lookups), expected)


def test_autograd_grad_leaves_no_gradient(auto_client, name, initial):
    module = mdt.Embedding(auto_client, name, init=initial, rule=PLAIN)
    output = module(torch.tensor([1]))
    torch.autograd.grad(output.sum(), output.grad_fn.next_functions[0][0].variable)
    assert module.gradients() is None


def test_what_a_table_cannot_do_is_refused(auto_client, name):
    with refused(md.InvalidArgument, match="max_norm"):
        mdt.Embedding(auto_client, name, ROWS, DIM, max_norm=1.0)
    optimizer = mdt.TableOptimizer(mdt.Embedding(auto_client, name, ROWS, DIM, sparse=True, max_norm=None))
    optimizer.load_state_dict({"state": {}, "param_groups": [{"lr": 0.5, "params": []}]})
    assert optimizer.param_groups[0]["lr"] == 0.5
    with refused(md.InvalidArgument, "FOREIGN_STATE"):
        optimizer.load_state_dict({"state": {0: {"sum": torch.ones(1)}}, "param_groups": [{"lr": 1, "params": [0]}]})
