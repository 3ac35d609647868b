"""The NVML source: opens the driver, then polls each of the task's GPUs."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from typing import Any

import pynvml

from gpucal_flow.model.hardware import Driver, Event
from gpucal_flow.model.metrics import METRICS, UNDER_LOAD_PCT
from gpucal_flow.model.reading import Inspection, Inventory, Message, Reading
from gpucal_flow.sources import visibility
from gpucal_flow.sources.base import Environment, Unreadable
from gpucal_flow.sources.nvml.calls import Calls, text
from gpucal_flow.sources.nvml.discovery import Found, discover
from gpucal_flow.sources.nvml.inspection import inspect_gpu
from gpucal_flow.sources.nvml.nvlink import LinkErrors
from gpucal_flow.sources.nvml.readers import Value, listed_processes, polls_for
from gpucal_flow.sources.nvml.topology import read_topology
from gpucal_flow.sources.processes import Ownership

_XID_EVENT_TYPE = 0x8
_MAX_XIDS_A_POLL = 32  # a storm must not keep us from the other readings
_ANY_INSTANCE = 0xFFFFFFFF


class NvmlSource:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._calls = Calls(environment.guard)
        self._initialised = False
        self._gpus: list[_NvmlGpu] = []
        self._event_set: Any = None
        self._opening_events: list[Event] = []
        self._has_topology = False

    def open(self) -> Inventory:
        try:
            if self._initialised:  # NVML lists only the GPUs that were there when it was initialised
                self._calls.attempt("shutdown", pynvml.nvmlShutdown)
                self._initialised = False
            self._calls.make("init", pynvml.nvmlInit)
            self._initialised = True
            discovery = discover(self._environment)
        except Unreadable as error:
            absent = error.problem == "no-driver"
            return Inventory(Driver("absent" if absent else "error", problem=error.problem, detail=error.reason))

        ownership = Ownership(self._environment.task_pids)
        self._gpus = [_NvmlGpu(found, self._environment, ownership) for found in discovery.found]
        self._opening_events = discovery.events
        if self._gpus:
            self._listen_for_xids()
        cuda = self._calls.attempt("CUDA version", pynvml.nvmlSystemGetCudaDriverVersion)
        value = os.environ.get(visibility.VARIABLE)
        driver = Driver(
            "ready",
            version=self._calls.attempt("driver version", lambda: text(pynvml.nvmlSystemGetDriverVersion())),
            cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
            gpu_count=discovery.gpu_count,
            visibility=None if value is None else f"{visibility.VARIABLE}={value}",
            notes=discovery.notes + self._memory_notes(),
        )
        return Inventory(driver, [found.device for found in discovery.found])

    def read(self, slow: bool) -> Iterator[Message]:
        yield from self._opening_events
        self._opening_events = []
        for gpu in self._gpus:
            yield from gpu.read(slow)
        yield from self._xids()

    def inspect(self, with_processes: bool) -> Iterator[Message]:
        if self._gpus and not self._has_topology:  # first, because it learns which links each model should have
            self._has_topology = True
            yield read_topology([gpu.found for gpu in self._gpus], self._environment.guard)
        for gpu in self._gpus:
            yield from gpu.inspect(with_processes)

    def _memory_notes(self) -> list[str]:
        if any(gpu.found.device.memory_total_mib and not gpu.found.separates_reserve for gpu in self._gpus):
            return ["This driver does not separate its own reserve, so memory used includes it."]
        return []

    def _listen_for_xids(self) -> None:
        try:
            self._event_set = self._calls.make("Xid events", pynvml.nvmlEventSetCreate)
        except Unreadable as error:
            self._stop_listening(error)
            return
        for gpu in self._gpus:
            gpu.listen(self._event_set)

    def _stop_listening(self, error: Unreadable) -> None:
        self._event_set = None
        for gpu in self._gpus:
            gpu.xid_status = error

    def _xids(self) -> Iterator[Event]:
        for _ in range(_MAX_XIDS_A_POLL if self._event_set else 0):
            try:
                event = self._calls.make("Xid events", lambda: pynvml.nvmlEventSetWait_v2(self._event_set, 0))
            except Unreadable as error:
                if error.problem == "unsupported":
                    self._stop_listening(error)
                return
            for gpu in self._gpus:
                if gpu.is_subject_of(event):
                    xid, uuid = event.eventData, gpu.found.device.uuid
                    yield Event(self._environment.clock(), "xid", f"Xid {xid}", uuid, code=xid)


class _NvmlGpu:
    def __init__(self, found: Found, environment: Environment, ownership: Ownership) -> None:
        self.found = found
        self.xid_status: Value = None
        self._clock = environment.clock
        self._calls = Calls(environment.guard, found.device.label)
        self._polls = polls_for(found, environment, ownership)
        self._ownership = ownership
        self._link_errors = LinkErrors(found, self._calls)
        self._lost = False
        self._is_busy = False
        self._awaits_load: bool | None = None
        """Whether its inspections have all been at rest; None before the first."""

    def listen(self, event_set: Any) -> None:
        try:
            register = pynvml.nvmlDeviceRegisterEvents
            self._calls.make("Xid registration", lambda: register(self.found.card, _XID_EVENT_TYPE, event_set))
            self.xid_status = 1
        except Unreadable as error:
            self.xid_status = error

    def is_subject_of(self, event: Any) -> bool:
        instance = self.found.gpu_instance
        return _address(event.device) == _address(self.found.card) and (
            instance is None or event.gpuInstanceId in (instance, _ANY_INSTANCE)
        )

    def read(self, slow: bool) -> Iterator[Message]:
        reading = Reading(self._clock(), self.found.device.uuid, {}, {})
        lost: Unreadable | None = None
        for poll in tuple(self._polls):
            if (METRICS[poll.keys[0]].every_s and not slow) or poll.keys[-1] in reading.values:
                continue
            try:
                _note(reading, poll.keys, self._calls.make(poll.call, poll.read))
            except Unreadable as error:
                _note(reading, poll.keys, [error] * len(poll.keys))
                if error.problem == "unsupported":
                    self._polls.remove(poll)
                elif error.problem == "lost":
                    lost = error
        if slow:
            _note(reading, ("xid_events",), [self.xid_status])
        yield reading
        if lost and not self._lost:
            yield Event(reading.t_s, "device-lost", lost.reason, reading.subject)
        self._lost = lost is not None
        busy = reading.values.get("utilization_pct", 0)
        self._is_busy = (busy if isinstance(busy, (int, float)) else busy[0]) >= UNDER_LOAD_PCT
        if self._is_busy and self._awaits_load:  # a short run is at rest both when it starts and when it ends
            yield from self.inspect(with_processes=False)

    def inspect(self, with_processes: bool) -> Iterator[Message]:
        if self._lost:
            return
        # A check, which wants the processes, inspects after every poll anyway.
        self._awaits_load = not (with_processes or self._is_busy or self._awaits_load is False)
        listed = self._calls.attempt("processes", lambda: listed_processes(self.found)) if with_processes else None
        processes = None if listed is None else self._ownership.processes(listed)
        condition = inspect_gpu(self.found, self._calls, self._link_errors, processes)
        yield Inspection(self._clock(), self.found.device.uuid, condition)


def _note(reading: Reading, keys: Sequence[str], values: Sequence[Value]) -> None:
    for key, value in zip(keys, values, strict=True):
        if value is None or key in reading.values:
            continue
        if isinstance(value, Unreadable):
            reading.gaps[key] = value.reason
        else:
            reading.values[key] = value
            reading.gaps.pop(key, None)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
