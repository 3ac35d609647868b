"""The Kubernetes executor's pod of a task with `autosize` or `retry_by_cause`: marked as the DAG is parsed, and
changed in the scheduler for each try."""

import copy
import functools
import json
import logging
from typing import TYPE_CHECKING, Any

from gpucal_flow.airflow import compat
from gpucal_flow.airflow.pod_requests import cut_request, requested_by
from gpucal_flow.airflow.policies import ANNOTATION
from gpucal_flow.util.errors import describe

if TYPE_CHECKING:
    from gpucal_flow.result import Profile
    from gpucal_flow.sizing.advice.resize import Resize

_AMOUNTS = ("requested_gpus", "requested_cpus", "requested_memory_mib")
MAX_TASKS = 2000

log = logging.getLogger(__name__)


def annotate(task: Any, arguments: dict[str, Any], options: list[str]) -> None:
    """With what the user wrote, which the scheduler could not tell from its pod template's.

    `arguments` is where the task keeps its own: a mapped one has no setter for its `executor_config`.
    """
    if compat.HAS_TAB and (asked := requested_by(task)):
        from kubernetes.client import V1ObjectMeta

        pod = copy.deepcopy(task.executor_config["pod_override"])  # other tasks may share it
        pod.metadata = pod.metadata or V1ObjectMeta()
        note = json.dumps({"options": options, "written": [asked[name] for name in _AMOUNTS]})
        pod.metadata.annotations = {**(pod.metadata.annotations or {}), ANNOTATION: note}
        arguments["executor_config"] = {**task.executor_config, "pod_override": pod}


def prepare(pod: Any) -> None:
    """It never raises, since the executor would then fail the task."""
    try:
        _prepare(pod, pod.metadata.annotations, pod.spec.containers[0])
    except Exception as error:  # noqa: BLE001
        log.warning("gpucal: pod %s is left as it was written (%s)", pod.metadata.name, describe(error))


def _prepare(pod: Any, annotations: dict[str, str], container: Any) -> None:
    from kubernetes.client import V1EnvVar

    from gpucal_flow.airflow.autosize import RESIZE_VARIABLE
    from gpucal_flow.airflow.retries import keep_off_faulty_nodes
    from gpucal_flow.model.recording import Context

    note, is_retry = json.loads(annotations[ANNOTATION]), int(annotations["try_number"]) > 1
    task = (annotations["dag_id"], annotations["task_id"], annotations["run_id"])
    if "retry_by_cause" in note["options"]:
        map_index = int(annotations.get("map_index", -1))
        keep_off_faulty_nodes(pod, container, lambda: _earlier_tries(*task, map_index) if is_retry else [])
    if "autosize" in note["options"]:
        amounts = tuple(note["written"])
        resize = _resize_for_run(*task, amounts).for_attempt(is_retry=is_retry)
        cut_request(container, Context(**dict(zip(_AMOUNTS, amounts, strict=True))), resize)
        container.env = [*(container.env or ()), V1EnvVar(name=RESIZE_VARIABLE, value=json.dumps(resize._asdict()))]


def _earlier_tries(dag_id: str, task_id: str, run_id: str, map_index: int) -> list["Profile"]:
    from airflow.utils.session import create_session

    from gpucal_flow.airflow.records import stored_tries

    with create_session(scoped=False) as session:
        tries = stored_tries(session, [dag_id], run_id=run_id, task_id=task_id)
    return [one.profile() for one in tries if one.map_index == map_index]


@functools.lru_cache(maxsize=256)
def _resize_for_run(dag_id: str, task_id: str, run_id: str, amounts: tuple[Any, ...]) -> "Resize":
    """Once for all of a run's mapped tasks, since the scheduler waits for it."""
    from airflow.models.dagrun import DagRun
    from airflow.models.taskinstance import TaskInstance as Ti
    from airflow.utils.session import create_session
    from sqlalchemy import select

    from gpucal_flow.airflow.autosize import decide, in_time
    from gpucal_flow.airflow.records import stored_tries
    from gpucal_flow.model.recording import Context
    from gpucal_flow.runs.summaries import summary_of_profile

    def look_up() -> "Resize":
        with create_session(scoped=False) as session:
            began = session.scalar(select(DagRun.start_date).where(DagRun.dag_id == dag_id, DagRun.run_id == run_id))
            assert began, "the run has not started"
            ended = (
                Ti.dag_id == dag_id,
                Ti.task_id == task_id,
                Ti.state.in_(("success", "failed")),
                Ti.end_date < began,
            )
            last = session.execute(
                select(Ti.run_id, Ti.state).where(*ended).order_by(Ti.end_date.desc()).limit(1)
            ).first()
            tries = stored_tries(session, [dag_id], task_id=task_id, limit=MAX_TASKS)
        tasks = filter(None, (summary_of_profile(one.profile(), task_id) for one in tries))
        written = Context(**dict(zip(_AMOUNTS, amounts, strict=True)))
        return decide(written, tasks, began, last.run_id if last and last.state == "failed" else None)

    return in_time(look_up)
