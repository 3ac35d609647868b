"""MLflow: metrics while the work runs, and then the totals, the findings and the report, all in the work's own run."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

from gpucal_flow.result import Profile, recording_of
from gpucal_flow.sinks.export import figures
from gpucal_flow.sinks.sink import FunctionSink, Sink
from gpucal_flow.util.errors import GpucalError

_MAX_METRICS_PER_REQUEST, _MAX_TAGS_PER_REQUEST = 800, 100  # MLflow takes 1,000 entries in all


def open_sink(so_far: Callable[[], Profile] | None) -> Sink:
    writer = _MlflowWriter(is_command=so_far is None)
    return FunctionSink("the profile to MLflow", writer.write, "background", is_live=True)


class _MlflowWriter:
    def __init__(self, is_command: bool) -> None:
        self._is_command = is_command
        self._readings = figures.NewReadings()
        self._ended_before = ended_runs()
        self._run_id = os.environ.get("MLFLOW_RUN_ID")
        self._owns_run = False
        if is_command or self._run_id:
            # Now, as it takes longer than the end may wait, and the work may import it while our thread does.
            import mlflow  # noqa: F401

    def write(self, profile: Profile) -> None:
        recording, is_final = recording_of(profile), figures.is_final(profile)
        # A step's run usually begins and ends inside it, and may do both between two snapshots.
        self._run_id = active_run() or min(ended_runs() - self._ended_before, default=None) or self._run_id
        if not (self._run_id or self._is_command):
            if is_final:
                raise GpucalError("no run was active: call mlflow.start_run(), or set MLFLOW_RUN_ID")
            return
        from mlflow import MlflowClient
        from mlflow.entities import Metric, RunTag

        client, root = MlflowClient(), figures.prefix(recording)
        run_id = self._run_id = self._run_id or self._create_run(client, recording.context.task)
        values = self._readings.by_name(recording)
        if is_final:
            values |= {f"{root}/{name}": value for name, value in figures.known_totals(profile).items()}
        now_ms, step = int(time.time() * 1000), int(recording.duration_s)
        metrics = [Metric(name, value, now_ms, step) for name, value in values.items()]
        for start in range(0, len(metrics), _MAX_METRICS_PER_REQUEST):
            client.log_batch(run_id, metrics[start : start + _MAX_METRICS_PER_REQUEST], synchronous=True)
        if is_final:
            tags = [RunTag(name, line) for name, line in figures.verdicts(profile).items()]
            client.log_batch(run_id, tags=tags[:_MAX_TAGS_PER_REQUEST], synchronous=True)
            client.log_text(run_id, profile.to_html(), f"{root}/report.html")
            client.log_dict(run_id, profile.to_dict(), f"{root}/profile.json")
            if self._owns_run:
                client.set_terminated(run_id, "FINISHED" if recording.state == "finished" else "FAILED")

    def _create_run(self, client: Any, task: str | None) -> str:
        experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
        if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            known = client.get_experiment_by_name(name)
            experiment_id = known.experiment_id if known else client.create_experiment(name)
        self._owns_run = True
        return str(client.create_run(experiment_id, run_name=task).info.run_id)


def active_run() -> str | None:
    """The id of the outermost active run of any thread. `mlflow.active_run()` knows only its caller's."""
    return next((str(stack[0].info.run_id) for stack in _of_all_threads("_active_run_stack") if stack), None)


def ended_runs() -> set[str]:
    """The id of the run that each thread ended last."""
    return set(filter(None, _of_all_threads("_last_active_run_id")))


def _of_all_threads(private_name: str) -> list[Any]:
    """Empty if the work has not imported MLflow, or if that name has moved; MLFLOW_RUN_ID works even then."""
    variable = getattr(sys.modules.get("mlflow.tracking.fluent"), private_name, None)
    values = getattr(variable, "get_all_thread_values", dict)
    return list(values().values())
