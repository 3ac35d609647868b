"""A command under a Session, as `gpucal run` and a profiled pod run it."""

from collections.abc import Sequence

from gpucal_flow.command.capture import Capture
from gpucal_flow.command.command_line import why_it_cannot_run
from gpucal_flow.command.foreground import Command
from gpucal_flow.diagnosis.failure.root_error import failure_of_command
from gpucal_flow.monitor.settings import Settings
from gpucal_flow.session import Session
from gpucal_flow.util.errors import warn
from gpucal_flow.watchdog.verdict import STOPPED_EXIT_CODE

_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


class WatchedCommand:
    def __init__(self, command: Sequence[str], settings: Settings) -> None:
        self._command, self._settings = command, settings
        self._capture: Capture | None = None

    def run(self, session: Session) -> int:
        """Start the session, run the command and finish the session. Returns the exit code as a shell gives it."""
        command, settings = self._command, self._settings
        with Command(command) as child:
            with session.harmlessly("start the GPU monitor"):
                session.start()
            self._capture = capture = Capture(command, settings.capture and not settings.disabled)
            try:
                code = child.run(capture.stdout, capture.stderr)
            except OSError as error:
                warn(why_it_cannot_run(command, error))
                code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
            session.finish(failure_of_command(code, capture.finish()))
            capture.flush()
        return STOPPED_EXIT_CODE if session.stop_error else code

    def flush(self) -> None:
        """For a final sink: wait until all that the command wrote has been passed on."""
        if self._capture:
            self._capture.flush()
