"""A trainer that uses torchft's DiLoCo over Gloo. It is built in torchft's own environment.

torchft's manager listens on every interface, and has no setting for that. So it runs only in the sandbox.
"""

import os
from datetime import timedelta

import torch

from benchmarks import sandbox
from benchmarks.diloco_work import OUTER_LR, OUTER_MOMENTUM, Trainer
from benchmarks.resnet import Shapes

HOST = "127.0.0.1"
TIMEOUT = timedelta(seconds=120)


class TorchftTrainer(Trainer):
    """A replica group of one process. The first also runs the lighthouse."""

    def __init__(self, shapes: Shapes, index: int, trainers: int, lighthouse_port: int, in_one_bucket: bool):
        if not sandbox.is_inside():
            raise RuntimeError(sandbox.PEERS_NEED_IT)
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHFT_USE_OTEL": "false"}
        # Only here, so that the benchmark's own environment can name this class.
        from torchft import Manager, ProcessGroupGloo
        from torchft.checkpointing.pg_transport import PGTransport
        from torchft.coordination import LighthouseServer
        from torchft.local_sgd import DiLoCo

        super().__init__(shapes, index)
        if index == 0:
            self._lighthouse = LighthouseServer(bind=f"{HOST}:{lighthouse_port}", min_replicas=trainers)
        self._store = torch.distributed.TCPStore(HOST, 0, is_master=True, wait_for_workers=False)
        group = ProcessGroupGloo(TIMEOUT)
        manager = Manager(
            group,
            load_state_dict=self.model.load_state_dict,
            state_dict=self.model.state_dict,
            min_replica_size=trainers,
            use_async_quorum=False,
            timeout=TIMEOUT,
            rank=0,
            world_size=1,
            store_addr=HOST,
            store_port=self._store.port,
            lighthouse_addr=f"http://{HOST}:{lighthouse_port}",
            replica_id=f"trainer_{index}",
            hostname=HOST,
            checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
            init_sync=False,  # All start from the same weights.
        )
        outer = torch.optim.SGD(self.model.parameters(), OUTER_LR, OUTER_MOMENTUM, nesterov=True, fused=True)
        diloco = DiLoCo(manager, [self.model], self.inner, outer, sync_every=1, use_bucketization=in_one_bucket)
        diloco.__enter__()  # It hooks the inner optimizer's step, for the life of this process.
