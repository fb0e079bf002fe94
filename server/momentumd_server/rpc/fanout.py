"""Runs calls to many tasks at once."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import starmap
from typing import TypeVar

from momentumd_protos.errors import Error

A = TypeVar("A")
T = TypeVar("T")

PACE_S = 0.002
_ERRORS_SHOWN = 8


async def outcomes_of(calls: Iterable[Awaitable[T]]) -> list[T | Error]:
    async def outcome(call: Awaitable[T]) -> T | Error:
        try:
            return await call
        except Error as error:
            return error

    return await asyncio.gather(*map(outcome, calls))


async def paced_outcomes_of(call: Callable[[A], Awaitable[T]], arguments: Iterable[A]) -> list[T | Error]:
    """For chores. Starting a thousand calls in one go would keep requests off the loop for a third of a second."""

    async def in_turn(turn: int, argument: A) -> T:
        await asyncio.sleep(turn * PACE_S)
        return await call(argument)

    return await outcomes_of(starmap(in_turn, enumerate(arguments)))


async def results_of(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Or one error, which names every task that failed."""
    outcomes = await outcomes_of(calls)
    if errors := [each for each in outcomes if isinstance(each, Error)]:
        raise _joined(errors)
    return [each for each in outcomes if not isinstance(each, Error)]


def _joined(errors: Sequence[Error]) -> Error:
    first = min(errors, key=lambda error: error.code_name in ("UNAVAILABLE", "DEADLINE_EXCEEDED"))
    more = f"; and {len(errors) - _ERRORS_SHOWN} more tasks" if len(errors) > _ERRORS_SHOWN else ""
    return type(first)("; ".join(map(str, errors[:_ERRORS_SHOWN])) + more, first.reason)
