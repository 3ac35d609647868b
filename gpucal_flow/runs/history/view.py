"""From a history to what is shown of it: the costliest step and its fix first, and a bounded amount in all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from operator import itemgetter

from gpucal_flow.model.findings import Status
from gpucal_flow.report.build import SIMULATED
from gpucal_flow.report.next_time import next_time
from gpucal_flow.report.view import Note, Section, Tile, table_of
from gpucal_flow.runs.history.model import GroupSpent, HistoryRecord, LevelShift, RepeatedFault, StepHistory
from gpucal_flow.runs.sums import SPENT_COLUMNS, gpu_time, idle_share, spent_tiles
from gpucal_flow.util.wording import brief, clipped, counted, dollars, gib

MAX_ROWS, MAX_STEP_PAGES, MAX_POINTS = 200, 50, 120
MAX_NAME_CHARS, MAX_TEXT_CHARS = 100, 600
_MIN_SAVING_USD = 0.5
NOTHING_FOUND = "No GPU profile was found."
_HOW_TO_BEGIN = (
    "Add @gpu_profile to a Metaflow step or @task.gpu_profile to an Airflow task, or keep the files of gpucal run in "
    "a folder. Metaflow's local store is found only from the folder that the flow ran in."
)
# By field of a RunPoint: its name, its unit on a chart, how many of that one stored unit makes, and it in words.
_FIGURES: dict[str, tuple[str, str, float, Callable[[float], str]]] = {
    "usd": ("Cost of a run", "$", 1, dollars),
    "idle_share": ("Idle share", "%", 100, "{:.0%}".format),
    "step_time_s": ("Step time", "ms", 1000, brief),
    "peak_memory_mib": ("Peak GPU memory", "GiB", 1 / 1024, lambda mib: f"{gib(mib)} GiB"),
}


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


@dataclass(frozen=True)
class HistoryReport:
    title: str
    facts: list[str]
    simulated: str | None
    status: Status
    headline: str
    tiles: list[Tile] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    """About the machines and about what was not read."""
    steps: list[StepView] = field(default_factory=list)
    """The costliest first."""
    tables: list[Section] = field(default_factory=list)
    folded: list[Section] = field(default_factory=list)


def history_report(record: HistoryRecord) -> HistoryReport:
    steps = _costliest_first(record.steps)
    views = [_step_view(step, record) for step in steps[:MAX_STEP_PAGES]]
    ids = {step.name: view.id for step, view in zip(steps, views, strict=False)}
    listed = _table("Steps", _STEP_COLUMNS, steps)
    groups = {"Flow": record.flows, "User": record.users, "Project": record.projects}
    by_group = [
        _table(f"By {kind.lower()}", {kind: lambda one: one.name or "(none)", **_GROUP_COLUMNS}, own)
        for kind, own in groups.items()
        if any(one.name for one in own)
    ]
    folded = [
        _table("Simulated runs, which are in no figure above", _STEP_COLUMNS, record.simulated_steps),
        _table("Skipped profiles", {"Profile": itemgetter(0), "Why": itemgetter(1)}, list(record.unreadable.items())),
    ]
    tables = [
        Section(listed.title, listed.columns, listed.rows, links=[ids.get(step.name) for step in steps[:MAX_ROWS]]),
        _table("GPUs and hosts with repeated faults", _FAULT_COLUMNS, record.faults),
        *by_group,
    ]
    return HistoryReport(
        title="GPU history",
        facts=_facts(record),
        simulated=SIMULATED if record.simulated else None,
        status=_sign(record, steps),
        headline=_headline(record, steps),
        tiles=_tiles(record) if steps else [],
        notes=_notes(record),
        steps=views,
        tables=[table for table in tables if table.rows],
        folded=[table for table in folded if table.rows],
    )


def _costliest_first(steps: Sequence[StepHistory]) -> list[StepHistory]:
    """By the dollars that paid for idle GPUs. Where a step has no price, only GPU time compares them all."""
    read = [step for step in steps if step.idle_gpu_s is not None]
    if any(step.idle_usd is None or step.unpriced_attempts for step in read):
        return list(steps)
    return sorted(steps, key=lambda step: (step.idle_usd is None, -(step.idle_usd or 0)))


def _table(title: str, columns: dict[str, Callable[..., str | None]], items: Sequence[object]) -> Section:
    title += f" (the first {MAX_ROWS} of {len(items):,})" if len(items) > MAX_ROWS else ""
    whole = table_of(title, columns, items[:MAX_ROWS])
    return Section(title, whole.columns, [[clipped(cell, 2 * MAX_NAME_CHARS) for cell in row] for row in whole.rows])


def _facts(record: HistoryRecord) -> list[str]:
    days = dict.fromkeys(_day(time) for time in (record.first_started_at, record.last_started_at) if time)
    return [
        f"{counted(record.tasks, 'task')} in {counted(record.runs, 'run')} of {counted(len(record.steps), 'step')}",
        *([" to ".join(days)] if days else [f"since {_day(record.since)}"] if record.since else []),
        *_gaps(record),
        *([f"{record.skipped:,} skipped"] if record.skipped else []),
    ]


def _gaps(spent: GroupSpent | HistoryRecord) -> list[str]:
    unpriced = 0 if spent.usd is None else spent.unpriced_attempts
    counts = {"without GPU readings": spent.unread_attempts, "without a price": unpriced}
    return [f"{counted(count, 'attempt')} {what}" for what, count in counts.items() if count]


def _sign(record: HistoryRecord, steps: Sequence[StepHistory]) -> Status:
    """That of the step which the headline is about. It is no pass while anything else is amiss."""
    if not steps:
        return record.status
    return "info" if steps[0].status == "pass" and record.status != "pass" else steps[0].status


def _headline(record: HistoryRecord, steps: Sequence[StepHistory]) -> str:
    if not steps:
        return "Only health checks were found." if record.faults else NOTHING_FOUND
    if steps[0].idle_gpu_s is None:
        return "No task read a GPU that is known to be its own."
    verb = "wastes the most: its GPUs" if len(steps) > 1 else "is the only step: its GPUs"
    return f"{_name(steps[0].name)} {verb} {_idled(steps[0], record)}."


def _idled(step: StepHistory, record: HistoryRecord) -> str:
    if step.usd is None or step.idle_usd is None or step.usd < 0.01:
        cost = f"{gpu_time(step.idle_gpu_s)} of {gpu_time(step.held_gpu_s)}"
    else:
        about = "about " if record.price_is_estimate and step.idle_usd >= 0.005 else ""
        cost = f"{about}{dollars(step.idle_usd)} of {dollars(step.usd)}"
    failed = f"; {step.failed_attempts:,} of {counted(step.attempts, 'attempt')} failed" if step.failed_attempts else ""
    unjudged = "; no task has run long enough to diagnose" if step.status == "unknown" else ""
    return f"idled {idle_share(step)} of the time, {cost}{failed}{unjudged}"


def _tiles(record: HistoryRecord) -> list[Tile]:
    saving_usd = sum(step.monthly_estimate.saving_usd for step in record.steps if step.monthly_estimate)
    saving = (
        [Tile("Saving a month", f"about {dollars(saving_usd)}", "an estimate")] if saving_usd >= _MIN_SAVING_USD else []
    )
    return [*spent_tiles(record, record.price_is_estimate), *saving, *_failed_tile(record)]


def _failed_tile(spent: GroupSpent | HistoryRecord) -> list[Tile]:
    note = f"of {counted(spent.attempts, 'attempt')}"
    return [Tile("Failed or killed", f"{spent.failed_attempts:,}", note, "fail")] if spent.failed_attempts else []


def _notes(record: HistoryRecord) -> list[Note]:
    notes = [_fault_note(fault, len(record.faults) - 1) for fault in record.faults[:1]]
    if not (record.steps or record.faults or record.unreadable):
        notes.append(Note("info", "Only profiled tasks are in a history", _HOW_TO_BEGIN))
    if record.unreadable:
        first, why = next(iter(record.unreadable.items()))
        title = f"Skipped {counted(record.skipped, 'profile')} that could not be read"
        notes.append(Note("unknown", title, _text(f"{first}: {why}.")))
    if count := sum(step.attempts for step in record.simulated_steps):
        notes.append(Note("info", f"{counted(count, 'simulated attempt')} kept apart", "No figure here includes them."))
    return [*notes, *(Note("unknown", "This is a part of the history", _text(note)) for note in record.notes)]


def _fault_note(fault: RepeatedFault, others: int) -> Note:
    where = " on ".join(map(_name, filter(None, [fault.gpu, fault.host])))
    since = f" {counted(fault.attempts_since, 'later attempt')} on that host met none." if fault.attempts_since else ""
    more = f" {others:,} more {'is' if others == 1 else 'are'} listed below." if others else ""
    message = _text(f"The latest: {fault.finding.title}.") + since + more
    action = fault.finding.action and _text(fault.finding.action)
    return Note(fault.status, f"{where} was at fault {fault.attempts:,} times", message, action, fault.finding.blame)


def _step_view(step: StepHistory, record: HistoryRecord) -> StepView:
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
        title=_name(step.name),
        facts=[
            f"{counted(step.tasks, 'task')} in {counted(step.runs, 'run')}",
            *([_name(step.gpu)] if step.gpu else []),
            *_gaps(step),
        ],
        status=step.status,
        headline="No GPU was read." if step.idle_gpu_s is None else f"Its GPUs {_idled(step, record)}.",
        tiles=[*spent_tiles(step, record.price_is_estimate), *_failed_tile(step)],
        notes=_step_notes(step),
        advice=_text(advice.message) if advice else None,
        code=advice.code[: 4 * MAX_TEXT_CHARS] if advice and advice.code and advice.is_a_change else None,
        saving=_saving(step),
        amounts=next_time(advice).details if advice else None,
        runs=[ChartedRun(_run(point.run), _day(point.started_at), point.state) for point in points],
        charts=charts,
    )


def _step_notes(step: StepHistory) -> list[Note]:
    notes = []
    if found := step.finding:
        message = f"{_in_runs(found.runs, found.of_runs)} {found.message}"
        action = found.action and _text(found.action)
        notes.append(Note(found.status, _text(found.title), _text(message), action, found.blame))
    if (line := step.idle_line) and not (found and found.id == "idle-line"):
        title = f"The GPUs idled longest at {_name(line.file)}:{line.line}"
        cost = f"{gpu_time(line.idle_gpu_s)} of GPU time"
        message = f"{_in_runs(line.runs, line.of_runs)} {cost} at: {line.text or line.function}"
        notes.append(Note("info", title, _text(message)))
    for run in dict.fromkeys(change.run for change in step.changes):
        changes = [change for change in step.changes if change.run == run]
        first = changes[0]
        cause = f" That run had another {', '.join(first.differences)}." if first.differences else ""
        message = " ".join(f"{_change_title(change)}." for change in changes) + cause
        status: Status = "warn" if any(change.after > change.before for change in changes) else "info"
        when = f", on {_day(first.started_at)}" if first.started_at else ""
        notes.append(Note(status, f"It changed at run {_run(run)}{when}", _text(message)))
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
    if not (advice := step.recommendation) or month.saving_usd < _MIN_SAVING_USD:
        return f"{pace}: {idle}."
    fewer = [f"asking for {counted(advice.gpus or 0, 'GPU')}"] * (advice.gpus != advice.requested.gpus)
    how = " and ".join([*fewer, *([f"moving to the {advice.cheaper_gpu.gpu}"] if advice.cheaper_gpu else [])])
    return f"{pace}: {how} saves about {dollars(month.saving_usd)} a month. As it is, {idle}."


def _changed(step: StepHistory) -> str | None:
    latest = max(step.changes, key=lambda change: str(change.started_at), default=None)
    if latest is None:
        return None
    way = "up" if latest.after > latest.before else "down"
    return f"{_FIGURES[latest.figure][0]} {way} at run {_run(latest.run)}"


def _monthly_saving(step: StepHistory) -> str | None:
    month = step.monthly_estimate
    return dollars(month.saving_usd) if month and month.saving_usd >= _MIN_SAVING_USD else None


def _run(run: str) -> str:
    """Outside an orchestrator it is a file's path, of which the name is enough."""
    return clipped(run.rpartition("/")[2], 40)


