"""What a read may show, given which updates had been sent and acknowledged. No I/O.

Every writer has a column of its own, and sends one update at a time. An update adds its *mark*, 2**32 plus a random
number, to that column in every row. So a sum tells how many updates it holds, and whether they are the right ones.

A *clock* checks slots: with a gradient of 1 and a momentum of 1, n updates leave a slot of n and a value of
n(n+1)/2 below zero. If the slot ever falls out of step, the value leaves that sequence.
"""

import math
import random
from dataclasses import dataclass

import numpy as np

_COUNT_SHIFT = 32


@dataclass(frozen=True)
class Violation:
    kind: str  # lost, doubled, mixed, torn, slot, version, stuck, diverged, restore or error.
    detail: str

    def __str__(self):
        return f"{self.kind}: {self.detail}"


class Ledger:
    """The history of one object. Only a writer's own thread changes that writer's entries."""

    def __init__(self, name, writers, seed):
        self.name = name
        self.acknowledged = [0] * writers
        self.late = 0  # How often a writer has found that late gradients were counted.
        self._held = {}  # By an object's id and version: a hash of what a trainer was given.
        self._sums = [[0] for _ in range(writers)]  # After each update that has been sent.
        self._random = [random.Random(f"{seed}/{name}/{writer}") for writer in range(writers)]

    def send(self, writer):
        """The row that this writer's next update adds."""
        mark = (1 << _COUNT_SHIFT) + self._random[writer].getrandbits(12)
        self._sums[writer].append(self._sums[writer][-1] + mark)
        row = np.zeros(len(self._sums))
        row[writer] = mark
        return row

    def acknowledge(self, writer):
        self.acknowledged[writer] += 1

    def floor(self):
        """What a read that starts now must show."""
        return list(self.acknowledged)

    def check_sums(self, rows, floor):
        """`rows` come from one task, in a read that has just ended."""
        if (rows != rows[0]).any():
            yield Violation("torn", f"{self.name} has rows that differ: {np.unique(rows, axis=0)[:2].tolist()}")
        for writer, (found, least, sums) in enumerate(zip(rows[0], floor, self._sums, strict=True)):
            count, whose = int(found) >> _COUNT_SHIFT, f"writer {writer} on {self.name}"
            if wrong := _outside(count, least, len(sums) - 1, whose):
                yield wrong
            elif found != sums[count]:
                yield Violation("mixed", f"{whose} has {count} updates, but not its first {count}")

    def check_held(self, object_id, values):
        digest = hash(b"".join(each.tobytes() for each in values.values()))
        if self._held.setdefault((object_id, values.version), digest) != digest:
            yield Violation(
                "diverged", f"two trainers of {self.name} hold different values of version {values.version}"
            )

    def check_clock(self, values, floor, count=None):
        """`count` is the number of updates, if the same read showed it."""
        if (values != values.flat[0]).any():
            yield Violation("torn", f"the clock of {self.name} has elements that differ")
        depth = -int(values.flat[0])
        ticks = math.isqrt(max(2 * depth, 0))
        if ticks * (ticks + 1) != 2 * depth or count not in (None, ticks):
            yield Violation("slot", f"the clock of {self.name} is at {-depth}, out of step with its updates")
        elif wrong := _outside(ticks, sum(floor), sum(len(sums) - 1 for sums in self._sums), self.name):
            yield wrong


def count_in(row):
    return sum(int(each) >> _COUNT_SHIFT for each in row)


def _outside(count, acknowledged, sent, whose):
    if count < acknowledged:
        return Violation("lost", f"{whose} has {count} updates, though {acknowledged} were acknowledged")
    if count > sent:
        return Violation("doubled", f"{whose} has {count} updates, though {sent} were sent")
    return None
