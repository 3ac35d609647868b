"""The monitor: a thread that keeps a sampler running and keeps what it sends. It never calls the driver."""

import math
import os
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timezone

from gpucal_flow.model.metrics import HOST_S
from gpucal_flow.model.reading import Inventory, Message, Reading
from gpucal_flow.model.recorder import FULL, Detail, Recorder
from gpucal_flow.model.recording import Device, Driver, Event, Recording
from gpucal_flow.monitor.breadcrumb import Call
from gpucal_flow.monitor.failure_counter import FailureCounter
from gpucal_flow.monitor.sampler_process import SamplerProcess
from gpucal_flow.monitor.samples import SampleFile
from gpucal_flow.monitor.settings import Settings
from gpucal_flow.monitor.wire import ANY, LOAD_BEGINS, STOP, SamplerConfig, unpack
from gpucal_flow.processes.threads import start_with_signals_blocked
from gpucal_flow.sources.host_memory import OwnPeak
from gpucal_flow.util.errors import describe, warn

_FIRST_RESTART_S, _MAX_RESTART_S = 0.1, 30.0
_SETTLED_S = 60.0  # a sampler that lived this long starts the back-off afresh
_CHECK_S = 1.0
_START_UP_S = 10.0  # allowed for Python to start on a cold or busy machine
_EXIT_STATUS_S = 2.0  # for the keeper to note how a sampler ended
_LAST_READING_S = 0.6  # how long the end of a step waits for its last reading
_STOP_DEADLINE_S = 5.0  # to fold a backlog and finish the samples file


