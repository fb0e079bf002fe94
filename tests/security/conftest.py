import pytest

import momentumd as md
from tests.security.callers import Keys


@pytest.fixture(scope="package")
def keys(tmp_path_factory):
    """Shared: a test that changes them makes a copy."""
    return Keys(tmp_path_factory.mktemp("keys")).make()


@pytest.fixture(scope="package")
def strangers_keys(tmp_path_factory):
    return Keys(tmp_path_factory.mktemp("keys")).make()


@pytest.fixture(scope="package")
def token_cluster(keys):
    """Tokens and no TLS, so that it has both lanes."""
    with md.LocalCluster({"ps": 2}, args=keys.token_flags) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def tls_cluster(keys, tmp_path_factory):
    flags = [*keys.tls_flags, *keys.token_flags, "--metrics-port", "0"]
    with md.LocalCluster({"ps": 2}, state_dir=tmp_path_factory.mktemp("state"), args=flags) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def certificate_cluster(keys):
    with md.LocalCluster({"ps": 2}, args=keys.tls_flags) as cluster:
        yield cluster
