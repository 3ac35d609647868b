"""The monitor's end of one sampler process."""

import contextlib
import importlib.util
import json
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gpucal_flow.model.plain import to_plain
from gpucal_flow.monitor import breadcrumb
from gpucal_flow.monitor.wire import SamplerConfig
from gpucal_flow.processes.descriptors import Descriptor
from gpucal_flow.processes.launcher import PACKAGE, Launcher
from gpucal_flow.processes.threads import start_with_signals_blocked

# Where a Metaflow code package carries the binding: off the import path, so that it shadows nothing.
SHIPPED_BINDING = "gpucal_flow/_shipped/pynvml.py"
# Readings wait in the pipe for a twentieth of the run so far, up to this. Taking several at once costs the step
# far less, and the pipe outlives a sampler that crashes.
_MAX_NAP_S = 5.0
_PIPE_BYTES = 65536


def binding_path() -> Path | None:
    """The nvidia-ml-py module that a sampler would use, found without importing it."""
    if (shipped := PACKAGE.parent / SHIPPED_BINDING).is_file():
        return shipped
    spec = importlib.util.find_spec("pynvml")
    if spec is None or spec.origin is None:
        return None
    origin = Path(spec.origin).absolute()
    return origin.parent if origin.name == "__init__.py" else origin


class SamplerProcess:
    """Starts a sampler. `deliver` gets its whole lines, several at a time, and then None."""

    def __init__(
        self,
        config: SamplerConfig,
        deliver: Callable[["SamplerProcess", bytes | None], None],
        on_wake: Callable[[], None] = lambda: None,
    ) -> None:
        self.started_s = self.heard_s = time.monotonic()
        self._deliver, self._on_wake = deliver, on_wake
        self._origin_s = config.origin_s
        self._max_nap_s = 0.0 if config.is_check else _MAX_NAP_S
        self.nap_s = 0.0
        self._wake = threading.Event()
        self._is_hurried = False
        self._pauses = b"\0"
        self._is_disconnected = False
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as on_failure:
            self._breadcrumb = breadcrumb.create_file()
            shared = [self._breadcrumb] if self._breadcrumb else []
            for file in shared:
                on_failure.callback(file.close)
                config = replace(config, breadcrumb_fd=file.fileno())
            stdin, self._input = Descriptor.pipe()
            theirs.callback(stdin.close)
            on_failure.callback(self._input.close)
            self._output, stdout = Descriptor.pipe()
            theirs.callback(stdout.close)
            on_failure.callback(self._output.close)
            folders = [str(binding.parent)] if (binding := binding_path()) else []
            sampler = Launcher("monitor.sampler", *folders, imports="standard")
            self._process = sampler.detach(stdin=stdin, stdout=stdout, passed=shared)
            on_failure.callback(self._process.end)
            # While we still hold the reading end: this may be the work's thread, where SIGPIPE is not blocked.
            self._input.write(json.dumps(to_plain(config)).encode() + b"\n")
            start_with_signals_blocked(threading.Thread(target=self._read, name="gpucal-reader", daemon=True))
            on_failure.pop_all()

    @property
    def is_heard(self) -> bool:
        return self.heard_s != self.started_s

    @property
    def is_disconnected(self) -> bool:
        """Whether the work has closed a descriptor that this sampler needs. Ask before `end`."""
        return self._is_disconnected or self._process.is_lost or not self._input.is_ours

    def current_call(self) -> breadcrumb.Call | None:
        return breadcrumb.current_call(self._breadcrumb) if self._breadcrumb else None

    def tell(self, word: bytes) -> None:
        self.hurry()
        with contextlib.suppress(OSError):  # it has ended, as the reader will find
            self._input.write(word)

    def hurry(self, for_good: bool = True) -> None:
        """Take the readings that wait. With `for_good`, take each as it comes from now on."""
        self._is_hurried |= for_good
        self._wake.set()

    def notice_a_pause(self) -> None:
        """Take the readings now if a GPU has stopped being busy since the last call."""
        pauses, self._pauses = self._pauses, breadcrumb.pauses(self._breadcrumb) if self._breadcrumb else b""
        if pauses != self._pauses:
            self.hurry(for_good=False)

    def notice_exit(self) -> None:
        if self._process.poll() is not None or self.is_disconnected:
            self.hurry()

    def end(self, patience_s: float = 0.0) -> int | None:
        """Kill it, unless it ends within `patience_s`. Returns the exit status, if that is known."""
        self.hurry()
        self._process.wait(patience_s)
        status = self._process.end()
        self._input.close()
        if self._breadcrumb:
            self._breadcrumb.close()
        return status

    def _read(self) -> None:
        rest, heard_bytes = b"", 0
        with contextlib.suppress(OSError):
            while chunk := self._output.read(_PIPE_BYTES):
                self._on_wake()
                self.heard_s = time.monotonic()
                heard_bytes += len(chunk)
                lines, _, rest = (rest + chunk).rpartition(b"\n")
                if lines:
                    self._deliver(self, lines)
                if len(chunk) < _PIPE_BYTES // 2:
                    # If the pipe filled during each nap, we would fall ever further behind.
                    half_full_s = (self.heard_s - self.started_s) * (_PIPE_BYTES // 2) / heard_bytes
                    self.nap_s = min((self.heard_s - self._origin_s) / 20, self._max_nap_s, half_full_s)
                    if not self._is_hurried:
                        self._wake.wait(self.nap_s)
                        self._on_wake()
                        self._wake.clear()
        self._is_disconnected = not self._output.is_ours
        self._output.close()
        self._deliver(self, None)