class Monitor:
    def __init__(self, settings: Settings, *, time_calls: bool = False, is_check: bool = False) -> None:
        self._settings = settings
        self.origin_s = time.monotonic()
        self._started_at = datetime.now(timezone.utc)
        self._ended_s: float | None = None
        self._config = SamplerConfig(
            os.getpid(),
            self.origin_s,
            settings.interval_s,
            settings.simulate,
            time_calls=time_calls,
            is_check=is_check,
        )
        self._recorder = Recorder(settings.interval_s)
        self._own_peak = OwnPeak()
        self._changed = threading.Condition()  # guards the recorder
        self._inbox: queue.SimpleQueue[tuple[SamplerProcess | None, bytes | None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="gpucal-monitor", daemon=True)
        self._samples = settings.samples_path and SampleFile(
            settings.samples_path, self._started_at, bool(settings.simulate)
        )
        self._child: SamplerProcess | None = None
        self._failures = FailureCounter()
        self._restart_wait_s = _FIRST_RESTART_S
        self._restart_at_s = 0.0
        self._suspect: object = None
        self._hangs = 0
        self.listeners: list[Callable[[Reading], None]] = []
        """Each gets every reading, on the monitor's thread. Add them before `start`."""
        self.awaits_a_pause: Callable[[], bool] = lambda: False
        """Whether a listener must hear at once that a GPU has stopped being busy."""
        self.on_wake: Callable[[], None] = lambda: None
        """The first thing that the monitor's threads call when they wake."""

    def start(self) -> None:
        """Returns at once. The first sampler starts from here, before the work can hold the GIL."""
        if self._settings.disabled:
            self._record(Inventory(Driver("disabled", detail="GPUCAL_DISABLE is set")))
            return
        self._spawn()
        try:
            start_with_signals_blocked(self._thread)
        except RuntimeError as error:
            self._drop_child()
            self._record_own_failure(error)

    def stop(self) -> None:
        """Take a last reading and end the sampler."""
        if self._ended_s is None:
            self._ended_s = self._elapsed_s()
            self._own_peak.stop()
            self._inbox.put((None, None))
        if self._thread.is_alive():
            self._thread.join(_STOP_DEADLINE_S)

    def catch_up(self, for_good: bool = True) -> None:
        """Take in the readings that wait in the pipe, or the first ones. With `for_good`, none waits there again."""
        if (child := self._child) is None:
            return
        child.hurry(for_good)
        due_s = self._elapsed_s() - 1.5 * self._settings.interval_s

        def is_current() -> bool:
            recorder = self._recorder
            has_read = not recorder.devices or (recorder.last_gpu_reading_s or -math.inf) >= due_s
            return recorder.driver.state != "starting" and has_read

        with self._changed:
            self._changed.wait_for(is_current, _LAST_READING_S)

    def announce_load(self) -> None:
        """Only simulated GPUs need telling that a burn has begun."""
        self._inbox.put((None, LOAD_BEGINS))

    def wait_until_read(self, latest_s: float = math.inf) -> None:
        """Wait until every GPU has been looked at, or for word that there is none. Slow is not broken.

        `latest_s` is the time into the run at which to give up in any case.
        """
        timeout_s = self._settings.call_timeout_s

        def wait_for(condition: Callable[[Recorder], bool], seconds: float) -> None:
            with self._changed:
                self._changed.wait_for(lambda: condition(self._recorder), min(seconds, latest_s - self._elapsed_s()))

        wait_for(self._has_heard_from_the_driver, 2 * (timeout_s + _START_UP_S))
        wait_for(Recorder.has_seen_every_gpu, (len(self._labels()) + 2) * timeout_s)

    def polls(self) -> int:
        """How many times the GPUs have been polled."""
        with self._changed:
            return self._recorder.gpu_readings // max(len(self._recorder.devices), 1)

    def devices(self) -> list[Device]:
        """The GPUs that have been found, without their readings."""
        with self._changed:
            return list(self._recorder.devices.values())

    def snapshot(self, detail: Detail = FULL) -> Recording:
        with self._changed:
            until_s = max(self._ended_s or self._elapsed_s(), self._recorder.last_gpu_reading_s or 0.0)
            recording = self._recorder.snapshot(until_s, detail)
        simulated = bool(self._settings.simulate) and not self._settings.disabled
        host = self._own_peak.added_to(recording.host)
        return replace(recording, host=host, started_at=self._started_at, simulated=simulated, state="running")

    def _woke(self) -> None:
        self.on_wake()

    def _labels(self) -> dict[str, str]:
        """By UUID."""
        with self._changed:
            return {uuid: gpu.label for uuid, gpu in self._recorder.devices.items()}

    def _elapsed_s(self) -> float:
        return time.monotonic() - self.origin_s

    def _has_heard_from_the_driver(self, recorder: Recorder) -> bool:
        """A start that hung gets a second try: once may be a large node's first start, and twice is a fault."""
        driver = recorder.driver
        return driver.state != "starting" and (driver.problem != "driver-hang" or self._hangs > 1)

    def _run(self) -> None:
        try:
            while self._ended_s is None:
                restart_in_s = self._restart_at_s - self._elapsed_s()
                if self._child is None and restart_in_s <= 0:
                    self._spawn()
                elif not self._receive(_CHECK_S if self._child else restart_in_s) and self._child:
                    self._replace_child("exit")
                elif self._child and self._inbox.empty() and self._is_stuck(self._child):
                    self._replace_child("hang")
                elif self._child and self.awaits_a_pause():
                    self._child.notice_a_pause()
            self._take_last_reading()
        except Exception as error:  # noqa: BLE001
            self._record_own_failure(error)
        finally:
            self._drop_child()
            if self._samples:
                self._samples.close()

    def _receive(self, timeout_s: float) -> bool:
        """Take in the next lines, if any come. Returns False when the sampler's output has ended."""
        try:
            child, lines = self._inbox.get(timeout=max(timeout_s, 0))
        except queue.Empty:
            return True
        finally:
            self.on_wake()
        if child is None and lines and self._child:
            self._child.tell(lines)
        if child is None or child is not self._child:
            return True
        if lines is None:
            return False
        messages = list(unpack(lines))
        self._record(*messages)
        readings = [message for message in messages if isinstance(message, Reading)]
        for listener in self.listeners:
            for reading in readings:
                listener(reading)
        if self._samples:
            self._samples.write(readings)
        return True

    def _take_last_reading(self) -> None:
        if (child := self._child) is None:
            return
        child.tell(STOP)
        deadline_s = time.monotonic() + _LAST_READING_S
        # Past the deadline, go on only while a backlog is still arriving.
        while time.monotonic() < max(deadline_s, child.heard_s + 0.05) or not self._inbox.empty():
            if not self._receive(0.05):
                return

    def _is_stuck(self, child: SamplerProcess) -> bool:
        now_s, timeout_s = time.monotonic(), self._settings.call_timeout_s
        child.notice_exit()
        call = child.current_call()
        quiet_s = max(self._settings.interval_s, HOST_S) + timeout_s + child.nap_s
        quiet_s += 0 if child.is_heard else _START_UP_S
        suspect: object = None
        if call and now_s - call.started_s > timeout_s:
            suspect = call
        elif now_s - child.heard_s > quiet_s:
            suspect = child.heard_s
        # It must look the same twice, with a pause: after a freeze or a held GIL, we are the stale one.
        stuck = suspect is not None and suspect == self._suspect
        self._suspect = suspect
        if suspect is not None and not stuck:
            time.sleep(0.05)
        return stuck

    def _spawn(self) -> None:
        config = replace(self._config, known=self._labels(), set_aside=self._failures.set_aside)
        try:
            self._child = SamplerProcess(config, lambda child, lines: self._inbox.put((child, lines)), self._woke)
        except Exception as error:  # noqa: BLE001
            self._note_outage("sampler-exit", f"the sampler could not start ({describe(error)})", None)

    def _drop_child(self, patience_s: float = 0.0) -> int | None:
        child, self._child = self._child, None
        return child.end(patience_s) if child else None

    def _replace_child(self, why: str) -> None:
        assert self._child is not None
        if why == "hang":  # what it sent before it hung may still be in the pipe
            self._child.hurry()
            time.sleep(0.05)
            while not self._inbox.empty():
                self._receive(0)
        call, lived_s = self._child.current_call(), time.monotonic() - self._child.started_s
        is_disconnected = self._child.is_disconnected
        status = self._drop_child(_EXIT_STATUS_S if why == "exit" and not is_disconnected else 0.0)
        if lived_s > _SETTLED_S:
            self._restart_wait_s = _FIRST_RESTART_S
        if is_disconnected:  # whatever call it was in is not to blame
            kind, what, call = "sampler-exit", "the work closed the sampler's file descriptors", None
        elif why == "hang" and call:
            kind, what = "driver-hang", f"the {call.name} call took over {self._settings.call_timeout_s:g} s"
        elif why == "hang":
            kind, what = "sampler-exit", "the sampler stopped answering"
        else:
            how = f"signal {-status}" if status and status < 0 else f"exit status {status}"
            if status is None:  # its keeper was killed, and not by a driver call
                how, call = "its parent", None
            kind = "driver-crash" if call else "sampler-exit"
            what = f"the {call.name} call ended the sampler with {how}" if call else f"the sampler ended with {how}"
        self._note_outage(kind, what, call)

    def _note_outage(self, kind: str, detail: str, call: Call | None) -> None:
        now_s = self._elapsed_s()
        uuid = next((uuid for uuid, label in self._labels().items() if call and label == call.gpu), None)
        if call and (verdict := self._failures.add(now_s, call.name, call.gpu)):
            what = "every call" if verdict.call == ANY else f"the {verdict.call} call"
            self._record(Event(now_s, "set-aside", f"{what} was set aside", None if verdict.gpu == ANY else uuid))
            self._restart_wait_s = _FIRST_RESTART_S
        self._restart_at_s = now_s + self._restart_wait_s
        self._restart_wait_s = min(2 * self._restart_wait_s, _MAX_RESTART_S)
        began_s = call.started_s - self.origin_s if call else now_s
        self._record(Event(began_s, kind, detail, uuid, end_s=round(self._restart_at_s, 3)))
        self._hangs += kind == "driver-hang"
        if not call or call.name in ("init", "count"):  # any other call will be set aside, and then we read
            self._record(Inventory(Driver("error", problem=kind, detail=detail)))
        with self._changed:
            self._recorder.interrupt()

    def _record_own_failure(self, error: Exception) -> None:
        detail = f"the monitor stopped ({describe(error)})"
        warn(f"{detail}; the work goes on")
        self._record(Event(self._elapsed_s(), "monitor-error", detail))
        self._record(Inventory(Driver("error", problem="monitor-error", detail=detail)))

    def _record(self, *messages: Message) -> None:
        with self._changed:
            for message in messages:
                self._recorder.add(message)
            self._changed.notify_all()
