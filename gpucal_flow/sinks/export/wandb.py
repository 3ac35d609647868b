"""Weights & Biases: metrics while the work runs, and then the totals, the findings and the report, in its own run."""

import contextlib
import secrets
import sys
import threading
from collections.abc import Callable
from typing import Any

from gpucal_flow.processes.threads import start_with_signals_blocked
from gpucal_flow.result import Profile, recording_of
from gpucal_flow.sinks.export import figures
from gpucal_flow.sinks.sink import FunctionSink, Sink
from gpucal_flow.util.errors import GpucalError, describe, warn

_NAME = "the profile to W&B"
_POLL_S = 0.5
_UPLOAD_TIMEOUT_S = 1.0


def open_sink(so_far: Callable[[], Profile] | None) -> Sink:
    writer = _CommandRun() if so_far is None else _ActiveRun(so_far)
    return FunctionSink(_NAME, writer.write, "background", is_live=True)


class _ActiveRun:
    """Writes to `wandb.run`. A finished run takes nothing more, so it gets its report as the work finishes it."""

    def __init__(self, so_far: Callable[[], Profile]) -> None:
        self._so_far = so_far
        self._readings = figures.NewReadings()
        self._run: Any = None
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._poller = threading.Thread(target=self._poll_for_a_run, name="gpucal-wandb", daemon=True)

    def write(self, profile: Profile) -> None:
        if figures.is_final(profile):
            self._ended.set()
        elif self._poller.ident is None:  # a short run would begin and end between two snapshots
            start_with_signals_blocked(self._poller)
        if run := self._find_run():
            # Committing would advance the run's step, and W&B would then drop what the work logs for that step.
            _log(run, profile, self._readings, commit=False)
        elif self._run is None and figures.is_final(profile):
            raise GpucalError("no run was active: call wandb.init()")

    def _poll_for_a_run(self) -> None:
        while not self._ended.wait(_POLL_S):
            with contextlib.suppress(Exception):  # the next write meets it too, and says so
                self._find_run()

    def _find_run(self) -> Any:
        with self._lock:
            run = getattr(sys.modules.get("wandb"), "run", None)
            if run is not None and run is not self._run:
                self._run = run
                call_before_finish(run, lambda: self._report_to(run))
            return run

    def _report_to(self, run: Any) -> None:
        if self._ended.is_set():
            return
        has_failed = sys.exc_info()[1] is not None  # as when `with wandb.init():` ends with an exception
        try:
            _log(run, figures.as_ended(self._so_far(), has_failed), self._readings, commit=False)
        except Exception as error:  # noqa: BLE001 - this is the work's own thread
            warn(f"could not write {_NAME}; the work is not affected ({describe(error)})")


class _CommandRun:
    """A run of our own, since a command's is in another process."""

    def __init__(self) -> None:
        import wandb

        self._wandb, self._readings = wandb, figures.NewReadings()
        self._run: Any = None

    def write(self, profile: Profile) -> None:
        recording = recording_of(profile)
        self._run = self._run or self._start(recording.context.task)
        _log(self._run, profile, self._readings, commit=True)
        if figures.is_final(profile):
            self._run.finish(exit_code=int(recording.state != "finished"))

    def _start(self, task: str | None) -> Any:
        # No id from WANDB_RUN_ID, which is the command's, and no record of our command line, which may hold a secret.
        quiet = {"console": "off", "silent": True, "x_disable_meta": True, "x_disable_stats": True}
        settings = self._wandb.Settings(**quiet, finish_timeout=_UPLOAD_TIMEOUT_S)
        run_id = secrets.token_hex(4)
        _skip_the_wait_at_exit(self._wandb.setup(self._wandb.Settings(silent=True)))
        return self._wandb.init(id=run_id, name=task, job_type="gpucal", resume="never", settings=settings)


def _log(run: Any, profile: Profile, readings: figures.NewReadings, commit: bool) -> None:
    recording = recording_of(profile)
    root, values = figures.prefix(recording), dict[str, Any](readings.by_name(recording))
    if figures.is_final(profile):
        totals = {f"{root}/{name}": value for name, value in figures.known_totals(profile).items()}
        run.summary.update(totals | figures.verdicts(profile))
        values[f"{root}/report"] = sys.modules["wandb"].Html(profile.to_html(), inject=False)
    if values:
        run.log({**values, f"{root}/elapsed_s": recording.duration_s}, commit=commit)


def _skip_the_wait_at_exit(library: Any) -> None:
    """W&B would hold our exit for as long as its server is down. Its service ends with us anyway. A private name."""
    with contextlib.suppress(AttributeError, TypeError):
        library.assert_service()._cleanup()


def call_before_finish(run: Any, call: Callable[[], None]) -> None:
    """Through private names. If they move, a run that finishes before the task keeps only its live metrics."""
    with contextlib.suppress(AttributeError, KeyError):
        internals = sys.modules["wandb.sdk.wandb_run"]
        run._teardown_hooks.append(internals.TeardownHook(call, internals.TeardownStage.EARLY))
