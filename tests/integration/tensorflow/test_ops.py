"""Every op, against the real one. The inputs are in op_cases/, and each op's name is the seed of its random ones."""

import importlib
import runpy

import pytest

from momentumd_server.tensorflow.ops import OPS
from tests.integration.tensorflow.op_cases.twin import CASES, Twin
from tests.support.kernels import kernels

for module in ("arithmetic", "arrays", "checkpoints", "containers", "sampling", "variables"):
    importlib.import_module(f"tests.integration.tensorflow.op_cases.{module}")


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    with kernels(tmp_path_factory.mktemp("checkpoints")) as made:
        yield made


def test_every_op_has_a_case():
    assert set(OPS) - {"ShutdownTPUSystem"} == set(CASES)  # That one needs a daemon.


@pytest.mark.parametrize("op", sorted(CASES))
def test_op_agrees_with_tensorflow(ours, op):
    both = Twin(ours, op)
    try:
        CASES[op](both, op)
    finally:
        both.close()
    assert op in both.agreed, "no input got past the op's checks"


def test_the_table_of_signatures_is_the_installed_tensorflows():
    script = runpy.run_path("scripts/generate_signatures.py")
    assert script["TABLE"].read_text() == script["table"]()
