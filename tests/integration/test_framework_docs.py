"""The code on each framework's page runs, and the client alone loads no framework."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.daemons import run

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["pytorch.md", "jax.md", "keras.md"])
def test_the_pages_code_runs_from_top_to_bottom(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {"__name__": "__main__"})


def test_importing_the_client_loads_no_framework():
    done = run(sys.executable, "-c", "import sys, momentumd; print(*sys.modules)")
    assert "momentumd" in done.stdout.split()
    assert not {"torch", "jax", "keras", "tensorflow"} & set(done.stdout.split())
