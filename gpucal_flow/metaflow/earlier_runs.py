"""The process that reads a flow's earlier runs for autosize, and decides each step's request."""

import json
import os
from typing import Any

import metaflow

from gpucal_flow.metaflow.counterpart import branch_of
from gpucal_flow.model.plain import from_plain
from gpucal_flow.model.recording import Context
from gpucal_flow.runs.autosize import next_request
from gpucal_flow.runs.metaflow_runs import recent_tasks
from gpucal_flow.sizing.advice.resize import Resize
from gpucal_flow.storage.metaflow_tasks import from_pathspec
from gpucal_flow.util.errors import describe


def main(request_json: str) -> None:
    """Its answer is all that goes to standard output."""
    out = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    answer: dict[str, Any]
    try:
        request = json.loads(request_json)
        metaflow.metadata(request["metadata"])
        run, written = from_pathspec(request["run"]), request["written"]
        steps = {step: _resize(run, request["namespace"], step, from_plain(Context, written[step])) for step in written}
        answer = {"steps": {step: resize._asdict() for step, resize in steps.items()}}
    except Exception as error:  # noqa: BLE001
        answer = {"problem": describe(error)}
    with out:
        json.dump(answer, out)


def _resize(run: Any, namespace: str | None, step: str, written: Context) -> Resize:
    """Another user's runs, or another branch's, may be of other code and other data."""
    seen = []

    def is_comparable(other: Any) -> bool:
        is_ours = other.id != run.id and (namespace is None or namespace in other.tags)
        if is_ours and branch_of(other) == branch_of(run):
            seen.append(other)
            return True
        return False

    tasks = recent_tasks(run.path_components[0], step, accept=is_comparable)
    last = next((other for other in seen if step in other), None)
    has_no_profile = last is not None and all(task.run != last.id for task in tasks)
    is_lost = last is not None and has_no_profile and not all(task.successful for task in last[step])
    return next_request(written, tasks, last_run_is_lost=is_lost)
