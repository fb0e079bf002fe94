from multiprocessing import forkserver

import pytest


@pytest.fixture(autouse=True, scope="session")
def fork_server_is_stopped():
    yield
    forkserver._forkserver._stop()
