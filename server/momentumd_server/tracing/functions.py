"""Traces one of the operator's functions, and says where and why if it cannot be a rule."""

import hashlib
import inspect
import json
import traceback
from types import FunctionType
from typing import NamedTuple

from momentumd_common.errors import InvalidArgument
from momentumd_common.rule_definitions import SUPPLIED, Arguments, Definition, checked_identifier
from momentumd_server.devices.traced import Trace
from momentumd_server.tracing.symbols import Tape, Untraceable


class _Signature(NamedTuple):
    slots: list[str]
    supplied: list[str]
    parameters: tuple[str, ...]  # Sorted, so that their order in the function does not matter.
    defaults: Arguments


def trace_rule(name: str, function: FunctionType) -> tuple[Definition, Trace]:
    try:
        return _trace_rule(name, function)
    except Exception as error:
        code = getattr(inspect.unwrap(function), "__code__", function.__code__)
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == code.co_filename]
        where = f"{code.co_filename}, line {frames[-1].lineno if frames else code.co_firstlineno}"
        raise InvalidArgument(f"the rule {name!r} ({where}) {_reason(error)}", "BAD_RULE") from None


def _reason(error: Exception) -> str:
    if isinstance(error, Untraceable):
        return str(error)
    if isinstance(error, InvalidArgument):
        return f"is refused: {error}"
    return f"raised {type(error).__name__}: {' '.join(str(error).split())}"


def _trace_rule(name: str, function: FunctionType) -> tuple[Definition, Trace]:
    signature = _signature_of(function)
    trace = _trace(function, signature)
    if _trace(function, signature) != trace:
        raise Untraceable("does other arithmetic at each call, so a journal could not be replayed through it")
    counts_steps = "step" in signature.supplied
    # Manifests keep the digest, so what goes into it is part of the stored format.
    described = json.dumps([trace, counts_steps, signature.parameters, dict(signature.defaults)])
    digest = hashlib.sha256(described.encode()).hexdigest()[:32]
    return Definition(name, digest, len(signature.slots), counts_steps, signature.parameters, signature.defaults), trace


def _signature_of(function: FunctionType) -> _Signature:
    given = inspect.signature(function).parameters.values()
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in given):
        raise Untraceable("takes *args or **kwargs; name each slot and number")
    planes = [each for each in given if each.kind is not each.KEYWORD_ONLY]
    if len(planes) < 2:
        raise Untraceable("must take the values and the gradient first; a helper's name must start with _")
    for each in planes:
        if each.name in SUPPLIED or each.default is not each.empty:
            raise Untraceable(f"takes {each.name} as an array; numbers go after a *, as in (w, g, m, *, lr)")
    keywords = {each.name: each for each in given if each.kind is each.KEYWORD_ONLY}
    parameters = sorted(checked_identifier(name, "an argument's name") for name in keywords if name not in SUPPLIED)
    defaults = {name: keywords[name].default for name in parameters}
    return _Signature(
        slots=[each.name for each in planes[2:]],
        supplied=[name for name in SUPPLIED if name in keywords],
        parameters=tuple(parameters),
        defaults=Arguments({name: each for name, each in defaults.items() if each is not inspect.Parameter.empty}),
    )


def _trace(function: FunctionType, signature: _Signature) -> Trace:
    tape = Tape()
    values, *slots = (tape.input("plane", plane, is_array=True) for plane in range(1 + len(signature.slots)))
    names = (*SUPPLIED, *signature.parameters)  # The order of `Custom.numbers`.
    taken = (*signature.supplied, *signature.parameters)
    numbers = {name: tape.input("number", names.index(name), is_array=False) for name in taken}
    returned = function(values, tape.input("gradient", is_array=True), *slots, **numbers)
    results = returned if isinstance(returned, tuple | list) else [] if returned is None else [returned]
    if len(results) != 1 + len(slots):
        wanted = ", ".join(["the values", *signature.slots])
        raise Untraceable(f"must return {1 + len(slots)} ({wanted}), but returns {len(results)}")
    return tape.trace(results, len(names))
