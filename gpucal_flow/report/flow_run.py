"""A whole Metaflow run as a Report: where its GPU time went unused."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gpucal_flow.diagnosis.ranking import Spent, StepSpent, TaskSpent, steps_spent, total_spent
from gpucal_flow.record.findings import Finding, Status, overall_status
from gpucal_flow.record.wording import counted, dollars, duration
from gpucal_flow.report.build import SIMULATED
from gpucal_flow.report.tiles import NO_VALUE
from gpucal_flow.report.view import Note, Report, Section, Tile, table_of

CHARTED_TASKS = 8  # as many as there are colours
_NOTES, _TASKS_LISTED = 3, 30


def run_status(tasks: Sequence[TaskSpent], unreadable: dict[str, str]) -> Status:
    return overall_status([*(Finding(t.task, t.status) for t in tasks), *(Finding(t, "unknown") for t in unreadable)])


def run_report(name: str, tasks: Sequence[TaskSpent], unreadable: dict[str, str]) -> Report:
    """`tasks` are in order, the most idle first."""
    steps, total = steps_spent(tasks), total_spent(tasks)
    listed = table_of("Tasks", _TASK_COLUMNS, tasks)
    rest = replace(listed, title=f"{len(tasks) - _TASKS_LISTED:,} more tasks", rows=listed.rows[_TASKS_LISTED:])
    sources = sorted({task.price_source for task in tasks if task.price_source})
    unread = sum(task.held_gpu_s is None for task in tasks)
    unpriced = 0 if total.usd is None else sum(task.usd is None for task in tasks) - unread
    folded = [rest, Section("Prices", rows=[[source] for source in sources])]
    return Report(
        title=name,
        facts=[
            counted(len({task.task for task in tasks}), "profiled task") + f" in {counted(len(steps), 'step')}",
            *([f"{unread:,} without GPU readings"] if unread else []),
            *([f"{unpriced:,} without a price"] if unpriced else []),
            *([f"the {_TASKS_LISTED} most idle are listed"] if rest.rows else []),
        ],
        simulated=SIMULATED if any(task.simulated for task in tasks) else None,
        status=run_status(tasks, unreadable),
        headline=_headline(steps, total),
        tiles=_tiles(tasks, total),
        notes=_notes(tasks, unreadable),
        gpu_labels=[_label(task) for task in tasks[:CHARTED_TASKS]],
        lead_charts=[],
        charts=[],
        marks=[],
        tables=[table_of("Steps", _STEP_COLUMNS, steps), replace(listed, rows=listed.rows[:_TASKS_LISTED])],
        folded=[section for section in folded if section.rows],
    )


def _headline(steps: Sequence[StepSpent], total: Spent) -> str:
    if not total.held_gpu_s or total.idle_gpu_s is None:
        return "No task read a GPU that is known to be its own."
    headline = f"The run's GPUs were idle {_idle_share(total)} of the time"
    if len(steps) > 1 and total.idle_gpu_s:
        headline += (
            f"; the step {steps[0].step} accounts for {(steps[0].idle_gpu_s or 0) / total.idle_gpu_s:.0%} of that"
        )
    return f"{headline}."


def _tiles(tasks: Sequence[TaskSpent], total: Spent) -> list[Tile]:
    is_estimate = any((task.price_source or "").startswith("estimate") for task in tasks)
    about = "about " if is_estimate else ""
    tiles = [
        Tile("GPU time held", _time(total.held_gpu_s) or NO_VALUE),
        Tile("GPU time idle", _time(total.idle_gpu_s) or NO_VALUE, _idle_share(total) or ""),
    ]
    if total.usd is not None and total.idle_usd is not None:
        note = "at list prices" if is_estimate else ""
        tiles += [
            Tile("Cost", _dollars(total.usd, about) or "", note),
            Tile("Cost of idling", _dollars(total.idle_usd, about) or "", note),
        ]
    return tiles


def _notes(tasks: Sequence[TaskSpent], unreadable: dict[str, str]) -> list[Note]:
    """A step's tasks tend to share a finding, so the most idle of them speaks for the rest."""
    alike: dict[tuple[str, str], list[tuple[TaskSpent, Finding]]] = {}
    for task in tasks:
        if task.finding:
            alike.setdefault((task.step, task.finding.id), []).append((task, task.finding))
    notes = []
    for (task, finding), *others in sorted(alike.values(), key=lambda found: found[0][1].status != "fail")[:_NOTES]:
        message = finding.message + (f" Also in {counted(len(others), 'other task')} of this step." if others else "")
        notes.append(Note(finding.status, f"{_label(task)}: {finding.title}", message, finding.action, finding.blame))
    if unreadable:
        first, why = next(iter(unreadable.items()))
        notes.append(Note("unknown", f"{counted(len(unreadable), 'task')} could not be read", f"{first}: {why}."))
    return notes


def _label(task: TaskSpent) -> str:
    return task.task.split("/", 2)[2] + (f" (attempt {task.attempt})" if task.attempt else "")


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds / 3600:,.1f} h" if seconds >= 7200 else duration(seconds)


def _dollars(usd: float | None, about: str = "") -> str | None:
    return None if usd is None else (about if usd >= 0.005 else "") + dollars(usd)


def _idle_share(spent: Spent) -> str | None:
    return f"{spent.idle_gpu_s / spent.held_gpu_s:.0%}" if spent.held_gpu_s and spent.idle_gpu_s is not None else None


_SPENT_COLUMNS: dict[str, Callable[[Spent], str | None]] = {
    "Idle GPU time": lambda spent: _time(spent.idle_gpu_s),
    "Held": lambda spent: _time(spent.held_gpu_s),
    "Idle": _idle_share,
    "Idle cost": lambda spent: _dollars(spent.idle_usd),
    "Cost": lambda spent: _dollars(spent.usd),
}
_STEP_COLUMNS: dict[str, Callable[[StepSpent], str | None]] = {
    "Step": lambda step: step.step,
    "Attempts": lambda step: f"{step.attempts:,}",
    **_SPENT_COLUMNS,
}
_TASK_COLUMNS: dict[str, Callable[[TaskSpent], str | None]] = {
    "Task": _label,
    "Input": lambda task: task.foreach,
    **_SPENT_COLUMNS,
    "State": lambda task: None if task.state == "finished" else task.state,
    "Resumed from": lambda task: task.resumed_from,
    "First finding": lambda task: task.finding.title if task.finding else None,
}
