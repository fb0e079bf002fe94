"""A file system that really runs out of room: a small tmpfs, in a mount namespace of the test's own."""

import sys
from pathlib import Path

import pytest

import momentumd as md
from tests.durability.support import Task
from tests.support import MIB, refused
from tests.support.arrays import SUBTRACT, assert_same, ones
from tests.support.daemons import Daemons, run


def test_no_acknowledged_update_is_lost_to_a_full_file_system(tmp_path):
    environment = {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = run("unshare", "--map-root-user", "--mount", sys.executable, __file__, tmp_path, env=environment)
    assert done.returncode == 0, done.stderr


def fill(path):
    with path.open("ab", buffering=0) as file, pytest.raises(OSError, match="No space left"):
        for _ in range(64):
            file.write(bytes(MIB))


def in_namespace(folder):
    (disk := folder / "disk").mkdir()
    assert run("mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk).returncode == 0
    grads, filler = {"w": ones(50_000)}, disk / "filler"
    with Daemons(folder) as daemons:
        task = Task(daemons, disk / "state")
        with md.connect(task.address) as client:
            group = client.parameters("g", grads, rule=SUBTRACT)
            group.push(grads)
            for then in (lambda: None, task.restart):
                before = group.pull()["w"]
                fill(filler)
                with refused(md.ResourceExhausted, "DISK_FULL"):
                    group.push(grads)
                with refused(md.ResourceExhausted, "DISK_FULL"):
                    client.save()
                then()
                assert_same(group.pull()["w"], before)
                filler.unlink()
                assert_same(group.step(grads)["w"], before - 1)
            task.restart()
            assert_same(group.pull()["w"], -2 * grads["w"])


if __name__ == "__main__":
    in_namespace(Path(sys.argv[1]))
