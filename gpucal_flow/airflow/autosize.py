"""autosize=True for a pod: the scheduler sizes the Kubernetes executor's, and a worker sizes GpuPodOperator's."""

import json
import logging
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from gpucal_flow.airflow import compat
from gpucal_flow.airflow.pod_requests import cut_request, requested_in
from gpucal_flow.airflow.stored import SUMMARY_KEY, document_of
from gpucal_flow.model.recording import Context
from gpucal_flow.model.task_summary import TaskSummary, by_run
from gpucal_flow.processes.threads import start_with_signals_blocked
from gpucal_flow.runs.autosize import next_request
from gpucal_flow.runs.summaries import summary_of
from gpucal_flow.sizing.advice.resize import Resize, announcement, history_timeout_s, resized
from gpucal_flow.util.errors import GpucalError, describe

# From the scheduler to the task in the executor's pod.
RESIZE_VARIABLE = "GPUCAL_RESIZE"
MAX_RUNS, MAX_TRIES = 20, 2000

log = logging.getLogger("airflow.task.gpucal")


def decide(written: Context, tasks: Iterable[TaskSummary], began: datetime, failed_run: str | None) -> Resize:
    """From the tries that had ended when this run `began`, so that all of a run's mapped tasks get the same.

    `failed_run` is the last run in which the task ended, if it failed there.
    """
    ended = (task for task in tasks if task.started_at and task.started_at + timedelta(seconds=task.duration_s) < began)
    recent = [task for run in by_run(ended)[-MAX_RUNS:] for task in run]
    is_lost = failed_run is not None and all(task.run != failed_run for task in recent)
    return next_request(written, recent, last_run_is_lost=is_lost)


def in_time(look_up: Callable[[], Resize], *, may_use_a_thread: bool = True) -> Resize:
    """What `look_up` returns, unless it raises or is slow."""
    answers = [Resize("no-history")]

    def run() -> None:
        try:
            answers.append(look_up())
        except Exception as error:  # noqa: BLE001
            log.warning("gpucal: autosize could not read the earlier runs (%s)", describe(error))

    if may_use_a_thread:
        timeout_s, thread = history_timeout_s(), threading.Thread(target=run, name="gpucal-autosize", daemon=True)
        start_with_signals_blocked(thread)
        thread.join(timeout_s)
    else:
        run()
    return answers[-1]


def size_operators_pod(container: Any, task: Context, context: Any) -> Context:
    """On the worker: cut the container's request. Returns the task with the request in force."""
    asked = requested_in(container)  # and not what the worker's own pod asks for
    written = replace(task, **{name: asked[name] for name in ("requested_cpus", "requested_memory_mib")})
    resize = Resize("not-applied")
    if compat.HAS_TAB:
        resize = in_time(lambda: _from_xcom(written, context), may_use_a_thread=compat.threads_may_write())
    resize = resize.for_attempt(is_retry=context["ti"].try_number > 1)
    cut_request(container, written, resize)
    return _announced(resized(written, resize))


def as_the_scheduler_sized_it(written: Context) -> Context:
    """In the task: the same with the request in force."""
    try:
        resize = Resize(**json.loads(os.environ[RESIZE_VARIABLE]))
    except (KeyError, TypeError, ValueError):
        resize = Resize("not-applied")
    return _announced(resized(written, resize))


def _announced(task: Context) -> Context:
    log.info("%s", announcement(task))
    return task


def _from_xcom(written: Context, context: Any) -> Resize:
    """A worker has no database, and its API gives the earlier runs' summaries only all at once."""
    from airflow.sdk.bases.xcom import BaseXCom

    ti, began = context["ti"], context["dag_run"].start_date
    where = {"dag_id": ti.dag_id, "task_id": ti.task_id, "run_id": ti.run_id}
    values = BaseXCom.get_all(key=SUMMARY_KEY, include_prior_dates=True, **where) or ()
    documents = [document for tries in values if isinstance(tries, list) for document in map(document_of, tries)]
    newest = sorted(filter(None, documents), key=lambda document: str(document.get("started_at")))[-MAX_TRIES:]
    tasks = []
    for document in newest:
        try:
            tasks.append(summary_of(document, ti.task_id))
        except GpucalError as error:
            log.warning("gpucal: autosize leaves out an earlier try (%s)", error)
    last = ti.get_previous_ti(map_index=-1 if ti.map_index is None else ti.map_index)
    has_failed = last and last.state == "failed" and last.end_date and last.end_date < began
    return decide(written, filter(None, tasks), began, last.run_id if has_failed else None)
