"""Runs the user's command as if we were not there: same terminal, same signals, same exit code."""

import contextlib
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from types import FrameType, TracebackType

from gpucal_flow.command.command_line import spawn
from gpucal_flow.command.guard import SignalGuard
from gpucal_flow.processes.threads import signals_blocked, start_with_signals_blocked
from gpucal_flow.workload.job import variables_for


def _numbers(names: str) -> list[int]:
    return [getattr(signal, name) for name in names.split() if hasattr(signal, name)]


# Those that end a process by default, but for the faults that it causes itself.
_FORWARDED = (
    *_numbers("SIGHUP SIGINT SIGQUIT SIGTERM SIGUSR1 SIGUSR2 SIGALRM SIGXCPU"),
    *_numbers("SIGPWR SIGVTALRM SIGPROF SIGIO SIGSTKFLT"),
    *range(getattr(signal, "SIGRTMIN", 1), getattr(signal, "SIGRTMAX", 0) + 1),
)
_FROM_THE_KEYBOARD = _numbers("SIGINT SIGQUIT")
_MAX_SIGNAL_DELAY_S = 0.25


class Command:
    """While its `with` block lasts, signals are passed on and do not end this process.

    The command stays in our process group, so a terminal and a shell's job control treat it as they would without us.
    What is sent to that group reaches it directly, and must not be passed on: a second SIGTERM re-enters a checkpoint
    handler, and a second Ctrl-C means "abort" to many programs.
    """

    def __init__(self, arguments: Sequence[str], would_miss: Callable[[int, int], bool] | None = None) -> None:
        """`would_miss(pid, number)` tells a signal that the command would not have got without us."""
        self._arguments, self._would_miss = arguments, would_miss
        self.passed_on: set[int] = set()
        self._has_started = False
        # Each signal with the time at which it came, or with None if the command was not there to get it.
        self._signals: queue.SimpleQueue[tuple[int, float | None]] = queue.SimpleQueue()
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> "Command":
        for number in _FORWARDED:
            # The command inherits one that is ignored, as under nohup. None is a native handler, such as a profiler's.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._restore.callback(signal.signal, number, signal.signal(number, self._note))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._restore.close()

    def run(self, stdout: int | None, stderr: int | None) -> int:
        """Returns the exit code as a shell gives it: 128 + N for signal N."""
        before_exec = self._keep_exit_statuses()
        with signals_blocked():
            guard = SignalGuard()
        try:
            added = variables_for(self._arguments)
            process = spawn(
                self._arguments,
                stdout=stdout,
                stderr=stderr,
                env=os.environ | added if added else None,
                close_fds=False,
                preexec_fn=before_exec,
            )
            self._has_started = True
            guard.protect(process.pid)
            start_with_signals_blocked(threading.Thread(target=self._forward, args=(process, guard), daemon=True))
            status = _wait(process)
        finally:
            guard.release()
        return status if status >= 0 else 128 - status

    def _keep_exit_statuses(self) -> Callable[[], object] | None:
        """Where SIGCHLD is ignored, the kernel throws them away. Returns what makes the command ignore it still."""
        if not hasattr(signal, "SIGCHLD") or signal.getsignal(signal.SIGCHLD) != signal.SIG_IGN:
            return None
        self._restore.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL))
        return lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._signals.put((number, time.monotonic() if self._has_started else None))

    def _forward(self, process: "subprocess.Popen[bytes]", guard: SignalGuard) -> None:
        answered_s: dict[int, float] = {}  # signals of one kind merge while they wait, so one answer covers them all
        with contextlib.suppress(OSError, ValueError):  # the command has ended, and the guard with it
            while True:
                number, came_s = self._signals.get()
                if came_s is not None and came_s < answered_s.get(number, 0):
                    is_shared: bool | None = True
                elif is_shared := guard.also_got(number):
                    answered_s[number] = time.monotonic()
                elif is_shared is None:
                    is_shared = number in _FROM_THE_KEYBOARD and _in_the_foreground()
                if came_s is not None and self._would_miss and self._would_miss(process.pid, number):
                    continue
                if came_s is None or not is_shared or _has_left_our_group(process.pid):
                    self.passed_on.add(number)
                    process.send_signal(number)


def _wait(process: "subprocess.Popen[bytes]") -> int:
    """Python runs no handler for a signal that comes just before it blocks, so it must not block for good."""
    waiter = start_with_signals_blocked(threading.Thread(target=process.wait, daemon=True))
    while waiter.is_alive():
        waiter.join(_MAX_SIGNAL_DELAY_S)
    return process.wait()


def _has_left_our_group(pid: int) -> bool:
    """As `timeout` does. Without us it would have led the group, and stayed."""
    return os.name == "posix" and os.getpgid(pid) != os.getpgrp()


def _in_the_foreground() -> bool:
    if os.name != "posix":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
