"""Ends work that `stop_on` has given up on: its processes, and then whatever of it runs in this one."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

from gpucal_flow.processes.threads import start_with_signals_blocked
from gpucal_flow.watchdog.task_processes import TaskProcesses, end_processes
from gpucal_flow.watchdog.verdict import STOPPED_EXIT_CODE, WorkStoppedError

STOP_SIGNAL = 58  # a real-time signal that nothing is known to use
GRACE_S = 10.0
"""For the work in this process to unwind, and for a launcher to stop its workers."""
_FINISH_S = 30.0


class Stopper:
    """Made before the work starts, on its thread. `why` gives the error's message, from where that thread stands."""

    def __init__(self, is_command: bool, spares_older: bool, why: Callable[[FrameType | None], str]) -> None:
        self._is_command, self._why = is_command, why
        self._variable = f"GPUCAL_STOP_{os.urandom(8).hex()}"
        self.mark = f"{self._variable}=1"
        self._task = TaskProcesses(os.getpid(), self.mark)
        self._spared = set(self._task.parents()) if spares_older else set()
        os.environ[self._variable] = "1"
        self._unwound, self._others_ended = threading.Event(), threading.Event()
        self._may_raise = self._has_handler = False
        # Only a Python handler can raise in a thread that waits in a system call. The user has asked for this one.
        if not is_command and threading.current_thread() is threading.main_thread():
            self._may_raise = self._has_handler = True
            self._handler_before = signal.signal(STOP_SIGNAL, self._raise)

    def note_processes(self) -> dict[int, int]:
        """By PID, the parent of each process that a stop would end. One that is noted is found even as an orphan."""
        parents = self._task.parents()
        while more := {pid for pid, parent in parents.items() if parent in self._spared} - self._spared:
            self._spared |= more
        return {pid: parent for pid, parent in parents.items() if pid not in self._spared}

    def stop(self, finish: Callable[[], None], warn: Callable[[str], None]) -> None:
        """From the watchdog's thread. If the work does not unwind, this calls `finish` and ends the process."""
        try:
            parents = self.note_processes()
            if self._may_raise:
                signal.pthread_kill(threading.main_thread().ident or 0, STOP_SIGNAL)
            deadline_s = time.monotonic() + GRACE_S
            launchers = {pid for pid, parent in parents.items() if parent not in parents}
            if survivors := self._end(launchers):
                warn(f"these processes of the work would not end: {', '.join(map(str, survivors))}")
        finally:
            self._others_ended.set()
        if self._is_command and not survivors:
            return
        if not self._unwound.wait(max(deadline_s - time.monotonic(), 1.0)):
            warn(f"the work did not return, so its process exits with {STOPPED_EXIT_CODE}")
            finishing = threading.Thread(target=finish, name="gpucal-finish", daemon=True)
            start_with_signals_blocked(finishing).join(_FINISH_S)
            self._exit()
        self._outwait_stuck_threads()

    def close(self, has_stopped: bool) -> None:
        """The work has returned."""
        self._may_raise = False
        self._unwound.set()
        os.environ.pop(self._variable, None)
        if self._has_handler and not has_stopped:  # or the signal may be on its way
            with contextlib.suppress(ValueError, TypeError):
                signal.signal(STOP_SIGNAL, self._handler_before)

    def wait_for_others(self) -> None:
        """Until `stop` has ended the other processes."""
        self._others_ended.wait(_FINISH_S)

    def _raise(self, number: int, frame: FrameType | None) -> None:
        if self._may_raise:
            self._may_raise = False
            raise WorkStoppedError(self._why(frame))

    def _outwait_stuck_threads(self) -> None:
        """Python does not exit until every thread has ended, and one of the work's may never."""
        exiting, main = threading.Event(), threading.main_thread()
        with contextlib.suppress(RuntimeError):  # it is exiting already
            threading._register_atexit(exiting.set)  # type: ignore[attr-defined]  # `atexit` comes after that wait
            exiting.wait()
        time.sleep(GRACE_S)
        if any(not thread.daemon and thread is not main for thread in threading.enumerate()):
            self._exit()

    def _end(self, launchers: set[int]) -> list[int]:
        return end_processes(launchers, lambda: set(self.note_processes()), GRACE_S, GRACE_S / 2)

    def _exit(self) -> None:
        self._spared = set()
        self._end(set())
        os._exit(STOPPED_EXIT_CODE)
