"""`momentumd.ray` and its example, on two real Ray nodes."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.machines import REPOSITORY


@pytest.fixture(scope="module")
def seen():
    command = [sys.executable, "-m", "tests.integration.deploy.on_two_ray_nodes"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=330)
    assert done.returncode == 0, done.stderr
    print(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def test_example_trains_on_both_nodes_through_a_killed_daemon(seen):
    output = seen["example"]
    assert seen["example_status"] == 0, output
    assert re.search(r"daemons at 127\.0\.0\.2:\d+ 127\.0\.0\.3:\d+", output)
    assert 0 < int(re.search(r"killed /job:ps/task:1 after (\d+)", output)[1]) < 800
    assert re.search(r"accuracy \S+ after 800 updates\nrestarts: 0 1", output)


def test_daemon_comes_back_with_its_momentum_when_its_actor_is_killed(seen):
    assert seen["after_actor_died"] == pytest.approx([0.71, 0.71])


def test_daemons_take_the_given_port_and_want_the_token(seen):
    assert seen["addresses"] == {"ps": ["127.0.0.2:7000", "127.0.0.3:7000"]}
    assert seen["stranger"].startswith("Unauthenticated")


def test_closing_ends_the_daemons_and_removes_temporary_state(seen):
    assert (seen["ended"], seen["state_left"]) == (True, [])


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("before_init", r"ray\.init"),
        ("no_room", "ResourceExhausted.*GPU"),
        ("bad_flag", "task:0.*'lots' is not a size"),
    ],
)
def test_cluster_that_cannot_start_says_why(seen, case, cause):
    assert re.search(cause, seen[case], re.DOTALL)


def test_daemon_whose_node_has_gone_is_reported_lost(seen):
    assert seen["node_gone"] == ["serving", "lost"]
