"""Profiles operators that are not ours, when the [gpucal] config chooses their queue, pool or DAG tag."""

import functools
import logging
from typing import Any

from airflow.listeners import hookimpl

from gpucal_flow.airflow import compat
from gpucal_flow.util.errors import describe

# These wait, decide or hand the work to another machine, so the worker's GPUs say nothing about them.
_NO_WORK_HERE = {"BaseSensorOperator", "EmptyOperator", "SkipMixin", "TriggerDagRunOperator", "GpuCheckOperator"}
# Operators of any other provider (pods, Docker, SSH, the clouds, SQL) are clients of something else.
_LOCAL_PROVIDERS = ("airflow.providers.standard.", "airflow.providers.papermill.", "airflow.providers.common.compat.")
# Airflow calls the second for each part that follows a deferral or a human's input.
_ENTRY_POINTS = ("execute", "resume_execution")

log = logging.getLogger("airflow.task.gpucal")


@hookimpl
def on_task_instance_running(task_instance: Any) -> None:
    """Airflow calls this after it has rendered the templates, and before it looks up the method to run."""
    task = getattr(task_instance, "task", None)  # absent when the API server reports a change of state
    if task is not None and is_chosen(task) and works_here(task):
        for name in _ENTRY_POINTS:
            setattr(task, name, _watched(task, name))


def is_chosen(task: Any) -> bool:
    tags = {getattr(tag, "name", tag) for tag in getattr(task.dag, "tags", None) or ()}
    return bool(
        task.queue in _names("profile_queues")
        or task.pool in _names("profile_pools")
        or tags & _names("profile_dag_tags")
    )


def works_here(task: Any) -> bool:
    skipped = _NO_WORK_HERE | _names("skip_operators")
    return not any(
        kind.__name__ in skipped
        or (kind.__module__.startswith("airflow.providers.") and not kind.__module__.startswith(_LOCAL_PROVIDERS))
        for kind in type(task).__mro__
    )


def _names(option: str) -> set[str]:
    return {name.strip() for name in (compat.option(option) or "").split(",")} - {""}


def _watched(task: Any, name: str) -> Any:
    method = getattr(task, name)

    @functools.wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        for one in _ENTRY_POINTS:  # so that the operator can still be pickled and copied, and is watched once
            vars(task).pop(one, None)
        try:
            from gpucal_flow.airflow.session import TaskSession

            context = kwargs["context"] if "context" in kwargs else args[0]
            session = TaskSession(context, is_resumed=name == "resume_execution")
        except Exception as error:  # noqa: BLE001
            log.warning("gpucal: this task is not profiled (%s)", describe(error))
            return method(*args, **kwargs)
        with session.watching_task():
            return method(*args, **kwargs)

    if hasattr(method, "__self__"):  # Airflow 2 looks through the method at its operator
        watched.__self__ = method.__self__  # type: ignore[attr-defined]
    return watched
