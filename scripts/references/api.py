"""The public names of `momentumd`, with their arguments and the start of their docstrings."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import momentumd as md

from .markdown import summary, table

# The classes whose members are listed, and what the docs call an instance.
INSTANCES = {
    md.LocalCluster: "cluster",
    md.Client: "client",
    md.Group: "group",
    md.Table: "table",
    md.Variable: "variable",
    md.Follower: "copy",
    md.Prefetch: "prefetch",
}


def names() -> str:
    public = {name: getattr(md, name) for name in md.__all__ if name not in ("__version__", "aio")}
    errors = {name for name, each in public.items() if inspect.isclass(each) and issubclass(each, Exception)}
    results = {"Buffers", "Device", "KeyCounts", "Round", "Route", "TrainerRecord", "Values"}
    called = public.keys() - errors - results - {"Client", "Group", "Table", "Variable", "Follower", "Prefetch", "Rule"}
    sections = {
        "Functions and settings": [(_call(f"md.{name}", public[name]), public[name]) for name in sorted(called)],
        **{kind.__name__: list(_members(kind, instance)) for kind, instance in INSTANCES.items()},
        "Results": [(_result(name, public[name]), public[name]) for name in sorted(results)],
        "Errors and warnings": [(f"`md.{name}`", public[name]) for name in sorted(errors)],
    }
    return "\n".join(
        f"## {title}\n\n" + table(["name", "meaning"], [(text, summary(each)) for text, each in rows])
        for title, rows in sections.items()
    )


def _call(name: str, function: Callable[..., Any], omitted: tuple[str, ...] = ()) -> str:
    given = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name not in omitted]
    return f"`{name}{inspect.Signature(bare)}`".replace("'", '"')


def _members(kind: type, instance: str) -> Iterator[tuple[str, object]]:
    for name, member in inspect.getmembers(kind):
        if not name.startswith("_"):
            full = f"{instance}.{name}"
            yield (_call(full, member, ("self", "timeout_s")) if callable(member) else f"`{full}`"), member


def _result(name: str, kind: type) -> str:
    fields = [f"`{each.name}`" for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return f"`md.{name}`" + (f": {', '.join(fields)}" if fields else "")
