import json

import pytest

from tests.integration.tensorflow import running
from tests.integration.tensorflow.comparing import differences


@pytest.mark.parametrize("name", running.NAMES)
def test_a_stock_program_gets_what_tensorflows_own_server_gives(name, tmp_path):
    expected = json.loads(running.expected_file(name).read_text())
    for key, value in running.results(name, tmp_path):
        assert list(differences(expected.pop(key), json.loads(value), key))[:5] == []
    assert not expected
