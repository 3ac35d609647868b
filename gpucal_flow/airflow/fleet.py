"""GpuFleetCheck. DAG files import this every 30 s, so the roll-up is imported only to execute."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from gpucal_flow.airflow import compat
from gpucal_flow.airflow.operators import GpuCheckOperator
from gpucal_flow.util.arguments import as_count, as_number
from gpucal_flow.util.errors import GpucalError
from gpucal_flow.util.signatures import implemented_by

if TYPE_CHECKING:
    from gpucal_flow.fleet.results import NodeResult
    from gpucal_flow.result import Profile

XCOM_KEY = "gpu_fleet"
_ENDED = ("success", "failed", "skipped", "upstream_failed", "removed")
_POLL_S = 10
_NOT_FOR_A_SCREENING = ("task_id", "queue", "python_callable", "bash_command")


class GpuFleetCheck(compat.TaskGroup):
    """Check the worker of each queue, and roll the results up. Tasks set downstream wait only for the roll-up.

    Its ``output`` has the keys ``status``, ``passing`` and ``failing`` (hosts), ``passing_queues`` and
    ``failing_queues``.

    :param queues: one queue for each worker
    :param timeout: how long to wait for the checks, in seconds; one that has not ended by then fails its node
    :param min_passing: fail the roll-up if fewer queues than this pass
    :param roll_up_queue: a queue that is sure to have a worker; by default, Airflow's default
    :param check_arguments: given to each ``GpuCheckOperator``, as are ``level`` and the arguments after it
    """

    def _construct(
        self,
        group_id: str = "gpu_fleet",
        *,
        queues: Iterable[str],
        timeout: float | timedelta = 600,
        min_passing: int = 0,
        roll_up_queue: str | None = None,
        dag: Any = None,
        **check_arguments: Any,
    ) -> None:
        task_ids = _task_ids(queues)
        timeout_s = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        timeout_s = as_number("timeout", timeout_s, 1, 7 * 86_400)
        min_passing = as_count("min_passing", min_passing, len(task_ids))
        if wrong := [name for name in _NOT_FOR_A_SCREENING if name in check_arguments]:
            raise GpucalError(f"GpuFleetCheck takes no {wrong[0]}: it names its own tasks, and they only check")
        super().__init__(group_id=group_id, **({"dag": dag} if dag else {}))
        here: dict[str, Any] = {"task_group": self, "dag": self.dag}
        # A retry would only test the same worker again, and keep the roll-up waiting.
        check_arguments = {"retries": 0, **check_arguments, **here}
        checks = [GpuCheckOperator(task_id=task_ids[queue], queue=queue, **check_arguments) for queue in task_ids]
        # Not downstream of the checks: one whose queue has no worker stays queued for half an hour.
        self.roll_up = GpuFleetRollUp(
            task_id="roll_up",
            checks={queue: check.task_id for queue, check in zip(task_ids, checks, strict=True)},
            min_passing=min_passing,
            timeout=timeout_s,
            **({"queue": roll_up_queue} if roll_up_queue else {}),
            **here,
        )
        # A run takes its state from its last tasks. With this after them, a sick node does not fail the run.
        compat.empty_operator(task_id="checks_ended", trigger_rule="all_done", **here).set_upstream(checks)

    @implemented_by(_construct)
    def __init__(
        self,
        group_id: str = "gpu_fleet",
        *,
        queues: Iterable[str],
        timeout: float | timedelta = 600,
        min_passing: int = 0,
        roll_up_queue: str | None = None,
        dag: Any = None,
        level: str | None = None,
        check_options: Mapping[str, Any] | None = None,
        min_gpus: int | str | None = None,
        min_free_memory_gib: float | str | None = None,
        max_temperature_c: float | str | None = None,
        gpu_name: str | None = None,
        min_driver_version: str | None = None,
        min_compute_capability: float | str | None = None,
        retry_on_failure: bool = True,
        on_unhealthy: Callable[[Any, "Profile"], object] | None = None,
        artifact_path: Any = None,
        conn_id: str | None = None,
        **check_arguments: Any,
    ) -> None: ...

    @property
    def output(self) -> Any:
        """The roll-up's result, as an XComArg."""
        return self.roll_up.output

    def get_leaves(self) -> Iterator[Any]:  # type: ignore[override]
        yield self.roll_up


