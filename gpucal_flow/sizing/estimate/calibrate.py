"""Runs the real job for just long enough to know its step time and its peak."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gpucal_flow.command.capture import Capture
from gpucal_flow.command.command_line import task_name, why_it_cannot_run
from gpucal_flow.command.job_tree import JobTree
from gpucal_flow.diagnosis.failure.root_error import failure_of_command
from gpucal_flow.model.failure import Failure
from gpucal_flow.model.recorder import Detail
from gpucal_flow.model.recording import Context, State
from gpucal_flow.monitor.settings import Settings
from gpucal_flow.result import Profile, judge, recording_of
from gpucal_flow.session import Session
from gpucal_flow.sizing.estimate.calibration import Calibration, calibration_of
from gpucal_flow.sizing.estimate.settling import Settling
from gpucal_flow.util.errors import GpucalError, warn
from gpucal_flow.util.wording import duration

_POLL_S = 0.25
_STATISTICS_ONLY = Detail(1, ())


@dataclass(frozen=True)
class Trial:
    min_steps: int
    timeout_s: float
    total_steps: int | None


@dataclass(frozen=True)
class _Ending:
    state: State
    reason: str | None = None
    failure: Failure | None = None


def run_trial(
    command: Sequence[str], trial: Trial, settings: Settings, is_cancelled: Callable[[], bool], stdout: int | None
) -> tuple[Calibration, Profile]:
    if settings.disabled:
        raise GpucalError("GPUCAL_DISABLE is set, so no step would be counted")
    session = Session(replace(settings, torch=True), Context(task=task_name(command)), is_command=True)
    session.start()
    job = ending = None
    capture = Capture(command, settings.capture)
    try:
        job = _start(command, stdout, capture)
        ending = _follow(job, session, trial, is_cancelled, capture)
    finally:
        try:
            session.finish(ending.failure if ending else None)  # first, so that the job's end is not taken for work
        finally:
            if job:
                _stop(job)
            capture.finish()
            capture.flush()
    recording = session.recording()
    context = replace(recording.context, calibrated=ending.reason is None)
    profile = judge(replace(recording, state=ending.state, context=context))
    return calibration_of(recording_of(profile), profile.findings, ending.reason, trial.total_steps), profile


def _start(command: Sequence[str], stdout: int | None, capture: Capture) -> JobTree:
    """`stdout` is our standard error's descriptor, or None for our standard output."""
    try:
        return JobTree(command, capture.stdout if stdout is None else capture.stderr or stdout, capture.stderr)
    except OSError as error:
        raise GpucalError(why_it_cannot_run(command, error)) from None


def _stop(job: JobTree) -> None:
    if job.exit_code() is None:
        warn("stopping the job")  # many programs answer SIGTERM with a traceback
    if survivors := job.stop():
        warn(f"these processes of the job would not end: {', '.join(map(str, survivors))}")


def _follow(
    job: JobTree, session: Session, trial: Trial, is_cancelled: Callable[[], bool], capture: Capture
) -> _Ending:
    settling = Settling(trial.min_steps)
    while True:
        time.sleep(_POLL_S)
        code = job.exit_code()  # before the snapshot, which then holds all that an ended job did
        recording = session.recording(_STATISTICS_ONLY)
        missing = settling.missing(recording, has_ended=code == 0)
        if is_cancelled():
            return _Ending("interrupted", "it was interrupted")
        if code:
            return _Ending(
                "failed", f"the job failed with exit code {code}", failure_of_command(code, capture.finish())
            )
        if missing is None:
            return _Ending("finished")
        if code == 0:
            return _Ending("finished", f"the job ended, and {missing}")
        if recording.duration_s >= trial.timeout_s:
            return _Ending("interrupted", f"after {duration(trial.timeout_s)}, {missing}")
