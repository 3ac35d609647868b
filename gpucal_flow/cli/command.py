"""Runs the user's command as if we were not there: same terminal, same signals, same exit code."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from types import FrameType, TracebackType

_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT")


class Command:
    """While its `with` block lasts, signals are passed on and do not end this process."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments = arguments
        self._process: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> "Command":
        for number in (getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup: the command inherits that
                self._restore.callback(signal.signal, number, signal.signal(number, self._forward))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._restore.close()

    def run(self) -> int:
        """Returns the exit code as a shell gives it: 128 + N for signal N."""
        self._process = subprocess.Popen(self._arguments, close_fds=False, preexec_fn=self._keep_exit_statuses())
        for number in self._early:
            self._process.send_signal(number)
        status = self._process.wait()
        return status if status >= 0 else 128 - status

    def _keep_exit_statuses(self) -> Callable[[], object] | None:
        """Where SIGCHLD is ignored, the kernel throws them away. Returns what makes the command ignore it still."""
        if not hasattr(signal, "SIGCHLD") or signal.getsignal(signal.SIGCHLD) != signal.SIG_IGN:
            return None
        self._restore.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL))
        return lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def _forward(self, number: int, frame: FrameType | None) -> None:
        if self._process is None:
            self._early.append(number)
        # A terminal signals the whole foreground group, and a second Ctrl-C means "abort" to many programs.
        elif not (signal.Signals(number).name in _FROM_THE_KEYBOARD and _in_the_foreground()):
            self._process.send_signal(number)


def _in_the_foreground() -> bool:
    if os.name != "posix":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
