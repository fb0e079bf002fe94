"""One seed: a cluster trains through faults, heals, and is then judged."""

import asyncio
import logging
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

import momentumd as md
from momentumd._backups.files import cluster_parts
from momentumd._backups.saved_objects import objects_of
from momentumd._objects.group_setup import open_group
from momentumd._objects.revisions import configure
from momentumd._objects.variable import open_variable
from momentumd_common.deadline import Deadline
from momentumd_server.config.durability import Mode
from momentumd_server.registry.table import LISTED, READY
from tests.simulation import actors
from tests.simulation.disk import Disks
from tests.simulation.faults import FAULTS
from tests.simulation.hosts import TASKS, Task
from tests.simulation.model import STEPS_MAX, WEIGHTS, Model, Told, Violation
from tests.simulation.network import Network
from tests.simulation.threads import on_thread
from tests.simulation.world import World

_LIMIT_S = 1000


def simulate(seed):
    """Returns the world as it ended. A violation has the seed in a note, and the world as `.world`."""
    world = World(seed)
    with tempfile.TemporaryDirectory(prefix="momentumd-simulation-") as folder, world.installed() as stack:
        run = Run(world, Path(folder))
        run.disks.install(stack)
        for name in ("momentumd", "momentumd_server"):
            stack.enter_context(patch.object(logging.getLogger(name), "handlers", [_Failures(world)]))
            stack.enter_context(patch.object(logging.getLogger(name), "propagate", False))
        try:
            world.run(run.main(), _LIMIT_S)
        except Exception as error:
            failure = world.failures[0] if world.failures else error
            failure.add_note(f"replay it with: python -m tests.simulation --seed {seed}")
            failure.world = world
            raise failure from None
    return world


class _Failures(logging.Handler):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        if record.exc_info and self._world.current and self._world.current.is_alive:
            self._world.failures.append(record.exc_info[1])


