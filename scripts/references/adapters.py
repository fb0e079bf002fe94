"""The public names of the adapters. They are read from the source, so that no framework need be installed."""

import ast
from collections.abc import Iterator
from pathlib import Path

import momentumd

from .markdown import first_paragraph, table

PACKAGE = Path(momentumd.__file__).parent
Definition = ast.ClassDef | ast.FunctionDef


def names() -> str:
    return "\n".join(
        f"## momentumd.{adapter}\n\n" + table(["name", "meaning"], list(_rows(adapter)))
        for adapter in ("torch", "jax", "keras", "ray")
    )


def _rows(adapter: str) -> Iterator[tuple[str, str]]:
    files = [*PACKAGE.glob(f"{adapter}.py"), *PACKAGE.glob(f"{adapter}/*.py")]
    statements = [each for file in files for each in ast.parse(file.read_text()).body]
    defined = {each.name: each for each in statements if isinstance(each, Definition)}
    (public,) = (each.value for each in statements if ast.unparse(each).startswith("__all__ ="))
    for name in ast.literal_eval(public):
        found = defined[name]
        yield _signature(found, defined), _summary(found)
        for method in found.body if isinstance(found, ast.ClassDef) else ():
            # The others are the framework's own hooks.
            if isinstance(method, ast.FunctionDef) and ast.get_docstring(method) and not method.name.startswith("_"):
                yield f"`{name}.{method.name}({_arguments(method)})`", _summary(method)


def _signature(found: Definition, defined: dict[str, Definition]) -> str:
    if isinstance(found, ast.FunctionDef):
        return f"`{found.name}({_arguments(found)})`"
    for owner in (found, *(defined[base] for base in map(ast.unparse, found.bases) if base in defined)):
        for method in owner.body:
            if isinstance(method, ast.FunctionDef) and method.name == "__init__":
                return f"`{found.name}({_arguments(method)})`"
    fields = [f"`{ast.unparse(each.target)}`" for each in found.body if isinstance(each, ast.AnnAssign)]
    return f"`{found.name}`: {', '.join(fields)}"


def _arguments(function: ast.FunctionDef) -> str:
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(function.args).removeprefix("self").removeprefix(", ").replace("'", '"')


def _summary(found: Definition) -> str:
    return first_paragraph(ast.get_docstring(found) or "")
