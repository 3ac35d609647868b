"""The watchdog's thread in a task. Until its first check is due, it loads nothing more."""

import contextlib
import json
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from gpucal_flow.model.recording import Context, Recording
from gpucal_flow.monitor.settings import Settings
from gpucal_flow.monitor.supervisor import Monitor
from gpucal_flow.processes.launcher import Launcher
from gpucal_flow.processes.threads import start_with_signals_blocked
from gpucal_flow.util.errors import describe
from gpucal_flow.watchdog.gpu_activity import GpuActivity
from gpucal_flow.watchdog.verdict import Verdict, shortest_timeout_s
from gpucal_flow.workload.boot import gpucal_stacks
from gpucal_flow.workload.boot.gpucal_import_watch import FOLLOW_TORCH

if TYPE_CHECKING:
    from gpucal_flow.watchdog.gil_timer import GilTimer
    from gpucal_flow.watchdog.stopping import Stopper

_MAX_FIRST_WAIT_S, _PUBLISHING_S = 30.0, 5.0
# A thread that is later than this has been frozen, or kept from the GIL, and not just been unlucky.
_MIN_HELD_S = 1.0
_STANDBY_OPTIONS = ("interval_s", "call_timeout_s", "simulate", "stacks", "hang_after_s", "stop_on", "idle_after_s")


class WatchedSession(Protocol):
    """What the watchdog needs of a Session."""

    def statistics(self) -> Recording: ...
    def publish(self) -> None: ...
    def finish(self, failure: None) -> None: ...


class TaskWatchdog:
    """Make it before the monitor starts. With `is_command`, the work is in this process's children alone."""

    def __init__(
        self, settings: Settings, monitor: Monitor, task: WatchedSession, is_command: bool, warn: Callable[[str], None]
    ) -> None:
        self._settings, self._monitor, self._task, self._warn = settings, monitor, task, warn
        self._is_command = is_command
        self.verdict = Verdict()
        self._gpus = GpuActivity(settings.interval_s)
        monitor.listeners.append(self._gpus.add)
        self._held_s = max(shortest_timeout_s(settings) / 2, _MIN_HELD_S)
        self._ending, self._deciding = threading.Event(), threading.Lock()
        self._answers = False
        self._timer: GilTimer | None = None
        self._stopper: Stopper | None = None

    def start(self, context: Context) -> None:
        settings, wait_s = self._settings, min(shortest_timeout_s(self._settings) / 10, _MAX_FIRST_WAIT_S)
        if settings.stop_on:
            from gpucal_flow.watchdog.stopping import Stopper

            # A block is a part of its program, whose earlier children are not the block's to end.
            self._stopper = Stopper(self._is_command, not context.orchestrator)
        if not self._is_command and (settings.stacks or settings.stop_on):
            gpucal_stacks.start()
            self._answers = True
            options = {name: getattr(settings, name) for name in _STANDBY_OPTIONS}
            stop = self._stopper and [self._stopper.mark, str(self._stopper.verdict_path), self._monitor.origin_s]
            request = [os.getpid(), self._held_s, context.requested_gpus, stop, options]
            with contextlib.suppress(OSError, ImportError, AttributeError):  # a static build of Python
                from gpucal_flow.watchdog.gil_timer import GilTimer

                standby = Launcher("watchdog.standby", json.dumps(request))
                self._timer = GilTimer(f"{FOLLOW_TORCH}= {standby.background_line()}")
                self._timer.set(wait_s + self._held_s)
        start_with_signals_blocked(
            threading.Thread(target=self._run, args=[wait_s], name="gpucal-watchdog", daemon=True)
        )

    def end(self) -> None:
        """The work has returned. If it is being stopped, this waits for its other processes to end."""
        with self._deciding:
            if self._ending.is_set():
                return
            self._ending.set()
            if self._stopper:
                self._adopt_standbys_verdict()
                self._stopper.close()
        if self._timer:
            self._timer.close()
        if self._answers:
            gpucal_stacks.stop()
        if self._stopper and self.verdict.stopped_on:
            self._stopper.wait_for_others()

    def stop_message(self) -> str | None:
        """Why the work was stopped, if it was."""
        with self._deciding:
            self._adopt_standbys_verdict()
            return self.verdict.stop_message

    def _run(self, wait_s: float) -> None:
        try:
            if not self._ending.wait(wait_s):
                self._keep_checking()
        except Exception as error:  # noqa: BLE001
            self._warn(f"hangs are no longer watched for; the work is not affected ({describe(error)})")
        if self._timer and not self.verdict.stopped_on:
            self._timer.close()
        if self._stopper and self.verdict.stopped_on:
            self._stopper.stop(lambda: self._task.finish(None), self._warn)

    def _keep_checking(self) -> None:
        from gpucal_flow.watchdog.checks import ProgressCheck, news
        from gpucal_flow.watchdog.task_processes import TaskProcesses, watched_processes

        watched = (TaskProcesses(os.getpid()), False) if self._is_command else watched_processes(os.getpid())
        check = ProgressCheck(self._settings, self._gpus, *watched)
        while not self.verdict.stopped_on:
            self._reset_gil_timer(0)
            self._monitor.catch_up(for_good=False)
            check.run(recording := self._task.statistics())
            with self._deciding:
                self._adopt_standbys_verdict()
                if self._ending.is_set() or self.verdict.stopped_on:
                    return
                before, self.verdict = self.verdict, check.verdict
            if self.verdict is not before:
                self._reset_gil_timer(_PUBLISHING_S)
                for line in news(before, self.verdict, recording):
                    self._warn(line)
                self._task.publish()
            elif self._stopper:
                self._stopper.note_processes()
            self._reset_gil_timer(check.wait_s)
            if self.verdict.stopped_on or self._ending.wait(check.wait_s):
                return

    def _adopt_standbys_verdict(self) -> None:
        if self._stopper and (verdict := self._stopper.standbys_verdict()):
            self.verdict = verdict

    def _reset_gil_timer(self, seconds: float) -> None:
        if self._timer:
            self._timer.set(seconds + self._held_s)
