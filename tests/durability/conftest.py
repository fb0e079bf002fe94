import pytest

from tests.durability.support import Task
from tests.support.daemons import Daemons


@pytest.fixture(scope="package")
def shared_task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    with Daemons(folder) as daemons:
        yield Task(daemons, folder / "state")


@pytest.fixture
def task(shared_task):
    """A daemon with a journal. Tests may restart it, and other tests' objects are on it."""
    if shared_task.process.popen.poll() is not None:
        shared_task.start()
    return shared_task


@pytest.fixture
def own_task(daemons, tmp_path):
    """Starts a daemon with these flags on a new directory."""
    return lambda *flags: Task(daemons, tmp_path / "state", *flags)
