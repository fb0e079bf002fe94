"""Values that stand for arrays and numbers, and record what NumPy is asked to do with them."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from momentumd_server.devices.traced import ARITHMETIC, COMPARISONS, INPUTS, LOGIC, Operation, Trace

OPERATIONS_MAX = 1000  # Compiling takes longer with each.

_OTHER_NAMES = {
    "fabs": "absolute",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}


class Untraceable(Exception):
    """The function has done something that is not in the closed set. The message goes after its name."""


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise Untraceable(message)

    return refuse


class Tape:
    """The operations of one call, each of them once."""

    def __init__(self) -> None:
        self._places: dict[tuple[Any, ...], int] = {}

    def input(self, name: str, *which: int, is_array: bool) -> "Symbol":
        return Symbol(self, self._place_of((name, *which)), is_array)

    def record(self, name: str, *operands: "Symbol") -> "Symbol":
        place = self._place_of((name, *(each.place for each in operands)))
        return Symbol(self, place, any(each.is_array for each in operands), name in COMPARISONS or name in LOGIC)

    def number(self, value: object) -> "Symbol":
        """A comparison's outcome counts as 0 or 1."""
        if isinstance(value, Symbol):
            if value.tape is not self:
                raise Untraceable("keeps a value from one call to the next; use a slot")
            return self.record("where", value, self.number(1), self.number(0)) if value.is_truth else value
        if isinstance(value, np.ndarray | np.generic) and value.shape == ():
            value = value.item()
        if not isinstance(value, numbers.Real) or math.isnan(value):
            raise Untraceable(f"uses {value!r:.40} where a real number is needed")
        # As text, since 0.0 and -0.0 would be one key.
        return Symbol(self, self._place_of(("constant", repr(float(value)))), is_array=False)

    def truth(self, value: object) -> "Symbol":
        if isinstance(value, Symbol) and value.is_truth and value.tape is self:
            return value
        return self.record("not_equal", self.number(value), self.number(0))

    def trace(self, results: Sequence[object], number_count: int) -> Trace:
        """It has only what the results need, in an order that does not depend on that of the function's lines."""
        ends = [self.number(each).place for each in results]
        recorded, pending = list(self._places), ends[::-1]
        moved: dict[int, int] = {}
        operations: list[Operation] = []
        while pending:
            name, *operands = recorded[place := pending.pop()]
            if name not in INPUTS and (missing := [each for each in operands if each not in moved]):
                pending += [place, missing[0]]
            elif place not in moved:
                moved[place] = len(operations)
                operations.append((name, *(operands if name in INPUTS else (moved[each] for each in operands))))
        return Trace(operations, [moved[each] for each in ends], number_count)

    def _place_of(self, operation: tuple[Any, ...]) -> int:
        place = self._places.setdefault(operation, len(self._places))
        if place >= OPERATIONS_MAX:
            raise Untraceable(f"has more than {OPERATIONS_MAX} operations")
        return place


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """The mixin turns each operator into a call of `__array_ufunc__`."""

    def __init__(self, tape: Tape, place: int, is_array: bool, is_truth: bool = False) -> None:
        self.tape = tape
        self.place = place
        self.is_array = is_array  # It depends on a plane or the gradient.
        self.is_truth = is_truth

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> "Symbol":
        (out,) = options.pop("out", (None,))[:1]
        if method != "__call__":
            raise Untraceable(f"uses np.{ufunc.__name__}.{method}, but a rule works element by element")
        if options or not isinstance(out, Symbol | None):
            raise Untraceable(f"gives np.{ufunc.__name__} the option {min(options, default='out')!r}")
        result = self._apply(ufunc.__name__, operands)
        if out is None or not out.is_array:
            return result
        # `m += g` changes an array under all its names, but makes a new number.
        out.place, out.is_truth = result.place, result.is_truth
        return out

    def _apply(self, given_name: str, operands: Sequence[Any]) -> "Symbol":
        tape, name = self.tape, _OTHER_NAMES.get(given_name, given_name)
        are_truths = all(each.is_truth if isinstance(each, Symbol) else isinstance(each, bool) for each in operands)
        if name in LOGIC:
            if name != given_name and not are_truths:
                raise Untraceable("uses &, |, ^ or ~ on what is not a comparison")
            return tape.record(name, *map(tape.truth, operands))
        if name in ("add", "subtract", "negative") and are_truths:
            raise Untraceable("adds or subtracts comparisons, which NumPy does not count as numbers; use np.where")
        first, *others = map(tape.number, operands)
        exponent = operands[1] if name == "power" and not isinstance(operands[1], Symbol) else None
        if name == "square" or exponent == 2:  # As NumPy does: a general power is slow.
            return tape.record("multiply", first, first)
        if exponent == 0.5:
            return tape.record("sqrt", first)
        if name == "reciprocal":
            return tape.record("divide", tape.number(1), first)
        if name == "positive":
            return first.copy()
        if name not in ARITHMETIC and name not in COMPARISONS:
            raise Untraceable(f"uses np.{name}, which a rule cannot")
        return tape.record(name, first, *others)

    def __array_function__(
        self, function: Callable[..., Any], types: object, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> "Symbol":
        own = {np.where: self._where, np.clip: self._clip, np.copy: Symbol.copy}
        if function in own:
            return own[function](*arguments, **options)  # type: ignore[operator, no-any-return]
        if function in (np.zeros_like, np.ones_like) and len(arguments) == 1 and not options:
            return Symbol(self.tape, self.tape.number(function is np.ones_like).place, self.is_array)
        raise Untraceable(f"uses np.{function.__name__}, which a rule cannot")

    def _where(self, condition: object, *choices: object) -> "Symbol":
        if len(choices) != 2:
            raise Untraceable("uses np.where without two values to choose from")
        return self.tape.record("where", self.tape.truth(condition), *map(self.tape.number, choices))

    def _clip(self, value: object, a_min: object = None, a_max: object = None, **options: object) -> "Symbol":
        bounds = {"maximum": options.pop("min", a_min), "minimum": options.pop("max", a_max)}
        if options:
            raise Untraceable(f"gives np.clip the option {min(options)!r}")
        clipped = self.tape.number(value).copy()
        for name, bound in bounds.items():
            if bound is not None:
                clipped = self.tape.record(name, clipped, self.tape.number(bound))
        return clipped

    def clip(self, *bounds: object, **options: object) -> "Symbol":
        return self._clip(self, *bounds, **options)

    def copy(self) -> "Symbol":
        return Symbol(self.tape, self.place, self.is_array, self.is_truth)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # NumPy and Python look for optional methods.
            raise AttributeError(name)
        raise Untraceable(f"uses .{name}, but a rule works element by element, with operators and NumPy's functions")

    __bool__ = _refusal("branches on a value; use np.where, np.maximum or np.minimum")
    __float__ = __int__ = __index__ = _refusal("needs a value as a Python number; use NumPy's functions, not math's")
    __array__ = _refusal("makes an array of a value, but a rule works element by element")
    __getitem__ = __setitem__ = __len__ = __iter__ = _refusal("indexes a value, but a rule works element by element")
