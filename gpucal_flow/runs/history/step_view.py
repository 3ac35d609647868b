"""One step of a history as it is shown: what it spent, what to do about it, and its trend."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from gpucal_flow.model.findings import Status
from gpucal_flow.report.next_time import next_time
from gpucal_flow.report.view import Note, Section, Tile
from gpucal_flow.runs.history.model import GroupSpent, HistoryRecord, LevelShift, StepHistory
from gpucal_flow.runs.sums import gpu_time, idle_share, spent_tiles
from gpucal_flow.util.wording import brief, clipped, counted, dollars, gib

MAX_POINTS, MAX_NAME_CHARS, MAX_TEXT_CHARS = 120, 100, 600
MIN_SAVING_USD = 0.5
# By field of a RunPoint: its name, its unit on a chart, how many of that one stored unit makes, and it in words.
_FIGURES: dict[str, tuple[str, str, float, Callable[[float], str]]] = {
    "usd": ("Cost of a run", "$", 1, dollars),
    "idle_share": ("Idle share", "%", 100, "{:.0%}".format),
    "step_time_s": ("Step time", "ms", 1000, brief),
    "peak_memory_mib": ("Peak GPU memory", "GiB", 1 / 1024, lambda mib: f"{gib(mib)} GiB"),
}


class Terms(NamedTuple):
    """What an orchestrator's users call each of these."""

    flow: str
    step: str
    task: str


def terms_of(record: HistoryRecord) -> Terms:
    return Terms("DAG", "task", "task instance") if record.orchestrator == "airflow" else Terms("flow", "step", "task")


@dataclass(frozen=True)
class TrendChart:
    title: str
    unit: str
    values: list[float | None]
    """One for each of its step's `runs`."""
    changed_at: int | None = None
    change: str | None = None


@dataclass(frozen=True)
class ChartedRun:
    name: str
    when: str
    state: str


@dataclass(frozen=True)
class StepView:
    """One step: what it spent, what to do about it, and its trend."""

    id: str
    title: str
    facts: list[str]
    status: Status
    headline: str
    tiles: list[Tile]
    notes: list[Note]
    advice: str | None
    code: str | None
    saving: str | None
    amounts: Section | None
    runs: list[ChartedRun]
    charts: list[TrendChart]


def step_view(step: StepHistory, record: HistoryRecord) -> StepView:
    advice, points = step.recommendation, step.trend[-MAX_POINTS:]
    charts = []
    for figure, (title, unit, scale, _) in _FIGURES.items():
        values = [value and float(f"{value * scale:.4g}") for value in (getattr(point, figure) for point in points)]
        change = next((change for change in step.changes if change.figure == figure), None)
        place = next((i for i, point in enumerate(points) if change and point.run == change.run), None)
        if any(value is not None for value in values):
            charts.append(TrendChart(title, unit, values, place, _change_title(change) if change else None))
    return StepView(
        id=f"step {step.name}"[: 10 * MAX_NAME_CHARS],
        title=short_name(step.name),
        facts=[
            f"{counted(step.tasks, terms_of(record).task)} in {counted(step.runs, 'run')}",
            *([short_name(step.gpu)] if step.gpu else []),
            *gap_facts(step),
        ],
        status=step.status,
        headline="No GPU was read." if step.idle_gpu_s is None else f"Its GPUs {idleness(step, record)}.",
        tiles=[*spent_tiles(step, record.price_is_estimate), *failed_tile(step)],
        notes=_step_notes(step),
        advice=short_text(advice.message) if advice else None,
        code=advice.code[: 4 * MAX_TEXT_CHARS] if advice and advice.code and advice.is_a_change else None,
        saving=_saving(step),
        amounts=next_time(advice).details if advice else None,
        runs=[ChartedRun(_run(point.run), day_of(point.started_at), point.state) for point in points],
        charts=charts,
    )


def gap_facts(spent: GroupSpent | HistoryRecord) -> list[str]:
    unpriced = 0 if spent.usd is None else spent.unpriced_attempts
    counts = {"without GPU readings": spent.unread_attempts, "without a price": unpriced}
    return [f"{counted(count, 'attempt')} {what}" for what, count in counts.items() if count]


