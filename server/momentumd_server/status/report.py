"""How a cluster stands: the one model behind the status page, `momentumd status` and its JSON."""

import math
import sys
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

from momentumd import Device, KeyCounts, Round
from momentumd_protos.v1.master_pb2 import ClusterStatus, TaskReport
from momentumd_protos.v1.rounds_pb2 import UpdateReport
from momentumd_protos.v1.worker_pb2 import StoredObject

_RATE_WINDOW_S = 20.0


@dataclass(frozen=True)
class TaskState:
    name: str
    address: str
    up: bool
    error: str | None
    release: str
    uptime_s: float
    objects: int
    devices: list[Device]
    requests: dict[str, int]
    open_lanes: dict[str, int]
    fallbacks: dict[str, int]
    rounds: dict[str, Round]  # Those that it decides, by the group's name.


@dataclass(frozen=True)
class Update:
    """As UpdateReport in rounds.proto."""

    version: int
    norm: float
    gradients: int
    clipped: int
    staleness: int
    received_bytes: int
    sent_bytes: int
    is_leap: bool


@dataclass(frozen=True)
class ObjectState:
    id: str
    name: str
    kind: str
    bytes: int  # Values and slots, on the tasks that answered.
    version: int  # The newest on any of them.
    tasks: int
    tasks_answering: int
    updates_per_s: float | None  # None until it has been seen twice.
    keys: KeyCounts | None = None  # Of a table with keys, on the tasks that answered.
    updates: list[Update] = field(default_factory=list)  # A group's latest, the oldest first.


@dataclass(frozen=True)
class Report:
    tasks: list[TaskState]
    objects: list[ObjectState]  # Groups, then tables, then variables.


class Reporter:
    """Remembers versions from one report to the next, which is where rates come from."""

    def __init__(self) -> None:
        self._looks: deque[tuple[float, dict[str, int]]] = deque()  # When, and each object's version by its id.

    def report(self, status: ClusterStatus, now_s: float) -> Report:
        parts: dict[str, list[StoredObject]] = {}
        for task in status.tasks:
            for stored in task.status.objects:
                parts.setdefault(stored.id, []).append(stored)
        while len(self._looks) > 1 and now_s - self._looks[1][0] >= _RATE_WINDOW_S:
            self._looks.popleft()
        objects = [self._object(its_parts, now_s) for its_parts in parts.values()]
        self._looks.append((now_s, {each.id: each.version for each in objects}))
        return Report([_task(each) for each in status.tasks], sorted(objects, key=lambda each: (each.kind, each.name)))

    def _object(self, parts: list[StoredObject], now_s: float) -> ObjectState:
        first, version = parts[0], max(each.version for each in parts)
        # A version that has gone back, with a restart or a restore, gives no rate.
        rates = (
            (version - versions[first.id]) / (now_s - then_s)
            for then_s, versions in self._looks
            if then_s < now_s and versions.get(first.id, version + 1) <= version
        )
        size_bytes = sum(each.bytes for each in parts)
        totals = (sum(getattr(each.keys, count.name) for each in parts) for count in fields(KeyCounts))
        keys = KeyCounts(*totals) if first.HasField("keys") else None
        tasks, rate = (first.tasks, len(parts)), next(rates, None)
        return ObjectState(first.id, first.name, first.kind, size_bytes, version, *tasks, rate, keys, _updates(parts))


def _updates(parts: list[StoredObject]) -> list[Update]:
    """Outside rounds each task samples its part by its own clock, so the samples are matched by version."""
    logs = [each.updates for each in parts if each.HasField("round")] or [each.updates for each in parts]
    updates = []
    for sample in max(logs, key=len):
        found = [_nearest(log, sample.version) for log in logs if log]
        update = Update(
            version=sample.version,
            norm=min(math.hypot(*(each.norm for each in found)), sys.float_info.max),
            gradients=max(each.gradients for each in found),
            clipped=max(each.clipped for each in found),
            staleness=max(each.staleness for each in found),
            received_bytes=sum(each.received_bytes for each in found),
            sent_bytes=sum(each.sent_bytes for each in found),
            is_leap=any(each.is_leap for each in found),
        )
        updates.append(update)
    return updates


def _nearest(log: Sequence[UpdateReport], version: int) -> UpdateReport:
    at = bisect_left(log, version, key=lambda each: each.version)
    return min(log[max(at - 1, 0) : at + 1], key=lambda each: abs(each.version - version))


def _task(report: TaskReport) -> TaskState:
    status = report.status
    return TaskState(
        name=report.member.name,
        address=report.member.address,
        up=report.HasField("status"),
        error=report.failure.message or None,
        release=status.info.release,
        uptime_s=status.uptime_s,
        objects=len(status.objects),
        devices=[Device.from_message(device) for device in status.info.devices],
        requests=dict(sorted(status.requests.items())),
        open_lanes=dict(sorted(status.open_lanes.items())),
        fallbacks=dict(sorted(status.fallbacks.items())),
        rounds={each.name: Round.from_message(each.round) for each in status.objects if each.HasField("round")},
    )


def without_names(report: Report) -> Report:
    """With no text that a client chose. Objects are numbered, in an order that tells nothing of their names."""
    objects = sorted(report.objects, key=lambda each: (each.kind, each.id))
    unnamed = [replace(each, id="", name=f"{each.kind} {number}") for number, each in enumerate(objects, 1)]
    labels = {old.name: new.name for old, new in zip(objects, unnamed, strict=True)}

    def hide(state: Round) -> Round:
        by_share = sorted(state.trainers, key=lambda each: (-each.share, each.behind_s, each.missed))
        trainers = [replace(each, name=f"trainer {number}") for number, each in enumerate(by_share, 1)]
        arrived, trouble = [""] * len(state.arrived), state.trouble and "see the log"
        return replace(state, arrived=arrived, missing=[], trouble=trouble, trainers=trainers)

    tasks = [
        replace(task, rounds={labels[name]: hide(state) for name, state in task.rounds.items()})
        for task in report.tasks
    ]
    return Report(tasks, unnamed)
