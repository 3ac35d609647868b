"""Putting items into groups."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

_K = TypeVar("_K", bound=Hashable)
_T = TypeVar("_T")


def grouped(items: Iterable[_T], key: Callable[[_T], _K]) -> dict[_K, list[_T]]:
    """By key, in the order in which each first came. Unlike `itertools.groupby`, it needs no sorting."""
    groups: dict[_K, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def consecutive_runs(numbers: Iterable[int]) -> list[list[int]]:
    """The numbers in order, split at each gap: 0, 1, 5 gives [[0, 1], [5]]."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    return [[number for _, number in run] for _, run in runs]
