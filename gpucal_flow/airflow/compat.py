"""Everything that differs between Airflow 2.11 and 3.3, and the one private name that we use."""

import sys
from typing import TYPE_CHECKING, Any

import airflow

VERSION = tuple(int(part) for part in airflow.__version__.split(".")[:2])
HAS_TAB = VERSION >= (3, 3)

if TYPE_CHECKING or VERSION >= (3, 2):
    from airflow.sdk.configuration import conf
    from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowSkipException, TaskDeferred
else:
    from airflow.configuration import conf
    from airflow.exceptions import AirflowException, AirflowFailException, AirflowSkipException, TaskDeferred

if TYPE_CHECKING or VERSION >= (3, 0):
    from airflow.sdk import BaseOperator
    from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory
else:
    from airflow.decorators.base import DecoratedOperator, task_decorator_factory
    from airflow.models import BaseOperator

__all__ = [
    "AirflowException",
    "AirflowFailException",
    "AirflowSkipException",
    "BaseOperator",
    "DecoratedOperator",
    "TaskDeferred",
    "task_decorator_factory",
]


def option(name: str) -> str | None:
    """A value from the [gpucal] section; None if it is empty."""
    return (conf.get("gpucal", name, fallback="") or "").strip() or None


def storage_path(url: str, conn_id: str | None) -> Any:
    if TYPE_CHECKING or VERSION >= (3, 0):
        from airflow.sdk import ObjectStoragePath
    else:
        from airflow.io.path import ObjectStoragePath
    return ObjectStoragePath(url, conn_id=conn_id) if conn_id else ObjectStoragePath(url)


def subprocess_hook() -> Any:
    if TYPE_CHECKING or VERSION >= (3, 0):
        from airflow.providers.standard.hooks.subprocess import SubprocessHook
    else:
        from airflow.hooks.subprocess import SubprocessHook
    return SubprocessHook()


def gauge(name: str, value: float, tags: dict[str, str]) -> None:
    if TYPE_CHECKING or VERSION >= (3, 3):
        from airflow.sdk.observability import stats
    else:
        from airflow.stats import Stats as stats
    stats.gauge(name, value, tags=tags)


def threads_may_write() -> bool:
    """Under the real supervisor a lock guards the task's channel. Under `dag.test()` nothing does."""
    runner = sys.modules.get("airflow.sdk.execution_time.task_runner")
    return hasattr(getattr(runner, "SUPERVISOR_COMMS", None), "_thread_lock")
