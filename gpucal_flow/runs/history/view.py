"""From a history to what is shown of it: the costliest step and its fix first, and a bounded amount in all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter

from gpucal_flow.model.findings import Status
from gpucal_flow.report.build import SIMULATED
from gpucal_flow.report.view import Note, Section, Tile, table_of
from gpucal_flow.runs.history.model import GroupSpent, HistoryRecord, RepeatedFault, StepHistory
from gpucal_flow.runs.history.step_view import (
    MAX_NAME_CHARS,
    MIN_SAVING_USD,
    StepView,
    day_of,
    failed_tile,
    gap_facts,
    idleness,
    latest_change,
    monthly_saving,
    short_name,
    short_text,
    step_view,
    terms_of,
)
from gpucal_flow.runs.sums import SPENT_COLUMNS, spent_tiles
from gpucal_flow.util.wording import clipped, counted, dollars

MAX_ROWS, MAX_STEP_PAGES = 200, 50
NOTHING_FOUND = "No GPU profile was found."
_HOW_TO_BEGIN_IN_AIRFLOW = "Use @task.gpu_profile or GpuPodOperator, or name a queue in the [gpucal] config section."
_HOW_TO_BEGIN = (
    "Add @gpu_profile to a Metaflow step or @task.gpu_profile to an Airflow task, or keep the files of gpucal run in "
    "a folder. For Metaflow's local store, name a flow or nothing, from the folder that the flow ran in."
)


@dataclass(frozen=True)
class HistoryReport:
    title: str
    facts: list[str]
    simulated: str | None
    status: Status
    headline: str
    all_steps: str
    """The overview's name."""
    tiles: list[Tile] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    """About the machines and about what was not read."""
    steps: list[StepView] = field(default_factory=list)
    """The costliest first."""
    tables: list[Section] = field(default_factory=list)
    folded: list[Section] = field(default_factory=list)


def history_report(record: HistoryRecord) -> HistoryReport:
    steps = _costliest_first(record.steps)
    views = [step_view(step, record) for step in steps[:MAX_STEP_PAGES]]
    ids = {step.name: view.id for step, view in zip(steps, views, strict=False)}
    terms = terms_of(record)
    step_columns: dict[str, Callable[..., str | None]] = {terms.step.title(): attrgetter("name"), **_STEP_COLUMNS}
    listed = _table(f"{terms.step.title()}s", step_columns, steps)
    groups = {terms.flow: record.flows, "user": record.users, "project": record.projects}
    by_group = [
        _table(f"By {kind}", {kind[0].upper() + kind[1:]: lambda one: one.name or "(none)", **_GROUP_COLUMNS}, own)
        for kind, own in groups.items()
        if any(one.name for one in own)
    ]
    folded = [
        _table("Simulated runs, which are in no figure above", step_columns, record.simulated_steps),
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
        all_steps=f"All {terms.step}s",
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
    days = dict.fromkeys(day_of(time) for time in (record.first_started_at, record.last_started_at) if time)
    terms = terms_of(record)
    tasks, steps = counted(record.tasks, terms.task), counted(len(record.steps), terms.step)
    return [
        f"{tasks} in {counted(record.runs, 'run')} of {steps}",
        *([" to ".join(days)] if days else [f"since {day_of(record.since)}"] if record.since else []),
        *gap_facts(record),
        *([f"{record.skipped:,} skipped"] if record.skipped else []),
    ]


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
    verb = "wastes the most: its GPUs" if len(steps) > 1 else f"is the only {terms_of(record).step}: its GPUs"
    return f"{short_name(steps[0].name)} {verb} {idleness(steps[0], record)}."


def _tiles(record: HistoryRecord) -> list[Tile]:
    saving_usd = sum(step.monthly_estimate.saving_usd for step in record.steps if step.monthly_estimate)
    saving = (
        [Tile("Saving a month", f"about {dollars(saving_usd)}", "an estimate")] if saving_usd >= MIN_SAVING_USD else []
    )
    return [*spent_tiles(record, record.price_is_estimate), *saving, *failed_tile(record)]


def _notes(record: HistoryRecord) -> list[Note]:
    notes = [_fault_note(fault, len(record.faults) - 1) for fault in record.faults[:1]]
    if not (record.steps or record.faults or record.unreadable):
        how = _HOW_TO_BEGIN_IN_AIRFLOW if record.orchestrator == "airflow" else _HOW_TO_BEGIN
        notes.append(Note("info", "Only profiled tasks are in a history", how))
    if record.unreadable:
        first, why = next(iter(record.unreadable.items()))
        title = f"Skipped {counted(record.skipped, 'profile')} that could not be read"
        notes.append(Note("unknown", title, short_text(f"{first}: {why}.")))
    if count := sum(step.attempts for step in record.simulated_steps):
        notes.append(Note("info", f"{counted(count, 'simulated attempt')} kept apart", "No figure here includes them."))
    return [*notes, *(Note("unknown", "This is a part of the history", short_text(note)) for note in record.notes)]


def _fault_note(fault: RepeatedFault, others: int) -> Note:
    where = " on ".join(map(short_name, filter(None, [fault.gpu, fault.host])))
    since = f" {counted(fault.attempts_since, 'later attempt')} on that host met none." if fault.attempts_since else ""
    more = f" {others:,} more {'is' if others == 1 else 'are'} listed below." if others else ""
    message = short_text(f"The latest: {fault.finding.title}.") + since + more
    action = fault.finding.action and short_text(fault.finding.action)
    return Note(fault.status, f"{where} was at fault {fault.attempts:,} times", message, action, fault.finding.blame)


_GROUP_COLUMNS: dict[str, Callable[[GroupSpent], str | None]] = {
    "Runs": lambda group: f"{group.runs:,}",
    "Failed": lambda group: f"{group.failed_attempts:,}" if group.failed_attempts else None,
    **SPENT_COLUMNS,
}
_STEP_COLUMNS: dict[str, Callable[[StepHistory], str | None]] = {
    **_GROUP_COLUMNS,
    "Est. saving a month": monthly_saving,
    "Changed": latest_change,
    "Commonest finding": lambda step: clipped(step.finding.title, 70) if step.finding else None,
}
_FAULT_COLUMNS: dict[str, Callable[[RepeatedFault], str | None]] = {
    "Host": lambda fault: fault.host,
    "GPU": lambda fault: fault.gpu,
    "Faults": lambda fault: f"{fault.attempts:,}",
    "Failed": lambda fault: f"{fault.failed_attempts:,}",
    "Last": lambda fault: day_of(fault.last_at),
    "Attempts since": lambda fault: f"{fault.attempts_since:,}",
    "Latest finding": lambda fault: fault.finding.title,
}
