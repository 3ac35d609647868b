"""Streams every reading to a CSV file, for those who want more than the bounded history."""

import contextlib
import csv
from datetime import datetime, timedelta
from pathlib import Path
from typing import TextIO

from gpucal_flow.record.errors import describe, warn
from gpucal_flow.record.metrics import METRICS
from gpucal_flow.record.reading import Reading

_COLUMNS = (
    *("timestamp", "elapsed_s", "subject", "simulated"),
    *(key for key in METRICS if key != "xid_events"),
    *("utilization_min_pct", "utilization_max_pct"),
)


class SampleFile:
    """A row for each poll of each GPU and of the host. The first failure costs one warning, and the file."""

    def __init__(self, path: Path, started_at: datetime, simulated: bool) -> None:
        self._path = path
        self._started_at = started_at
        self._simulated = simulated
        self._file: TextIO | None = None
        self._failed = False

    def write(self, readings: list[Reading]) -> None:
        if self._failed or not readings:
            return
        try:
            if self._file is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self._path.open("w", newline="", encoding="utf-8")
                csv.writer(self._file).writerow(_COLUMNS)
            csv.DictWriter(self._file, _COLUMNS, extrasaction="ignore").writerows(map(self._row, readings))
            self._file.flush()
        except OSError as error:
            self._failed = True
            warn(f"no more samples go to {self._path}; the profile is not affected ({describe(error)})")
            self.close()

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()

    def _row(self, reading: Reading) -> dict[str, object]:
        row: dict[str, object] = {
            "timestamp": (self._started_at + timedelta(seconds=reading.t_s)).isoformat(timespec="milliseconds"),
            "elapsed_s": round(reading.t_s, 3),
            # The driver's text must not become a spreadsheet's formula.
            "subject": reading.subject if reading.subject[:1].isalnum() else f"'{reading.subject}",
            "simulated": str(self._simulated).lower(),
        }
        for key, value in reading.values.items():
            if isinstance(value, (int, float)):
                row[key] = round(value, 3)
            else:
                row[key], row["utilization_min_pct"], row["utilization_max_pct"] = (round(v, 3) for v in value)
        return row
