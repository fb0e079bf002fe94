"""Trainers and an operator. Each records what it was told, for the model to judge."""

import asyncio
import logging
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load_file

import momentumd as md
from momentumd._backups.export import export
from momentumd._backups.files import folder_parts
from momentumd._backups.restore import restore
from momentumd._backups.save import save
from momentumd._backups.saved_objects import objects_of
from momentumd._objects.group_setup import open_group
from momentumd._objects.handle import delete_object
from momentumd._objects.revisions import configure
from momentumd._objects.rounds import Terms
from momentumd._objects.table_calls import gather_rows, write_rows
from momentumd._objects.table_setup import open_table
from momentumd._objects.variable import open_variable
from momentumd._serving.follower import LocalCopy
from momentumd_common.deadline import Deadline
from momentumd_common.errors import NO_VERDICT
from momentumd_common.keys import shards_of
from momentumd_protos.v1.request_pb2 import Op
from tests.simulation.hosts import TASKS, SimulatedClient
from tests.simulation.model import RATES, STEPS_MAX, WEIGHTS, Told, Violation
from tests.simulation.threads import on_thread
from tests.simulation.world import Process
from tests.support.keyed import records_of

GROUPS = {"spread": ("abc", ""), "first": ("a", TASKS[0]), "last": ("a", TASKS[2])}  # Tensors and device.
TABLES = ("users", "items")
ROWS = 3
_CANDIDATES = np.arange(20) << 40
KEYS = _CANDIDATES[np.unique(shards_of(_CANDIDATES, ROWS), return_index=True)[1]]  # One on each shard.
MODES = (
    {"rounds": False, "max_staleness": False},
    {"rounds": False, "max_staleness": 1},
    {"rounds": md.Rounds(1), "max_staleness": False},
    {"rounds": md.Rounds(2), "max_staleness": False},
    {"rounds": md.Rounds(3, quorum=1, grace_s=0.05), "max_staleness": False},
    {"rounds": md.Rounds(), "max_staleness": False},
    {"rounds": md.Rounds(1, max_lateness=3), "max_staleness": False},
    {"rounds": md.Rounds(2, quorum=1, grace_s=0.05, max_lateness=1, clip_each=1e6), "max_staleness": False},
)
_TIMEOUTS_S = (0.004, 0.3, 1.0, 2.0, 2.0, 8.0)


def rule(rate=RATES[0]):
    """The second rate comes with a norm that clips nothing, but that trainers must have heard of."""
    return md.Momentum(lr=rate, momentum=0, clip_norm=None if rate == RATES[0] else 1e6)


def table_ids(table):
    """Of its cells."""
    return KEYS if table.keys else np.arange(ROWS)


def new_table(cluster, name, deadline, rule):
    """The second has keys."""
    if name == TABLES[1]:
        return open_table(cluster, name, None, STEPS_MAX, deadline, keys="int64", rule=rule)
    return open_table(cluster, name, ROWS, STEPS_MAX, deadline, dtype="float64", rule=rule)


def open_one(cluster, name, dtype, deadline):
    """As a training script does: with initial values, which must never replace trained ones."""
    if name in TABLES:
        return new_table(cluster, name, deadline, None)
    tensors, device = GROUPS[name]
    return open_group(cluster, name, {each: np.zeros(STEPS_MAX, dtype) for each in tensors}, deadline, device=device)


def read(handle, deadline):
    if handle.manifest.name in TABLES:
        return gather_rows(handle.cluster, [(handle, table_ids(handle))], deadline)[0]
    return np.stack(list(handle.pull(None, None, deadline).values()))


class Actor:
    def __init__(self, run, name):
        self.process = Process(run.world, name)
        self.cluster = SimulatedClient(self.process, run.network, run.world.random.choice(TASKS))
        self.handles = {}
        self.call = None  # The one under way, for Ctrl-C.
        self._run = run
        self._world = run.world
        self._random = run.world.random

    def attach(self, handles):
        self.handles = {name: type(each)(self.cluster, each.manifest) for name, each in handles.items()}

    async def _think(self, longest_s):
        await asyncio.sleep(self._random.choice([0, 0.01, 1]) * self._random.uniform(0, longest_s))

    async def _attempt(self, function, *arguments):
        """Its result, or its error."""
        self.call = asyncio.create_task(on_thread(function, *arguments))
        await asyncio.wait([self.call])
        try:
            return self.call.result()
        except (md.Error, asyncio.CancelledError) as error:
            self._world.fired["deadline"] += isinstance(error, NO_VERDICT)
            self._world.note(self.process.name, "failed", repr(error))
            return error


