"""Two islands of two torchrun ranks each are two trainers."""

import copy
import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import torch
from torch.testing import assert_close

import momentumd as md
from tests.integration.adapters.island_rank import INNER_STEPS, STEPS, STREAMING, batches_of, build
from tests.integration.adapters.torch_support import (
    EXACTLY,
    OuterStep,
    diloco_in_one_process,
    inner_sgd,
    streaming_in_one_process,
    train,
)
from tests.support import wait_until

REPOSITORY = Path(__file__).parents[3]
STARTING_S = 200
LAYOUTS = ["ddp", "fsdp2", "columns", "replicas", "hybrid"]
COMPRESSED = STREAMING | {"compression": "int4"}
JOBS = [
    *(["plain", f"diloco-{how}", how, True] for how in LAYOUTS),
    *(["plain", f"steps-{how}", how, False] for how in LAYOUTS[:3]),
    *(["resumed", f"resumed-{how}", how, {}] for how in LAYOUTS[:2]),
    *(["streamed", f"streamed-{how}", how, STREAMING] for how in LAYOUTS),
    *([job, f"int4-{job}-{how}", how, COMPRESSED] for job in ("streamed", "resumed") for how in LAYOUTS[:2]),
    ["streamed", "timed", "fsdp2", COMPRESSED | {"inner_seconds": 1e6}],
    ["refusals", "refusals"],
    ["interrupted", "interrupted"],
]


class Torchrun:
    def __init__(self, target, island, folder, jobs):
        self._log = folder / f"island-{island}.log"
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", f"--log-dir={folder / 'torchrun'}"]
        rank = ["-m", "tests.integration.adapters.island_rank", target, str(island), str(folder), json.dumps(jobs)]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with self._log.open("a") as log:
            command = [sys.executable, *launcher, *meeting, *rank]
            self.process = subprocess.Popen(command, cwd=REPOSITORY, env=environment, stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(psutil.NoSuchProcess):
            ranks = psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
            for each in ranks:
                each.kill()
        self.process.kill()
        self.process.wait()

    def has_succeeded(self):
        assert self.process.poll() in (None, 0), self._log.read_text()
        return self.process.returncode == 0


def results(folder, name):
    """Every rank's state and the elements that it moved, which must agree in the first."""
    saved = [torch.load(folder / f"{name}-{island}-{rank}") for island in range(2) for rank in range(2)]
    for state, _ in saved:
        assert_close(state, saved[0][0], **EXACTLY)
    return saved[0][0], [moved for _, moved in saved]


@pytest.fixture(scope="module")
def finished(cluster, tmp_path_factory):
    """Starting an island takes far longer than its training, so one pair runs all the jobs."""
    folder = tmp_path_factory.mktemp("islands")
    with ExitStack() as stack:
        islands = [stack.enter_context(Torchrun(cluster.target, each, folder, JOBS)) for each in range(2)]
        wait_until(lambda: all([each.has_succeeded() for each in islands]), 300)  # noqa: C419
    return folder


@pytest.mark.parametrize("name", [name for _, name, *_ in JOBS if name.startswith(("diloco", "resumed"))])
def test_diloco_equals_one_process(finished, name):
    reference = diloco_in_one_process(build(), [batches_of(island)[:STEPS] for island in range(2)], INNER_STEPS)
    assert_close(results(finished, name)[0], reference.state_dict())


@pytest.mark.parametrize("how", LAYOUTS)
def test_streaming_equals_one_process(finished, how):
    batches = [batches_of(island)[:STEPS] for island in range(2)]
    reference, _ = streaming_in_one_process(build(), batches, finishes=True, inner_steps=INNER_STEPS, **STREAMING)
    assert_close(results(finished, f"streamed-{how}")[0], reference.state_dict())


@pytest.mark.parametrize("how", LAYOUTS[:2])
def test_a_distributed_checkpoint_has_every_ranks_residuals_and_what_is_in_flight(finished, how):
    unbroken, _ = results(finished, f"int4-streamed-{how}")
    assert_close(results(finished, f"int4-resumed-{how}")[0], unbroken)
    assert_close(unbroken, results(finished, f"streamed-{how}")[0], rtol=0, atol=0.03)


def test_ranks_agree_on_the_time(finished):
    assert_close(results(finished, "timed")[0], results(finished, "int4-streamed-fsdp2")[0])


@pytest.mark.parametrize("how", LAYOUTS[:3])
def test_every_step_on_the_cluster_equals_one_process(finished, how):
    reference = build()
    train(reference, inner_sgd(reference), torch.cat([batches_of(0), batches_of(1)], dim=1)[:STEPS])
    assert_close(results(finished, f"steps-{how}")[0], reference.state_dict())


def test_an_island_goes_on_after_a_restore_and_after_rounds_end(finished):
    reference = build()
    train(reference, inner_sgd(reference), batches_of(0)[:2])
    assert_close(results(finished, "interrupted")[0], reference.state_dict())


@pytest.mark.parametrize("how", LAYOUTS)
def test_each_rank_moves_only_its_share(finished, how):
    model = build()
    whole = sum(each.numel() for each in model.parameters() if each.requires_grad) + model.key.numel()
    first, second, *_ = results(finished, f"diloco-{how}")[1]
    for ours, theirs in zip(first, second, strict=True):
        assert ours + theirs == whole
        assert 0.4 < ours / whole < 0.6


def test_an_island_that_is_killed_does_not_stop_the_other_and_rejoins(cluster, auto_client, name, tmp_path):
    def start(island, how, rounds, dies=False):
        return Torchrun(cluster.target, island, tmp_path, [["until", name, how, rounds, dies, [0, 3]]])

    def let_go(version):
        def are_both_attached():
            with suppress(md.NotFound):
                state = auto_client.parameters(name).round()
                return (state.version, state.size) == (version, 2)

        wait_until(are_both_attached, STARTING_S)
        (tmp_path / f"{name}-go-{version}").touch()

    with start(0, "ddp", 4) as survivor:
        with start(1, "fsdp2", 1, dies=True) as victim:
            let_go(0)
            assert victim.process.wait(STARTING_S) != 0
        assert "SIGKILL" in (tmp_path / "island-1.log").read_text()
        auto_client.parameters(name).pull(newer_than=2)
        with start(1, "fsdp2", 4) as rejoined:
            let_go(3)
            wait_until(lambda: all([survivor.has_succeeded(), rejoined.has_succeeded()]), STARTING_S)
    reference = build()
    outer, inner = OuterStep(reference), inner_sgd(reference)
    for version, own, others in zip(
        range(4), *(batches_of(each).split(INNER_STEPS) for each in range(2)), strict=False
    ):
        other = copy.deepcopy(reference)
        train(reference, inner, own)
        train(other, inner_sgd(other), others)
        outer([reference, other] if version in (0, 3) else [reference])
    assert_close(results(tmp_path, name)[0], reference.state_dict())
