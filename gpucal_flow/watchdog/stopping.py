"""Ends work that `stop_on` has given up on: its processes, and then whatever of it runs in this one."""

import contextlib
import ctypes
import json
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from gpucal_flow.model.plain import from_plain
from gpucal_flow.processes.threads import start_with_signals_blocked
from gpucal_flow.watchdog.task_processes import TaskProcesses, end_processes
from gpucal_flow.watchdog.verdict import STOPPED_EXIT_CODE, Verdict

GRACE_S = 10.0
"""For the work in this process to unwind, and for a launcher to stop its workers."""
_FINISH_S = 30.0


class Stopper:
    """Made before the work starts, on its thread."""

    def __init__(self, is_command: bool, spares_older: bool) -> None:
        self._is_command, self._thread = is_command, threading.get_ident()
        self._variable = f"GPUCAL_STOP_{os.urandom(8).hex()}"
        self.mark = f"{self._variable}=1"
        self.verdict_path = Path(os.environ.get("TMPDIR") or "/tmp", self._variable)
        """Where the standby process leaves its verdict, if it is the one to stop the work."""
        self._task = TaskProcesses(os.getpid(), self.mark)
        self._spared = set(self._task.parents()) if spares_older else set()
        os.environ[self._variable] = "1"
        self._unwound, self._others_ended = threading.Event(), threading.Event()
        self._may_interrupt = not is_command

    def standbys_verdict(self) -> Verdict | None:
        """Once, if it has left one. It has interrupted the work itself."""
        with contextlib.suppress(OSError, ValueError):
            verdict = from_plain(Verdict, json.loads(self.verdict_path.read_text()))
            self._may_interrupt = False
            self.verdict_path.unlink()
            return verdict
        return None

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
            if self._may_interrupt:
                _interrupt(self._thread)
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

    def close(self) -> None:
        """The work has returned."""
        self._may_interrupt = False
        self._unwound.set()
        os.environ.pop(self._variable, None)

    def wait_for_others(self) -> None:
        """Until `stop` has ended the other processes."""
        self._others_ended.wait(_FINISH_S)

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


def _interrupt(thread: int) -> None:
    """Raise KeyboardInterrupt in that thread, which `except Exception` does not swallow, with no handler of ours.

    An asynchronous exception waits for the thread's next bytecode. Only a signal that has a Python handler ends a wait
    in a system call, so one is borrowed: Python's own for SIGINT raises this error, and any other is cut short by it.
    """
    is_main = thread == threading.main_thread().ident
    handled = [number for number in (signal.SIGINT, signal.SIGTERM) if is_main and callable(signal.getsignal(number))]
    if not handled or signal.getsignal(handled[0]) is not signal.default_int_handler:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt))
    if handled:
        signal.pthread_kill(thread, handled[0])
