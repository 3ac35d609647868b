"""The rows of a log that hold readings. Titles, repeated headers, error messages and cut lines are passed over."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpucal_flow.record.errors import GpucalError
from gpucal_flow.record.metrics import METRICS, THROTTLE_REASONS
from gpucal_flow.stores.log_columns import IDENTITY, Layout, Values, given_layout, layout_of
from gpucal_flow.stores.log_times import Clock
from gpucal_flow.stores.tables import CutShortError, Row, Table

NEITHER = "not a gpucal profile, nor an nvidia-smi CSV log"
# An error message or a stray line is one thing. This many before any reading mean that the columns are wrong.
_MOST_UNFIT_AT_FIRST = 1000


class Entry(NamedTuple):
    seconds: float
    """On the log's clock; 0 if it has none."""
    line: int
    who: tuple[str, ...]
    """The cells that tell GPUs apart."""
    values: dict[str, float | Sequence[float]]
    gaps: dict[str, str]
    cells: list[str]
    layout: Layout


class LogRows:
    def __init__(self, table: Table, columns: str | Sequence[str] | None) -> None:
        self._table = table
        self._is_given = columns is not None
        header = table.find_header(_is_header)
        if columns is not None:
            self._use(given_layout(columns))
        elif header:
            self._use(layout_of(header.cells))
        else:
            raise GpucalError(_why_no_header(table))
        self.clock = Clock(table.number)
        self.notes: list[str] = []
        self.lost: list[tuple[float, str]] = []
        """When nvidia-smi said that a GPU was lost, and in which words."""
        self._unfit = 0
        self._first_unfit = ""

    def __iter__(self) -> Iterator[Entry]:
        fit, seconds = 0, 0.0
        for line, cells in self._whole_rows():
            try:
                entry = self._entry(line, cells)
            except GpucalError as error:
                raise GpucalError(f"line {line}: {error}") from None
            if entry:
                fit, seconds = fit + 1, entry.seconds
                yield entry
            else:
                self._pass_over(line, cells, seconds if fit else None)
            if not fit and self._unfit > _MOST_UNFIT_AT_FIRST:
                break
        if self._unfit > fit or not fit:
            raise GpucalError(self._first_unfit or "it has a header and no readings")
        if self._unfit:
            more = f", and {self._unfit - 1:,} more like it" if self._unfit > 1 else ""
            self.notes.append(f"Left out {self._first_unfit}{more}.")

    def _use(self, layout: Layout) -> None:
        """Lay out what each row needs, which is done 700,000 times for a day of 8 GPUs."""
        self.layout, columns = layout, layout.columns
        cells = [(column.place, role, Values(column, self._table.number)) for role, column in columns.items()]
        self._metrics = [cell for cell in cells if cell[1] in METRICS]
        self._reasons = [] if "throttle_reasons" in columns else [c for c in cells if c[1] in THROTTLE_REASONS]
        self._when = [columns[role].place for role in ("date", "time") if role in columns]
        self._who = [columns[role].place for role in IDENTITY if role in columns]

    def _whole_rows(self) -> Iterator[Row]:
        """Without a last line that was cut: 387.26 W cut to 38 would still read as a number."""
        before = last = None
        try:
            for row in self._table.rows:
                if last:
                    yield last
                before, last = last, row
        except CutShortError:
            self.notes.append("The gzip data is cut short; what came before was read.")
        if last and before and self._table.ends_mid_line and _is_cut(last.cells, before.cells):
            self.notes.append(f"Left out line {last.line}, which is cut short.")
        elif last:
            yield last

    def _entry(self, line: int, cells: list[str]) -> Entry | None:
        if not self._is_whole(cells):
            return None
        seconds = self.clock.seconds(" ".join([cells[place] for place in self._when])) if self._when else 0.0
        if seconds is None:
            return None
        values: dict[str, float | Sequence[float]] = {}
        gaps: dict[str, str] = {}
        for place, key, known in self._metrics:
            value = known[cells[place]]
            if isinstance(value, float):
                values[key] = value
            elif value:
                gaps[key] = value
        if self._reasons and (bits := [b for p, _, known in self._reasons if isinstance(b := known[cells[p]], float)]):
            values["throttle_reasons"] = sum(bits)
        if not values and not self._when and _is_header(cells):
            return None
        return Entry(seconds, line, tuple([cells[place] for place in self._who]), values, gaps, cells, self.layout)

    def _is_whole(self, cells: list[str]) -> bool:
        widths = self.layout.widths
        return len(cells) in widths or (len(cells) > widths[-1] and not any(cells[widths[-1] :]))

    def _pass_over(self, line: int, cells: list[str], seconds: float | None) -> None:
        text = ", ".join(cells)
        if "GPU is lost" in text:
            self.lost += [(seconds or 0.0, text[:200])] if len(self.lost) < 100 else []
        elif _is_header(cells):  # nvidia-smi was started again, perhaps with other columns
            if not self._is_given and (layout := layout_of(cells)) != self.layout:
                self._use(layout)
        else:
            self._unfit += 1
            self._first_unfit = self._first_unfit or f"line {line}: {self._fault(cells)}"

    def _fault(self, cells: list[str]) -> str:
        if self._is_whole(cells):
            return f"{' '.join(cells[place] for place in self._when)[:60]!r} is not a time"
        named = "were named" if self._is_given else "are in the header"
        return f"it has {len(cells)} cells, and {self.layout.widths[0]} columns {named}"


def _is_header(cells: list[str]) -> bool:
    """A title such as "GPU utilisation" has a reading's name too, but no second one."""
    if len(cells) > 500 or any(cell[:1].isdigit() for cell in cells[:2]):
        return False
    layout = layout_of(cells)
    return layout.has_readings and (len(layout.columns) > 1 or any("[" in cell or "." in cell for cell in cells))


def _is_cut(cells: list[str], before: list[str]) -> bool:
    return len(cells) < len(before) or len(cells[-1]) < len(before[-1])


def _why_no_header(table: Table) -> str:
    def has_figures(cells: list[str]) -> bool:
        return len(cells) > 1 and 2 * sum(cell[:1].isdigit() for cell in cells) >= len(cells)

    figures = [row for row in table.head if has_figures(row.cells)]
    if any(cell.startswith(("+---", "| NVIDIA-SMI", "NVIDIA-SMI")) for row in table.head for cell in row.cells):
        return "it is nvidia-smi's table; log with --query-gpu=timestamp,index,utilization.gpu,... --format=csv"
    if 2 * len(figures) < len(table.head) or len(figures) < 2:
        return f"{NEITHER}: line {table.head[0].line if table.head else 1} is no header that names a GPU reading"
    line, cells = figures[0]
    example = ",".join(itertools.islice(("timestamp", "index", "utilization.gpu"), len(cells) - 1))
    return (
        f"line {line} has {len(cells)} columns and no header that names them: "
        f"give nvidia-smi's --query-gpu list, as in --columns {example},... (in Python, columns=)"
    )
