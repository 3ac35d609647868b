"""The one request behind a run's list. Airflow's own login and its permissions for that DAG guard it."""

import json

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.common.db.common import SessionDep
from airflow.api_fastapi.core_api.security import requires_access_dag
from fastapi import Depends, FastAPI, Response

from gpucal_flow.airflow.records import MAX_TASKS, fleet_views, stored_tries
from gpucal_flow.airflow.run_view import COLUMNS, ListRow, cells_of, total_tiles, verdict_of
from gpucal_flow.airflow.stored import FAILED_STATES
from gpucal_flow.model.findings import Status
from gpucal_flow.model.plain import to_plain
from gpucal_flow.util.errors import GpucalError

_MAY_READ = [Depends(requires_access_dag("GET", one)) for one in (DagAccessEntity.TASK_INSTANCE, DagAccessEntity.XCOM)]

app = FastAPI(openapi_url=None)


@app.get("/dags/{dag_id}/tries", dependencies=_MAY_READ)
def list_tries(dag_id: str, run_id: str, session: SessionDep, task_id: str | None = None) -> Response:
    unreadable: dict[str, str] = {}
    tries = stored_tries(session, [dag_id], run_id=run_id, task_id=task_id, unreadable=unreadable)
    rows, profiles = [], []
    for one in tries:
        who = (one.task_id, one.map_index, one.map_name, one.try_number, one.airflow_state)
        try:
            profile = one.profile()
        except GpucalError as error:
            rows.append(ListRow(*who, "fail" if one.airflow_state in FAILED_STATES else "unknown", f"{error}."))
        else:
            profiles.append(profile)
            rows.append(ListRow(*who, *verdict_of(profile, one.summary), cells_of(profile)))
    for view in () if task_id else fleet_views(session, dag_id, run_id):
        status: Status = "fail" if view.state in FAILED_STATES else view.status
        rows.append(ListRow(view.task_id, view.map_index, None, view.try_number, view.state, status, view.headline))
    notes = [f"{name} is left out: {why}." for name, why in unreadable.items()]
    if len({(one.task_id, one.map_index) for one in tries}) >= MAX_TASKS:
        notes.insert(0, f"Only the first {MAX_TASKS:,} tasks are listed and counted.")
    answer = {
        "columns": COLUMNS,
        "rows": to_plain(sorted(rows, key=lambda row: (row.task_id, row.map_index, row.try_number))),
        "tiles": to_plain(total_tiles(profiles)),
        "notes": notes,
    }
    # As ASCII. FastAPI's own JSON cannot hold a name that was not UTF-8, and one would cost the whole list.
    return Response(json.dumps(answer, separators=(",", ":")), media_type="application/json")
