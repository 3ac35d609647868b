"""Lays a profile out as a Report: first, the answer that fits on one screen."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gpucal_flow.model.busy import IDLE_PCT
from gpucal_flow.model.findings import Finding, Status, has_failed, status_of
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.totals import Analysis, Totals
from gpucal_flow.report import charts, nodes, sections, tiles, training
from gpucal_flow.report.idle_lines import idle_rows
from gpucal_flow.report.memory_bar import memory_bar
from gpucal_flow.report.next_time import next_time
from gpucal_flow.report.notes import notes_of
from gpucal_flow.report.stacks import stack_rows
from gpucal_flow.report.view import Note, Report, Tile, headlined
from gpucal_flow.util import wording
from gpucal_flow.util.errors import shown_error

SIMULATED = "Simulated data: these GPU readings were not measured."
_MOSTLY_BUSY_PCT = 50.0


def build_report(recording: Recording, findings: Sequence[Finding], analysis: Analysis) -> Report:
    totals = analysis.totals
    status, headline, notes = _answer(recording, findings, totals, notes_of(recording, findings, totals))
    is_too_early = totals.too_short and recording.state == "running"
    key_figures = [] if _is_a_dump(recording) else tiles.choose(recording, totals)
    if has_failed(recording) or any(finding.id == "node-missing" for finding in findings):
        key_figures = [_not_green(tile, findings) for tile in key_figures]
    outliers = nodes.outliers_of(recording, findings)
    lead_charts, other_charts = charts.choose(recording, outliers)
    tables = [
        sections.burn_table(recording),
        nodes.table(recording, findings, totals, outliers or ()),
        sections.gpu_table(recording, totals, outliers),
        *training.tables(nodes.with_notable_ranks(recording, findings, outliers), totals),
    ]
    return Report(
        title=recording.context.task or "GPU profile",
        facts=_facts(recording),
        simulated=SIMULATED if recording.simulated else None,
        status=status,
        headline=headline,
        tiles=key_figures,
        notes=notes,
        gpu_labels=[device.label for device in recording.devices],
        lead_charts=lead_charts,
        charts=other_charts,
        marks=charts.marks(recording),
        tables=[table for table in tables if table.rows],
        folded=sections.folded(recording, findings, totals, outliers),
        phases=training.phase_shares(recording),
        phases_title=f"The mean {tiles.words_for(recording.training).step}",
        bands=[*training.bands(recording), *charts.bands(totals)],
        next_time=next_time(analysis.recommendation) if analysis.recommendation and not is_too_early else None,
        error=shown_error(recording.error),
        memory_bar=memory_bar(recording),
        idle_lines=idle_rows(recording),
        stacks=stack_rows(recording, findings),
        outliers=outliers,
    )


def _answer(
    recording: Recording, findings: Sequence[Finding], totals: Totals, notes: list[Note]
) -> tuple[Status, str, list[Note]]:
    status = status_of(recording, findings)
    if status == "pass":
        return *_all_clear(recording, findings, totals), notes
    if _is_a_dump(recording) and notes:
        return status, f"{notes[0].title}.", headlined([replace(notes[0], status=status), *notes[1:]])
    if has_failed(recording) and not any(finding.topic == "failure" for finding in findings):
        return status, "The work failed." if recording.state == "failed" else "The task was killed.", notes
    return status, _headline(notes[0], recording, totals) if notes else "No checks ran.", headlined(notes)


def _is_a_dump(recording: Recording) -> bool:
    """Flight-recorder dumps show a hang, and neither readings nor times."""
    return recording.hang is not None and recording.hang.start_s is None


def _facts(recording: Recording) -> list[str]:
    models = Counter((d.name or "unknown GPU").removeprefix("NVIDIA ") for d in recording.devices)
    elapsed = wording.duration(recording.duration_s)
    states = {
        "running": "running for",
        "finished": "logged for" if recording.log else "ran",
        "failed": "failed after",
        "interrupted": "last seen at",
    }
    attempt = recording.context.attempt
    word = "try" if recording.context.orchestrator == "airflow" else "attempt"
    return [
        *([] if attempt is None else [f"{word} {attempt}"]),
        *nodes.facts(recording),
        *(f"{count:,} \N{MULTIPLICATION SIGN} {model}" for model, count in models.items()),
        *([f"{states[recording.state]} {elapsed}"] if not _is_a_dump(recording) else []),
    ]


def _headline(first: Note, recording: Recording, totals: Totals) -> str:
    """The first note's title, with its price where that is worth saying."""
    if first.cost and totals.usd:
        joint = ", which cost" if ": " in first.title else ":"
        whole = wording.unit_of_work(recording.context, otherwise="run")
        return f"{first.title}{joint} {first.cost} of this {whole}'s {wording.dollars(totals.usd)}."
    return f"{first.title}."


def _all_clear(recording: Recording, findings: Sequence[Finding], totals: Totals) -> tuple[Status, str]:
    """No rule found a fault. That is green only if the GPUs were also seen at work."""
    devices = task_devices(recording)
    if level := recording.criteria.level:
        return "pass", f"The {level} check passed on {wording.counted(len(devices), 'GPU')}."
    so_far = " in the log" if recording.log else " so far" if recording.state == "running" else ""
    busy = totals.busy_pct
    if totals.too_short:
        title = next((finding.title for finding in findings if finding.id == "too-short"), "Too short to diagnose")
        seen = so_far if recording.log else f" in {wording.duration(recording.duration_s)}"
        return "unknown", f"{title}: no fault was seen{seen}."
    if busy is None:
        return "pass", f"No problems found{so_far}."
    subject = "the GPU was" if len(devices) == 1 else "the GPUs were"
    if busy < IDLE_PCT:
        return "info", f"No fault found{so_far}, but {subject} idle {100 - busy:.0f}% of the time."
    if busy < _MOSTLY_BUSY_PCT or any(finding.id == "gpu-underused" for finding in findings):
        return "info", f"No fault found{so_far}, but {subject} busy only {busy:.0f}% of the time."
    return "pass", f"No problems found{so_far}: {subject} busy {busy:.0f}% of the time."


def _not_green(tile: Tile, findings: Sequence[Finding]) -> Tile:
    """Beside failed work or a node that was not read, checks that passed show only that no fault was read."""
    if tile.status != "pass":
        return tile
    if any(finding.topic == "failure" and finding.blame == "hardware" for finding in findings):
        return replace(tile, value="fail", note="by the work's own error", status="fail")
    return replace(tile, value="no fault seen", status=None)