class Trainer(Actor):
    def __init__(self, run, index):
        super().__init__(run, f"trainer-{index}")
        self.index = index
        self._steps = []

    async def work(self):
        for _ in range(5):
            await self._think(0.8)
            name = self._random.choice(["spread", "spread", *self._run.names])
            deadline = Deadline(self._random.choice(_TIMEOUTS_S))
            if self._random.random() < 0.2:
                await self._read(name, deadline)
            else:
                await self.update(name, deadline)

    async def close(self):
        await on_thread(self.cluster.finish_for_good, Deadline(60))
        for step in self._steps:
            step.may_be_torn = False
        for handle in self.handles.values():
            if handle.manifest.name in GROUPS:
                handle.participant.detach()

    def residuals(self):
        """By the id of an object: the numbers of the steps that this trainer has a residual of."""
        groups = [each for each in self.handles.values() if each.manifest.name in GROUPS]
        return {
            each.manifest.id: np.flatnonzero(each.compressor.residual(self.cluster.trainer_id, "a")) for each in groups
        }

    async def update(self, name, deadline, may_skip_waiting=True):
        if name in TABLES:
            tables = [self.handles[each] for each in (TABLES if self._random.random() < 0.4 else [name])]
            cells = {
                each.manifest.id: sorted(self._random.sample(range(ROWS), self._random.randint(1, ROWS)))
                for each in tables
            }
        else:
            cells = {self.handles[name].manifest.id: list(range(len(GROUPS[name][0])))}
        self._steps.append(step := self._run.model.new_step(self.index, cells, self._world.now_s))
        grad = -np.eye(STEPS_MAX)[step.number]
        if name in TABLES:
            given = [
                (each, table_ids(each)[ids], np.tile(grad, (len(ids), 1)).astype(each.dtype))
                for each, ids in zip(tables, cells.values(), strict=True)
            ]
            outcome = await self._attempt(write_rows, self.cluster, Op.UPDATE, given, None, deadline)
            for _, _, rows in given:
                rows[...] = np.nan  # The caller is free to use its arrays again.
            told = Told.APPLIED
        else:
            outcome, told = await self._step(self.handles[name], grad, deadline, may_skip_waiting)
        step.told, step.ended_s = _verdict(outcome) if isinstance(outcome, BaseException) else told, self._world.now_s
        self._world.note(self.process.name, name, step.number, step.told.name)
        if getattr(outcome, "reason", "") == "RESTORED":
            await self._read(name, Deadline(2))
        return step

    async def _step(self, group, grad, deadline, may_skip_waiting):
        grad = grad.astype(self._run.dtype)
        grads = dict.fromkeys(GROUPS[group.manifest.name][0], grad)
        if may_skip_waiting and self._random.random() < 0.2:
            outcome = await self._attempt(group.push, grads, None, Terms(WEIGHTS[self.index], wait=False), deadline)
            is_counted = group.manifest.spec.rounds is not None
        else:
            outcome = await self._attempt(group.step, grads, None, Terms(WEIGHTS[self.index]), None, deadline)
            is_counted = False
            if not isinstance(outcome, BaseException) and group.compresses:
                self._run.model.check_held(group, outcome)
                self._world.fired["compressed answer"] += 1
        grad[...] = np.nan
        return outcome, Told.REFUSED if not group.applied else Told.COUNTED if is_counted else Told.APPLIED

    async def _read(self, name, deadline):
        began_s, handle = self._world.now_s, self.handles[name]
        values = await self._attempt(read, handle, deadline)
        if not isinstance(values, BaseException):
            self._run.learn_of_restores()
            self._run.model.check_read({handle.manifest.id: values}, began_s)


def _verdict(error):
    if getattr(error, "unfinished", False):
        return Told.UNFINISHED
    words = str(error)
    is_unsure = isinstance(error, (*NO_VERDICT, asyncio.CancelledError)) or error.reason == "RETRY_RECORD_EXPIRED"
    if "not sent" in words and "earlier step" in words:
        return Told.REFUSED
    if is_unsure or "was applied" in words.replace("nothing was applied", "") or "may or may not" in words:
        return Told.NOTHING
    return Told.REFUSED


@dataclass
class Copy:
    """A backup or an export."""

    name: str
    began_s: float
    outcome: object = "killed"
    is_excused: bool = False
    values: dict | None = None  # By the id of an object.
    by_name: dict | None = None


@dataclass
class Restore:
    backup: Copy
    in_place: bool
    first_request: int
    ids: dict | None = None  # By the id of an object: its name.
    outcome: object = "killed"


