"""Everything that differs between Airflow 2.11 and 3.3, and the one private name that we use."""

import sys
from typing import TYPE_CHECKING, Any

import airflow

VERSION = tuple(int(part) for part in airflow.__version__.split(".")[:2])
HAS_TAB = VERSION >= (3, 3)

if TYPE_CHECKING or VERSION >= (3, 2):
    from airflow.sdk import exceptions
    from airflow.sdk.configuration import conf
    from airflow.sdk.exceptions import (
        AirflowException,
        AirflowFailException,
        AirflowSensorTimeout,
        AirflowSkipException,
        TaskDeferred,
    )
else:
    from airflow import exceptions
    from airflow.configuration import conf
    from airflow.exceptions import (
        AirflowException,
        AirflowFailException,
        AirflowSensorTimeout,
        AirflowSkipException,
        TaskDeferred,
    )

if TYPE_CHECKING or VERSION >= (3, 0):
    from airflow.sdk import BaseOperator, BaseOperatorLink, BaseSensorOperator, TaskGroup
    from airflow.sdk.bases.decorator import DecoratedOperator, task_decorator_factory
else:
    from airflow.decorators.base import DecoratedOperator, task_decorator_factory
    from airflow.models import BaseOperator
    from airflow.models.baseoperatorlink import BaseOperatorLink
    from airflow.sensors.base import BaseSensorOperator
    from airflow.utils.task_group import TaskGroup

__all__ = [
    "AirflowException",
    "AirflowFailException",
    "AirflowSensorTimeout",
    "AirflowSkipException",
    "BaseOperator",
    "BaseOperatorLink",
    "BaseSensorOperator",
    "DecoratedOperator",
    "TaskDeferred",
    "TaskGroup",
    "task_decorator_factory",
]


def _exceptions(*names: str) -> tuple[type[BaseException], ...]:
    return tuple(getattr(exceptions, name) for name in names if hasattr(exceptions, name))


PAUSES = _exceptions("TaskDeferred", "TaskAwaitingInput", "AirflowRescheduleException")
"""With these a task gives its worker back, and the same try goes on later."""
NOT_FAILURES = (*PAUSES, *_exceptions("AirflowSkipException", "DownstreamTasksSkipped", "DagRunTriggerException"))
EXIT_0_FAILS = VERSION >= (3, 0)


def option(name: str) -> str | None:
    """A value from the [gpucal] section; None if it is empty."""
    return (conf.get("gpucal", name, fallback="") or "").strip() or None


def base_url() -> str:
    """The UI's, without its last slash."""
    return (conf.get("api", "base_url", fallback="") or "").rstrip("/")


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


def empty_operator(**arguments: Any) -> Any:
    if TYPE_CHECKING or VERSION >= (3, 0):
        from airflow.providers.standard.operators.empty import EmptyOperator
    else:
        from airflow.operators.empty import EmptyOperator
    return EmptyOperator(**arguments)


def task_states(context: Any, task_ids: list[str]) -> dict[str, str | None]:
    """Those of other tasks in this task's run."""
    ti = context["ti"]
    if VERSION < (3, 0):
        states = {one.task_id: one.state for one in context["dag_run"].get_task_instances()}
    else:
        states = ti.get_task_states(ti.dag_id, task_ids=task_ids, run_ids=[ti.run_id]).get(ti.run_id, {})
    return {task_id: getattr(state, "value", state) for task_id, state in states.items()}


def forgo_retries(ti: Any) -> None:
    """Before 3.3, which has `retry_policy`: have this try's failure be final, without changing its error."""
    if VERSION < (3, 0):
        ti.task.retries = 0
    else:
        ti._ti_context_from_server.should_retry = False


def has_xcom_backend() -> bool:
    backend = conf.get("core", "xcom_backend", fallback="")
    return bool(backend) and not backend.endswith(".BaseXCom")


def may_push_to_database() -> bool:
    """Not past a backend with a `purge` of the user's: a retry calls that on every value, and fails if it raises."""
    if not HAS_TAB:
        return False
    from airflow.sdk.execution_time.xcom import XCom

    return str(XCom.purge.__module__).startswith("airflow.")


def push_to_database(ti: Any, key: str, value: object) -> None:
    """An XCom for the tab, which could not follow an XCom backend's reference. On Airflow 3."""
    from airflow.sdk.bases.xcom import BaseXCom

    BaseXCom.set(key, value, **_coordinates(ti))


def database_xcom(ti: Any, key: str) -> object:
    """The value as the tab would get it, on Airflow 3."""
    from airflow.sdk.bases.xcom import BaseXCom

    return BaseXCom.get_one(key=key, **_coordinates(ti))


def push_to_backend(ti: Any, key: str, value: object) -> None:
    """`xcom_push`, for a trigger."""
    from airflow.sdk.execution_time.xcom import XCom

    XCom.set(key, value, **_coordinates(ti))


def backend_xcom(ti: Any, key: str) -> object:
    return ti.xcom_pull(task_ids=ti.task_id, key=key, map_indexes=ti.map_index)


def _coordinates(ti: Any) -> dict[str, Any]:
    map_index = -1 if ti.map_index is None else ti.map_index
    return {"dag_id": ti.dag_id, "run_id": ti.run_id, "task_id": ti.task_id, "map_index": map_index}


def sends_metrics() -> bool:
    options = ("statsd_on", "statsd_datadog_enabled", "otel_on")
    return any(conf.getboolean("metrics", name, fallback=False) for name in options)


def gauge(name: str, value: float, tags: dict[str, str]) -> None:
    if TYPE_CHECKING or VERSION >= (3, 3):
        from airflow.sdk.observability import stats
    elif VERSION >= (3, 2):
        from airflow.sdk.observability.stats import Stats as stats
    else:
        from airflow.stats import Stats as stats
    stats.gauge(name, value, tags=tags)


def threads_may_write() -> bool:
    """Under the real supervisor a lock guards the task's channel. Under `dag.test()` nothing does."""
    runner = sys.modules.get("airflow.sdk.execution_time.task_runner")
    return hasattr(getattr(runner, "SUPERVISOR_COMMS", None), "_thread_lock")
