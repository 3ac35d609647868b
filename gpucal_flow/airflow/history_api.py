"""The history of the DAGs that the viewer may read: as a page, and as summaries for `gpucal history URL`."""

import json
from dataclasses import replace
from typing import Any

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.common.db.common import SessionDep
from airflow.api_fastapi.core_api.security import GetUserDep
from airflow.models.dag import DagModel
from fastapi import FastAPI, HTTPException, Response

from gpucal_flow.airflow.content_policy import policy_for
from gpucal_flow.airflow.records import StoredTry, stored_tries
from gpucal_flow.model.plain import to_plain
from gpucal_flow.model.task_summary import TaskSummary
from gpucal_flow.runs.airflow_api import FORMAT, VERSION
from gpucal_flow.runs.gathering import Gathered, as_time
from gpucal_flow.runs.history.result import history_page
from gpucal_flow.runs.history.rollup import roll_up
from gpucal_flow.runs.summaries import summary_of, summary_of_profile
from gpucal_flow.util.errors import GpucalError

MAX_TASKS = 10_000
PERIODS, DEFAULT_PERIOD = ("24h", "7d", "30d", "90d"), "30d"
_NEEDED = (DagAccessEntity.TASK_INSTANCE, DagAccessEntity.XCOM)
_PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}

app = FastAPI(openapi_url=None)


@app.get("/page")
def page(user: GetUserDep, session: SessionDep, since: str = DEFAULT_PERIOD) -> Response:
    found = _gathered(session, _readable_dags(user, session), since)
    text = history_page(
        replace(roll_up(found), orchestrator="airflow"), {period: period == since for period in PERIODS}
    )
    return Response(text, media_type="text/html", headers={**_PRIVATE, "Content-Security-Policy": policy_for(text)})


@app.get("/tasks")
def tasks(user: GetUserDep, session: SessionDep, since: str | None = None, dag: str | None = None) -> Response:
    dag_ids = _readable_dags(user, session, dag)
    if dag and not dag_ids:  # the same answer whether it is not there or not theirs
        raise HTTPException(403, "There is no such DAG that you may read.")
    found = _gathered(session, dag_ids, since)
    answer = {"format": FORMAT, "version": VERSION, **to_plain(found)}
    return Response(json.dumps(answer, separators=(",", ":")), media_type="application/json", headers=_PRIVATE)


def _readable_dags(user: Any, session: Any, only: str | None = None) -> list[str]:
    """A profile is a task instance's XCom, so the right to list a DAG is not enough."""
    manager = get_auth_manager()

    def may_read(dag_id: str) -> bool:
        details = DagDetails(id=dag_id, team_name=DagModel.get_team_name(dag_id, session=session))
        return all(
            manager.is_authorized_dag(method="GET", access_entity=one, details=details, user=user) for one in _NEEDED
        )

    return [one for one in manager.get_authorized_dag_ids(user=user) if only in (None, one) and may_read(one)]


def _gathered(session: Any, dag_ids: list[str], since: str | None) -> Gathered:
    try:
        found = Gathered(as_time("since", since))
    except GpucalError as error:
        raise HTTPException(422, str(error)) from None
    tries = stored_tries(session, dag_ids, since=found.since, limit=MAX_TASKS, unreadable=found.unreadable)
    for one in tries:
        try:
            found.tasks.append(_summary(one))
        except GpucalError as error:
            found.unreadable[_source(one)] = str(error)
    if len({_task(one) for one in tries}) >= MAX_TASKS:
        found.notes.append(f"Only the latest {MAX_TASKS:,} task instances were read. Choose a shorter period.")
    return found


def _summary(one: StoredTry) -> TaskSummary:
    """Airflow says whose it is: a command in a pod does not know, and no task may speak for another DAG."""
    is_as_stored = one.airflow_state == "success" and one.summary.get("state") == "finished"
    summary = summary_of(one.summary, _source(one)) if is_as_stored else summary_of_profile(one.profile(), _source(one))
    context = replace(summary.context, orchestrator="airflow", task=_task(one), attempt=one.try_number)
    return replace(summary, flow=one.dag_id, run=one.run_id, step=one.task_id, context=context)


def _task(one: StoredTry) -> str:
    return "/".join([one.dag_id, one.run_id, one.task_id, *([str(one.map_index)] if one.map_index >= 0 else [])])


def _source(one: StoredTry) -> str:
    return f"{_task(one)}, try {one.try_number}"
