"""The plugin: the listener on every Airflow, and the GPU tabs from 3.3."""

from typing import Any

from airflow.plugins_manager import AirflowPlugin

from gpucal_flow.airflow import compat, listener, tab

# Relative, so that it works under a base URL. On a task that is not mapped, {MAP_INDEX} stays as it is.
_RUN_URL = "gpucal/tab?dag={DAG_ID}&run={RUN_ID}"
_APPS: list[Any] = [{"app": tab.TabApp(), "url_prefix": "/gpucal", "name": "gpucal"}]
_VIEWS: list[Any] = [
    {
        "name": "GPU",
        "href": _RUN_URL + "&task={TASK_ID}&map={MAP_INDEX}",
        "destination": "task_instance",
        "url_route": "gpu",
    },
    {"name": "GPU", "href": _RUN_URL, "destination": "dag_run", "url_route": "gpus"},
]


class GpucalPlugin(AirflowPlugin):
    name = "gpucal"
    listeners = [listener]  # noqa: RUF012
    fastapi_apps = _APPS if compat.HAS_TAB else []
    external_views = _VIEWS if compat.HAS_TAB else []
