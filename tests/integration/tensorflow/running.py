"""Runs the scenarios: ordinary TensorFlow programs that yield named results.

expected/ has what TensorFlow's own server gives. After adding or changing a scenario, record that anew with
`python -m tests.integration.tensorflow.running NAME`.
"""

import ast
import json
import runpy
import sys
import tempfile
from pathlib import Path

from tests.integration.tensorflow.clusters import Cluster
from tests.integration.tensorflow.comparing import as_json

HERE = Path(__file__).parent
NAMES = sorted(path.stem for path in (HERE / "scenarios").glob("*.py"))


def _lines(jobs, path, folder):
    for name, value in runpy.run_path(str(path))["run"](jobs, folder):
        yield name, json.dumps(value, default=as_json)


def results(name, folder, stock_ps=False):
    """Yields each result's name, and its value in JSON."""
    path = HERE / "scenarios" / f"{name}.py"
    assignments = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.Assign)]
    settings = {ast.unparse(node.targets[0]): node.value for node in assignments}
    counts, flags = ast.literal_eval(settings["JOBS"]), ["--checkpoint-root={folder}"]
    with Cluster(counts, folder, standalone="STANDALONE" in settings, stock_ps=stock_ps, flags=flags) as cluster:
        yield from cluster.client(_lines, path, folder)


def expected_file(name):
    return HERE / "expected" / f"{name}.json"


if __name__ == "__main__":
    for scenario in sys.argv[1:] or NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            lines = [f"{json.dumps(key)}: {value}" for key, value in results(scenario, Path(scratch), stock_ps=True)]
        expected_file(scenario).write_text("{\n" + ",\n".join(lines) + "\n}\n")
