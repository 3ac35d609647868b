"""A Report as plain text, for a task's log and for the terminal."""

from gpucal_flow.model.findings import Status
from gpucal_flow.model.recording import Recording
from gpucal_flow.report.view import Report, Section
from gpucal_flow.util.wording import duration, printable

_NOTES_IN_A_LOG = 3


def summary_lines(report: Report, *, notes: int | None = _NOTES_IN_A_LOG) -> list[tuple[Status | None, str]]:
    """A few lines, each with the status that a terminal may colour it by."""
    lines: list[tuple[Status | None, str]] = [(None, ", ".join([report.title, *report.facts]))]
    if report.simulated:
        lines.append(("warn", report.simulated))
    lines.append((None, " | ".join(f"{tile.label}: {tile.value}" for tile in report.tiles)))
    if report.phases:
        lines.append(
            (None, "The mean step: " + ", ".join(f"{part.label} {part.text}" for part in report.phases if part.share))
        )
    if not any(note.in_headline for note in report.notes):
        lines.append((report.status, f"[{report.status}] {report.headline}"))
    if report.error:
        lines.append((None, f"It ended with {report.error}"))
    for note in report.notes[:notes]:
        lines.append((note.status, f"[{note.status}] {note.title}. {note.message}".rstrip()))
        lines += [(None, f"  also: {sign}") for sign in note.also]
        if note.action:
            lines.append((None, f"  -> {note.action}"))
    if notes is not None and (more := len(report.notes) - notes) > 0:
        lines.append((None, f"... and {more} more in the report."))
    if report.next_time:
        lines.append((None, f"Next time: {report.next_time.sentence}"))
    return [(status, printable(line)) for status, line in lines]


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
