"""The objects that writers update. `update` and `read` give the violations in whatever they saw."""

import random

import numpy as np

import momentumd as md
from momentumd_common.keys import shards_of
from tests.faults.model import Violation, count_in
from tests.support import PS_0, PS_1
from tests.support.arrays import SUBTRACT

COAST = md.Momentum(lr=1, momentum=1)  # a += g; w -= a


class Group:
    """Sums and a clock on one task, so that each read must agree with itself and with its version."""

    def __init__(self, client, ledger, device, rows):
        self.ledger = ledger
        self._shape = (rows, len(ledger.acknowledged))
        initial = {"sums": np.zeros(self._shape), "clock": np.zeros(4)}
        self._group = client.parameters(ledger.name, initial, rule=SUBTRACT, rules={"clock": COAST}, device=device)

    def update(self, row):
        floor = self.ledger.floor()
        return self._check(self._group.step({"sums": np.tile(-row, (self._shape[0], 1)), "clock": np.ones(4)}), floor)

    def read(self):
        floor = self.ledger.floor()
        return self._check(self._group.pull(), floor)

    def _check(self, values, floor):
        count = count_in(values["sums"][0])
        found = [
            *self.ledger.check_sums(values["sums"], floor),
            *self.ledger.check_clock(values["clock"], floor, count),
        ]
        if values.version != count:
            found.append(Violation("version", f"{self.ledger.name} has {count} updates at version {values.version}"))
        return found


