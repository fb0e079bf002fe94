"""The tables of how groups' training goes: their updates, and the trainers of their rounds."""

from momentumd import TrainerRecord
from momentumd_common.sizes import format_size
from momentumd_server.status.cells import ROWS_SHOWN, Cell, Row, Section, Tone, cell, left_out
from momentumd_server.status.report import ObjectState, Report

_RECENT_UPDATES = 8  # A leap stays marked for so long.


def training_sections(report: Report) -> list[Section]:
    groups = [each for each in report.objects if each.updates]
    trainers = [
        _trainer_row(name, trainer)
        for task in report.tasks
        for name, state in task.rounds.items()
        for trainer in state.trainers
    ]
    sections = [
        Section(
            "Updates",
            ["group", "norm over time", "last norm", "clipped", "staleness", "bytes in", "bytes out"],
            [_update_row(each) for each in groups[:ROWS_SHOWN]],
            left_out(len(groups), ""),
        ),
        Section(
            "Trainers",
            ["group", "trainer", "share", "counted", "late", "missed", "clipped", "behind the first"],
            trainers[:ROWS_SHOWN],
            left_out(len(trainers), ""),
        ),
    ]
    return [section for section in sections if section.rows]


def _update_row(group: ObjectState) -> Row:
    updates, last = group.updates, group.updates[-1]
    has_leapt = any(each.is_leap for each in updates[-_RECENT_UPDATES:])
    tone, highest = Tone.BAD if has_leapt else Tone.PLAIN, max(each.norm for each in updates)
    clipped, gradients = sum(each.clipped for each in updates), sum(each.gradients for each in updates)
    staleness = [each.staleness for each in updates]
    recent = updates[-_RECENT_UPDATES:]
    return [
        cell(group.name),
        Cell(f"up to {highest:.3g}", tone, series=tuple(each.norm / (highest or 1) for each in updates)),
        cell(
            f"{last.norm:.3g}" + ", after a leap" * (has_leapt and not last.is_leap) + ", a leap" * last.is_leap, tone
        ),
        cell(f"{clipped:,} of {gradients:,}", Tone.WARNING if clipped else Tone.PLAIN),
        cell(f"{sum(staleness) / len(staleness):.2g}, at most {max(staleness)}" if any(staleness) else "0"),
        cell(format_size(sum(each.received_bytes for each in recent) // len(recent))),
        cell(format_size(sum(each.sent_bytes for each in recent) // len(recent))),
    ]


def _trainer_row(group: str, trainer: TrainerRecord) -> Row:
    return [
        cell(group),
        cell(trainer.name),
        cell(f"{trainer.share:.0%}", fraction=trainer.share),
        cell(trainer.counted),
        cell(trainer.late),
        cell(trainer.missed, Tone.WARNING if trainer.missed else Tone.PLAIN),
        cell(trainer.clipped, Tone.WARNING if trainer.clipped else Tone.PLAIN),
        cell(f"{trainer.behind_s:.1f} s" if trainer.counted else ""),
    ]
