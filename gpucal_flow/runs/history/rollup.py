"""From the attempts that were found to a whole history."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime

from gpucal_flow.model.findings import Finding, Status, overall_status
from gpucal_flow.model.task_summary import TaskSummary
from gpucal_flow.runs.gathering import Gathered
from gpucal_flow.runs.history.faults import repeated_faults
from gpucal_flow.runs.history.model import GroupSpent, HistoryRecord, StepHistory
from gpucal_flow.runs.history.steps import group_spent, step_history
from gpucal_flow.runs.ranking import most_idle_first
from gpucal_flow.util.grouping import grouped

MAX_UNREADABLE_NAMED = 100


def roll_up(found: Gathered) -> HistoryRecord:
    real, simulated = ([task for task in found.tasks if task.simulated is kind] for kind in (False, True))
    shown = real or simulated
    work = _attempts_at_work(shown)
    starts = [task.started_at for task in work if task.started_at]
    whole = {name: value for name, value in vars(group_spent(None, work)).items() if name != "name"}
    orchestrators = {task.context.orchestrator for task in found.tasks}
    record = HistoryRecord(
        **whole,
        simulated=bool(simulated and not real),
        orchestrator=orchestrators.pop() if len(orchestrators) == 1 else None,
        since=found.since,
        first_started_at=min(starts, default=None),
        last_started_at=max(starts, default=None),
        price_is_estimate=any(task.totals.price_is_estimate for task in work),
        steps=_steps(work, max(starts, default=None)),
        flows=_groups(work, lambda task: task.flow),
        users=_groups(work, lambda task: task.context.user),
        projects=_groups(work, lambda task: task.context.project),
        faults=repeated_faults(shown),
        simulated_steps=_steps(_attempts_at_work(simulated), None) if real else [],
        skipped=len(found.unreadable),
        unreadable=dict(itertools.islice(found.unreadable.items(), MAX_UNREADABLE_NAMED)),
        notes=found.notes,
    )
    return replace(record, status=_status(record))


def _attempts_at_work(tasks: Sequence[TaskSummary]) -> list[TaskSummary]:
    """A health check is one only where it kept a task's work from running."""
    return [task for task in tasks if not task.is_check or (task.flow and task.has_failed)]


def _status(record: HistoryRecord) -> Status:
    found: list[Status] = [record.status, *(fault.status for fault in record.faults)]
    found += ["unknown"] if record.skipped or record.notes else []
    return overall_status(Finding("", status) for status in found)


def _steps(tasks: Sequence[TaskSummary], until: datetime | None) -> list[StepHistory]:
    by_name = sorted(grouped(tasks, lambda task: task.name).items())
    return sorted((step_history(own, until) for _, own in by_name), key=most_idle_first)


def _groups(tasks: Sequence[TaskSummary], key: Callable[[TaskSummary], str | None]) -> list[GroupSpent]:
    by_name = sorted(grouped(tasks, key).items(), key=lambda pair: pair[0] or "")
    return sorted((group_spent(name, own) for name, own in by_name), key=most_idle_first)
