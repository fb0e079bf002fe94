"""Starts two Ray nodes in a sandbox with only loopback, runs the example and some faults there, and prints what
happened as JSON. Run it as a module; `test_ray.py` judges the result."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import sandbox

HEAD, WORKER = "127.0.0.2", "127.0.0.3"


def start_nodes(module):
    """First runs `module` again in a sandbox, unless this is one."""
    sandbox.enter(module)
    if not sandbox.is_inside() or [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(sandbox.PEERS_NEED_IT)
    home = tempfile.mkdtemp()  # It goes with the sandbox.
    # Without this file, Ray asks clouds' metadata servers where it runs.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    # The first of Ray's variables stops its search for an outside address.
    os.environ.update(HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(32).hex())
    os.environ.update(RAY_worker_niceness="0")  # At Ray's default of 15, the tests that run alongside starve it.
    from ray.cluster_utils import Cluster  # Ray reads its variables when it is imported.

    sizes = {"num_cpus": 2, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100_000_000}
    nodes = Cluster()
    nodes.add_node(node_ip_address=HEAD, gcs_server_port=6379, include_dashboard=False, **sizes)
    nodes.add_node(node_ip_address=WORKER, **sizes)
    return nodes


def faults(nodes):
    import numpy as np
    import psutil
    import ray

    import momentumd as md
    from momentumd.ray import RayCluster
    from tests.support import wait_until
    from tests.support.daemons import has_ended

    def refusal(attempt):
        try:
            attempt()
        except md.Error as error:
            return f"{type(error).__name__}: {error}"

    seen = {"before_init": refusal(RayCluster)}
    ray.init(address=f"{HEAD}:6379")
    seen["no_room"] = refusal(lambda: RayCluster(resources={"GPU": 1}, timeout_s=0.5))
    seen["bad_flag"] = refusal(lambda: RayCluster(insecure=True, args=["--memory-limit=lots"]))
    with RayCluster({"ps": 2}, port=7000, metrics_port=7100) as cluster, cluster.connect() as client:
        seen["addresses"] = cluster.addresses
        socket.create_connection((WORKER, 7100), 5).close()
        seen["stranger"] = refusal(lambda: type(cluster.access)(cluster.target, cluster.access.ca).connect())
        ones = {"w": np.ones(2, "float32")}
        model = client.parameters("model", ones, rule=md.Momentum(0.1, 0.9), device="/job:ps/task:1")
        model.step(ones)
        daemon = psutil.Process(cluster.status("ps", 1).pid)
        os.kill(daemon.ppid(), signal.SIGKILL)
        wait_until(lambda: has_ended(daemon))
        seen["after_actor_died"] = model.step(ones)["w"].tolist()
        wait_until(lambda: cluster.status("ps", 1).state == "serving")
        survivor = psutil.Process(cluster.status("ps", 0).pid)
        nodes.remove_node(*nodes.worker_nodes)
        wait_until(lambda: cluster.status("ps", 1).log.endswith("left the Ray cluster"), timeout_s=60)
        seen["node_gone"] = [cluster.status("ps", index).state for index in (0, 1)]
    seen["ended"] = has_ended(survivor)
    seen["state_left"] = [each.name for each in Path(tempfile.gettempdir()).glob("momentumd-*") if each.is_dir()]
    wait_until(lambda: ray.available_resources().get("CPU") == 2)
    return seen


def main():
    nodes = start_nodes("tests.integration.deploy.on_two_ray_nodes")
    command = [sys.executable, "-m", "examples.on_ray", f"--address={HEAD}:6379", "--crash"]
    example = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=240)
    print(
        "\n" + json.dumps({"example": example.stdout, "example_status": example.returncode} | faults(nodes)), flush=True
    )
    os._exit(0)  # The kernel ends Ray with the sandbox.


if __name__ == "__main__":
    main()
