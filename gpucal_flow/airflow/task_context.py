"""The running task instance as a Context."""

from typing import Any

from gpucal_flow.airflow.pod_requests import requested_by
from gpucal_flow.model.recording import Context

# Airflow's defaults, which name nobody and nothing.
_DEFAULT_OWNER, _DEFAULT_BUNDLE = "airflow", "dags-folder"
_PROJECT_TAG = "project:"


def task_context(context: Any, min_gpus: int | None = None) -> Context:
    """`context` is Airflow's. A gate's `min_gpus` stands for the request where no pod makes one."""
    ti, run = context["ti"], context.get("dag_run")
    requested = requested_by(ti.task)
    requested["requested_gpus"] = requested.get("requested_gpus") or min_gpus or None
    task = "/".join(task_path(ti))
    written = Context("airflow", task, ti.try_number, user=_user(ti, run), project=_project(ti, run), **requested)
    if getattr(ti.task, "autosize", None) is True:
        from gpucal_flow.airflow.autosize import as_the_scheduler_sized_it

        return as_the_scheduler_sized_it(written)
    return written


def task_path(ti: Any) -> list[str]:
    """The DAG, the run, the task and, for a mapped one, its index."""
    is_mapped = ti.map_index is not None and ti.map_index >= 0
    return [ti.dag_id, ti.run_id, ti.task_id, *([str(ti.map_index)] if is_mapped else [])]


def _user(ti: Any, run: Any) -> str | None:
    """Who triggered the run, or else the task's owner."""
    names = (getattr(run, "triggering_user_name", None), getattr(ti.task, "owner", None))
    return next((str(name) for name in names if name and name != _DEFAULT_OWNER), None)


def _project(ti: Any, run: Any) -> str | None:
    """Airflow has no projects, so: a DAG tag such as "project:search", or else the team, or else the DAG bundle."""
    tags = sorted(str(getattr(tag, "name", tag)) for tag in getattr(ti.task.dag, "tags", None) or ())
    tagged = (tag.removeprefix(_PROJECT_TAG).strip() for tag in tags if tag.startswith(_PROJECT_TAG))
    names = (*tagged, getattr(run, "team_name", None), getattr(getattr(ti, "bundle_instance", None), "name", None))
    return next((str(name) for name in names if name and name != _DEFAULT_BUNDLE), None)
