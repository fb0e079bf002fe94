"""Cuts a model into fragments of one size, which take the group's rounds in turn."""

from collections.abc import Sequence
from typing import TypeAlias

from momentumd._adapter_core.model import Tensor

# The tensors that have elements in a fragment, and which of those are in this process's span. That may be none.
Fragment: TypeAlias = dict[str, slice]


def cut(tensors: Sequence[Tensor], count: int) -> list[Fragment]:
    """Every `count`th tensor goes together, so that each fragment has some of every depth.

    They are laid end to end in that order and cut evenly, which splits fewer than `count` of them.
    """
    total = sum(tensor.size for tensor in tensors)
    fragments: list[Fragment] = [{} for _ in range(count)]
    offset = 0
    for tensor in (tensor for first in range(count) for tensor in tensors[first::count]):
        for index, fragment in enumerate(fragments):
            start, stop = (total * each // count - offset for each in (index, index + 1))
            if max(start, 0) < min(stop, tensor.size):
                span = tensor.span
                start, stop = (min(max(each - span.start, 0), len(span)) for each in (start, stop))
                fragment[tensor.name] = slice(start, stop)
        offset += tensor.size
    return fragments


def turns_between(fragment: int, count: int, first: int, last: int) -> int:
    """Returns how many of the rounds between two versions were that fragment's."""
    return max((last - 1 - fragment) // count - (first - 1 - fragment) // count, 0)
