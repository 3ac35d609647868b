"""The sampler process: it makes every driver call, so that none can hang or end the step.

Four threads, so that nothing waits on anything else: one polls the GPUs, one writes to the monitor, one listens
for STOP, and the main one polls the host and ends with its parent.
"""

import collections
import json
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn, TypeVar

from gpucal_flow.model.metrics import FULLY_BUSY_PCT, HOST_METRICS, HOST_S, SLOW_S
from gpucal_flow.model.plain import from_plain
from gpucal_flow.model.reading import HOST, CallTimes, Message, Reading
from gpucal_flow.monitor.breadcrumb import Breadcrumb
from gpucal_flow.monitor.wire import ANY, LOAD_BEGINS, SamplerConfig, pack
from gpucal_flow.sources.base import Environment, Source, Unreadable
from gpucal_flow.sources.host import HostSource
from gpucal_flow.sources.node import NodeSource, system_root
from gpucal_flow.sources.vendors import AnyVendor
from gpucal_flow.util.errors import describe

_T = TypeVar("_T")
_FIRST_RETRY_S, _MAX_RETRY_S = 0.5, 30.0
_PARENT_CHECK_S = 1.0
_INSPECT_S = 60.0
_TIMED_CALLS = 1000  # the latest of each kind; a burn can last a day
# About three hours of eight GPUs at 1 Hz. A step that is too busy for longer than that gets a gap.
_MAX_BACKLOG_BYTES = 32 * 1024 * 1024


def main(*binding_folders: str) -> None:
    sys.path += binding_folders
    if hasattr(os, "fork"):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crashing driver must not fill the task's disk
    output = os.dup(1)
    os.dup2(2, 1)  # whatever a driver prints must not be taken for a message
    _Sampler(from_plain(SamplerConfig, json.loads(sys.stdin.buffer.readline())), output).run()


class _Sampler:
    def __init__(self, config: SamplerConfig, output: int) -> None:
        self._config = config
        self._outbox = _Outbox(output)
        self._guard = _CallGuard(config)
        self._host = HostSource(config.task_pid)
        self._node = NodeSource(system_root(), self._host.cgroup)
        self._stopping = threading.Event()
        self._is_burning = threading.Event()
        self._busy: set[str] = set()

    def run(self) -> NoReturn:
        self._outbox.send([self._host.describe(), self._read_host()])
        _start(self._await_stop)
        gpus = _start(self._poll_gpus)
        self._outbox.send([self._node.read(self._clock())])
        period_s = max(self._config.interval_s, HOST_S)
        due_s = self._clock() + period_s
        while not self._stopping.wait(min(_PARENT_CHECK_S, due_s - self._clock())):
            self._end_if_orphaned()
            if self._clock() >= due_s:
                due_s = _next_due(due_s, period_s, self._clock())
                self._outbox.send([self._read_host()])
        self._outbox.send([self._read_host(), self._node.read(self._clock())])
        self._wait_for(gpus)
        if self._config.time_calls:
            self._outbox.send([self._guard.call_times()])
        self._wait_for(self._outbox.close())
        os._exit(0)  # a driver's exit handlers can hang too

    def _clock(self) -> float:
        return time.monotonic() - self._config.origin_s

    def _wait_for(self, thread: threading.Thread) -> None:
        while thread.is_alive():
            self._end_if_orphaned()
            thread.join(_PARENT_CHECK_S)

    def _end_if_orphaned(self) -> None:
        # The keeper, which leads our session, ends us with the task. If it has been killed, nobody would.
        if os.name == "posix" and os.getppid() != os.getsid(0):
            os._exit(0)

    def _await_stop(self) -> None:
        while word := sys.stdin.buffer.read(1):
            (self._is_burning if word == LOAD_BEGINS else self._stopping).set()
        os._exit(0)

    def _read_host(self) -> Reading:
        try:
            return self._host.read(self._clock())
        except (OSError, ValueError, LookupError) as error:  # sandboxes' /proc files come in odd shapes
            return Reading(self._clock(), HOST, {}, dict.fromkeys(HOST_METRICS, describe(error)))

    def _poll_gpus(self) -> None:
        source = self._open()
        if source is None:
            return
        due_s = slow_due_s = inspect_due_s = self._clock()
        interval_s, is_check = self._config.interval_s, self._config.is_check
        inspecting: Iterator[Message] | None = None
        while True:
            last = self._stopping.is_set()
            if slow := last or self._clock() >= slow_due_s:
                slow_due_s = due_s + (0 if is_check else SLOW_S) - interval_s / 2
            self._send_as_read(source.read(slow))
            if last or (inspecting is None and (is_check or self._clock() >= inspect_due_s)):
                inspect_due_s = due_s + _INSPECT_S
                inspecting = iter(source.inspect(with_processes=is_check))
            due_s = _next_due(due_s, interval_s, self._clock())
            # An inspection is hundreds of calls. It gets the time between two polls, and goes on after the next.
            for message in inspecting or ():
                self._outbox.send([message])
                if not last and self._clock() >= due_s:
                    break
            else:
                inspecting = None
            if last:
                return
            self._stopping.wait(due_s - self._clock())

    def _send_as_read(self, messages: Iterable[Message]) -> None:
        """One line a poll, unless the driver is so slow that holding readings back would risk them."""
        batch, since_s = [], self._clock()
        for message in messages:
            batch.append(message)
            if self._clock() - since_s > 1.0:
                self._outbox.send(batch)
                batch, since_s = [], self._clock()
        self._outbox.send(batch)
        self._note_pauses(batch)

    def _note_pauses(self, messages: Iterable[Message]) -> None:
        read = ((one.subject, one.values.get("utilization_pct", 0)) for one in messages if isinstance(one, Reading))
        busy = {uuid for uuid, pct in read if (pct if isinstance(pct, (int, float)) else pct[0]) >= FULLY_BUSY_PCT}
        if self._busy - busy and self._guard.breadcrumb:
            self._guard.breadcrumb.note_a_pause()
        self._busy = busy

    def _open(self) -> Source | None:
        """Try until there are GPUs to read, or the run ends."""
        source = self._source()
        wait_s, told = _FIRST_RETRY_S, None
        while True:
            inventory = source.open()
            if inventory != told:
                told = inventory
                self._outbox.send([inventory])
                if not inventory.devices:  # it may still have something to say, such as that a GPU is lost
                    self._outbox.send(source.read(False))
            if inventory.devices:
                return source
            if self._stopping.wait(wait_s):
                return None
            wait_s = min(2 * wait_s, _MAX_RETRY_S)

    def _source(self) -> Source:
        if self._config.simulate:
            from gpucal_flow.sources.simulated import SimulatedSource

            is_burning = self._is_burning.is_set if self._config.is_check else None
            return SimulatedSource(self._config.simulate, self._clock, is_burning)
        environment = Environment(self._clock, self._guard, lambda: self._host.tree.pids, self._config.known)
        return AnyVendor(environment)


