"""The launcher: every process of ours gets its command line, import path, environment and streams here."""

import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from gpucal_flow.processes.descriptors import Descriptor
from gpucal_flow.processes.detached import Detached, start_child

PACKAGE = Path(__file__).absolute().parents[1]
# The empty entry is the working directory, where a user's csv.py would stand in for the real one.
# _exit waits neither for a driver's exit handlers nor for threads that a user's code began.
_BOOT = """import os, sys
sys.path[:] = [*{first!a}, *filter(None, sys.path), {last!a}]
{alarm}
from gpucal_flow.{module} import main
main(*sys.argv[1:])
sys.stdout.flush()
os._exit(0)"""
_ALARM_MARGIN_S = 5


class Launcher:
    """Runs `main(*arguments)` of a module of this package, such as "monitor.sampler", in a new Python.

    Beside this package it can import the "standard" library alone, which keeps start-up hooks out too; what is
    "installed"; or all that the "caller" can. After `lifetime_s` it ends itself, even if its caller was killed.
    """

    def __init__(
        self,
        module: str,
        *arguments: str,
        imports: Literal["standard", "installed", "caller"] = "installed",
        environment: Mapping[str, str] = os.environ,
        lifetime_s: float | None = None,
    ) -> None:
        self._lifetime_s = lifetime_s
        alarm = ""
        if lifetime_s is not None and os.name == "posix":
            alarm = f"import signal; signal.alarm({int(lifetime_s) + _ALARM_MARGIN_S})"
        first = [*map(str, sys.path)] if imports == "caller" else []
        boot = _BOOT.format(first=first, last=str(PACKAGE.parent), alarm=alarm, module=module)
        self._command = [sys.executable, *["-S"] * (imports == "standard"), "-c", boot, *arguments]
        self._environment = {**environment, "PYTHONPATH": ""} if imports == "standard" else environment

    def background_line(self) -> str:
        """A shell's command that starts it as an orphan, in the shell's environment and with its standard error."""
        return f"{shlex.join(self._command)} </dev/null >/dev/null &"

    def start(self, **options: Any) -> "subprocess.Popen[bytes]":
        """Start it as our child, while no work runs. `options` are Popen's."""
        return start_child(self._command, self._environment, **options)

    def run(self, *, capture: bool = True) -> tuple[int | None, bytes]:
        """Wait for it, as our child. Returns its exit status, or None if it outlived `lifetime_s`, and its output."""
        with self.start(stdout=subprocess.PIPE if capture else subprocess.DEVNULL) as process:
            try:
                output = process.communicate(timeout=self._lifetime_s)[0]
            except subprocess.TimeoutExpired as expired:
                return None, expired.stdout or b""
            finally:
                process.kill()
        return process.returncode, output or b""

    def detach(
        self, *, stdin: Descriptor | None = None, stdout: Descriptor | None = None, passed: Sequence[Descriptor] = ()
    ) -> Detached:
        """Start it beside the work, and not as its child."""
        return Detached(self._command, stdin=stdin, stdout=stdout, passed=passed, environment=self._environment)


def start_script(path: str, **options: Any) -> "subprocess.Popen[bytes]":
    """Start, as our child, a file that needs only the standard library. `options` are Popen's.

    Our name is not in its command line, so it survives a `pkill -f gpucal`.
    """
    script = Path(path).absolute()
    command = [os.path.realpath(sys.executable), "-S", script.name]
    return start_child(command, {**os.environ, "PYTHONPATH": ""}, cwd=script.parent, **options)
