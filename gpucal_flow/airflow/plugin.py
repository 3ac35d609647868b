"""The plugin: the listener on every Airflow, and the GPU tabs and the history's page from 3.3."""

from typing import Any

from airflow.plugins_manager import AirflowPlugin

from gpucal_flow.airflow import compat, link, listener, tab


async def _history_app(scope: Any, receive: Any, send: Any) -> None:
    """Imported at its first request: task processes load the plugin too, and FastAPI would cost each two seconds."""
    from gpucal_flow.airflow.history_api import app

    await app(scope, receive, send)


# Relative, so that it works under a base URL. On a task that is not mapped, {MAP_INDEX} stays as it is.
_RUN_URL = "gpucal/tab?dag={DAG_ID}&run={RUN_ID}"
_APPS: list[Any] = [
    {"app": tab.TabApp(), "url_prefix": "/gpucal", "name": "gpucal"},
    {"app": _history_app, "url_prefix": "/gpucal-history", "name": "gpucal history"},
]
_VIEWS: list[Any] = [
    {
        "name": "GPU",
        "href": _RUN_URL + "&task={TASK_ID}&map={MAP_INDEX}",
        "destination": "task_instance",
        "url_route": "gpu",
    },
    {"name": "GPU", "href": _RUN_URL, "destination": "dag_run", "url_route": "gpus"},
    {
        "name": "GPU history",
        "href": "gpucal-history/page",
        "destination": "nav",
        "url_route": "gpu-history",
        "nav_top_level": True,
    },
]


class GpucalPlugin(AirflowPlugin):
    name = "gpucal"
    listeners = [listener]  # noqa: RUF012
    fastapi_apps = _APPS if compat.HAS_TAB else []
    external_views = _VIEWS if compat.HAS_TAB else []
    global_operator_extra_links = [link.GpuProfileLink()] if compat.HAS_TAB else []
