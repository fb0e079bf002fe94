"""The formulas of the operator's rules, which are written from their traces.

A trace names only the operations of this file, so none of the operator's code runs in a kernel or in the XLA process.
What each operation means is part of the stored format.
"""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from momentumd_server.devices import formulas

# An operation's name, and then its operands, which are places of earlier ones. An input has a number in their place.
Operation: TypeAlias = Sequence[Any]

INPUTS = {"plane": "planes[{}]", "gradient": "k[0] * grad", "number": "k[1 + {}]", "constant": "constant({}, like)"}
# By NumPy's names. `xp` is NumPy under Numba, and its counterpart under XLA.
ARITHMETIC = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    **{name: f"xp.{name}({{}})" for name in ("absolute", "sign", "sqrt", "exp", "expm1", "log", "log1p", "tanh")},
    **{name: f"xp.{name}({{}}, {{}})" for name in ("power", "maximum", "minimum")},
}
COMPARISONS = {
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "greater": "{} > {}",
    "greater_equal": "{} >= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
}
LOGIC = {"logical_and": "{} & {}", "logical_or": "{} | {}", "logical_xor": "{} ^ {}", "logical_not": "~{}"}
_TEXTS = ARITHMETIC | COMPARISONS | LOGIC | {"where": "where({}, {}, {})"}

IDLE = "idle"  # The kernel that changes nothing, however many slots there are.


class Trace(NamedTuple):
    """Plain data, which goes to the XLA process as JSON."""

    operations: Sequence[Operation]
    results: Sequence[int]  # For each plane, a place in `operations`.
    numbers: int  # The length of `Rule.numbers`.


# By `Rule.kernel`. That has the trace's digest in it, so an entry never changes, here or in a cache of compiled code.
TRACES: dict[str, Trace] = {}


def formula_for(kernel: str, xp: ModuleType) -> formulas.Formula:
    """Of any rule, built in or not."""
    if kernel == IDLE:
        return formulas.Formula(_idle, slots=0, numbers=0)
    if kernel not in TRACES:
        return formulas.FORMULAS[kernel]
    trace = TRACES[kernel]
    scope: dict[str, Any] = {name: getattr(formulas, name) for name in ("where", "constant", "flushed", "spread")}
    scope |= {"__name__": __name__, "xp": xp, "inf": math.inf}
    exec(_source(kernel, trace), scope)
    return formulas.Formula(scope[kernel], slots=len(trace.results) - 1, numbers=trace.numbers)


def _idle(planes: formulas.Values, grad: formulas.Value, k: formulas.Values) -> formulas.Values:
    return planes


def _source(kernel: str, trace: Trace) -> str:
    """The function has the kernel's name, or two that Numba loads from its cache could have one symbol."""
    lines = [f"def {kernel}(planes, grad, k):", "like = planes[0]"]
    for place, (name, *operands) in enumerate(trace.operations):
        if name in INPUTS:
            lines.append(f"v{place} = " + INPUTS[name].format(*operands))
        else:
            lines.append(f"v{place} = " + _TEXTS[name].format(*(f"v{each}" for each in operands)))
    values, *slots = (f"spread(v{place}, like)" for place in trace.results)
    lines.append(f"return ({values}, {', '.join(f'flushed({each}, like)' for each in slots)})")
    return "\n    ".join(lines)
