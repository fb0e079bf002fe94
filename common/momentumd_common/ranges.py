"""Sets of a group's elements, as lists of ranges of its shards. The lists are in order, and their ranges apart."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Range(NamedTuple):
    shard: int
    start: int
    stop: int
    is_value: bool = False  # Its elements are new values, and not a gradient or a change.

    @property
    def size(self) -> int:
        return self.stop - self.start


def joined(parts: Iterable[Range]) -> list[Range]:
    """Takes them in any order. Those that overlap must agree in `is_value`."""
    ranges: list[Range] = []
    for each in sorted(parts):
        last = ranges[-1] if ranges else None
        if last and (last.shard, last.is_value) == (each.shard, each.is_value) and each.start <= last.stop:
            ranges[-1] = last._replace(stop=max(each.stop, last.stop))
        elif each.size:
            ranges.append(each)
    return ranges


def without(ranges: Iterable[Range], others: Sequence[Range]) -> list[Range]:
    """Returns the parts of `ranges` that `others` do not cover."""
    parts = []
    for each in ranges:
        start = each.start
        index = bisect_right(others, (each.shard, start), key=lambda other: (other.shard, other.stop))
        while index < len(others) and others[index][:2] < (each.shard, each.stop):
            if start < others[index].start:
                parts.append(each._replace(start=start, stop=others[index].start))
            start, index = others[index].stop, index + 1
        if start < each.stop:
            parts.append(each._replace(start=start))
    return parts


def within(ranges: Sequence[Range], others: Sequence[Range]) -> list[Range]:
    """Returns the parts of `ranges` that `others` cover."""
    return without(ranges, without(ranges, others))
