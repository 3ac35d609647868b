"""A Report as plain text, for a task's log and for the terminal."""

from collections.abc import Iterable, Iterator

from gpucal_flow.model.findings import Status
from gpucal_flow.model.recording import Recording
from gpucal_flow.report.view import Note, Report, Section
from gpucal_flow.util.wording import duration, printable

_NOTES_IN_A_LOG = 3
_MAX_EVIDENCE_ROWS = 5


def summary_lines(report: Report, *, notes: int | None = _NOTES_IN_A_LOG) -> list[tuple[Status | None, str]]:
    """A few lines, each with the status that a terminal may colour it by."""
    lines: list[tuple[Status | None, str]] = [(None, ", ".join([report.title, *report.facts]))]
    if report.simulated:
        lines.append(("warn", report.simulated))
    if report.tiles:
        lines.append((None, " | ".join(f"{tile.label}: {tile.value}" for tile in report.tiles)))
    if report.phases:
        lines.append(
            (
                None,
                f"{report.phases_title}: "
                + ", ".join(f"{part.label} {part.text}" for part in report.phases if part.share),
            )
        )
    if not any(note.in_headline for note in report.notes):
        lines.append((report.status, f"[{report.status}] {report.headline}"))
    if report.error:
        lines.append((None, f"It ended with {report.error}"))
    lines += _note_lines(report.notes[:1])
    if report.notes or notes is None:  # a log with nothing to report stays short
        lines += [(None, line) for line in _evidence_lines(report)]
    lines += _note_lines(report.notes[1:notes])
    if notes is not None and (more := len(report.notes) - notes) > 0:
        lines.append((None, f"... and {more} more in the report."))
    if report.next_time:
        lines.append((None, f"Next time: {report.next_time.sentence}"))
    return [(status, printable(line)) for status, line in lines]


def _note_lines(notes: Iterable[Note]) -> Iterator[tuple[Status | None, str]]:
    for note in notes:
        yield note.status, f"[{note.status}] {note.title}. {note.message}".rstrip()
        yield from ((None, f"  also: {sign}") for sign in note.also)
        if note.action:
            yield None, f"  -> {note.action}"


def _evidence_lines(report: Report) -> list[str]:
    stacks = [[row.who + " (culprit)" * row.is_culprit, row.where] for row in report.stacks]
    idle = [[row.place, row.time, row.cost or "", f"{row.text}  ({row.about})"] for row in report.idle_lines]
    lines = []
    for title, rows in (("Where it is stuck:", stacks), ("While the GPUs idled, your code was at:", idle)):
        if rows:
            lines += [title, *(f"  {line}" for line in table_lines(Section(title, rows=rows[:_MAX_EVIDENCE_ROWS])))]
    return lines


def table_lines(section: Section) -> list[str]:
    rows = [[printable(cell) for cell in row] for row in (section.columns, *section.rows) if row]
    widths = [max(map(len, column)) for column in zip(*rows, strict=False)]
    return ["  ".join(c.ljust(width) for c, width in zip(row, widths, strict=False)).rstrip() for row in rows]


def progress_line(recording: Recording) -> str:
    """How a burn is going."""
    done_s = recording.duration_s - (recording.burn.started_s if recording.burn else recording.duration_s)
    hot = [s.last for device in recording.devices if (s := device.summary.get("temperature_c")) and s.last]
    fast = [d.probe.figures["tflops"] for d in recording.devices if d.probe and "tflops" in d.probe.figures]
    what = "Simulated burn-in" if recording.simulated else "Burn-in"
    parts = [f"{what}: {duration(done_s)} of {duration(recording.criteria.burn_s)}"]
    parts += [f"hottest {max(hot):.0f} C"] if hot else []
    parts += [f"slowest {min(fast):,.4g} TFLOPS"] if fast else []
    return ", ".join(parts)


def log_text(report: Report) -> str:
    """In ASCII, because a task's log may have any encoding."""
    text = "\n".join(f"gpucal: {line}" for _, line in summary_lines(report))
    return text.replace("\N{MULTIPLICATION SIGN}", "x").replace("°", "").encode("ascii", "replace").decode()
