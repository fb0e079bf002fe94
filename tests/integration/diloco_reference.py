"""DiLoCo in one process, with PyTorch's own optimizers, on the example's batches."""

import copy
from itertools import islice

import torch

from examples import diloco


def train_reference(options, sequences):
    model = diloco.load_model(options.model)
    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    replicas = [copy.deepcopy(model).train() for _ in range(options.trainers)]
    inners = [torch.optim.AdamW(replica.parameters(), lr=options.lr) for replica in replicas]
    for round_number in range(options.rounds):
        for trainer, (replica, inner) in enumerate(zip(replicas, inners, strict=True)):
            replica.load_state_dict(model.state_dict())
            for batch in islice(diloco.batches(options, sequences, trainer, round_number), options.inner_steps):
                inner.zero_grad()
                replica(batch, labels=batch).loss.backward()
                inner.step()
        with torch.no_grad():
            for weight, *local in zip(*(each.parameters() for each in [model, *replicas]), strict=True):
                weight.grad = sum(weight - each for each in local) / options.trainers
        outer.step()
    return model
