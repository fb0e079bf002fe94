"""The faults. Each heals before it returns, and gives the names of those that it has proof of."""

import time

from tests.support.daemons import paused

_PATIENCE_S = 5


def _soon(condition):
    """Unlike `wait_until`, it may give up: the fault is then not counted."""
    until_s = time.monotonic() + _PATIENCE_S
    while not (result := condition()) and time.monotonic() < until_s:
        time.sleep(0.001)
    return result


def _restart(*tasks):
    for task in tasks:
        task.start()
    for task in tasks:
        task.process.ready()


def kill(task, _, random):
    time.sleep(random.uniform(0, 0.1))
    task.kill()
    _restart(task)
    return ["kill"]


def kill_both(task, other, _):
    task.kill()
    other.kill()
    _restart(task, other)
    return ["kill", "kill", "kill of both tasks"]


def kill_in_snapshot(task, _, random):
    before = task.last_segment()
    _soon(lambda: task.last_segment() > before)
    time.sleep(random.uniform(0, 0.01))
    task.kill()
    unpublished = task.last_segment() > max(before, task.published_segment())
    _restart(task)
    return ["kill", *["kill during a snapshot"] * unpublished]


def kill_in_recovery(task, _, random):
    task.kill()
    task.start()
    replaying = _soon(lambda: task.has_spoken() or task.is_replaying()) and not task.has_spoken()
    time.sleep(random.uniform(0, 0.003))
    task.kill()
    unfinished = replaying and "recovered" not in task.process.log()
    _restart(task)
    return ["kill", "kill", *["kill during recovery"] * unfinished]


def kill_before_replies(task, _, random):
    """The retries must be recognised from what is on the disk."""
    swallowed = _swallow_replies(task, random)
    task.kill()
    for gate in task.gates:
        gate.cut()
    _restart(task)
    return ["kill", *["kill with replies on the way"] * swallowed]


def pause(task, _, random):
    with paused(task.process.pid):  # It sees the process stop.
        time.sleep(random.uniform(0.05, 0.4))
    return ["pause"]


def cut(task, _, random):
    if random.random() < 0.5:
        _swallow_replies(task, random)
    connections = sum(gate.connections for gate in task.gates)
    for gate in task.gates:
        gate.cut()
    return ["cut"] * bool(connections)


def partition(task, _, random):
    """What was held up arrives late, or never. Clients that already share memory with the task go on."""
    before = sum(gate.bytes_held for gate in task.gates)
    for gate in task.gates:
        gate.passing.clear()
    held = _soon(lambda: sum(gate.bytes_held for gate in task.gates) > before)
    time.sleep(random.uniform(0.05, 0.4))
    resets = random.random() < 0.5
    for gate in task.gates:
        if resets:
            gate.cut()
        gate.passing.set()
    return ["partition"] * held


def _swallow_replies(task, random):
    before = sum(gate.reply_bytes_dropped for gate in task.gates)
    for gate in task.gates:
        gate.dropping_replies = True
    swallowed = _soon(lambda: sum(gate.reply_bytes_dropped for gate in task.gates) > before)
    time.sleep(random.uniform(0.01, 0.05))
    return swallowed


FAULTS = {
    "kill": kill,
    "kill of both tasks": kill_both,
    "kill during a snapshot": kill_in_snapshot,
    "kill during recovery": kill_in_recovery,
    "kill with replies on the way": kill_before_replies,
    "pause": pause,
    "cut": cut,
    "partition": partition,
}
