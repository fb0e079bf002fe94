"""Finds the rules in the modules that `--rules` names."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from types import FunctionType, ModuleType

from momentumd_common.cluster import errors_at
from momentumd_common.errors import InvalidArgument
from momentumd_common.rule_definitions import Definition
from momentumd_server.devices.traced import TRACES
from momentumd_server.tracing.functions import trace_rule


def load_rules(sources: Iterable[str]) -> dict[str, Definition]:
    """Returns the rules by name, and makes their traces known to the back ends."""
    definitions: dict[str, Definition] = {}
    origins: dict[str, str] = {}
    # Whoever starts a daemon takes its first line of output to mean that it serves.
    with errors_at("--rules"), redirect_stdout(sys.stderr):
        for source in dict.fromkeys(sources):
            for name, function in _public_functions(source).items():
                definition, trace = trace_rule(name, function)
                if definitions.setdefault(name, definition) != definition:
                    raise InvalidArgument(f"both {origins[name]} and {source} define a rule {name!r}", "BAD_RULE")
                origins[name], TRACES[definition.kernel] = source, trace
    return definitions


def _public_functions(source: str) -> dict[str, FunctionType]:
    try:
        module = _run_file(Path(source).expanduser()) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.name == "<module>"]
        where = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}{where}"
        is_absent = isinstance(error, ModuleNotFoundError) and not frames
        advice = "; give the name of an installed module, or a path that ends in .py" if is_absent else ""
        raise InvalidArgument(f"cannot load {source}: {cause}{advice}", "BAD_RULE") from None
    functions = {
        name: each
        for name, each in vars(module).items()
        if inspect.isfunction(each) and each.__module__ == module.__name__ and not name.startswith("_")
    }
    if not functions:
        raise InvalidArgument(f"{source} defines no public function", "BAD_RULE")
    return functions


def _run_file(path: Path) -> ModuleType:
    """An import could take stale bytecode for a file that was changed within a second, or hide a module of its name."""
    module = ModuleType(f"_momentumd_rules_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
