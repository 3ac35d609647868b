"""One metric's history in constant memory: the stored forms, and the accumulator behind them."""

import bisect
import itertools
import math
import operator
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

MAX_BUCKETS = 1024
LONGEST_RUN_S = 1e9
_SUMMARY_DIGITS = 3
_INF = math.inf


@dataclass(frozen=True)
class Summary:
    """Whole-run statistics, weighted by time. The percentiles are real readings, within 2% of exact."""

    count: int
    min: float
    mean: float
    p50: float
    p95: float
    max: float
    last: float | None = None
    covered_s: float | None = None
    """How much of the run the readings stand for."""


@dataclass(frozen=True)
class Series:
    """Bucket `i` starts `i * step_s` into the run. A bucket without a reading is None in all three."""

    step_s: float
    min: list[float | None]
    mean: list[float | None]
    max: list[float | None]

    def __post_init__(self) -> None:
        if not len(self.min) == len(self.mean) == len(self.max):
            raise ValueError("min, mean and max should have one length")
        if not 0.001 <= self.step_s <= 2 * LONGEST_RUN_S / max(len(self.mean), 1):
            raise ValueError("step_s is out of range")

    def between(self, from_s: float, to_s: float) -> list[float]:
        """The means of the buckets whose middles lie in that time, less the gaps."""
        return [value for value in self.mean[self.buckets(from_s, to_s)] if value is not None]

    def buckets(self, from_s: float, to_s: float) -> slice:
        return slice(*(max(math.ceil(t_s / self.step_s - 0.5), 0) for t_s in (from_s, to_s)))

    def coarsened(self, duration_s: float, points: int, digits: int) -> "Series":
        """At most `points` buckets for the run. Peaks are kept; the merged buckets count equally."""
        length_s = max(duration_s, (len(self.mean) - 1) * self.step_s)
        width = _merge_width(length_s, self.step_s, points)
        if width == 1:
            return self

        def merged(values: list[float | None], pick: Callable[[list[float]], float]) -> list[float | None]:
            groups = ([v for v in values[i : i + width] if v is not None] for i in range(0, len(values), width))
            return _rounded((pick(group) if group else None for group in groups), digits)

        mean = merged(self.mean, lambda group: sum(group) / len(group))
        return Series(self.step_s * width, merged(self.min, min), mean, merged(self.max, max))


