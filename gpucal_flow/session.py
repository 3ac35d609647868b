"""Session: the life of one watched task, from its gate to its last write. Every adapter drives one."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import TracebackType

from gpucal_flow.diagnosis.failure.root_error import failure_of as failure_of  # the adapters get it with Session
from gpucal_flow.model.criteria import Criteria
from gpucal_flow.model.failure import Failure
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.recorder import FULL, Detail
from gpucal_flow.model.recording import Context, Measured, Recording, State
from gpucal_flow.model.training import Region
from gpucal_flow.monitor.samples import path_for_task
from gpucal_flow.monitor.settings import Settings, resolve_settings
from gpucal_flow.monitor.supervisor import Monitor
from gpucal_flow.report.payload import CARD
from gpucal_flow.result import Profile, judge, recording_of
from gpucal_flow.sinks.dispatcher import Dispatcher, Snapshot
from gpucal_flow.sinks.optional import optional_sinks
from gpucal_flow.sinks.sink import Sink
from gpucal_flow.sources.slurm import with_slurm_request
from gpucal_flow.util.errors import GpucalError, describe, warn
from gpucal_flow.watchdog.thread import TaskWatchdog
from gpucal_flow.watchdog.verdict import WorkStoppedError
from gpucal_flow.workload.job import ProcessFollowers
from gpucal_flow.workload.merge import merged
from gpucal_flow.workload.software import git_commit, software_in_use

SAVING = "saving artifacts"
# A large node's driver can take 20 s to start.
_FIRST_READING_TIMEOUT_S = 25.0
_STATISTICS_ONLY = Detail(1, ())


def profile(
    *,
    interval: float | None = None,
    samples_path: str | os.PathLike[str] | None = None,
    torch: bool | None = None,
    price_per_hour: float | None = None,
    flops_per_step: float | None = None,
    stacks: bool | None = None,
    hang_after_s: float | None = None,
    stop_on: str | Sequence[str] | None = None,
    idle_after_s: float | None = None,
    on_finding: Callable[[Finding, Profile], object] | str | None = None,
    export: str | Sequence[str] | None = None,
) -> "Watch":
    """Watch the GPUs during a `with` block. Afterwards, the watch's `result` is its Profile.

    :param interval: seconds between readings; 1 by default
    :param samples_path: also stream every reading to this CSV file
    :param torch: time PyTorch's steps and their phases; on by default
    :param price_per_hour: in dollars, for all that the work holds; by default, the list price of its GPUs
    :param flops_per_step: the work in one training step of all ranks, for MFU
    :param stacks: look at what the code is doing while the GPUs idle or hang; on by default
    :param hang_after_s: how long without progress is a hang; 300 by default
    :param stop_on: `"hang"`, `"idle"` or both: save the evidence, then end the work
    :param idle_after_s: how long all the GPUs must idle for `"idle"`; 1800 by default
    :param on_finding: called with the Finding and the Profile, once for each new warning or failure
    :param export: also send the metrics and findings to any of `"otlp"`, `"mlflow"` and `"wandb"`
    """
    settings = resolve_settings(
        interval,
        samples_path,
        torch=torch,
        price_per_hour=price_per_hour,
        flops_per_step=flops_per_step,
        stacks=stacks,
        hang_after_s=hang_after_s,
        stop_on=stop_on,
        idle_after_s=idle_after_s,
        on_finding=on_finding,
        export=export,
    )
    return Watch(Session(settings, Context()))


class Watch:
    """What `gpucal_flow.profile()` returns."""

    def __init__(self, session: "Session") -> None:
        self._session = session

    def __enter__(self) -> "Watch":
        self._session.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._session.finish(failure_of(error))
        self._session.raise_if_stopped(error)

    @property
    def result(self) -> Profile:
        """The Profile; inside the block, the Profile so far."""
        return self._session.profile()


class Session:
    """A task's life: `gate` if it has `criteria`, `start`, and `finish`. Its profiles go to `sinks`.

    A forked worker inherits the session with its locks held and none of its threads, so there it ends nothing.
    With `is_command`, the work runs in this process's children and not in it.
    """

    def __init__(
        self,
        settings: Settings,
        context: Context,
        sinks: Sequence[Sink] = (),
        criteria: Criteria | None = None,
        warn: Callable[[str], None] = warn,
        is_command: bool = False,
    ) -> None:
        self._settings, self._context, self._warn = settings, context, warn
        sinks = [*sinks, *optional_sinks(settings, warn, None if is_command else self.profile)]
        self._is_command = is_command
        self._dispatcher = Dispatcher(sinks, self._snapshot, warn)
        self._has_sinks = bool(sinks)
        self._check = None
        if criteria:  # a task without a gate does not pay for the import
            from gpucal_flow.health.check.run import Check

            self._check = Check(criteria, context)
        self._gate: Profile | None = None
        self._monitor: Monitor | None = None
        self._job: ProcessFollowers | None = None
        self._watchdog: TaskWatchdog | None = None
        self._pid = os.getpid()
        self._ending: tuple[State, Failure | None] = ("running", None)
        self._saving_began_s: float | None = None
        self._is_finished = False

    @property
    def is_open(self) -> bool:
        """Whether it is for this process to finish, and not finished yet."""
        return os.getpid() == self._pid and not self._is_finished

    @property
    def stop_error(self) -> WorkStoppedError | None:
        """Why `stop_on` has stopped the work, if it has."""
        message = self._watchdog.stop_message() if self._watchdog and os.getpid() == self._pid else None
        return WorkStoppedError(message) if message else None

    def raise_if_stopped(self, error: BaseException | None) -> None:
        """Stopped work fails for that reason, even if it swallowed the error or failed over its ended workers."""
        if (stopped := self.stop_error) and not isinstance(error, WorkStoppedError):
            raise stopped from error

    def gate(self, say: Callable[[str], None]) -> str | None:
        """Run the check, if there is one. Returns why the work must not run, if it must not."""
        if self._check is None:
            return None
        from gpucal_flow.health.check.run import refusal

        self._dispatcher.start()
        try:
            self._gate = self._check.run(lambda line: say(f"gpucal: {line}"))
        except BaseException:  # such as a timeout, in the middle of a burn
            self.finish(None)
            raise
        return refusal(self._gate)

    def start(self, wait_for_sinks: bool = False) -> None:
        """Begin watching. With `wait_for_sinks`, the live ones have a snapshot before this returns."""
        if self._monitor:
            raise GpucalError("a watch runs once: call gpucal_flow.profile() again for another block")
        settings, context = self._settings, self._context
        if context.orchestrator and settings.samples_path and not settings.disabled:
            path = path_for_task(settings.samples_path, f"{context.task}/{context.attempt}")
            settings = replace(settings, samples_path=path)
        self._context = replace(
            with_slurm_request(self._context, os.environ),
            samples_path=str(settings.samples_path) if settings.samples_path else None,
            git_commit=git_commit(),
            image=os.environ.get("GPUCAL_IMAGE") or self._context.image,
            price_per_hour=settings.price_per_hour,
            flops_per_step=settings.flops_per_step,
        )
        self._pid = os.getpid()
        self._monitor = Monitor(settings)
        if not settings.disabled and sys.platform == "linux":
            self._watchdog = TaskWatchdog(settings, self._monitor, self, self._is_command, self._warn)
        elif settings.stop_on and not settings.disabled:
            self._warn("stop_on needs Linux, so nothing will be stopped")
        self._monitor.start()
        if not settings.disabled:
            self._job = ProcessFollowers(self._monitor.origin_s, settings.torch)
            if settings.stacks:
                idle = self._job.sample_stacks(settings.interval_s, self._monitor.devices)
                self._monitor.listeners.append(idle.read)
                self._monitor.awaits_a_pause = idle.is_resting
                self._monitor.on_wake = idle.notice_a_stall
            self._job.start()
        with self.harmlessly("publish the GPU profile"):
            self._dispatcher.start(wait_for_sinks)
        if self._watchdog:
            with self.harmlessly("watch for hangs"):
                self._watchdog.start(self._context)

    @contextlib.contextmanager
    def watching(self, not_failures: tuple[type[BaseException], ...] = ()) -> Iterator[None]:
        """`start` and `finish` around a block, which runs even if it cannot be watched."""
        error: BaseException | None = None
        try:
            with self.harmlessly("start the GPU monitor"):
                self.start()
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            self.finish(None if isinstance(error, not_failures) else failure_of(error))
            self.raise_if_stopped(error)

    def end_work(self, failure: Failure | None) -> None:
        """The work is over, but the task still holds its GPUs: the readings go on until `finish`."""
        self._end(failure, Monitor.catch_up)

    def begin_saving(self) -> None:
        """From here to `finish`, the orchestrator saves the work's results."""
        if self._monitor:
            self._saving_began_s = time.monotonic() - self._monitor.origin_s
        with self.harmlessly("publish the GPU profile"):
            self.publish()  # all that is left of a task that runs out of RAM there

    def publish(self) -> None:
        """Give the live sinks a snapshot now, and wait briefly for them."""
        self._dispatcher.flush()

    def finish(self, failure: Failure | None, final: Callable[[], Profile | None] | None = None) -> None:
        """Stop watching and give the sinks the profile, or what `final` returns. Only the first call counts."""
        if not self.is_open:
            return
        self._is_finished = True
        with self.harmlessly("finish the GPU profile"):
            self._dispatcher.stop()
            try:
                self._end(failure, Monitor.stop)
            finally:  # Ctrl-C or SIGTERM may come while it waits for a reading
                if self._has_sinks and (profile := (final or self.profile)()):
                    self._dispatcher.finish(profile)

    @contextlib.contextmanager
    def harmlessly(self, purpose: str) -> Iterator[None]:
        """In this block, an error costs one warning, and the time does not count towards the task's timeout."""
        try:
            with alarm_paused() if self._context.orchestrator else contextlib.nullcontext():
                yield
        except Exception as error:  # noqa: BLE001
            self._warn(f"could not {purpose}; the work is not affected ({describe(error)})")

    def profile(self, detail: Detail = FULL) -> Profile:
        """The run's profile so far, or the check's until the run has started. Another thread may ask."""
        if self._monitor is None and self._check:
            return self._check.profile(detail)
        return self._judge(self.recording(detail))

    def recording(self, detail: Detail = FULL) -> Recording:
        """What has been measured so far."""
        if self._monitor is None or os.getpid() != self._pid:
            raise GpucalError("a watch has a result only once its `with` block has begun, and in that process")
        state, failure = self._ending
        training = self._job.snapshots() if self._job else []
        recording = replace(self._monitor.snapshot(detail), context=self._context)
        recording = replace(
            recording,
            state=state,
            error=failure.error if failure else None,
            root_error=failure.root if failure else None,
            software=software_in_use(),
            idle_lines=self._job.idle.lines(recording) if self._job and self._job.idle and detail.metrics else [],
            training=merged(training, recording.duration_s),
            saving=self._saving(recording.duration_s),
            hang_after_s=self._settings.hang_after_s if self._watchdog else None,
        )
        return self._watchdog.verdict.added_to(recording) if self._watchdog else recording

    def statistics(self) -> Recording:
        """The same without its series and idle lines."""
        return self.recording(_STATISTICS_ONLY)

    def _saving(self, end_s: float) -> Region | None:
        if self._saving_began_s is None:
            return None
        start_s = min(round(self._saving_began_s, 3), end_s)
        return Region(SAVING, 1, round(end_s - start_s, 3), [[start_s, end_s]], is_open=not self._is_finished)

    def _judge(self, recording: Recording) -> Profile:
        if self._gate is None:
            return judge(recording)
        # The gate's thresholds and skipped checks hold for the run too.
        checked = recording_of(self._gate)
        criteria = replace(checked.criteria, level=None)
        return judge(replace(recording, criteria=criteria, simulated=checked.simulated), self._gate.findings)

    def _snapshot(self) -> Snapshot:
        if self._monitor is None:  # a check's progress changes with the time alone
            return Snapshot(object(), lambda: self.profile(CARD))
        recording = self.recording(CARD)
        if recording.state == "finished":  # a task whose work has succeeded can still be killed
            recording = replace(recording, state="running")
        return Snapshot(_revision(recording), lambda: self._judge(recording))

    def _end(self, failure: Failure | None, last_readings: Callable[[Monitor], None]) -> None:
        if self._watchdog:
            self._watchdog.end()
        failure = failure_of(self.stop_error) or failure
        if self._job:
            self._job.stop()
        try:
            # Work that is done before the driver has answered again must not turn its gate's verdict into "unknown".
            if self._monitor and self._gate and self._gate.devices and not failure:
                self._monitor.wait_until_read(_FIRST_READING_TIMEOUT_S)
        finally:
            if self._monitor:
                last_readings(self._monitor)
            failure = failure.without_line() if failure and not self._settings.stacks else failure
            self._ending = ("failed" if failure else "finished", failure)


def _revision(recording: Recording) -> object:
    """What changes with every reading, event and step, and not with the time alone."""
    subjects: list[Measured] = [*recording.devices, recording.host]
    readings = [sum(summary.count for summary in subject.summary.values()) for subject in subjects]
    steps = recording.training and recording.training.count
    return recording.state, recording.driver, recording.events, readings, steps, recording.hang


@contextlib.contextmanager
def alarm_paused() -> Iterator[None]:
    """Stop the clock of @timeout or execution_timeout: our tidying up must not make the work late."""
    if not hasattr(signal, "setitimer"):
        yield
        return
    remaining = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *remaining)
