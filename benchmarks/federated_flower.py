"""Flower's FedAvgM: a server and four clients on loopback gRPC. It runs in Flower's own environment.

It uses `start_server` and `start_client`, which Flower has deprecated, because they are its most direct path:
one open stream for each client, with no SuperLink between and no polling. Evaluation is off.

    python -m benchmarks.federated_flower WORK_FILE OUTCOME_FILE
"""

import os
import pickle
import socket
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.federated_work import LR, MOMENTUM, TRAINER_WEIGHTS, Outcome, Work, sample
from benchmarks.processes import Remote, reserve_port

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}  # Flower reads them on import.

from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvgM

HOST = "127.0.0.1"
START_TIMEOUT_S = 60


class TimedFedAvgM(FedAvgM):
    def __init__(self, work: Work):
        super().__init__(
            fraction_evaluate=0.0,
            min_fit_clients=len(TRAINER_WEIGHTS),
            min_available_clients=len(TRAINER_WEIGHTS),
            accept_failures=False,
            initial_parameters=ndarrays_to_parameters(list(work.tensors(work.initial()).values())),
            server_learning_rate=LR,
            server_momentum=MOMENTUM,
        )
        self.ends_s: list[float] = []

    def evaluate(self, server_round: int, parameters: Any) -> None:
        """Flower calls this at the start, and after each round."""
        if server_round:
            self.ends_s.append(time.monotonic())


class Server:
    def __init__(self, work: Work, port: int):
        self._work, self._port = work, port
        self._strategy = TimedFedAvgM(work)

    def run(self) -> Outcome:
        config = ServerConfig(num_rounds=self._work.rounds)
        start_server(server_address=f"{HOST}:{self._port}", config=config, strategy=self._strategy)
        # FedAvgM keeps the latest values under this name.
        return Outcome(self._strategy.ends_s, sample(parameters_to_ndarrays(self._strategy.initial_parameters)))


class Trainer(NumPyClient):
    def __init__(self, work: Work, port: int, trainer: int):
        self._port = port
        self._drift = list(work.tensors(work.drift(trainer)).values())
        self._local = [np.empty_like(each) for each in self._drift]
        self._weight = TRAINER_WEIGHTS[trainer]

    def fit(self, parameters: list[np.ndarray], config: Any) -> tuple[list[np.ndarray], int, dict[str, Any]]:
        for values, drift, local in zip(parameters, self._drift, self._local, strict=True):
            np.subtract(values, drift, out=local)
        return self._local, self._weight, {}

    def run(self) -> None:
        _wait_for_listener(self._port)
        start_client(server_address=f"{HOST}:{self._port}", client=self.to_client(), insecure=True, max_retries=1)


def _wait_for_listener(port: int) -> None:
    until_s = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < until_s:
        with suppress(ConnectionError), socket.create_connection((HOST, port)):
            return
        time.sleep(0.05)
    raise TimeoutError(f"Flower's server did not listen in {START_TIMEOUT_S} s")


def run(work: Work) -> Outcome:
    with ExitStack() as stack:
        port = reserve_port(stack)
        server = stack.enter_context(Remote(Server, work, port))
        trainers = [stack.enter_context(Remote(Trainer, work, port, each)) for each in range(len(TRAINER_WEIGHTS))]
        for remote in [server, *trainers]:
            remote.submit("run")
        outcome: Outcome = server.result()
        for trainer in trainers:
            trainer.result()
        return outcome


if __name__ == "__main__":
    from benchmarks import federated_flower  # The children must find its classes under this name.

    work_file, outcome_file = map(Path, sys.argv[1:])
    outcome_file.write_bytes(pickle.dumps(federated_flower.run(pickle.loads(work_file.read_bytes()))))
