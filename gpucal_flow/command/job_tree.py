"""A command that we must be able to stop, with everything that it started."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from gpucal_flow.command.command_line import spawn
from gpucal_flow.command.guard import SignalGuard
from gpucal_flow.processes.threads import signals_blocked
from gpucal_flow.sources.process_tree import ProcessTree
from gpucal_flow.watchdog.task_processes import end_processes, is_running, marked
from gpucal_flow.workload.job import variables_for

_PROC = Path("/proc")
# Marks the job's environment, so that a daemon is found even if its parent had gone before we looked.
_MARK = "GPUCAL_CALIBRATION"
_COMMAND_GRACE_S, _OTHERS_GRACE_S = 10.0, 5.0


class JobTree:
    """It shares our terminal and our process group, so whatever ends that group ends the job too."""

    def __init__(self, command: Sequence[str], stdout: int | None, stderr: int | None = None) -> None:
        self._token = os.urandom(8).hex()
        environment = os.environ | variables_for(command) | {_MARK: self._token}
        with signals_blocked():
            self._guard = SignalGuard()
        try:
            self._process = spawn(command, stdout=stdout, stderr=stderr, env=environment)
        except OSError:
            self._guard.release()
            raise
        self._guard.protect(self._process.pid)
        self._tree = ProcessTree(self._process.pid, _PROC)

    def exit_code(self) -> int | None:
        """As a shell gives it. Ask often: this is also when its descendants are noted."""
        self._descendants()
        status = self._process.poll()
        if status is not None:
            self._guard.release()
        return status if status is None or status >= 0 else 128 - status

    def stop(self) -> list[int]:
        """Returns the processes that outlived even SIGKILL, as one stuck in the driver can."""
        self._descendants()
        survivors = end_processes({self._process.pid}, self._alive, _COMMAND_GRACE_S, _OTHERS_GRACE_S)
        self._guard.release()
        return survivors

    def _alive(self) -> set[int]:
        others = set(filter(is_running, marked(f"{_MARK}={self._token}") | self._descendants()))
        return others | {self._process.pid} if self._process.poll() is None else others

    def _descendants(self) -> set[int]:
        with contextlib.suppress(OSError):  # without /proc, only the command itself is known
            self._tree.usage()
        return self._tree.pids