class GpuFleetRollUp(compat.BaseSensorOperator):
    """Waits for the checks without holding a worker's slot, and judges whatever has come by its timeout."""

    ui_color = GpuCheckOperator.ui_color

    def __init__(self, *, checks: dict[str, str], min_passing: int, **kwargs: Any) -> None:
        fixed = {"mode": "reschedule", "poke_interval": _POLL_S, "multiple_outputs": True}
        super().__init__(**{**kwargs, **fixed, "soft_fail": False, "never_fail": False})
        self.checks = checks
        self.min_passing = min_passing

    def poke(self, context: Any) -> bool:
        states = compat.task_states(context, list(self.checks.values()))
        waiting = [queue for queue, task_id in self.checks.items() if states.get(task_id) not in _ENDED]
        self.log.info("gpucal: waiting for %d of %d queues: %s", len(waiting), len(self.checks), ", ".join(waiting))
        return not waiting

    def execute(self, context: Any) -> dict[str, Any]:
        try:
            super().execute(context)
        except compat.AirflowSensorTimeout:
            self.log.warning("gpucal: the time is up, and the queues that have not reported fail")
        return self._roll_up(context)

    def _roll_up(self, context: Any) -> dict[str, Any]:
        from gpucal_flow.airflow.stored import FLEET_VIEW_KEY
        from gpucal_flow.fleet.model import encode_fleet
        from gpucal_flow.fleet.screening import screen_tasks
        from gpucal_flow.fleet.text import fleet_lines
        from gpucal_flow.fleet.view import build_fleet_report, fleet_payload

        ti, states = context["ti"], compat.task_states(context, list(self.checks.values()))
        results = [self._result(ti, queue, task_id, states.get(task_id)) for queue, task_id in self.checks.items()]
        fleet = screen_tasks(results, ti.run_id)
        report = build_fleet_report(fleet)
        ti.xcom_push(key=XCOM_KEY, value=encode_fleet(fleet))
        if compat.may_push_to_database():
            compat.push_to_database(ti, FLEET_VIEW_KEY, fleet_payload(report))
        else:
            ti.xcom_push(key=FLEET_VIEW_KEY, value=fleet_payload(report))
        for _, line in fleet_lines(report):
            self.log.info("gpucal: %s", line)
        passing = fleet.passing_sources
        if len(passing) < self.min_passing:
            raise compat.AirflowFailException(f"Expected at least {self.min_passing} to pass. {report.headline}")
        return {
            "status": fleet.status,
            "passing": fleet.passing,
            "failing": fleet.failing,
            "passing_queues": [queue for queue in self.checks if queue in passing],
            "failing_queues": [queue for queue in self.checks if queue not in passing],
        }

    def _result(self, ti: Any, queue: str, task_id: str, state: str | None) -> "NodeResult":
        """A cleared task keeps its XCom until it starts again, so its state says whether the value is this try's."""
        from gpucal_flow.airflow.stored import XCOM_KEY as PROFILE_KEY
        from gpucal_flow.fleet.screening import absent, result_of

        if state not in _ENDED:
            what = "No worker had taken its check" if state == "queued" else f"Its check was {state or 'not scheduled'}"
            return absent(queue, f"{what} when the wait of {self.timeout:g} s ended.")
        value = ti.xcom_pull(task_ids=task_id, key=PROFILE_KEY) if state in ("success", "failed") else None
        result = None if value is None else result_of(value, queue)
        if result is None or (state == "failed" and result.was_read and not result.has_failed):
            return absent(queue, f"Its check ended as {state}, with no result that says why.")
        return result


def _task_ids(queues: Iterable[str]) -> dict[str, str]:
    """By queue."""
    names = list(queues) if isinstance(queues, Iterable) and not isinstance(queues, str) else []
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise GpucalError(
            f"queues must be a list of queues' names that is known when the DAG is parsed, not {queues!r}"
        )
    queue_of: dict[str, str] = {}
    for name in names:
        task_id = "check_" + re.sub(r"[^\w-]", "_", name)
        if task_id in queue_of:
            raise GpucalError(f"the queues {queue_of[task_id]!r} and {name!r} would both be checked by {task_id}")
        queue_of[task_id] = name
    return {name: task_id for task_id, name in queue_of.items()}
