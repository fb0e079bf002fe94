"""The trainers of the federated benchmark that run in this environment: momentumd's, and Gloo's."""

import os
import time

import numpy as np

import momentumd as md
from benchmarks.federated_work import LR, MOMENTUM, TRAINER_WEIGHTS, Outcome, Work, sample
from benchmarks.systems.momentumd_daemon import require_transport


class MomentumdTrainer:
    """It steps as `momentumd.torch.DiLoCo` does, from the group's own buffers."""

    def __init__(self, work: Work, trainer: int, target: str, transport: str):
        self._work, self._weight, self._transport = work, TRAINER_WEIGHTS[trainer], transport
        self._client = md.connect(target, transport=transport, trainer_id=f"trainer-{trainer}")
        local = work.tensors(work.initial())
        rule, rounds = md.Momentum(LR, MOMENTUM), md.Rounds(len(TRAINER_WEIGHTS))
        self._group = self._client.parameters("model", local, rule=rule, rounds=rounds)
        self._local, self._drift = local, work.tensors(work.drift(trainer))
        self._buffers = self._group.buffers()
        self._group.pull(out=self._buffers.values)

    def run(self) -> Outcome:
        values, grads, ends_s = self._buffers.values, self._buffers.grads, []
        for _ in range(self._work.rounds):
            for name, local in self._local.items():
                np.subtract(values[name], self._drift[name], out=local)
                np.subtract(values[name], local, out=grads[name])
            self._group.step(grads, weight=self._weight, out=values)
            ends_s.append(time.monotonic())
        require_transport(self._client, self._transport)
        return Outcome(ends_s, sample([values[name] for name in self._local]))

    def close(self) -> None:
        self._client.close()


class GlooTrainer:
    """One all-reduce of one flat tensor, and then the same fused update on every rank."""

    def __init__(self, work: Work, trainer: int, rendezvous: str):
        import torch.distributed  # Only here, so that momentumd's trainers start without it.

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(max((os.cpu_count() or 1) // len(TRAINER_WEIGHTS), 1))
        torch.distributed.init_process_group("gloo", rendezvous, rank=trainer, world_size=len(TRAINER_WEIGHTS))
        self._work, self._share = work, TRAINER_WEIGHTS[trainer] / sum(TRAINER_WEIGHTS)
        self._values, self._drift = torch.from_numpy(work.initial()), torch.from_numpy(work.drift(trainer))

    def run(self) -> Outcome:
        import torch.distributed

        values, local, ends_s = self._values, torch.empty_like(self._values), []
        values.grad = torch.empty_like(values)
        optimizer = torch.optim.SGD([values], LR, MOMENTUM, fused=True)
        for _ in range(self._work.rounds):
            torch.sub(values, self._drift, out=local)
            torch.sub(values, local, out=values.grad).mul_(self._share)
            torch.distributed.all_reduce(values.grad)
            optimizer.step()
            ends_s.append(time.monotonic())
        return Outcome(ends_s, sample([values.numpy()]))