class History:
    """Folds readings into at most MAX_BUCKETS buckets, which merge pairwise when they are full.

    A reading stands for the time since the one before it. After a gap it stands for one period only,
    so that no value is drawn or averaged over time in which nothing was read.
    """

    def __init__(self, step_s: float, period_s: float, digits: int = 0) -> None:
        self._step_s = step_s
        self._period_s = period_s
        self._longest_span_s = 2 * period_s + 1.0
        self._digits = digits
        self._scale = 10**digits
        self._low, self._high, self._sum, self._weight = (array("d") for _ in range(4))
        self._levels: dict[int, list[float]] = {}
        self._previous_s = -_INF
        self._count = 0
        self.last = 0.0

    def add(self, t_s: float, value: float, low: float, high: float) -> None:
        """Add a reading. `low` and `high` are its range, if the driver sampled between our polls."""
        span_s = t_s - self._previous_s
        unbroken = span_s <= self._longest_span_s
        weight_s = max(span_s if unbroken else min(self._period_s, t_s), 1e-6)
        while t_s >= self._step_s * MAX_BUCKETS:
            self._halve()

        index = int(t_s / self._step_s)
        size = len(self._low)
        if index < size:
            self._low[index] = min(self._low[index], low)
            self._high[index] = max(self._high[index], high)
            self._sum[index] += value * weight_s
            self._weight[index] += weight_s
        else:
            first = size if unbroken else index
            if first > size:
                self._append(first - size, _INF, -_INF, 0.0, 0.0)
            filled = index - first + 1
            self._append(filled, low, high, value * weight_s / filled, weight_s / filled)

        self._weigh(value, weight_s)
        self._previous_s = t_s
        self._count += 1
        self.last = value

    def extend(self, times_s: Sequence[float], values: Sequence[float]) -> None:
        """As `add` for each, but a bucket at a time: a day's log has millions of readings."""
        start = 0
        while start < len(values):
            self.add(times_s[start], values[start], values[start], values[start])
            end = bisect.bisect_left(times_s, len(self._low) * self._step_s, start + 1)
            times, run = times_s[start + 1 : end], values[start + 1 : end]
            spans_s = list(map(operator.sub, times, times_s[start:end]))
            if run and min(spans_s) > 0 and max(spans_s) <= self._longest_span_s:
                self._low[-1], self._high[-1] = min(self._low[-1], *run), max(self._high[-1], *run)
                self._sum[-1] += sum(map(operator.mul, run, spans_s))
                self._weight[-1] += sum(spans_s)
                for value, span_s in zip(run, spans_s, strict=True):
                    self._weigh(value, span_s)
                self._previous_s, self._count, self.last = times[-1], self._count + len(run), run[-1]
            else:
                for t_s, value in zip(times, run, strict=True):
                    self.add(t_s, value, value, value)
            start = end

    def interrupt(self) -> None:
        """Say that a reading was missed, so that the next one does not cover for it."""
        self._previous_s = -_INF

    def summary(self) -> Summary:
        covered_s = sum(self._weight)
        levels = sorted(self._levels.values())
        low, mean, p50, p95, high, last, covered_s = (
            round(figure, _SUMMARY_DIGITS)
            for figure in (
                min(self._low),
                sum(self._sum) / covered_s,
                _percentile(levels, 0.50 * covered_s),
                _percentile(levels, 0.95 * covered_s),
                max(self._high),
                self.last,
                covered_s,
            )
        )
        return Summary(self._count, low, mean, p50, p95, high, last, covered_s)

    def series(self, duration_s: float, points: int = MAX_BUCKETS) -> Series:
        """At most `points` buckets. Series of one run share a step, because `duration_s` decides it."""
        width = _merge_width(max(duration_s, self._previous_s), self._step_s, points)
        lows, highs, sums, weights = self._merged(width)
        means = [total / weight if weight else None for total, weight in zip(sums, weights, strict=True)]
        columns = [_rounded(column, self._digits) for column in (lows, means, highs)]
        if points == MAX_BUCKETS:  # let equal values share one object: it is most of our memory at the end
            shared: dict[float | None, float | None] = {}
            columns = [[shared.setdefault(value, value) for value in column] for column in columns]
        return Series(self._step_s * width, *columns)

    def _weigh(self, value: float, weight_s: float) -> None:
        # Seven significant bits keep the table of levels small whatever the values are.
        level = int(value * self._scale)
        if (spare := level.bit_length() - 7) > 0:
            level = level >> spare << spare
        if entry := self._levels.get(level):
            entry[1] += weight_s
        else:
            self._levels[level] = [value, weight_s]

    def _append(self, buckets: int, low: float, high: float, total: float, weight: float) -> None:
        for _ in range(buckets):
            self._low.append(low)
            self._high.append(high)
            self._sum.append(total)
            self._weight.append(weight)

    def _halve(self) -> None:
        self._low, self._high, self._sum, self._weight = (array("d", column) for column in self._merged(2))
        self._step_s *= 2

    def _merged(self, width: int) -> list[Sequence[float]]:
        columns: list[Sequence[float]] = [self._low, self._high, self._sum, self._weight]
        while width > 1:
            lows, highs, sums, weights = map(_pairs, columns, (_INF, -_INF, 0.0, 0.0))
            # Every live snapshot comes through here, and a comparison is three times as fast as min().
            columns = [
                [a if a < b else b for a, b in lows],
                [a if a > b else b for a, b in highs],
                [a + b for a, b in sums],
                [a + b for a, b in weights],
            ]
            width //= 2
        return columns


def _pairs(values: Sequence[float], empty: float) -> Iterable[tuple[float, float]]:
    one_by_one = iter(values)
    return itertools.zip_longest(one_by_one, one_by_one, fillvalue=empty)


def _merge_width(duration_s: float, step_s: float, points: int) -> int:
    width = 1
    while duration_s >= step_s * width * points:
        width *= 2
    return width


def _rounded(values: Iterable[float | None], digits: int) -> list[float | None]:
    """No value here is negative. Whole numbers become ints, which are a third of the size to store."""
    if not digits:
        return [None if v is None or not 0 <= v < _INF else int(v + 0.5) for v in values]
    scale = 10**digits
    return [None if v is None or not 0 <= v < _INF else int(v * scale + 0.5) / scale for v in values]


def _percentile(levels: list[list[float]], wanted_s: float) -> float:
    for value, weight_s in levels:
        wanted_s -= weight_s
        if wanted_s <= 0:
            return value
    return levels[-1][0]
