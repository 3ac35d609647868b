"""The summaries of a Metaflow flow's runs."""

import itertools
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from typing import Any

from gpucal_flow.model.recording import Context
from gpucal_flow.model.task_summary import TaskSummary
from gpucal_flow.runs.summaries import summary_of
from gpucal_flow.storage import metaflow_history
from gpucal_flow.storage.metaflow_tasks import LATEST
from gpucal_flow.util.errors import GpucalError

# Twice the runs that a recommendation rests on, so that some may have failed.
MAX_RECENT_RUNS = 20
MAX_RUNS_SEARCHED = 100
# A run that began this long before `since` is not searched for tasks that began after it.
MAX_RUN_LENGTH = timedelta(days=14)


def recent_tasks(
    flow: str, step: str, *, accept: Callable[[Any], bool] = lambda run: True, unreadable: dict[str, str] | None = None
) -> list[TaskSummary]:
    """Every attempt of one step, in the flow's latest runs that profiled it and whose Run `accept` takes."""
    runs = itertools.islice(filter(accept, metaflow_history.runs_of(flow)), MAX_RUNS_SEARCHED)
    found = (list(tasks_of(run, step, {} if unreadable is None else unreadable)) for run in runs)
    tasks = (task for run in itertools.islice(filter(None, found), MAX_RECENT_RUNS) for task in run)
    return list({task.identity: task for task in tasks}.values())


def named_tasks(name: str | None, since: datetime | None, unreadable: dict[str, str]) -> Iterator[TaskSummary]:
    """Those of a flow, of "Flow/step" in all its runs, or under a pathspec. None is every flow."""
    if name is None:
        for flow in metaflow_history.flow_names():
            yield from named_tasks(flow, since, unreadable)
        return
    flow, _, step = name.partition("/")
    runs = [] if "/" in step else metaflow_history.runs_of(flow)
    if "/" in step or step in (LATEST, *(run.id for run in runs)):
        yield from tasks_of(metaflow_history.open_pathspec(name), None, unreadable, since)
        return
    if step and not any(metaflow_history.has_step(run, step) for run in runs):
        raise GpucalError("this flow has no such run or step")
    for run in runs:
        if since is None or since - run.created_at.astimezone() <= MAX_RUN_LENGTH:
            yield from tasks_of(run, step or None, unreadable, since)


def tasks_of(
    found: Any, step: str | None, unreadable: dict[str, str], since: datetime | None = None
) -> Iterator[TaskSummary]:
    """Those under a Run, a Step or a Task. What `resume` cloned names the run that did the work."""
    for pathspec, document in metaflow_history.brief_profiles(found, unreadable, step=step, since=since):
        try:
            yield summary_of(document, pathspec, unnamed=Context("metaflow", pathspec))
        except GpucalError as error:
            unreadable[pathspec] = str(error)