class _CallGuard:
    def __init__(self, config: SamplerConfig) -> None:
        self.breadcrumb = None if config.breadcrumb_fd is None else Breadcrumb(config.breadcrumb_fd)
        self._set_aside = {(entry.call, entry.gpu) for entry in config.set_aside}
        self._times: dict[str, collections.deque[float]] | None = None
        if config.time_calls:
            self._times = collections.defaultdict(lambda: collections.deque(maxlen=_TIMED_CALLS))

    def __call__(self, call: str, gpu: str, function: Callable[[], _T]) -> _T:
        if self._set_aside and self._set_aside & {(call, gpu), (call, ANY), (ANY, gpu)}:
            raise Unreadable("set aside, because the call kept hanging or crashing", "set-aside")
        started_s = time.monotonic()
        if self.breadcrumb:
            self.breadcrumb.enter(started_s, call, gpu)
        try:
            return function()
        finally:
            if self.breadcrumb:
                self.breadcrumb.leave()
            if self._times is not None:
                self._times[call].append(time.monotonic() - started_s)

    def call_times(self) -> CallTimes:
        return CallTimes({call: sorted(times)[len(times) // 2] for call, times in (self._times or {}).items()})


class _Outbox:
    """Keeps lines for as long as the monitor cannot read, as when the step holds the GIL."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._writer = _start(self._write)

    def send(self, messages: Iterable[Message]) -> None:
        line = pack(messages)
        if self._lines.qsize() * len(line) < _MAX_BACKLOG_BYTES:
            self._lines.put(line)

    def close(self) -> threading.Thread:
        self._lines.put(b"")
        return self._writer

    def _write(self) -> None:
        while line := self._lines.get():
            while line:
                line = line[os.write(self._descriptor, line) :]


def _next_due(due_s: float, period_s: float, now_s: float) -> float:
    """Keeps the beat, and skips the beats that a slow call has already missed."""
    return due_s + period_s * (max(now_s - due_s, 0) // period_s + 1)


def _start(work: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        try:
            work()
        except Exception:  # noqa: BLE001
            traceback.print_exc()
            os._exit(70)  # the monitor records this and starts another sampler

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
