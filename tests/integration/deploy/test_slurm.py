"""deploy/slurm/train.sbatch under Slurm itself, on machines that have their own configuration, key and ports."""

import json
import os
import re
import sys
import time
from contextlib import contextmanager

import pytest

from momentumd_server.config.slurm_lists import expand_nodes
from tests.support import wait_until
from tests.support.machines import REPOSITORY, Network

SCRIPT = REPOSITORY / "deploy/slurm/train.sbatch"
USER = 1000
WORK = "/shared/Zoë's runs"
# Holds a trainer until `Slurm.release`, so that the job outlasts the test's probes and the start of its slowest task.
HELD = ("sh", "-c", 'touch "held-$SLURM_PROCID"; until [ -e released ]; do sleep 0.1; done; exec "$@"', "sh")


def configuration(nodes):
    return f"""
ClusterName=test
SlurmctldHost={nodes[0]}
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
NodeName={",".join(nodes)} CPUs=12
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, network, names):
        shared = network.folder / "shared"
        self.work = shared / WORK.removeprefix("/shared/")
        self.work.mkdir(parents=True)
        os.chown(self.work, USER, USER)
        files = {
            "etc/slurm/slurm.conf": configuration(names),
            "etc/slurm/cgroup.conf": "CgroupPlugin=cgroup/v1\n",
            "etc/munge.key": os.urandom(32).hex(),
        }
        nodes = [network.machine(name, files=files, volumes={"/shared": shared}) for name in names]
        self.head, self._services = nodes[0], []
        for node in nodes:
            network.publish(node.name, node.ip)
            (node.root / "etc/munge.key").chmod(0o600)
            paths = [f"--{each}-file=/run/munge.{each}" for each in ("pid", "seed")]
            node.spawn("munged", "--foreground", "--key-file=/etc/munge.key", "--socket=/run/munge.socket", *paths)
            wait_until((node.root / "run/munge.socket").exists)
        self._services += [self.head.spawn("slurmctld", "-D"), *(node.spawn("slurmd", "-D") for node in nodes)]
        try:
            wait_until(
                lambda: self.run("sinfo", "--noheader", "--Node", "--format=%t").split() == ["idle"] * len(nodes)
            )
        except AssertionError:
            pytest.fail("\n".join(each.log() for each in self._services))

    def run(self, *words, **env):
        return self.head.succeed(*words, user=USER, cwd=WORK, env=env)

    def submit(self, options, *command, **env):
        env = {"IDLE_SECONDS": "1", "PYTHONPATH": REPOSITORY} | env
        return self.run("sbatch", "--parsable", *options.split(), SCRIPT, *command, **env).strip()

    def await_held(self, job, trainers):
        with self._showing_output(job):
            wait_until(lambda: len(list(self.work.glob("held-*"))) == trainers, timeout_s=90)

    def release(self):
        (self.work / "released").touch()

    @contextmanager
    def _showing_output(self, job):
        try:
            yield
        except AssertionError as error:
            error.add_note(self.output(job))
            raise

    def output(self, job):
        path = self.work / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def daemons(self, job):
        """The addresses of those that have said that they are ready, by task."""
        ready = re.findall(r"^\d: (/job:ps/task:\d) serving on (\S+)", self.output(job), re.MULTILINE)
        return [address for _, address in sorted(ready)]

    def ending(self, job):
        """The job's state, once it has left the queue with no process behind it."""

        def ended():
            time.sleep(0.2)  # Each look starts a process.
            return re.search(r"JobState=(COMPLETED|FAILED|CANCELLED)", self.run("scontrol", "show", "job", job))

        with self._showing_output(job):
            state = wait_until(ended, timeout_s=90)[1]
        assert self.head.run("pgrep", "--uid", USER).stdout == ""
        return state


@pytest.fixture(scope="module")
def one_node(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("slurm")) as network:
        yield Slurm(network, ["node1"])


def test_script_trains_securely_ends_its_daemons_and_leaves_state_for_the_next_job(one_node):
    job = one_node.submit("--ntasks=4", *HELD, sys.executable, "-m", "examples.trainer", "--steps=150", RUN_DIR="run")
    one_node.await_held(job, trainers=2)
    wait_until(lambda: len(one_node.daemons(job)) == 2)
    target = re.search(r"MOMENTUMD_TARGET=(\S+)", one_node.output(job))[1]
    stranger = one_node.head.run("momentumd", "devices", "--target", target, f"--tls-ca={WORK}/run/keys/ca.pem")
    assert "token" in stranger.stderr
    first_port = int(re.search(r"http://node1:(\d+)/targets", one_node.output(job))[1])
    assert one_node.head.http_status("node1", first_port, "/targets") == 200
    assert [one_node.head.http_status("node1", first_port + place, "/metrics") for place in (0, 1)] == [200, 200]

    one_node.release()
    assert one_node.ending(job) == "COMPLETED", one_node.output(job)
    assert max(map(int, re.findall(r"accuracy \S+ after (\d+) updates", one_node.output(job)))) == 300
    assert sorted(each.name for each in (one_node.work / "run/state").iterdir()) == ["ps-0", "ps-1"]

    # The next job has other ports. Its trainer fails, which must end the daemons at once.
    resume = "import momentumd as md; print('version', md.connect().parameters('digits').pull().version); exit(3)"
    job = one_node.submit("--ntasks=3", sys.executable, "-c", resume, RUN_DIR="run", IDLE_SECONDS="600")
    assert one_node.ending(job) == "FAILED"
    assert "version 300" in one_node.output(job)
    assert "task 2: Exited with exit code 3" in one_node.output(job)


@pytest.mark.parametrize("nodes", ["n[009-011,015],gpu[1-2]x", "r[1-2]n[08-10]", "a,b[9-11],c-[0]", "n[098-101]"])
def test_node_lists_expand_as_slurm_expands_them(one_node, nodes):
    # This release of Slurm takes nothing after the last bracket.
    nodes = nodes.removesuffix("x")
    assert expand_nodes(nodes) == one_node.run("scontrol", "show", "hostnames", nodes).split()


def test_tasks_on_two_nodes_agree_on_the_cluster_and_need_not_connect(network):
    slurm = Slurm(network, ["node09", "node10"])
    job = slurm.submit("--nodes=2 --ntasks=5 --ntasks-per-node=3", *HELD, "sh", "-c", 'echo "$(hostname) $TF_CONFIG"')
    slurm.await_held(job, trainers=3)
    slurm.release()
    assert slurm.ending(job) == "COMPLETED", slurm.output(job)
    output = slurm.output(job)
    trainers = [(host, json.loads(config)) for host, config in re.findall(r"^\d: (\w+) (\{.*)", output, re.MULTILINE)]
    assert sorted(config["task"]["index"] for _, config in trainers) == [0, 1, 2]
    daemons = slurm.daemons(job)
    assert [each.partition(":")[0] for each in daemons] == ["node09", "node10"]
    for host, config in trainers:
        assert config["cluster"]["ps"] == daemons
        assert config["cluster"]["worker"][config["task"]["index"]].startswith(f"{host}:")

    # With no batch script, and srun's own distribution.
    check = ["momentumd", "check", "--json", "--insecure", "--slurm=ps=3"]
    reports = map(json.loads, slurm.run("srun", "--nodes=2", "--ntasks=3", *check).splitlines())
    assert sorted((each["task"], each["address"]) for each in reports) == [
        (0, "node09:2222"),
        (1, "node09:2223"),
        (2, "node10:2222"),
    ]
