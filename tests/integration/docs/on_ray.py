"""Runs the Python of docs/deployment.md on Ray, in a sandbox with only loopback. Run it as a module."""

import os
import socket
import sys
import tempfile
from pathlib import Path

from benchmarks import sandbox
from tests.docs.pages import python_of
from tests.integration.deploy.on_two_ray_nodes import HEAD, start_nodes

if __name__ == "__main__":
    sandbox.enter("tests.integration.docs.on_ray")
    if not sandbox.is_inside() or [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(sandbox.PEERS_NEED_IT)
    home = tempfile.mkdtemp()
    # As in on_two_ray_nodes: these keep Ray from asking where it runs, and from seeking an outside address.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(32).hex())
    nodes = start_nodes()
    os.environ["RAY_ADDRESS"] = f"{HEAD}:6379"
    exec(python_of("deployment.md"), {"__name__": "__main__"})
    sys.stdout.flush()
    os._exit(0)  # The kernel ends Ray with the sandbox.