class Run:
    def __init__(self, world, folder):
        self.world = world
        self.folder = folder
        self.network, self.disks = Network(world), Disks(world)
        random = world.random
        self.is_calm = random.random() < 0.1
        # Without the journal only rounds are kept, so such a run has nothing else.
        mode = Mode.SNAPSHOT if random.random() < 0.1 else Mode.JOURNAL
        self.names = ["spread", *(() if mode is Mode.SNAPSHOT else random.choice([["first"], ["last"], actors.TABLES]))]
        self.modes = [each for each in actors.MODES if each["rounds"] or mode is Mode.JOURNAL]
        self.dtype = random.choice(["float64", "float32"])  # Only the second can be compressed.
        if self.dtype == "float32":
            self.modes = [each | {"compression": each["rounds"] and "int8"} for each in self.modes]
        self.model = Model(is_forgetful=random.random() < 0.15, tolerance=1e-3 if self.dtype == "float32" else 1e-9)
        self.tasks = [
            Task(world, self.network, folder, name, mode, 1 if self.model.is_forgetful else 100) for name in TASKS
        ]
        self.trainers = [actors.Trainer(self, index) for index in range(len(WEIGHTS))]
        self.operator = actors.Operator(self)
        self.actors = [*self.trainers, self.operator]
        self.loses_a_disk, self.lost = random.random() < 0.5, None
        self._targets = list(self.tasks)
        if self.loses_a_disk:  # A name that was given out while every other task was away lies on one disk.
            self.network.spared.add(frozenset({TASKS[0], self._targets.pop(random.choice([1, 2])).name}))

    async def main(self):
        await self._start()
        self.network.fault_rate = 0 if self.is_calm else self.world.random.choice([0, 0.01, 0.05, 0.15])
        working = {actor: actor.process.create_task(actor.work()) for actor in self.actors}
        harming = [] if self.is_calm else [asyncio.create_task(self._harm(task, working)) for task in self._targets]
        await asyncio.gather(*harming)
        await self._until(lambda: _have_ended(working), "the actors to end")
        self.network.fault_rate = 0
        await asyncio.sleep(self.network.quiet_s - self.world.now_s)
        await self._judge()
        if self.world.failures:
            raise self.world.failures[0]

    def live_id(self, name):
        registrar = self.tasks[0]
        entries = registrar.names.table.named(name, READY) if registrar.is_serving else []
        return entries[0].manifest.id if entries else None

    def learn_of_restores(self):
        requests, restores = self.operator.cluster.transport.opened, self.operator.restores
        for restore, following in zip(restores, [*restores[1:], None], strict=False):
            own = requests[restore.first_request : following and following.first_request]
            restore.ids = {each.id: each.name for each in own if each.restore and each.name in self.names}
            self.model.inherited |= {object_id: restore.backup.by_name[name] for object_id, name in restore.ids.items()}

    async def _start(self):
        for task in self.tasks:
            task.start()
        await self._as(self.operator, on_thread(self._create))
        self._first_ids = {name: self.live_id(name) for name in self.names}
        for actor in self.actors:
            actor.attach(self.operator.handles)
        if self.world.random.random() < 0.6:
            await self._as(self.operator, self.operator.save(Deadline(60)))

    def _create(self):
        cluster, handles, deadline = self.operator.cluster, self.operator.handles, Deadline(60)
        for name in self.names:
            if name in actors.TABLES:
                handles[name] = actors.new_table(cluster, name, deadline, actors.rule())
                continue
            tensors, device = actors.GROUPS[name]
            mode = self.world.random.choice(self.modes) if name == "spread" else {}
            options = {key: value for key, value in mode.items() if value is not False}
            initial = {each: np.zeros(STEPS_MAX, self.dtype) for each in tensors}
            handles[name] = open_group(cluster, name, initial, deadline, rule=actors.rule(), device=device, **options)

    async def _harm(self, task, working):
        for _ in range(self.world.random.randrange(4)):
            await asyncio.sleep(self.world.random.uniform(0, 0.7))
            if not _have_ended(working):
                fault = self.world.random.choice(FAULTS)
                self.world.note(fault.__name__, task.name)
                await fault(self, task)

    # The verdict

    async def _judge(self):
        judge = actors.Trainer(self, 0)
        await self._until(self._has_settled, "the registrar's jobs to end")
        self.learn_of_restores()
        await self._as(judge, on_thread(self._open_survivors, judge))
        if group := judge.handles.get("spread"):
            await self._as(judge, on_thread(self._end_rounds, group))
        for trainer in self.trainers:
            if trainer.process.is_alive:
                await self._as(trainer, trainer.close())
        values = await self._as(judge, on_thread(self._read_all, judge))
        warnings = {each.index: len(each.cluster.warnings) for each in self.trainers}
        self.model.check_final(values, warnings, self.is_calm)
        for trainer in self.trainers:
            self.model.check_residuals(values, trainer.residuals())
        self.world.fired["late gradient"] += sum(task.counters.late_counted_gradients for task in self.tasks)
        self._check_restores({name: handle.manifest.id for name, handle in judge.handles.items()})
        await self._as(judge, on_thread(self._check_copies, judge))
        await self._as(judge, on_thread(self._check_variables, judge))
        await self._as(judge, self._check_training_goes_on(judge))
        await self._until(self._has_no_leftovers, "leftovers to be removed")

    def _open_survivors(self, judge):
        for name in self.names:
            try:
                actors.read(handle := actors.open_one(judge.cluster, name, self.dtype, Deadline(60)), Deadline(60))
                judge.handles[name] = handle
            except md.DataLoss as error:
                device = actors.GROUPS.get(name, ("", ""))[1]
                was_moved = any(each.ids for each in self.operator.restores)
                is_reserved = "in place" in str(error) and any(each.in_place for each in self.operator.restores)
                lay_there = self.lost and (device in ("", self.lost) or was_moved)
                if not (lay_there or is_reserved) or "restore --from" not in str(error):
                    raise Violation("lost", f"{name}: {error}") from None

    def _end_rounds(self, group):
        if group.manifest.spec.rounds:
            configure(group, Deadline(60), rounds=False)

    def _read_all(self, judge):
        return {each.manifest.id: actors.read(each, Deadline(60)) for each in judge.handles.values()}

    def _check_restores(self, live):
        restores = self.operator.restores
        origins = dict.fromkeys(self._first_ids.values(), -1)
        origins |= {object_id: at for at, restore in enumerate(restores) for object_id in restore.ids}
        if anew := [name for name, object_id in live.items() if object_id not in origins]:
            raise Violation("reset", f"{anew} started again from the initial values")
        found = {origins[object_id] for object_id in live.values()}
        if len(found) > 1:
            raise Violation("half restored", f"the objects come from restores {found}")
        last_success = max((at for at, each in enumerate(restores) if isinstance(each.outcome, list)), default=-1)
        for origin in found:
            if origin < last_success or (origin >= 0 and "nothing was restored" in str(restores[origin].outcome)):
                raise Violation(
                    "untrue", f"the objects come from restore {origin}, of {[each.outcome for each in restores]}"
                )

    def _check_copies(self, judge):
        for copy in [*self.operator.saves, *self.operator.exports]:
            if copy.values:
                self.model.check_moment(copy.values, copy.began_s, copy.name, copy.is_excused)
                self.world.fired["backup" if copy.by_name else "export"] += 1
        for backup in self.operator.saves if not self.lost else ():
            try:
                is_whole = bool(objects_of(cluster_parts(judge.cluster, backup.name, Deadline(60))))
            except md.NotFound:
                is_whole = False
            if is_whole != (backup.outcome is None) and (not is_whole or "nothing was saved" in str(backup.outcome)):
                raise Violation("untrue", f"{backup.name} is whole: {is_whole}; its caller was told {backup.outcome!r}")

    def _check_variables(self, judge):
        for name, exists in self.operator.variables.items():
            try:
                value = (open_variable(judge.cluster, name, None, "", Deadline(60))).read(Deadline(60))
            except (md.NotFound, md.DataLoss) as error:
                value = error
            is_sound = self.lost if isinstance(value, md.DataLoss) else isinstance(value, md.NotFound) or value == 5
            if not is_sound or exists is isinstance(value, md.NotFound):
                raise Violation("untrue", f"variable {name} should exist: {exists}; it is {value!r}")

    async def _check_training_goes_on(self, judge):
        for name, handle in judge.handles.items():
            if name not in actors.TABLES or judge.handles.keys() >= set(actors.TABLES):
                await on_thread(actors.read, handle, Deadline(60))
                if (step := await judge.update(name, Deadline(60), may_skip_waiting=False)).told is not Told.APPLIED:
                    raise Violation("stuck", f"on {name} of a healthy cluster, {step} {judge.cluster.warnings}")

    def _has_settled(self):
        table = self.tasks[0].names.table
        listed = sum(len(table.in_stage[stage]) for stage in LISTED)
        return len(table.entries) == listed and not table.revising and not self.tasks[0].registrar._saves

    def _has_no_leftovers(self):
        ready = self.tasks[0].names.table.in_stage[READY]
        return self._has_settled() and not any(
            task.runtime.partition.holds.active
            or task.runtime.store.objects.keys() - ready.keys()
            or any((task.folder / "backups").glob(".draft-*"))
            for task in self.tasks
        )

    async def _as(self, actor, job):
        running = actor.process.create_task(job)
        done = asyncio.get_running_loop().create_future()
        running.add_done_callback(done.set_result)
        await done
        return running.result()

    async def _until(self, condition, what):
        for _ in range(400):
            if self.world.failures:
                raise self.world.failures[0]
            if condition():
                return
            await asyncio.sleep(0.5)
        raise Violation("stuck", f"waited in vain for {what}")


def _have_ended(working):
    for task in working.values():
        if task.done():
            task.result()
    return all(task.done() or not actor.process.is_alive for actor, task in working.items())
