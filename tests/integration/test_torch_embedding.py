"""Embeddings in tables give what torch.nn's give."""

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


@pytest.mark.parametrize("padding_idx", [None, 0, -ROWS])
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