class Operator(Actor):
    def __init__(self, run):
        super().__init__(run, "operator")
        self.saves, self.exports, self.restores = [], [], []
        self.followers = {}
        self.variables = {}  # By name: whether it must exist, or None if that is not known.

    async def work(self):
        jobs = [self.save, self.save, self.restore, self.export, self.configure, self.configure, self.create_or_delete]
        for _ in range(3):
            await self._think(1.2)
            await self._random.choice(jobs)(Deadline(self._random.choice(_TIMEOUTS_S)))
            if TABLES[1] in self.handles:
                await self.churn(Deadline(self._random.choice(_TIMEOUTS_S)))
            await self.refresh(Deadline(self._random.choice(_TIMEOUTS_S)))

    async def churn(self, deadline):
        """Other keys come and go, which moves the cells' rows."""
        table, keys = self.handles[TABLES[1]], self._random.sample(range(1, 7), 4)
        kind, rows = self._random.choice([(Op.REMOVE, None), (Op.ASSIGN, np.ones((4, STEPS_MAX), "f"))])
        await self._attempt(write_rows, self.cluster, kind, [(table, keys, rows)], None, deadline)

    async def refresh(self, deadline):
        name = self._run.names[-1]
        follower = self.followers.setdefault(name, LocalCopy(self.cluster, name))
        copy = Copy(f"a copy of {name}", self._world.now_s)
        copy.outcome = await self._attempt(follower.refresh, deadline)
        if not isinstance(copy.outcome, BaseException):
            copy.is_excused, copy.values = (
                follower._unfinished_steps > 0,
                {follower.manifest.id: _cells_in(follower.values())},
            )
            self.exports.append(copy)
            self._world.fired["refresh of changes"] += not copy.outcome

    async def configure(self, deadline):
        changes = self._random.choice([{"rule": rule(self._random.choice(RATES))}, *self._run.modes])
        group = self.handles["spread"]
        await self._attempt(_again_if_restored, group, lambda by: configure(group, by, **changes), deadline)

    async def save(self, deadline):
        self.saves.append(backup := Copy(f"b{len(self.saves)}", self._world.now_s))
        folder = self._run.folder / backup.name
        with _warnings_of_unfinished_steps(backup):
            backup.outcome = await self._attempt(save, self.cluster, backup.name, folder, None, deadline)
        if backup.outcome is None:
            objects = objects_of(folder_parts(folder, 60))
            objects = [each for each in objects if each.manifest.name in self._run.names]
            backup.values = {each.manifest.id: _values_in(each) for each in objects}
            backup.by_name = {each.manifest.name: backup.values[each.manifest.id] for each in objects}
            if missing := set(self._run.names) - backup.by_name.keys():
                raise Violation("lost", f"the backup {backup.name} lacks {missing}")

    async def restore(self, deadline):
        if not (whole := [each for each in self.saves if each.values]):
            return
        backup, is_copy = self._random.choice(whole), self._random.random() < 0.5
        self.restores.append(record := Restore(backup, self._random.random() < 0.5, len(self.cluster.transport.opened)))
        name, source = (None, self._run.folder / backup.name) if is_copy else (backup.name, None)
        self.variables = dict.fromkeys(self.variables)
        record.outcome = await self._attempt(restore, self.cluster, name, source, "", record.in_place, None, deadline)
        self._run.learn_of_restores()
        self._world.fired["restore"] += isinstance(record.outcome, list)

    async def export(self, deadline):
        name, path = self._random.choice(self._run.names), self._run.folder / "export"
        copy, restores = Copy(f"an export of {name}", self._world.now_s), self._run.live_id(name)
        with _warnings_of_unfinished_steps(copy):
            copy.outcome = await self._attempt(export, self.cluster, name, path, None, deadline)
        if isinstance(copy.outcome, str) and restores and restores == self._run.live_id(name):
            copy.values = {restores: _cells_in(load_file(path))}
            self.exports.append(copy)

    async def create_or_delete(self, deadline):
        name = self._random.choice(["x", "y"])
        existed, self.variables[name] = self.variables.get(name, False), None
        if existed:
            outcome = await self._attempt(delete_object, self.cluster, name, deadline)
        else:
            outcome = await self._attempt(open_variable, self.cluster, name, [5.0], TASKS[name == "y"], deadline)
        if not isinstance(outcome, BaseException) and existed is not None and not self.restores:
            self.variables[name] = not existed


def _again_if_restored(handle, job, deadline):
    with suppress(md.FailedPrecondition):
        return job(deadline)
    read(handle, deadline)
    return job(deadline)


def _cells_in(tensors):
    if "keys" not in tensors:
        return np.vstack([tensors[name] for name in sorted(tensors)])
    rows = dict(zip(tensors["keys"].tolist(), tensors["weight"], strict=True))
    return np.stack([rows.get(key, np.zeros(STEPS_MAX)) for key in KEYS.tolist()])


def _values_in(saved):
    if saved.manifest.spec.keys:
        records, _ = records_of(saved)
        return _cells_in({"keys": records["key"], "weight": records["values"]})
    shards, cells = (
        saved._open_shards(),
        np.empty((len(saved.manifest.shards), STEPS_MAX), saved.manifest.spec.buckets[0].dtype),
    )
    for index, shard in shards.items():
        shard.read(0, 0, cells[index])
    return cells


@contextmanager
def _warnings_of_unfinished_steps(copy):
    def note(record):
        copy.is_excused |= "on only some tasks" in record.getMessage()
        return True

    logging.getLogger("momentumd").addFilter(note)
    try:
        yield
    finally:
        logging.getLogger("momentumd").removeFilter(note)
