"""Runs the Python of docs/deployment.md on Ray, in a sandbox with only loopback. Run it as a module."""

import os
import sys

from tests.docs.pages import python_of
from tests.integration.deploy.on_two_ray_nodes import HEAD, start_nodes

if __name__ == "__main__":
    nodes = start_nodes("tests.integration.docs.on_ray")
    os.environ["RAY_ADDRESS"] = f"{HEAD}:6379"
    exec(python_of("deployment.md"), {"__name__": "__main__"})
    sys.stdout.flush()
    os._exit(0)  # The kernel ends Ray with the sandbox.