def idleness(step: StepHistory, record: HistoryRecord) -> str:
    if step.usd is None or step.idle_usd is None or step.usd < 0.01:
        cost = f"{gpu_time(step.idle_gpu_s)} of {gpu_time(step.held_gpu_s)}"
    else:
        about = "about " if record.price_is_estimate and step.idle_usd >= 0.005 else ""
        cost = f"{about}{dollars(step.idle_usd)} of {dollars(step.usd)}"
    failed = f"; {step.failed_attempts:,} of {counted(step.attempts, 'attempt')} failed" if step.failed_attempts else ""
    unjudged = "; no task has run long enough to diagnose" if step.status == "unknown" else ""
    return f"idled {idle_share(step)} of the time, {cost}{failed}{unjudged}"


def failed_tile(spent: GroupSpent | HistoryRecord) -> list[Tile]:
    note = f"of {counted(spent.attempts, 'attempt')}"
    return [Tile("Failed or killed", f"{spent.failed_attempts:,}", note, "fail")] if spent.failed_attempts else []


def _step_notes(step: StepHistory) -> list[Note]:
    notes = []
    if found := step.finding:
        message = f"{_in_runs(found.runs, found.of_runs)} {found.message}"
        action = found.action and short_text(found.action)
        notes.append(Note(found.status, short_text(found.title), short_text(message), action, found.blame))
    if (line := step.idle_line) and not (found and found.id == "idle-line"):
        title = f"The GPUs idled longest at {short_name(line.file)}:{line.line}"
        cost = f"{gpu_time(line.idle_gpu_s)} of GPU time"
        message = f"{_in_runs(line.runs, line.of_runs)} {cost} at: {line.text or line.function}"
        notes.append(Note("info", title, short_text(message)))
    for run in dict.fromkeys(change.run for change in step.changes):
        changes = [change for change in step.changes if change.run == run]
        first = changes[0]
        cause = f" That run had another {', '.join(first.differences)}." if first.differences else ""
        message = " ".join(f"{_change_title(change)}." for change in changes) + cause
        status: Status = "warn" if any(change.after > change.before for change in changes) else "info"
        when = f", on {day_of(first.started_at)}" if first.started_at else ""
        notes.append(Note(status, f"It changed at run {_run(run)}{when}", short_text(message)))
    return notes


def _in_runs(count: int, of: int) -> str:
    return "In its only run." if of == 1 else f"In {count} of its last {of} runs."


def _change_title(change: LevelShift) -> str:
    title, _, _, say = _FIGURES[change.figure]
    verb = "rose" if change.after > change.before else "fell"
    return f"{title} {verb} from {say(change.before)} to {say(change.after)}"


def _saving(step: StepHistory) -> str | None:
    if not (month := step.monthly_estimate):
        return "It has too few runs, or too close together, to estimate a month." if step.usd else None
    pace = f"An estimate, at {round(month.runs) or month.runs:,} runs a month"
    idle = f"idle GPUs cost {dollars(month.idle_usd)} of its {dollars(month.usd)} a month"
    if not (advice := step.recommendation) or month.saving_usd < MIN_SAVING_USD:
        return f"{pace}: {idle}."
    fewer = [f"asking for {counted(advice.gpus or 0, 'GPU')}"] * (advice.gpus != advice.requested.gpus)
    how = " and ".join([*fewer, *([f"moving to the {advice.cheaper_gpu.gpu}"] if advice.cheaper_gpu else [])])
    return f"{pace}: {how} saves about {dollars(month.saving_usd)} a month. As it is, {idle}."


def latest_change(step: StepHistory) -> str | None:
    latest = max(step.changes, key=lambda change: str(change.started_at), default=None)
    if latest is None:
        return None
    way = "up" if latest.after > latest.before else "down"
    return f"{_FIGURES[latest.figure][0]} {way} at run {_run(latest.run)}"


def monthly_saving(step: StepHistory) -> str | None:
    month = step.monthly_estimate
    return dollars(month.saving_usd) if month and month.saving_usd >= MIN_SAVING_USD else None


def _run(run: str) -> str:
    """Outside an orchestrator it is a file's path, of which the name is enough."""
    return clipped(run.rpartition("/")[2], 40)


def short_name(name: str) -> str:
    return clipped(name, MAX_NAME_CHARS)


def short_text(text: str) -> str:
    return clipped(text, MAX_TEXT_CHARS)


def day_of(time: datetime | None) -> str:
    return time.date().isoformat() if time else ""
