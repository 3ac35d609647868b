"""An `nvidia-smi --query-gpu=... --format=csv` log, or our own file of samples, folded into a Recording."""

import collections
import contextlib
import io
import itertools
import json
import statistics
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import BinaryIO

from gpucal_flow.record.errors import GpucalError
from gpucal_flow.record.model import Context, Device, Recording
from gpucal_flow.stores.files import BASE64_START
from gpucal_flow.stores.log_fold import Fold
from gpucal_flow.stores.log_rows import NEITHER, Entry, LogRows
from gpucal_flow.stores.log_times import CLOCK_STEP_S, Clock
from gpucal_flow.stores.tables import Table

# The interval, the order of the rows and the GPUs in a poll are judged from this many rows.
_HEAD_ROWS = 4000
# Rows that a spreadsheet has sorted by something else must be held to be put back, at about 1 kB each.
_MOST_ROWS_TO_SORT = 100_000
_SHORTEST_INTERVAL_S = 0.001


def is_log(file: io.BufferedReader) -> bool:
    """Whether it starts like anything but a profile or a page. It looks ahead and reads nothing."""
    start = file.peek(4096)
    if start.startswith(b"\x1f\x8b"):
        with contextlib.suppress(zlib.error):
            start = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(start, 4096)
    text = start.decode(json.detect_encoding(start), "replace").lstrip()
    return bool(text) and not text.startswith(("{", "<", BASE64_START))


def read_log(
    file: BinaryIO, name: str, columns: str | Sequence[str] | None = None, interval_s: float | None = None
) -> Recording:
    """`columns` takes the place of a header, and `interval_s` that of a time column."""
    try:
        table = Table(file)
    except GpucalError as error:
        raise GpucalError(f"{NEITHER}: {error}") from None
    rows = LogRows(table, columns)
    is_timed = "time" in rows.layout.columns
    if is_timed == (interval_s is not None):
        raise GpucalError(
            "it has its own times, so leave --interval out"
            if is_timed
            else "it has no timestamp column: give the seconds between polls with --interval (in Python, interval=)"
        )
    entries = iter(rows) if interval_s is None else _timed(rows, interval_s)
    head = list(itertools.islice(entries, _HEAD_ROWS))
    if not _is_in_order(head, rows.clock):
        head = _sorted(itertools.chain(head, entries))
    if not head[0].who and (gpus := _gpus_in_a_poll(head, rows.clock.resolution_s)) > 1:
        rows.notes.append(f"No column names the GPU. Rows come {gpus} at a time, and were taken in that order.")
        entries = _numbered(itertools.chain(head, entries), gpus, _longest_pause_s(head) / 2)
        head = list(itertools.islice(entries, _HEAD_ROWS))

    fold = Fold(rows, table.number, interval_s or _interval_s(head, rows.clock.resolution_s), head[0].seconds)
    for entry in itertools.chain(head, entries):
        fold.add(entry)
    recording = fold.recording()
    if columns and any(map(_uses_more_than_it_has, recording.devices)):
        raise GpucalError("memory.used is always above memory.total: check the order of --columns")
    return replace(recording, context=Context(task=name))


def _uses_more_than_it_has(device: Device) -> bool:
    used = device.summary.get("memory_used_mib")
    return bool(used and device.memory_total_mib and used.min > device.memory_total_mib + 1)


def _timed(entries: Iterable[Entry], interval_s: float) -> Iterator[Entry]:
    polls: collections.Counter[tuple[str, ...]] = collections.Counter()
    for entry in entries:
        yield entry._replace(seconds=polls[entry.who] * interval_s)
        polls[entry.who] += 1


def _steps_s(head: list[Entry]) -> list[float]:
    """From each of a GPU's rows to its next."""
    by_gpu = collections.defaultdict(list)
    for entry in head:
        by_gpu[entry.who].append(entry.seconds)
    return [b - a for times in by_gpu.values() for a, b in itertools.pairwise(times)]


def _is_in_order(head: list[Entry], clock: Clock) -> bool:
    steps = _steps_s(head)
    back = [-step for step in steps if step < 0]
    return 10 * len(back) <= max(len(steps), 10) and all(s <= CLOCK_STEP_S or clock.has_wrapped(s) for s in back)


def _sorted(entries: Iterable[Entry]) -> list[Entry]:
    held = list(itertools.islice(entries, _MOST_ROWS_TO_SORT + 1))
    if len(held) > _MOST_ROWS_TO_SORT:
        raise GpucalError(f"it has over {_MOST_ROWS_TO_SORT:,} rows, out of order; sort them by time, the oldest first")
    return sorted(held, key=lambda entry: entry.seconds)


def _interval_s(head: list[Entry], resolution_s: float) -> float:
    steps = _steps_s(head[:_HEAD_ROWS])
    forward = [step for step in steps if step > 0]
    typical_s = statistics.median(forward) if forward else min(resolution_s, 60.0) if steps else 1.0
    if steps and typical_s <= 1.01 * resolution_s:  # several polls may share a stamp
        typical_s *= max(len(forward), 1) / len(steps)
    return max(float(f"{typical_s:.3g}"), _SHORTEST_INTERVAL_S)


def _longest_pause_s(head: list[Entry]) -> float:
    """Between two rows, leaving out the odd stall."""
    steps = sorted(_steps_s(head), reverse=True)
    return steps[len(steps) // 50] if steps else 0.0


def _gpus_in_a_poll(head: list[Entry], resolution_s: float) -> int:
    """With no column that names the GPU, the rows of one poll still stand close together in time."""
    pause_s = _longest_pause_s(head)
    starts = [0, *(i + 1 for i, step in enumerate(_steps_s(head)) if step > pause_s / 2), len(head)]
    sizes = [b - a for a, b in itertools.pairwise(starts)]
    size, polls = collections.Counter(sizes).most_common(1)[0]
    if pause_s <= 1.01 * resolution_s and resolution_s >= 1 and statistics.median(sizes) > 1:
        raise GpucalError(
            f"line {head[0].line}: rows share a time, and could be several GPUs or several polls; add an index column"
        )
    return size if len(sizes) > 1 and polls >= 0.8 * (len(sizes) - 1) and polls > 1 else 1


def _numbered(entries: Iterable[Entry], gpus: int, pause_s: float) -> Iterator[Entry]:
    position, previous_s = -1, 0.0
    for entry in entries:
        position = 0 if abs(entry.seconds - previous_s) > pause_s else (position + 1) % gpus
        previous_s = entry.seconds
        yield entry._replace(who=(str(position),))
