"""A log in which no column names the GPU: whether its rows are one GPU's, or several GPUs' by turns.

A rhythm in the times only raises the question: one GPU's logger may pause at every 30th poll. The rows must answer it.
"""

import collections
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gpucal_flow.model.metrics import METRICS
from gpucal_flow.storage.logs.columns import Values
from gpucal_flow.storage.logs.rows import LogEntry
from gpucal_flow.util.errors import GpucalError

# nvidia-smi goes from one GPU to the next in milliseconds. Rows that are about a second apart are polls.
_MAX_STEP_S = 0.9
# The driver renews no reading this fast, so rows this close that keep differing are not one GPU's.
_SAME_READING_S = 0.015
_MAX_GPUS = 16
# Chance seldom keeps one row's reading above its neighbour's for this many polls.
_MIN_POLLS = 12
_NEARLY_ALL = 0.9
_FIXED = ("name", "memory_total")


class Polls(NamedTuple):
    gpus: int = 1
    pause_s: float = 0.0
    """Between two groups of rows, if they come in groups."""
    ambiguity: str | None = None


def polls_of(head: list[LogEntry], resolution_s: float, number: Callable[[str], float | None]) -> Polls:
    steps_s = [b.seconds - a.seconds for a, b in itertools.pairwise(head)]
    pause_s = sorted(steps_s, reverse=True)[len(steps_s) // 50] if steps_s else 0.0  # leaving out the odd stall
    starts = [0, *(i + 1 for i, step_s in enumerate(steps_s) if step_s > pause_s / 2), len(head)]
    groups = [head[a:b] for a, b in itertools.pairwise(starts)]
    size = collections.Counter(map(len, groups)).most_common(1)[0][0]
    if pause_s <= 1.01 * resolution_s and resolution_s >= 1 and statistics.median(map(len, groups)) > 1:
        raise GpucalError(
            f"line {head[0].line}: rows share a time, and could be several GPUs or several polls; add an index column"
        )
    whole = [group for group in groups if len(group) == size]
    if 1 < size <= _MAX_GPUS and len(whole) >= max(0.8 * (len(groups) - 1), 2):
        step_s = statistics.median((group[-1].seconds - group[0].seconds) / (size - 1) for group in whole)
        is_instant = step_s + resolution_s <= _SAME_READING_S
        if _cards_differ(whole[0]):
            return Polls(size, pause_s)
        if step_s < _MAX_STEP_S:
            if _each_has_a_header(whole) or _readings_differ(whole, is_instant, number):
                return Polls(size, pause_s)
            return Polls(1, pause_s, f"Rows come {size} at a time, but nothing in them tells {size} GPUs apart.")
    return unnamed(head)


def unnamed(head: list[LogEntry]) -> Polls:
    """The polls of rows whose times show no grouping."""
    return Polls(ambiguity="The rows describe cards of more than one kind." if _cards_differ(head) else None)


def numbered(entries: Iterable[LogEntry], polls: Polls) -> Iterator[LogEntry]:
    position, previous_s = -1, 0.0
    for entry in entries:
        position = 0 if abs(entry.seconds - previous_s) > polls.pause_s / 2 else (position + 1) % polls.gpus
        previous_s = entry.seconds
        yield entry._replace(gpu_key=(str(position),))


def _cards_differ(entries: list[LogEntry]) -> bool:
    def cells(role: str) -> Iterator[str]:
        return (entry.cells[entry.layout.columns[role].place] for entry in entries if role in entry.layout.columns)

    return any(
        len({"".join(cell.split()) for cell in cells(role) if any(map(str.isdigit, cell))}) > 1 for role in _FIXED
    )


def _each_has_a_header(groups: list[list[LogEntry]]) -> bool:
    """Whether every group follows a header, as when a shell loop starts nvidia-smi for each poll."""
    return all(group[0].follows_header for group in groups[1:])


def _readings_differ(groups: list[list[LogEntry]], is_instant: bool, number: Callable[[str], float | None]) -> bool:
    """Whether some two neighbours differ poll after poll, as one GPU's readings would not."""
    layout = groups[0][0].layout
    groups = [group for group in groups if all(entry.layout is layout for entry in group)][:200]
    for column in (column for role, column in layout.columns.items() if role in METRICS):
        values = Values(column, number)
        try:
            by_place = list(zip(*([values[entry.cells[column.place]] for entry in g] for g in groups), strict=True))
        except GpucalError:  # reading the rows will say on which line
            return False
        for ones, others in itertools.pairwise(by_place):
            pairs = [(a, b) for a, b in zip(ones, others, strict=True) if isinstance(a, float) and isinstance(b, float)]
            above, below = sum(a > b for a, b in pairs), sum(a < b for a, b in pairs)
            differing = above + below if is_instant else max(above, below) * (len(groups) >= _MIN_POLLS)
            if differing >= _NEARLY_ALL * len(groups):
                return True
    return False
