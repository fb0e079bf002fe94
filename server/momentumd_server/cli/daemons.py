"""The commands that start daemons, or say what one would do."""

import dataclasses
import json
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from momentumd_common.cluster import errors_at
from momentumd_common.errors import Error
from momentumd_common.sizes import format_size
from momentumd_server.cli.flags import ServeFlags
from momentumd_server.cli.options import Json, option, sharing
from momentumd_server.cli.output import fail
from momentumd_server.config import parse_emulate
from momentumd_server.config.accelerators import Use
from momentumd_server.config.flag_values import parse_job_sizes
from momentumd_server.config.settings import Settings
from momentumd_server.devices.selection import select
from momentumd_server.logs import configure_logs, name_task_in_logs

log = logging.getLogger(__name__)

_BAD_CONFIGURATION = 2
_TRY_AGAIN = 75  # EX_TEMPFAIL: a driver, name or address is not there yet.


def _settings(flags: ServeFlags) -> Settings:
    configure_logs(flags.log_format)
    settings = flags.settings()
    name_task_in_logs(str(settings.config.task))
    return settings


with_serve_flags = sharing(ServeFlags, _settings, failure_status=_BAD_CONFIGURATION, unavailable_status=_TRY_AGAIN)


@with_serve_flags
def serve(settings: Settings) -> None:
    """Run one task of a cluster, until SIGTERM."""
    import uvloop

    from momentumd_server.daemon import task
    from momentumd_server.status.systemd import Systemd

    systemd = Systemd(os.environ)
    if settings.config.ignored:
        log.warning("these fields have no effect here, and are ignored: %s", ", ".join(settings.config.ignored))
    loop = uvloop.new_event_loop()
    ending = loop.run_until_complete(task.serve(settings, systemd, _announce))
    if ending is task.Ending.RELOAD:
        log.info("starting again, to reload the state", extra={"event": "reloading"})
    else:
        log.info("stopped", extra={"event": "stopped"})
    logging.shutdown()
    if ending is task.Ending.RELOAD:
        os.execve(sys.executable, sys.orig_argv, os.environ | systemd.variables)
    # A thread may be deep in a compile that nobody needs any more.
    os._exit(1 if ending is task.Ending.UNSAVED else 0)


def _announce(line: str) -> None:
    with suppress(BrokenPipeError):  # After a reload, whoever started the daemon may no longer listen.
        os.write(1, f"{line}\n".encode())


@with_serve_flags
def check(settings: Settings, as_json: Json = False) -> None:
    """Validate the configuration and print what `serve` would do. Binds nothing."""
    from momentumd_server.tracing.modules import load_rules

    config = settings.config
    digests = {name: each.digest for name, each in sorted(load_rules(settings.rule_modules).items())}
    platforms = select(config.devices, settings.emulation, settings.accelerators).platforms
    report = {
        "job": config.task.job,
        "task": config.task.index,
        "address": str(config.cluster.tasks[config.task]),
        "listen": str(config.listen),
        "cluster": config.cluster.to_dict(),
        "daemon_jobs": sorted(config.daemon_jobs),
        "device_filters": [str(each) for each in config.device_filters],
        "cpus": config.devices.cpu_count,
        "accelerators": {name: "emulated" if each.name == "cpu" else each.name for name, each in platforms.items()},
        "lanes": sorted(settings.lanes),
        "tls": settings.security.pem is not None,
        "tokens": settings.security.token is not None,
        "client_certificates": settings.security.files.checks_certificates,
        "owner_only": settings.security.owner_only,
        "tensorflow": settings.serves_tensorflow,
        "checkpoint_root": settings.checkpoint_root and str(settings.checkpoint_root),
        "durability": settings.durability.mode if settings.durability else None,
        "state_dir": str(settings.durability.folder) if settings.durability else None,
        "rules": digests,
        "limits": dataclasses.asdict(settings.limits),
        "ignored": list(config.ignored),
    }
    if as_json:
        print(json.dumps(report))
        return
    accelerators = [f"{name}s ({'emulated' if each.name == 'cpu' else each.name})" for name, each in platforms.items()]
    print(f"{config.task} would listen on {config.listen}")
    print(f"devices: {', '.join([f'{config.devices.cpu_count} CPU', *accelerators])}")
    print(f"host memory limit: {format_size(settings.limits.memory_bytes)}")
    print(settings.describe_state())
    if settings.backups:
        print(settings.backups)
    for name, digest in digests.items():
        print(f"rule: {name} ({digest})")
    for task, address in config.cluster.tasks.items():
        print(f"  {task}  {address}  {'daemon' if task.job in config.daemon_jobs else 'trainer'}")
    if config.ignored:
        print(f"ignored: {', '.join(config.ignored)}")


def up(
    context: typer.Context,
    jobs: Annotated[str, option("--jobs", "Tasks in each job.", metavar="ps=N,…")] = "ps=1",
    accelerators: Annotated[Use, option("--accelerators", "Which real ones each task takes.")] = Use.NONE,
    emulate: Annotated[str, option("--emulate", "Devices to emulate on each task.", metavar="gpu=N,tpu=N")] = "",
    state_dir: Annotated[
        Path | None,
        option("--state-dir", "Keep the state, which is otherwise scratch. Several tasks get JOB-INDEX in it."),
    ] = None,
    metrics_port: Annotated[
        int | None,
        option("--metrics-port", "The first task's; the others count up.", min=0, max=65535, metavar="PORT"),
    ] = None,
) -> None:
    """Run a local cluster in the foreground. Other flags are passed to each `serve`."""
    from momentumd import LocalCluster

    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    try:
        with errors_at("--jobs"):
            counts, flags = parse_job_sizes(jobs), list(context.args)
        if state_dir and sum(counts.values()) == 1:  # Where `serve` would keep it.
            flags, state_dir = [*flags, "--state-dir", str(state_dir)], None
        cluster = LocalCluster(
            counts,
            accelerators=accelerators,
            emulate=parse_emulate(emulate),
            state_dir=state_dir and state_dir.expanduser(),
            args=flags,
            metrics_port=metrics_port,
            show_logs=True,
        )
    except Error as error:
        fail(error, _BAD_CONFIGURATION)
    with cluster:
        tasks = [(job, index) for job, addresses in cluster.addresses.items() for index in range(len(addresses))]
        for job, index in tasks:
            print(f"/job:{job}/task:{index} serving on {cluster.addresses[job][index]}")
        print(f"export MOMENTUMD_TARGET={cluster.target}", flush=True)
        while not stopping.wait(0.2) and any(cluster.exit_code(*task) is None for task in tasks):
            pass
        crashed = any(cluster.exit_code(*task) for task in tasks)
    sys.exit(1 if crashed else 0)
