"""`import momentumd` is cheap, and its names are all there when they are asked for."""

import sys

import pytest

import momentumd as md
from tests.support.daemons import run


def output_of(program):
    done = run(sys.executable, "-c", program)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_import_takes_under_three_tenths_of_a_second():
    # In CPU time, which a busy machine does not stretch.
    program = "from time import process_time as now; start = now(); import momentumd; print(now() - start)"
    assert float(output_of(program)) < 0.3


def test_import_loads_no_library():
    assert not {"numpy", "grpc", "google"} & set(output_of("import sys, momentumd; print(*sys.modules)").split())


def test_whole_client_loads_no_framework_and_nothing_of_the_daemon():
    loaded = set(output_of("import sys; from momentumd import *; connect, aio.connect; print(*sys.modules)").split())
    assert "momentumd.client" in loaded
    assert not {"torch", "jax", "keras", "tensorflow", "ray", "numba", "momentumd_server"} & loaded


def test_names_are_listed_before_they_are_loaded():
    assert {"connect", "aio", "Momentum"} <= set(output_of("import momentumd; print(*dir(momentumd))").split())


def test_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'SGD'"):
        _ = md.SGD


def test_adapter_that_was_not_imported_says_how_to():
    assert "add `import momentumd.torch`" in run(sys.executable, "-c", "import momentumd; momentumd.torch").stderr