def _name(name: str) -> str:
    return clipped(name, MAX_NAME_CHARS)


def _text(text: str) -> str:
    return clipped(text, MAX_TEXT_CHARS)


def _day(time: datetime | None) -> str:
    return time.date().isoformat() if time else ""


_GROUP_COLUMNS: dict[str, Callable[[GroupSpent], str | None]] = {
    "Runs": lambda group: f"{group.runs:,}",
    "Failed": lambda group: f"{group.failed_attempts:,}" if group.failed_attempts else None,
    **SPENT_COLUMNS,
}
_STEP_COLUMNS: dict[str, Callable[[StepHistory], str | None]] = {
    "Step": lambda step: step.name,
    **_GROUP_COLUMNS,
    "Est. saving a month": _monthly_saving,
    "Changed": _changed,
    "Commonest finding": lambda step: clipped(step.finding.title, 70) if step.finding else None,
}
_FAULT_COLUMNS: dict[str, Callable[[RepeatedFault], str | None]] = {
    "Host": lambda fault: fault.host,
    "GPU": lambda fault: fault.gpu,
    "Faults": lambda fault: f"{fault.attempts:,}",
    "Failed": lambda fault: f"{fault.failed_attempts:,}",
    "Last": lambda fault: _day(fault.last_at),
    "Attempts since": lambda fault: f"{fault.attempts_since:,}",
    "Latest finding": lambda fault: fault.finding.title,
}
