"""Hands profiles to sinks, so that one that raises or blocks costs only its own output."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpucal_flow.processes.threads import start_with_signals_blocked
from gpucal_flow.result import Profile
from gpucal_flow.sinks.sink import Sink
from gpucal_flow.util.errors import describe

MIN_REFRESH_S, MAX_REFRESH_S = 5.0, 30.0
FINISH_TIMEOUT_S = 15.0
"""For all sinks together. Slower storage loses the final profile instead of holding the task up."""
BACKGROUND_TIMEOUT_S = 1.5
"""For all background sinks together, from the start of `finish`."""
_RESERVED_S = 2.0  # of that, for each sink whose turn has yet to come
_REFRESH_TIMEOUT_S = 3.0
_FIRST_READINGS_S = 1.5
# Work that closes every descriptor does so as it starts, and must not find one of storage's open.
_FIRST_WRITE_S = 0.25


class Snapshot(NamedTuple):
    """The run so far. Judging is the costly part, so it is left until a sink needs it."""

    revision: object
    """Equal for two snapshots between which only time has passed."""
    judge: Callable[[], Profile]


def refresh_wait_s(elapsed_s: float) -> float:
    """The time to the next refresh: short at first, when people are looking, and longer once a snapshot adds little."""
    if elapsed_s < _FIRST_READINGS_S / 2:
        return _FIRST_READINGS_S
    return min(max(elapsed_s / 6, MIN_REFRESH_S), MAX_REFRESH_S)


class Dispatcher:
    """Refreshes the live sinks from a thread, and gives every sink the final profile."""

    def __init__(self, sinks: Sequence[Sink], snapshot: Callable[[], Snapshot], warn: Callable[[str], None]) -> None:
        self._writers = [_SinkWriter(sink, warn) for sink in sinks]
        self._live = [writer for writer in self._writers if writer.sink.is_live]
        self._background = [writer for writer in self._writers if writer.sink.delivery == "background"]
        self._snapshot = snapshot
        self._stopping = threading.Event()
        self._handing_over = threading.Lock()  # so that no snapshot is queued behind a newer one
        self._is_started = False

    def start(self, wait: bool = False) -> None:
        """Begin refreshing, unless that has begun. With `wait`, a snapshot is stored before this returns."""
        if wait:
            self.flush()
        if self._live and not self._is_started:
            self._is_started = True
            try:
                _start_thread(lambda: self._keep_refreshing(_FIRST_READINGS_S if wait else _FIRST_WRITE_S))
            except RuntimeError as error:
                self._warn_live(error)

    def refresh(self, force: bool = False) -> None:
        """Judge one snapshot, and begin writing it to each live sink that is free and does not have it yet."""
        with self._handing_over:
            writers = [writer for writer in self._live if force or not writer.is_busy()]
            if not writers or self._stopping.is_set():
                return
            try:
                revision, judge = self._snapshot()
                if writers := [writer for writer in writers if force or not writer.has(revision)]:
                    profile = judge()
                    for writer in writers:
                        writer.submit(profile, revision)
            except Exception as error:  # noqa: BLE001
                self._warn_live(error)

    def flush(self) -> None:
        """Refresh, and wait briefly for the writes: what comes next may get the task killed."""
        self.refresh(force=True)
        _join([writer for writer in self._live if writer not in self._background], _REFRESH_TIMEOUT_S)

    def stop(self) -> None:
        """Hand over no more snapshots."""
        with self._handing_over:
            self._stopping.set()

    def finish(self, profile: Profile) -> None:
        """Give every sink the final profile, in the order of the list."""
        self.stop()
        deadline_s = time.monotonic() + BACKGROUND_TIMEOUT_S
        for writer in self._background:
            writer.submit(profile)
        waiting = [writer for writer in self._writers if writer not in self._background]
        left_s, pending = FINISH_TIMEOUT_S, list[_SinkWriter]()

        def wait_for_pending() -> None:
            nonlocal left_s
            later = sum(writer.sink.delivery != "inline" for writer in waiting)
            timeout_s = max(left_s - later * _RESERVED_S, left_s / (1 + later))
            left_s = max(left_s - _join(pending, timeout_s), 0.0)
            for writer in pending:
                if writer.is_busy():
                    writer.warn_once(f"no answer in {timeout_s:.0f} s")
            pending.clear()

        def deliver(writer: _SinkWriter) -> None:
            try:
                if writer.sink.delivery != "parallel":
                    wait_for_pending()
            finally:
                waiting.remove(writer)
            if writer.sink.delivery == "inline" and not writer.is_busy():
                writer.write(profile)
            else:
                writer.submit(profile)
                pending.append(writer)

        # A stack, so that Ctrl-C or Airflow's SIGTERM in one sink's turn is raised after the others have had theirs.
        with contextlib.ExitStack() as turns:
            turns.callback(wait_for_pending)
            for writer in reversed(waiting):
                turns.callback(deliver, writer)
        _join(self._background, deadline_s - time.monotonic())
        for writer in self._background:
            if writer.is_busy():
                writer.warn_once(f"no answer in {BACKGROUND_TIMEOUT_S:g} s")

    def _keep_refreshing(self, wait_s: float) -> None:
        origin_s = time.monotonic()
        while not self._stopping.wait(wait_s):
            began_s = time.monotonic()
            self.refresh()
            wait_s = max(began_s + refresh_wait_s(began_s - origin_s) - time.monotonic(), 1.0)

    def _warn_live(self, error: Exception) -> None:
        for writer in self._live:
            writer.warn_once(describe(error))


class _SinkWriter:
    """One sink's writes, in order and one at a time. However many fail, they cost one warning."""

    def __init__(self, sink: Sink, warn: Callable[[str], None]) -> None:
        self.sink = sink
        self.thread: threading.Thread | None = None
        self._warn = warn
        self._has_warned = False
        self._revision: object = object()
        self._written_s = 0.0

    def is_busy(self) -> bool:
        return self.thread is not None and self.thread.is_alive()

    def has(self, revision: object) -> bool:
        """Whether it stored that revision lately. A page takes a long silence for a killed task."""
        return revision == self._revision and time.monotonic() - self._written_s < MAX_REFRESH_S / 2

    def submit(self, profile: Profile, revision: object = None) -> None:
        """Write on a new thread, after the write under way."""
        previous = self.thread

        def write_next() -> None:
            if previous:
                previous.join()
            if self.write(profile, BaseException):  # no signal is raised on this thread, so any is the sink's own
                self._revision, self._written_s = revision, time.monotonic()

        try:
            self.thread = _start_thread(write_next)
        except RuntimeError as error:
            self.warn_once(describe(error))

    def write(self, profile: Profile, caught: type[BaseException] = Exception) -> bool:
        """Returns whether the sink stored it."""
        try:
            self.sink.write(profile)
        except caught as error:
            self.warn_once(describe(error))
            return False
        return True

    def warn_once(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"could not write {self.sink.name}; the work is not affected ({cause})")


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    return start_with_signals_blocked(threading.Thread(target=work, name="gpucal-sink", daemon=True))


def _join(writers: Sequence[_SinkWriter], timeout_s: float) -> float:
    """Wait for their writes, all within one timeout. Returns how long that took."""
    began_s = time.monotonic()
    for writer in writers:
        if writer.thread:
            writer.thread.join(max(began_s + timeout_s - time.monotonic(), 0))
    return time.monotonic() - began_s
