"""A whole Metaflow run as a Report: where its GPU time went unused."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest

from gpucal_flow.model.codec import Document
from gpucal_flow.model.findings import Finding, Status
from gpucal_flow.model.plain import to_plain
from gpucal_flow.report.build import SIMULATED
from gpucal_flow.report.view import Note, Report, Section, Tile, headlined, table_of
from gpucal_flow.runs.ranking import Spent, StepSpent, TaskSpent, is_too_short, rolled_up, steps_spent, total_spent
from gpucal_flow.runs.sums import SPENT_COLUMNS, gpu_time, idle_share, spent_tiles
from gpucal_flow.util.wording import counted, duration

CHARTED_TASKS = 8  # as many as there are colours
_NOTES, _TASKS_LISTED = 3, 30
_STATES = {"running": "running", "failed": "failed", "interrupted": "killed"}
_TOO_SHORT = "Too short to diagnose"


def run_status(tasks: Sequence[TaskSpent], unreadable: dict[str, str], failed_tasks: Sequence[str]) -> Status:
    status = "fail" if failed_tasks else rolled_up(tasks)
    return "unknown" if status == "pass" and unreadable else status


def run_report(
    name: str, tasks: Sequence[TaskSpent], unreadable: dict[str, str], failed_tasks: Sequence[str]
) -> Report:
    """`tasks` are in order, the most idle first. `failed_tasks` are those whose failure no profile shows."""
    steps, total = steps_spent(tasks, failed_tasks), total_spent(tasks)
    listed = table_of("Tasks", _TASK_COLUMNS, tasks)
    most_idle = {task.step: task for task in reversed(tasks)}
    status = run_status(tasks, unreadable, failed_tasks)
    notes = [*_unprofiled_failures(failed_tasks), *_notes(tasks, unreadable)]
    headline, notes = _answer(status, tasks, failed_tasks, notes, _idleness(tasks, steps, total))
    rest = replace(listed, title=f"{len(tasks) - _TASKS_LISTED:,} more tasks", rows=listed.rows[_TASKS_LISTED:])
    sources = sorted({task.price_source for task in tasks if task.price_source})
    unread = sum(task.held_gpu_s is None for task in tasks)
    running = sum(task.state == "running" for task in tasks)
    unpriced = 0 if total.usd is None else sum(task.usd is None for task in tasks) - unread
    folded = [rest, Section("Prices", rows=[[source] for source in sources])]
    return Report(
        title=name,
        facts=[
            counted(len({task.task for task in tasks}), "profiled task") + f" in {counted(len(steps), 'step')}",
            *([f"{running:,} still running, or just killed"] if running else []),
            *([f"{unread:,} without GPU readings"] if unread else []),
            *([f"{unpriced:,} without a price"] if unpriced else []),
            *([f"the {_TASKS_LISTED} most idle are listed"] if rest.rows else []),
        ],
        simulated=SIMULATED if any(task.simulated for task in tasks) else None,
        status=status,
        headline=headline,
        tiles=[*spent_tiles(total, any(task.price_is_estimate for task in tasks)), *_worst_tiles(steps, most_idle)],
        notes=notes,
        gpu_labels=[_label(task) for task in tasks[:CHARTED_TASKS]],
        lead_charts=[],
        charts=[],
        marks=[],
        tables=[
            replace(table_of("Steps", _STEP_COLUMNS, steps), links=[_page_id(most_idle[one.step]) for one in steps]),
            replace(listed, rows=listed.rows[:_TASKS_LISTED], links=list(map(_page_id, tasks[:_TASKS_LISTED]))),
        ],
        folded=[section for section in folded if section.rows],
    )


def task_pages(report: Report, tasks: Sequence[TaskSpent], cards: Sequence[Document]) -> list[Document]:
    """The pages that the report links to. The first tasks have their `cards`, and the others what the run kept."""
    links = {*(one.link for one in report.notes), *(link for table in report.tables for link in table.links)}
    pages = []
    for task, card in zip_longest(tasks, cards):
        if _page_id(task) in links:
            page = card or {"state": task.state, "duration_s": task.duration_s, "report": to_plain(_brief(task))}
            facts = [*filter(None, [task.host and f"on {task.host}", task.foreach]), *page["report"]["facts"]]
            pages.append(
                {**page, "id": _page_id(task), "report": {**page["report"], "title": task.task, "facts": facts}}
            )
    return pages


def _brief(task: TaskSpent) -> Report:
    notes = [_note(task, task.finding)] if task.finding else []
    title = task.finding.title if task.finding else _TOO_SHORT if task.too_short else "It has no warning or failure"
    whole = Section("Its whole report", code=f"gpucal report {shlex.quote(task.task)} --html task.html")
    return Report(
        title=task.task,
        facts=[f"attempt {task.attempt}", f"ran {duration(task.duration_s)}"],
        simulated=SIMULATED if task.simulated else None,
        status=rolled_up([task]),
        headline=f"{title}.",
        tiles=spent_tiles(task, task.price_is_estimate),
        notes=headlined(notes),
        gpu_labels=[],
        lead_charts=[],
        charts=[],
        marks=[],
        tables=[whole],
        folded=[],
    )


def _page_id(task: TaskSpent) -> str:
    return f"{task.task}/{task.attempt}"


def _answer(
    status: Status, tasks: Sequence[TaskSpent], failed_tasks: Sequence[str], notes: list[Note], idleness: str
) -> tuple[str, list[Note]]:
    """The headline says what its sign stands for. That is the idle time only where nothing is graver."""
    if failures := _failures(tasks, failed_tasks):
        return failures, notes
    gravest = next((task.finding for task in tasks if task.finding and task.finding.status == status), None)
    if gravest and (status == "fail" or gravest.topic != "usage"):
        return f"{notes[0].title}.", headlined(notes)
    if status == "unknown" and not is_too_short(tasks):
        return f"Not every task could be judged. {idleness}", notes
    return idleness, notes


def _worst_tiles(steps: Sequence[StepSpent], most_idle: dict[str, TaskSpent]) -> list[Tile]:
    if not steps or not steps[0].idle_gpu_s:
        return []
    task = most_idle[steps[0].step]
    where = f"{task.task} on {task.host}" if task.host else task.task
    return [Tile("Most idle step", task.step, where, link=_page_id(task))]


def _failures(tasks: Sequence[TaskSpent], failed_tasks: Sequence[str]) -> str:
    """Such as "train/3 was killed." or "4 attempts failed or were killed, in train and embed."."""
    failed = [(task.task, _label(task), task.state) for task in tasks if task.has_failed]
    failed += [(task, task.split("/", 2)[2], "failed") for task in failed_tasks]
    if len(failed) < 2:
        return "".join(f"{label} {'failed' if state == 'failed' else 'was killed'}." for _, label, state in failed)
    steps = list(dict.fromkeys(task.split("/")[2] for task, _, _ in failed))
    where = f"the step {steps[0]}" if len(steps) == 1 else counted(len(steps), "step")
    return f"{len(failed):,} attempts failed or were killed, in {where}."


def _unprofiled_failures(failed_tasks: Sequence[str]) -> list[Note]:
    if not failed_tasks:
        return []
    names = ", ".join(failed_tasks[:_NOTES]) + (", ..." if len(failed_tasks) > _NOTES else "")
    title = f"{counted(len(failed_tasks), 'task')} failed outside any profile"
    return [Note("fail", title, f"By Metaflow's own records: {names}.", "See the task's log.")]


def _idleness(tasks: Sequence[TaskSpent], steps: Sequence[StepSpent], total: Spent) -> str:
    if not total.held_gpu_s or total.idle_gpu_s is None:
        return "No task read a GPU that is known to be its own."
    if is_too_short(tasks):
        return f"The run's tasks were too short to diagnose their use of {gpu_time(total.held_gpu_s)} of GPU time."
    headline = f"The run's GPUs were idle {idle_share(total)} of the time"
    if len(steps) > 1 and total.idle_gpu_s:
        headline += (
            f"; the step {steps[0].step} accounts for {(steps[0].idle_gpu_s or 0) / total.idle_gpu_s:.0%} of that"
        )
    return f"{headline}."


def _notes(tasks: Sequence[TaskSpent], unreadable: dict[str, str]) -> list[Note]:
    """A step's tasks tend to share a finding, so the most idle of them speaks for the rest."""
    alike: dict[tuple[object, ...], list[tuple[TaskSpent, Finding]]] = {}
    for task in tasks:
        if task.finding:
            key = (task.step, task.finding.id, task.finding.evidence.get("cause"))
            alike.setdefault(key, []).append((task, task.finding))
    notes = []
    gravest = sorted(alike.values(), key=lambda found: (not found[0][0].has_failed, found[0][1].status != "fail"))
    for (task, finding), *others in gravest[:_NOTES]:
        note = _note(task, finding)
        message = note.message + (f" Also in {counted(len(others), 'other task')} of this step." if others else "")
        notes.append(replace(note, title=f"{_label(task)}: {note.title}", message=message, link=_page_id(task)))
    if unreadable:
        first, why = next(iter(unreadable.items()))
        notes.append(Note("unknown", f"{counted(len(unreadable), 'task')} could not be read", f"{first}: {why}."))
    return notes


def _note(task: TaskSpent, finding: Finding) -> Note:
    message = f"It ended with {task.error.rstrip('.')}. {finding.message}" if task.error else finding.message
    return Note("fail" if task.has_failed else finding.status, finding.title, message, finding.action, finding.blame)


def _label(task: TaskSpent) -> str:
    return task.task.split("/", 2)[2] + (f" (attempt {task.attempt})" if task.attempt else "")


_STEP_COLUMNS: dict[str, Callable[[StepSpent], str | None]] = {
    "Step": lambda step: step.step,
    "Attempts": lambda step: f"{step.attempts:,}",
    "Failed": lambda step: f"{step.failed_attempts:,}" if step.failed_attempts else None,
    **SPENT_COLUMNS,
}
_TASK_COLUMNS: dict[str, Callable[[TaskSpent], str | None]] = {
    "Task": _label,
    "Host": lambda task: task.host,
    "Input": lambda task: task.foreach,
    **SPENT_COLUMNS,
    "State": lambda task: _STATES.get(task.state),
    "Resumed from": lambda task: task.resumed_from,
    "First finding": lambda task: task.finding.title if task.finding else _TOO_SHORT if task.too_short else None,
}
