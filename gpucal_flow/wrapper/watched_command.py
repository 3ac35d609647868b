"""A command under a Session, as `gpucal run` and a profiled pod run it."""

import signal
from collections.abc import Sequence

from gpucal_flow.command.capture import Capture
from gpucal_flow.command.command_line import why_it_cannot_run
from gpucal_flow.command.foreground import Command
from gpucal_flow.diagnosis.failure.root_error import failure_of_command
from gpucal_flow.model.failure import Failure, RootError
from gpucal_flow.monitor.settings import Settings
from gpucal_flow.session import Session
from gpucal_flow.util.errors import warn
from gpucal_flow.watchdog.verdict import STOPPED_EXIT_CODE
from gpucal_flow.wrapper.pid_1 import would_miss

_NOT_FOUND, _NOT_EXECUTABLE = 127, 126
# As after saving a checkpoint. A pod gets SIGTERM only when it is being ended.
_TERMINATED = Failure("exit code 0, after SIGTERM", RootError("SIGTERM", "stopped"))


class WatchedCommand:
    def __init__(self, command: Sequence[str], settings: Settings, is_pod: bool = False) -> None:
        self._command, self._settings, self._is_pod = command, settings, is_pod
        self._capture: Capture | None = None

    def run(self, session: Session) -> int:
        """Start the session, run the command and finish the session. Returns the exit code as a shell gives it."""
        command, settings = self._command, self._settings
        with Command(command, would_miss if self._is_pod else None) as child:
            with session.harmlessly("start the GPU monitor"):
                session.start()
            self._capture = capture = Capture(command, settings.capture and not settings.disabled)
            try:
                code = child.run(capture.stdout, capture.stderr)
            except OSError as error:
                warn(why_it_cannot_run(command, error))
                code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
            terminated = _TERMINATED if self._is_pod and signal.SIGTERM in child.passed_on else None
            session.finish(failure_of_command(code, capture.finish()) or terminated)
            capture.flush()
        return STOPPED_EXIT_CODE if session.stop_error else code

    def flush(self) -> None:
        """For a final sink: wait until all that the command wrote has been passed on."""
        if self._capture:
            self._capture.flush()
