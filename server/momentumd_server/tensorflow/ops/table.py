"""The table of ops. Each is one function, which is called as its signature in signatures.txt suggests.

- Positional parameters are the op's inputs, in order: an array for each, or a list of them for a list argument.
  One that is annotated `Variable` or `Handle` gets that, whether it came as a resource or as a reference. Their
  dtypes have been checked against the node's attributes.
- Keyword-only parameters get the attributes of those names: a NumPy dtype for a type, `bytes` for a string, an array
  for a tensor, and for a shape a tuple with -1 for unknown lengths, or None. One named `site` gets the `Site`.
  An attribute that does not suit its parameter's annotation is refused.
- It returns its output, or a tuple if the op has several, with a list for a list argument. Each is converted to the
  dtype that the signature gives. An op that outputs its first input as a reference returns None.
- A plain function must be pure: it runs on a thread if its inputs are large. A coroutine runs on the event loop, and
  uses `compute` for what may take long.
- It changes no input, and calls `bounded` before making anything much larger than its inputs. ValueError, IndexError
  and the like become INVALID_ARGUMENT.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from momentumd_server.tensorflow.resources import Resources

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Facilities:
    """What the daemon lets ops use."""

    checkpoint_root: Path | None
    shut_down_tpu_system: Callable[[], Awaitable[bool]]


@dataclass(frozen=True)
class Site:
    """The node that an op is run for."""

    name: str
    device: str
    resources: Resources
    facilities: Facilities
    state: dict[str, Any] = field(default_factory=dict)  # The node's own, from one run to the next.


@dataclass(frozen=True)
class Entry:
    function: Callable[..., Any]
    waits: bool
    heavy: bool
    only: Mapping[str, object]


OPS: dict[str, Entry] = {}


def op(*names: str, waits: bool = False, heavy: bool = False, only: Mapping[str, object] = {}) -> Callable[[F], F]:
    """Enters a function under each name.

    `waits`: the coroutine may wait for another step, so the graph's other nodes must run meanwhile.
    `heavy`: it can take long although its inputs are small, so it always gets a thread.
    `only`: attributes of which just this value is implemented. A graph with another is refused before it runs.
    """

    def enter(function: F) -> F:
        for name in names:
            assert name not in OPS, name
            OPS[name] = Entry(function, waits, heavy, only)
        return function

    return enter
