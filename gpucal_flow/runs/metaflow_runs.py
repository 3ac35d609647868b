"""The summaries of a Metaflow flow's runs."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from gpucal_flow.model.task_summary import TaskSummary
from gpucal_flow.runs.summaries import summary_of
from gpucal_flow.storage import metaflow_tasks
from gpucal_flow.util.errors import GpucalError

# Twice the runs that a recommendation rests on, so that some may have failed.
MAX_RECENT_RUNS = 20
MAX_RUNS_SEARCHED = 100


def recent_tasks(
    flow: str, step: str, *, accept: Callable[[Any], bool] = lambda run: True, unreadable: dict[str, str] | None = None
) -> list[TaskSummary]:
    """Every attempt of one step, in the flow's latest runs that profiled it and whose Run `accept` takes."""
    runs = itertools.islice(filter(accept, metaflow_tasks.runs_of(flow)), MAX_RUNS_SEARCHED)
    found = (list(tasks_of(run, step, {} if unreadable is None else unreadable)) for run in runs)
    return [task for run in itertools.islice(filter(None, found), MAX_RECENT_RUNS) for task in run]


def tasks_of(run: Any, step: str | None, unreadable: dict[str, str]) -> Iterator[TaskSummary]:
    """Those of a Run, or of one of its steps. What `resume` cloned names the run that did the work."""
    for pathspec, document in metaflow_tasks.brief_profiles(run, step, unreadable):
        try:
            if summary := summary_of(document, pathspec):
                yield summary
        except GpucalError as error:
            unreadable[pathspec] = str(error)
