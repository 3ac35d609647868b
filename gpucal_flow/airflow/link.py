"""A link from a task to its GPU tab, for those whose role hides plugins' tabs."""

from typing import Any
from urllib.parse import urlencode

from gpucal_flow.airflow import compat


class GpuProfileLink(compat.BaseOperatorLink):
    """As a plugin's global link it is worked out by the API server, so it is there while the task runs."""

    name = "GPU profile"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        from gpucal_flow.airflow.records import has_report

        if not has_report(ti_key):
            return ""  # which Airflow does not show
        place = {"dag": ti_key.dag_id, "run": ti_key.run_id, "task": ti_key.task_id, "map": ti_key.map_index}
        return f"{compat.base_url()}/gpucal/tab?{urlencode({**place, 'try_number': ti_key.try_number})}"
