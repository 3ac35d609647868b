"""Finds where a series of runs moved to a new level, and names no change in noise."""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

# One odd run is a spike. Two in a row, after three that agree, may be a change.
MIN_BEFORE, MIN_AFTER = 3, 2
MAX_RUNS_JUDGED = 200
# A shift must be this many standard errors, and more where few runs tell how large the noise is. With these, under
# one noisy series in a hundred is said to change: tests/runs/test_trends.py measures it.
_MIN_ERRORS, _FEW_RUNS_ERRORS = 4.5, 30.0
_MAX_DEPTH = 2


class Shift(NamedTuple):
    first: int
    """The index of the first value at the new level."""
    before: float
    after: float


def latest_shift(values: Sequence[float], *, min_share: float = 0, min_size: float = 0) -> Shift | None:
    """The last lasting change of level, if it is at least `min_size`, and `min_share` of the higher level."""
    start = max(len(values) - MAX_RUNS_JUDGED, 0)
    edges = [start, *_splits(_despiked(values), start, len(values), _MAX_DEPTH), len(values)]
    # The split that is least sure goes first, and its two sides then count as one level.
    while len(edges) > 2:
        sides = [(values[a:b], values[b:c]) for a, b, c in zip(edges, edges[1:], edges[2:], strict=False)]
        scores = [_score(before, after, min_share, min_size) for before, after in sides]
        if min(scores) >= 1:
            shift = Shift(edges[-2], median(sides[-1][0]), median(sides[-1][1]))
            return None if _is_routine(shift, values[start : edges[-3]], len(values) - shift.first) else shift
        del edges[1 + scores.index(min(scores))]
    return None


def _is_routine(shift: Shift, earlier: Sequence[float], runs_since: int) -> bool:
    """Whether it has gone between these two levels before, as at each weekend, and may yet go back."""
    near = abs(shift.after - shift.before) / 4
    visits = (sum(abs(value - level) < near for value in earlier) for level in (shift.before, shift.after))
    return min(visits) >= runs_since


def _despiked(values: Sequence[float]) -> list[float]:
    """The median of each three neighbours, which takes a lone spike out and leaves a step where it is."""
    middle = [sorted(three)[1] for three in zip(values, values[1:], values[2:], strict=False)]
    return [middle[0], *middle, middle[-1]] if middle else list(values)


def _splits(values: Sequence[float], start: int, end: int, depth: int) -> list[int]:
    """Binary segmentation: the split that explains the most variance, and then each side's own."""
    count, sums = end - start, list(accumulate(values[start:end], initial=0.0))
    if not depth or count < MIN_BEFORE + MIN_AFTER:
        return []
    left = max(
        range(MIN_BEFORE, count - MIN_AFTER + 1),
        key=lambda left: (sums[left] - sums[-1] * left / count) ** 2 / (left * (count - left)),
    )
    split = start + left
    return [*_splits(values, start, split, depth - 1), split, *_splits(values, split, end, depth - 1)]


def _score(before: Sequence[float], after: Sequence[float], min_share: float, min_size: float) -> float:
    """From 1 up, the two differ by more than their noise explains."""
    old, new = median(before), median(after)
    size, count = abs(new - old), len(before) + len(after)
    if len(before) < MIN_BEFORE or not size or size < max(min_size, min_share * max(old, new)):
        return 0
    # A level that it kept coming back to, as a weekly full run does, is not new.
    if sum(abs(value - new) < abs(value - old) for value in before) > max(len(before) // 10, len(before) > 4):
        return 0
    if sum(abs(value - old) < abs(value - new) for value in after) > len(after) // 5:
        return 0
    squares = sorted([*((value - old) ** 2 for value in before), *((value - new) ** 2 for value in after)])
    squares = squares[: len(squares) - (count >= 8)]  # less one spike
    error = math.sqrt(sum(squares) / (len(squares) - 2) * (1 / len(before) + 1 / len(after)))
    return size / error / (_MIN_ERRORS + _FEW_RUNS_ERRORS / (count - 2)) if error else math.inf
