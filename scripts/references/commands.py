"""The commands and their flags, as `--help` gives them."""

import enum
import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from typer.models import OptionInfo

from momentumd_server.cli.app import app
from momentumd_server.cli.flags import ServeFlags
from momentumd_server.cli.remote import Remote

from .markdown import summary, table

COMMANDS = {each.callback.__name__.replace("_", "-"): each.callback for each in app.registered_commands}


@dataclass(frozen=True)
class Argument:
    flag: str  # Empty for a positional one.
    usage: str
    default: str
    meaning: str
    panel: str
    required: bool


def arguments_of(command: Callable[..., Any]) -> list[Argument]:
    parameters = inspect.signature(command).parameters.values()
    return [_described(each) for each in parameters if hasattr(each.annotation, "__metadata__")]


def commands() -> str:
    rows = []
    for name, command in COMMANDS.items():
        own, words = arguments_of(command), []
        for label, shared in (("serve", arguments_of(ServeFlags)), ("client", arguments_of(Remote))):
            if set(shared) <= set(own):
                own, words = [each for each in own if each not in shared], [f"[{label} flags]"]
        words += [each.usage if each.required else f"[{each.usage}]" for each in own]
        notes = [f"`{each.flag or each.usage}`: {each.meaning}" for each in own if each.flag != "--json"]
        rows.append((f"`{' '.join([name, *words])}`", "<br>".join([summary(command), *notes])))
    return table(["command", "does"], rows)


def serve_flags() -> str:
    panels = defaultdict(list)
    for each in arguments_of(ServeFlags):
        panels[each.panel].append(each)
    del panels["Limits"]  # They have a page of their own.
    return "\n".join(f"### {panel}\n\n{_flag_table(flags)}" for panel, flags in panels.items())


def client_flags() -> str:
    return _flag_table(arguments_of(Remote))


def _flag_table(flags: list[Argument]) -> str:
    return table(["flag", "default", "meaning"], [(f"`{each.usage}`", each.default, each.meaning) for each in flags])


def _described(parameter: inspect.Parameter) -> Argument:
    annotation, info = get_args(parameter.annotation)
    kind, default = (get_args(annotation) or [annotation])[0], parameter.default
    flag = info.default if isinstance(info, OptionInfo) else ""  # Within Annotated, Typer keeps the flag there.
    if inspect.isclass(kind) and issubclass(kind, enum.Enum):
        value = "|".join(each.value for each in kind)
    else:
        value = info.metavar or {bool: "", int: "N", Path: "PATH"}.get(kind, parameter.name.split("_")[-1].upper())
    shown = "" if default is None or kind is bool else f"{default:g}" if kind is float else str(default)
    required = default is parameter.empty
    return Argument(flag, f"{flag} {value}".strip(), shown, info.help, info.rich_help_panel, required)