class SplitGroup:
    """One array over both tasks, large enough that each applies its part on a thread."""

    _ELEMENTS = 600_000

    def __init__(self, client, ledger):
        self.ledger = ledger
        width = len(ledger.acknowledged)
        self._rows = self._ELEMENTS // width
        self._group = client.parameters(ledger.name, {"sums": np.zeros((self._rows, width))}, rule=SUBTRACT)
        shards = self._group._handle.manifest.shards
        assert len({shard.task for shard in shards}) == 2
        self._parts = [slice(-(-each.start // width), (each.start + each.size) // width) for each in shards]

    def update(self, row):
        floor = self.ledger.floor()
        return self._check(self._group.step({"sums": np.tile(-row, (self._rows, 1))}), floor)

    def read(self):
        floor = self.ledger.floor()
        return self._check(self._group.pull(), floor)

    def _check(self, values, floor):
        return [each for part in self._parts for each in self.ledger.check_sums(values["sums"][part], floor)]


class Table:
    """Over both tasks. It holds sums, or else is a clock."""

    _ROWS = 20_000
    _IDS = np.arange(0, _ROWS, 625)  # Even and odd in turn, as the shards are.

    def __init__(self, client, ledger, is_clock):
        self.ledger = ledger
        self._is_clock = is_clock
        rule = COAST if is_clock else SUBTRACT
        self._table = client.table(ledger.name, self._ROWS, len(ledger.acknowledged), rule=rule, dtype="float64")
        assert len(self._table.devices) == 2

    def update(self, row):
        self._table.push(self._IDS, np.tile(np.ones_like(row) if self._is_clock else -row, (self._IDS.size, 1)))
        return []

    def read(self):
        floor, check = self.ledger.floor(), self.ledger.check_clock if self._is_clock else self.ledger.check_sums
        rows = self._table.gather(self._IDS)
        return [each for shard in (0, 1) for each in check(rows[shard::2], floor)]


class KeyedTable:
    """Sums by key over both tasks, while other keys come, are evicted and are removed. A follower reads it too."""

    _KEYS = np.arange(32) << 40

    def __init__(self, client, ledger):
        self.ledger = ledger
        self._client, self._copy, self._random = client, None, np.random.default_rng()
        self._table = client.table(
            ledger.name, dim=2 * len(ledger.acknowledged), keys="int64", max_rows=2048, rule=SUBTRACT
        )
        self._shards = shards_of(self._KEYS, len(self._table.devices))
        assert set(self._shards) == {0, 1}

    def update(self, row):
        keys = np.concatenate([self._KEYS, passing := self._random.integers(-(2**62), 0, 100)])
        self._table.push(keys, np.tile(-np.float32(np.divmod(row, 2**32)).ravel(), (keys.size, 1)))
        self._table.remove(passing[:10])
        return []

    def read(self):
        floor = self.ledger.floor()
        found = self._check(self._table, floor)
        if self._random.random() < 0.3:
            self._copy = self._copy or self._client.follow(self.ledger.name)
            self._copy.refresh()
            found += self._check(self._copy, floor)
        return found

    def _check(self, source, floor):
        highs, lows = np.hsplit(source.gather(self._KEYS).astype(float), 2)  # No float32 holds a whole mark.
        rows = 2**32 * highs + lows
        return [each for shard in (0, 1) for each in self.ledger.check_sums(rows[self._shards == shard], floor)]


class RawPair:
    """The accumulator holds the sums, and the variable's last column is a clock."""

    _ROWS = 64

    def __init__(self, client, ledger, device, is_sparse):
        self.ledger = ledger
        self._client = client
        self._is_sparse = is_sparse
        self._ids = np.arange(0, self._ROWS, 4 if is_sparse else 1)
        zeros = np.zeros((self._ROWS, len(ledger.acknowledged) + 1))
        self._var = client.variable(ledger.name, zeros, device=device)
        self._accum = client.variable(f"{ledger.name}/accum", zeros, device=device)

    def update(self, row):
        grad = np.tile([*row, 1], (self._ids.size, 1))
        if self._is_sparse:
            self._client.resource_sparse_apply_momentum(self._var, self._accum, 1, grad, self._ids, 1)
        else:
            self._client.resource_apply_momentum(self._var, self._accum, 1, grad, 1)
        return []

    def read(self):
        floor = self.ledger.floor()
        sums, clock = self._accum.read()[self._ids, :-1], self._var.read()[self._ids, -1]
        return [*self.ledger.check_sums(sums, floor), *self.ledger.check_clock(clock, floor)]


class Spanning:
    """A small group with the same sums on both tasks. A gradient that is not applied is sent again, until it is."""

    TRIES_MAX = 500

    def __init__(self, client, ledger, options, is_hasty=False):
        self.ledger = ledger
        self.expired = 0
        self._is_hasty = is_hasty
        self._random = random.Random(ledger.name)
        try:
            self._group = client.parameters(ledger.name)
        except md.NotFound:
            initial = dict.fromkeys("ab", np.zeros(len(ledger.acknowledged)))
            self._group = client.parameters(ledger.name, initial, rule=SUBTRACT, **options)
        assert self._group.devices["a"] != self._group.devices["b"]

    def update(self, row):
        for tries in range(self.TRIES_MAX):
            floor = self.ledger.floor()
            timeout_s = self._random.choice([3e-4, 1e-3, 0.01]) if self._is_hasty and not tries else None
            try:
                values = self._group.step(dict.fromkeys("ab", -row), timeout_s=timeout_s)
            except (md.DeadlineExceeded, md.Unavailable):
                if timeout_s is None:
                    raise
                self.expired += 1
                values = self._group.pull()  # It finishes the step, if that is on any task.
            if self._group.applied:
                return self._check(values, floor)
        return [Violation("stuck", f"{self.ledger.name} applied none of {self.TRIES_MAX} fresh gradients")]

    def read(self):
        floor = self.ledger.floor()
        return self._check(self._group.pull(), floor)

    def _check(self, values, floor):
        return [each for name in "ab" for each in self.ledger.check_sums(values[name][None], floor)]


class Compressed:
    """Rounds in eight bits that take late gradients, with the same sums on both tasks.

    A mark travels as small whole numbers beside a 127, which the code keeps exactly. Beside those is noise, which it
    does not, so that there are residuals, and the values that trainers hold are not the exact ones.
    """

    _NOISE = 100

    def __init__(self, client, ledger):
        self.ledger = ledger
        self._random = np.random.default_rng()
        self._digits = 3 * len(ledger.acknowledged)
        initial = dict.fromkeys("ab", np.zeros(self._digits + 1 + self._NOISE, "float32"))
        rounds = md.Rounds(1, max_lateness=2, clip_each=1e6)
        self._group = client.parameters(ledger.name, initial, rule=SUBTRACT, rounds=rounds, compression="int8")
        assert self._group.devices["a"] != self._group.devices["b"]

    def update(self, row):
        counts, rest = np.divmod(row, 2**32)
        grad = -np.concatenate([counts, *np.divmod(rest, 64), [127], self._random.normal(size=self._NOISE)])
        for _ in range(Spanning.TRIES_MAX):
            base = self._group.version
            held = self._group.step(dict.fromkeys("ab", grad.astype("float32")))
            found = list(self.ledger.check_held(self._group._handle.manifest.id, held))
            if found or self._group.applied:
                self.ledger.late += (
                    any(each.late for each in self._group.round().trainers) if held.version > base + 1 else 0
                )
                return found
        return [Violation("stuck", f"{self.ledger.name} applied none of {Spanning.TRIES_MAX} fresh gradients")]

    def read(self):
        floor, values = self.ledger.floor(), self._group.pull()
        rows = [[2**32, 64, 1] @ each[: self._digits].reshape(3, -1).astype(float) for each in values.values()]
        return list(self.ledger.check_sums(np.array(rows), floor))


# Each name's class, its arguments, and how often it is chosen.
SUBJECTS = {
    "group-0": (Group, (PS_0, 16), 10),
    "group-1": (Group, (PS_1, 2000), 10),
    "split": (SplitGroup, (), 1),
    "table": (Table, (False,), 10),
    "table-clock": (Table, (True,), 5),
    "keyed": (KeyedTable, (), 10),
    "raw-dense": (RawPair, (PS_0, False), 10),
    "raw-sparse": (RawPair, (PS_1, True), 10),
    "rounds": (Spanning, ({"rounds": md.Rounds(1)},), 4),
    "compressed": (Compressed, (), 12),
    "stale": (Spanning, ({"max_staleness": 1}, True), 6),
    "hasty": (Spanning, ({}, True), 6),
    "changing": (Spanning, ({},), 8),  # The operator configures it.
}
SPANNING = [name for name, (kind, _, _) in SUBJECTS.items() if kind is Spanning]


def open_subjects(client, ledgers):
    return [kind(client, ledgers[name], *arguments) for name, (kind, arguments, _) in SUBJECTS.items()]
