"""Lays a report out as tables, which the status page and the terminal then only have to draw."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple

from momentumd import Device, Round
from momentumd_common.sizes import format_size
from momentumd_server.logs import printable
from momentumd_server.status.cells import ROWS_SHOWN, Cell, Row, Section, Tone, cell, left_out
from momentumd_server.status.report import ObjectState, Report, TaskState
from momentumd_server.status.training import training_sections

_TRAINERS_SHOWN = 20
_NEARLY_FULL = 0.9


def headline(report: Report) -> Cell:
    up = sum(task.up for task in report.tasks)
    return Cell(f"{up} of {len(report.tasks)} tasks up", Tone.GOOD if up == len(report.tasks) else Tone.BAD)


def sections(report: Report) -> list[Section]:
    """What is stuck comes first, since a large cluster runs off the screen."""
    tasks = sorted(report.tasks, key=lambda task: task.up)
    rounds = [(name, state) for task in report.tasks for name, state in task.rounds.items()]
    rounds.sort(key=lambda each: (not each[1].trouble, not each[1].arrived, each[0]))
    keyed = [
        [cell(each.name), *(cell(f"{count:,}") for count in astuple(each.keys))]
        for each in report.objects[:ROWS_SHOWN]
        if each.keys
    ]
    return [
        Section(
            "Rounds",
            ["group", "round", "arrived", "open for", "waiting for"],
            [_round_row(*each) for each in rounds[:ROWS_SHOWN]],
            left_out(len(rounds), "No group takes gradients in rounds."),
        ),
        Section(
            "Tasks",
            ["task", "address", "state", "requests", "open lanes", "fallbacks"],
            [_task_row(task) for task in tasks],
            _why_down(tasks),
        ),
        *training_sections(report),
        Section(
            "Objects",
            ["name", "kind", "size with slots", "version", "updates/s", "tasks"],
            [_object_row(each) for each in report.objects[:ROWS_SHOWN]],
            left_out(len(report.objects), "No groups, tables or variables."),
        ),
        *([Section("Keys", ["table", "rows", "waiting", "admitted", "evicted", "expired"], keyed)] if keyed else []),
        Section(
            "Devices",
            ["task", "device", "memory", "state", "hardware"],
            [row for task in report.tasks for row in _device_rows(task)],
        ),
    ]


def _why_down(tasks: Sequence[TaskState]) -> str:
    return "\n".join([printable(f"{task.name}: {task.error}") for task in tasks if not task.up][:_TRAINERS_SHOWN])


def _round_row(name: str, state: Round) -> Row:
    arrived = len(state.arrived)
    waiting = cell("")
    if state.trouble:
        waiting = cell(f"held up: {state.trouble}", Tone.BAD)
    elif arrived < state.size:
        shown = state.missing[:_TRAINERS_SHOWN]
        unnamed = max(state.size - arrived, len(state.missing)) - len(shown)
        rest = f"{unnamed} {'more' if shown else 'trainer' if unnamed == 1 else 'trainers'}"
        waiting = cell(", ".join([*shown, *([rest] if unnamed else [])]), Tone.WARNING if arrived else Tone.PLAIN)
    return [
        cell(name),
        cell(state.version + 1),
        cell(f"{arrived} of {state.size}", fraction=arrived / max(state.size, 1)),
        cell(_duration(state.open_s) if arrived else ""),
        waiting,
    ]


def _task_row(task: TaskState) -> Row:
    state = cell(f"up {_duration(task.uptime_s)}", Tone.GOOD) if task.up else cell("DOWN", Tone.BAD)
    return [
        cell(task.name),
        cell(task.address),
        state,
        *map(_counts, (task.requests, task.open_lanes, task.fallbacks)),
    ]


def _counts(counts: Mapping[str, int]) -> Cell:
    return cell(", ".join(f"{key} ×{count:,}" for key, count in counts.items() if count))


def _object_row(each: ObjectState) -> Row:
    rate = each.updates_per_s
    is_whole = each.tasks_answering >= each.tasks
    return [
        cell(each.name),
        cell(each.kind),
        cell(format_size(each.bytes)),
        cell(f"{each.version:,}"),
        cell("" if rate is None else f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"),
        cell(each.tasks) if is_whole else cell(f"only {each.tasks_answering} of {each.tasks}", Tone.BAD),
    ]


def _device_rows(task: TaskState) -> Iterator[Row]:
    for device in task.devices:
        yield [
            cell(task.name),
            cell(device.name.rpartition("device:")[2] + " (emulated)" * device.emulated),
            _memory(device),
            cell(device.state, Tone.PLAIN if device.state == "ready" else Tone.BAD),
            cell(device.description),
        ]


def _memory(device: Device) -> Cell:
    fraction = device.memory_used_bytes / max(device.memory_limit_bytes, 1)
    text = f"{format_size(device.memory_used_bytes)} of {format_size(device.memory_limit_bytes)}"
    return cell(text, Tone.WARNING if fraction > _NEARLY_FULL else Tone.PLAIN, fraction)


def _duration(seconds: float) -> str:
    for unit, unit_s in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:.0f} {unit}"
    return f"{seconds:.0f} s"
