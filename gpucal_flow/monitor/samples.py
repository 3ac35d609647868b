"""Streams every reading to a CSV file, for those who want more than the bounded history."""

import contextlib
import csv
import io
import os
import queue
import re
import threading
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

from gpucal_flow.model.metrics import METRICS
from gpucal_flow.model.reading import Reading
from gpucal_flow.processes.descriptors import Descriptor
from gpucal_flow.processes.threads import start_with_signals_blocked
from gpucal_flow.util.errors import describe, warn

_COLUMNS = (
    *("timestamp", "elapsed_s", "subject", "simulated"),
    *(key for key in METRICS if key != "xid_events"),
    *("utilization_min_pct", "utilization_max_pct"),
)
# The driver's text must not become a spreadsheet's formula, nor start a cell under any separator. No real id has these.
_UNSAFE = re.compile(r"^\W|[^\w:./-]")
# Polls wait in memory. Both must be passed: a step that has held the GIL leaves many polls, or a long silence.
_MAX_WAITING, _STUCK_S = 1000, 60.0
_CLOSE_DEADLINE_S = 4.0


class SampleFile:
    """A row for each poll of each GPU and of the host. The first failure costs one warning, and the file.

    A thread of its own writes them, so that storage that is stuck does not keep the monitor from its sampler.
    """

    def __init__(self, path: Path, started_at: datetime, simulated: bool) -> None:
        self._path = path
        self._started_at = started_at
        self._simulated = simulated
        self._waiting: queue.SimpleQueue[list[Reading]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._written_s = time.monotonic()
        self._failed = False

    def write(self, readings: list[Reading]) -> None:
        if self._failed or not readings:
            return
        self._waiting.put(readings)
        if self._waiting.qsize() > _MAX_WAITING and time.monotonic() - self._written_s > _STUCK_S:
            self._fail(f"no answer in {_STUCK_S:g} s")
        elif self._thread is None:
            try:
                self._thread = start_with_signals_blocked(
                    threading.Thread(target=self._run, name="gpucal-samples", daemon=True)
                )
            except RuntimeError as error:
                self._fail(describe(error))

    def close(self) -> None:
        self._waiting.put([])
        if self._thread and not self._failed:
            self._thread.join(_CLOSE_DEADLINE_S)
            if self._thread.is_alive():
                self._fail(f"no answer in {_CLOSE_DEADLINE_S:g} s")

    def _run(self) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            file = self._open(os.O_TRUNC)
            try:
                for text in self._texts():
                    if not file.is_ours:
                        file = self._open(os.O_APPEND)
                    file.write(text.encode())
                    self._written_s = time.monotonic()
            finally:
                file.close()
        except OSError as error:
            self._fail(describe(error))

    def _open(self, flag: int) -> Descriptor:
        flags = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0) | flag
        return Descriptor(os.open(self._path, flags, 0o666), self._path)

    def _texts(self) -> Iterator[str]:
        """All that is waiting at once, so that slow storage keeps up."""
        yield ",".join(_COLUMNS) + "\r\n"
        while True:
            polls = [self._waiting.get() for _ in range(self._waiting.qsize() or 1)]
            text = io.StringIO()
            rows = (self._row(reading) for poll in polls for reading in poll)
            csv.DictWriter(text, _COLUMNS, extrasaction="ignore").writerows(rows)
            yield text.getvalue()
            if not polls[-1]:
                return

    def _fail(self, cause: str) -> None:
        if not self._failed:
            self._failed = True
            warn(f"no more samples go to {self._path}; the profile is not affected ({cause})")

    def _row(self, reading: Reading) -> dict[str, object]:
        row: dict[str, object] = {
            "timestamp": (self._started_at + timedelta(seconds=reading.t_s)).isoformat(timespec="milliseconds"),
            "elapsed_s": round(reading.t_s, 3),
            "subject": _UNSAFE.sub("_", reading.subject),
            "simulated": str(self._simulated).lower(),
        }
        for key, value in reading.values.items():
            if isinstance(value, (int, float)):
                row[key] = round(value, 3)
            elif key == "utilization_pct":
                row[key], row["utilization_min_pct"], row["utilization_max_pct"] = (round(v, 3) for v in value)
            else:
                row[key] = round(value[0], 3)
        return row


def path_for_task(path: Path, task: str) -> Path:
    """Tasks of one step share its `samples_path`, so one that finds it taken adds its own name."""
    if _claim(path):
        return path
    return path.with_name(f"{path.stem}-{re.sub(r'[^A-Za-z0-9_.]+', '-', task)}{path.suffix}")


def _claim(path: Path) -> bool:
    with contextlib.suppress(OSError):  # any other fault is reported when the first sample is written
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return not path.is_file()
    return True
