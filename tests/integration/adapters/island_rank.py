"""One rank of an island, under torchrun. It runs each job that it is given, and saves what it ends with."""

import json
import os
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import momentumd as md
import momentumd.torch as mdt
from tests.integration.adapters.torch_support import data, inner_sgd, take_step
from tests.support import refused

STEPS, INNER_STEPS = 6, 3
STREAMING = {"fragments": 3, "overlap_steps": 1}


def build(seed=0):
    """Its rows do not divide evenly, and one tensor has fewer than there are ranks."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Linear(8, 7), torch.nn.Tanh(), torch.nn.Linear(7, 2))
    model[0].bias.requires_grad_(False)
    model[2].register_parameter("unused", torch.nn.Parameter(torch.rand(1), requires_grad=False))
    model.register_buffer("key", torch.randint(2**62, (3,)))
    return model


def batches_of(island):
    return data(2, 4 * STEPS, 4)[island]


def by_columns(parameter):
    return Shard(1) if parameter.ndim == 2 and parameter.shape[1] % 2 == 0 else None


def distributed(model, how):
    """The model, and what its optimizer has to be told."""
    if how == "ddp":
        return DistributedDataParallel(model), {"process_group": dist.group.WORLD}
    shape = {"replicas": (2, 1), "hybrid": (1, 2)}.get(how, (2,))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    fully_shard(model[1], mesh=mesh, shard_placement_fn=by_columns if how == "columns" else None)
    return fully_shard(model, mesh=mesh), {}


class Rank:
    def __init__(self, target, island, folder):
        self.client = md.connect(target, trainer_id=f"island-{island}-rank-{dist.get_rank()}")
        self.island, self.folder = island, folder
        self.moved = [0, 0]  # Elements in the last step, up and down.
        step = md.Group.step

        def counted(group, grads, **options):
            self.moved = [sum(each.array.size for each in side.values()) for side in (grads, options["out"])]
            return step(group, grads, **options)

        md.Group.step = counted

    def start(self, name, how, rounds, seed=0, is_diloco=True, **more):
        model, options = distributed(build(seed), how)
        options |= more
        if not is_diloco:
            return model, mdt.Optimizer(self.client, name, model, md.Momentum(0.05, 0.5), rounds=rounds, **options)
        inner = inner_sgd(model)
        return model, mdt.DiLoCo(self.client, name, model, inner, inner_steps=INNER_STEPS, rounds=rounds, **options)

    def train(self, model, optimizer, first, stop):
        for batch in batches_of(self.island)[first:stop]:
            take_step(model, optimizer, batch.chunk(2)[dist.get_rank()])

    def save(self, name, model):
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        torch.save((state, self.moved), self.folder / f"{name}-{self.island}-{dist.get_rank()}")

    def plain(self, name, how, is_diloco):
        model, optimizer = self.start(name, how, md.Rounds(2, timeout_s=100), is_diloco=is_diloco)
        with torch.no_grad():
            model(data(2))  # FSDP2 keeps the gathered weights after this.
        self.train(model, optimizer, 0, STEPS)
        self.save(name, model)

    def streamed(self, name, how, options):
        model, optimizer = self.start(name, how, md.Rounds(2, timeout_s=100), **options)
        self.train(model, optimizer, 0, STEPS)
        optimizer.finish()
        self.save(name, model)

    def resumed(self, name, how, options):
        def state_of(model, optimizer):
            return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

        rounds, folder = md.Rounds(2, timeout_s=100), self.folder / f"{name}-{self.island}"
        model, optimizer = self.start(name, how, rounds, **options)
        self.train(model, optimizer, 0, INNER_STEPS + 1)
        dcp.save(state_of(model, optimizer), checkpoint_id=folder)
        dist.broadcast_object_list(first_ranks := [optimizer.state_dict()["param_groups"]])
        optimizer.load_state_dict(optimizer.state_dict() | {"param_groups": first_ranks[0]})  # It changes nothing.
        optimizer._trainer.stop_sending()  # As if its process had ended.
        model, optimizer = self.start(name, how, rounds, seed=1, **options)
        dcp.load(state := state_of(model, optimizer), checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        self.train(model, optimizer, INNER_STEPS + 1, STEPS)
        optimizer.finish()
        self.save(name, model)

    def interrupted(self, name):
        """On a cluster of its own, it meets a restore that only one rank has read, and then the end of rounds."""
        is_first = dist.get_rank() == 0
        with ExitStack() as stack:
            state_dir = self.folder / f"{name}-state-{self.island}"
            targets = [is_first and stack.enter_context(md.LocalCluster(state_dir=state_dir)).target]
            dist.broadcast_object_list(targets)
            client = stack.enter_context(md.connect(targets[0]))
            model, options = distributed(build(), "ddp")
            optimizer = mdt.Optimizer(client, name, model, md.Momentum(0.05, 0.5), rounds=md.Rounds(1), **options)
            model.module.key.add_(1)  # The abandoned run's.
            if is_first:
                client.save(name)
                client.restore(name)
                optimizer.group.pull()
            dist.barrier()
            with refused(md.FailedPrecondition, "RESTORED"):
                optimizer.step()
            optimizer.pull()
            first, second = (batch.chunk(2)[dist.get_rank()] for batch in batches_of(0)[:2])
            take_step(model, optimizer, first)
            dist.barrier()
            if is_first:
                client.parameters(name).configure(rounds=False)
            dist.barrier()
            optimizer._trainer.replica.stage_state = lambda _: []  # Or it would find out before it sent its shares.
            take_step(model, optimizer, second)
            assert optimizer.group.rounds is None
            self.save(name, model)
            dist.barrier()

    def refusals(self, name):
        with refused(md.InvalidArgument, match="fully_shard"):
            mdt.Optimizer(
                self.client, name, FullyShardedDataParallel(build()[1], device_id=torch.device("cpu")), md.Adam()
            )
        model, optimizer = self.start(f"{name}-{self.island}", "fsdp2", None, is_diloco=False)
        model(data(2)).sum().backward()
        model[1].weight.grad.to_local().fill_(torch.nan if dist.get_rank() else 0)
        with refused(md.InvalidArgument, "NOT_FINITE"):  # On the other rank too.
            optimizer.step()
        assert optimizer.group.pull().version == 0

    def until(self, name, how, rounds, dies, waits_in):
        """With DiLoCo's default rounds. In some rounds it waits for the other island to be attached."""
        model, optimizer = self.start(name, how, None)
        while (version := optimizer.group.version) < rounds:
            while version in waits_in and not (self.folder / f"{name}-go-{version}").exists():
                time.sleep(0.02)
            self.train(model, optimizer, version * INNER_STEPS, (version + 1) * INNER_STEPS)
        if dies:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        self.save(name, model)


def main():
    target, island, folder, jobs = sys.argv[1:]
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank = Rank(target, int(island), Path(folder))
    for job, *arguments in json.loads(jobs):
        getattr(rank, job)(*arguments)
    rank.client.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
