"""The commands of docs/grpcurl.md work as they are written."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support import device_name, wait_until
from tests.support.daemons import MOMENTUMD, run

PAGE = (Path(__file__).parents[2] / "docs" / "grpcurl.md").read_text()


def test_grpcurl_trains_a_variable_with_reflection_alone(daemons):
    assert shutil.which("grpcurl"), "put grpcurl on PATH"
    up = daemons.spawn(*MOMENTUMD, *shlex.split(re.search(r"^momentumd (up .*)", PAGE, re.MULTILINE)[1]))
    target = wait_until(lambda: re.search(r"127\.0\.0\.1:\d+", up.read_line()))[0]

    def reply_to(command):
        done = run("sh", "-c", command, env={"TARGET": target})
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    commands = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    listed, var, accum, applied, read, shutdown = map(reply_to, commands)

    assert [device["short_name"] for device in listed["devices"]] == ["tpu:0", "tpu:1", "tpu:2", "tpu:3"]
    assert var["device"] == accum["device"] == device_name(1, "TPU:0")
    assert applied == {}
    assert read["value"]["float_val"] == pytest.approx([0.9, 1.9])
    assert shutdown == {"success": True}
    assert reply_to(commands[4]) == read
