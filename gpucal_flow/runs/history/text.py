"""A history as lines for a terminal, and as CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterator

from gpucal_flow.model.findings import Status
from gpucal_flow.report.text import table_lines
from gpucal_flow.report.view import Note
from gpucal_flow.runs.history.model import HistoryRecord, StepHistory
from gpucal_flow.runs.history.step_view import StepView
from gpucal_flow.runs.history.view import HistoryReport
from gpucal_flow.util.wording import printable

STEPS_EXPLAINED, ROWS_SHOWN = 3, 20
# Where a spreadsheet may begin a cell, whichever separator it expects, and what it then takes for a formula.
_FORMULA = re.compile(r"(^|[;,])(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])")

Line = tuple[Status | None, str]


def history_lines(report: HistoryReport) -> list[Line]:
    """The lines, each with the status that a terminal may colour it by."""
    lines: list[Line] = [(None, ", ".join([report.title, *report.facts]))]
    lines += [("warn", report.simulated)] if report.simulated else []
    lines += [(None, " | ".join(f"{tile.label}: {tile.value}" for tile in report.tiles))] if report.tiles else []
    lines.append((report.status, f"[{report.status}] {report.headline}"))
    lines += [line for note in report.notes for line in _note_lines(note, "")]
    for step in report.steps[:STEPS_EXPLAINED]:
        lines += [(None, ""), *_step_lines(step)]
    for table in report.tables:
        head, *rows = table_lines(table)
        more = [f"... and {len(rows) - ROWS_SHOWN:,} more: see --html, --csv or --json."] * (len(rows) > ROWS_SHOWN)
        lines += [(None, line) for line in ("", head, *rows[:ROWS_SHOWN], *more)]
    return [(status, printable(line)) for status, line in lines]


def _step_lines(step: StepView) -> Iterator[Line]:
    yield None, f"{step.title}, {', '.join(step.facts)}. {step.headline}"
    for note in step.notes:
        yield from _note_lines(note, "  ")
    if step.advice:
        yield None, f"  Next time: {step.advice}"
    yield from ((None, f"    {line}") for line in (step.code or "").splitlines())
    if step.saving:
        yield None, f"  {step.saving}"


def _note_lines(note: Note, indent: str) -> Iterator[Line]:
    yield note.status, f"{indent}[{note.status}] {note.title}. {note.message}"
    if note.action:
        yield None, f"{indent}  -> {note.action}"


def history_csv(record: HistoryRecord) -> str:
    """A row for each step. An empty cell is unknown."""
    steps = [(step, record.simulated) for step in record.steps] + [(step, True) for step in record.simulated_steps]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*_COLUMNS, "simulated"])
    writer.writerows([*(_inert(cell(step)) for cell in _COLUMNS.values()), str(flag).lower()] for step, flag in steps)
    return text.getvalue()


def _inert(value: object) -> object:
    if isinstance(value, float):
        return round(value, 4)
    return _FORMULA.sub(r"\1'", printable(value.replace("\n", " "))) if isinstance(value, str) else value


def _of(*path: str) -> Callable[[StepHistory], object]:
    def cell(step: StepHistory) -> object:
        value: object = step
        for name in path:
            value = None if value is None else getattr(value, name)
        return value

    return cell


_OWN = ("name", "flow", "step", "status", "runs", "tasks", "attempts", "failed_attempts")
_COLUMNS: dict[str, Callable[[StepHistory], object]] = {
    **{name: _of(name) for name in (*_OWN, "held_gpu_s", "idle_gpu_s", "usd", "idle_usd", "unpriced_attempts", "gpu")},
    "finding": _of("finding", "id"),
    "finding_title": _of("finding", "title"),
    "idle_line": lambda step: step.idle_line and f"{step.idle_line.file}:{step.idle_line.line}",
    "changes": lambda step: " ".join(f"{change.figure}:{change.run}" for change in step.changes),
    **{f"recommended_{name}": _of("recommendation", name) for name in ("gpus", "gpu_memory_gib", "cpus", "memory_mib")},
    "recommended_gpu": _of("recommendation", "cheaper_gpu", "gpu"),
    "recommendation_runs": _of("recommendation", "runs"),
    "recommendation": _of("recommendation", "message"),
    **{f"estimated_{name}_a_month": _of("monthly_estimate", name) for name in ("usd", "idle_usd", "saving_usd")},
}
