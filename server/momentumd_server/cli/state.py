"""The commands that save, restore and export."""

import datetime
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

from momentumd_protos.errors import DataLoss, NotFound
from momentumd_protos.sizes import format_size
from momentumd_protos.v1.storage_pb2 import Snapshot
from momentumd_protos.v1.worker_pb2 import BackupRequest
from momentumd_server.cli.options import Json, option
from momentumd_server.cli.output import print_json, print_table
from momentumd_server.cli.remote import Remote, with_remote
from momentumd_server.monitoring.logs import printable


@with_remote
def save(
    remote: Remote,
    name: Annotated[str | None, typer.Argument(help="Keep it as a backup of this name.")] = None,
    out: Annotated[Path | None, option("--out", "Also copy the backup to this new folder.")] = None,
) -> None:
    """Take a snapshot on every task."""
    remote.client.save(name, out=out)
    print(f"saved the backup {name}" if name else "saved")


@with_remote
def backups(
    remote: Remote,
    delete: Annotated[str | None, option("--delete", "Remove this backup.", metavar="NAME")] = None,
    as_json: Json = False,
) -> None:
    """List the backups in the tasks' state directories."""
    parts: dict[str, list[Snapshot]] = defaultdict(list)
    if delete:
        try:
            missing = not remote.call("ListBackups", BackupRequest(name=delete)).parts
        except DataLoss:
            missing = False
        if missing:
            raise NotFound(f"there is no backup named {delete!r}", "UNKNOWN_BACKUP")
        remote.call("DeleteBackup", BackupRequest(name=delete))
    for part in remote.call("ListBackups", BackupRequest()).parts:
        parts[part.name].append(part.snapshot)
    found: list[dict[str, Any]] = [
        {
            "name": name,
            "time": datetime.datetime.fromtimestamp(each[0].time_s).astimezone().isoformat(timespec="seconds"),
            "objects": len({saved.manifest.id for part in each for saved in part.objects}),
            "bytes": sum(saved.file_bytes for part in each for saved in part.objects),
            "complete": {part.backup_key for part in each} == set(each[0].backup_tasks),
        }
        for name, each in sorted(parts.items(), key=lambda item: item[1][0].time_s)
    ]
    if as_json:
        print_json(found)
    else:
        rows = [
            (
                each["name"],
                each["time"],
                each["objects"],
                format_size(each["bytes"]),
                "" if each["complete"] else "a part is missing",
            )
            for each in found
        ]
        print_table(["backup", "taken", "objects", "size", ""], rows)


@with_remote
def restore(
    remote: Remote,
    name: Annotated[str | None, typer.Argument(help="A backup in the tasks' state directories.")] = None,
    source: Annotated[Path | None, option("--from", "A copy of a backup on this machine, in place of a name.")] = None,
    device: Annotated[str | None, option("--device", "Put everything on these devices, such as /cpu:0.")] = None,
) -> None:
    """Roll the cluster's objects back to a backup."""
    for restored in remote.client.restore(name, source=source, device=device):
        print(printable(f"restored {restored}"))


@with_remote
def export(
    remote: Remote,
    name: Annotated[str, typer.Argument(help="A group, table or variable.")],
    out: Annotated[Path, option("--out", "The safetensors file to write.")],
) -> None:
    """Write an object's values to one safetensors file."""
    remote.client.export(name, out)
    print(printable(f"wrote {out} ({format_size(out.stat().st_size)})"))
