"""Folds a source's messages into a Recording. It has no clock, so a simulated week takes seconds."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from gpucal_flow.model.conditions import GpuCondition, NodeCondition
from gpucal_flow.model.history import History
from gpucal_flow.model.metrics import (
    GPU_METRICS,
    GPU_TALLIES,
    HARMFUL_SLOWDOWNS,
    HOST_METRICS,
    METRICS,
    SLOW_S,
    STORED_METRICS,
    UNDER_LOAD_PCT,
    sensors_fail,
)
from gpucal_flow.model.reading import HOST, CallTimes, Inspection, Inventory, Message, Reading, Topology
from gpucal_flow.model.recording import Device, Driver, Event, Host, Measured, Recording
from gpucal_flow.model.series import MAX_BUCKETS
from gpucal_flow.model.tallies import CounterTally, EnergyTally, EventLog, ThrottleTally

_M = TypeVar("_M", bound=Measured)
_HIGHEST = {key: float(metric.highest) for key, metric in METRICS.items()}


@dataclass(frozen=True)
class Detail:
    """How much history a snapshot holds. Statistics are always whole."""

    points: int = MAX_BUCKETS
    metrics: Collection[str] = frozenset(STORED_METRICS)


FULL = Detail()


class Recorder:
    def __init__(self, interval_s: float, late_s: float = 0.0) -> None:
        """A reading that comes within `late_s` of the one before leaves no gap, as in a log with late polls."""
        self._interval_s = interval_s
        self._late_s = late_s
        self._events = EventLog()
        self._subjects = {HOST: _DeviceHistory(interval_s, self._events, late_s)}
        self._host = Host()
        self._links: dict[str, dict[str, str]] = {}
        self.driver = Driver()
        self.devices: dict[str, Device] = {}
        self.last_gpu_reading_s: float | None = None
        self.gpu_readings = 0

    def add(self, message: Message) -> None:
        match message:
            case Reading(subject=subject):
                self._subjects[subject].add(message)
                if subject != HOST:
                    self.last_gpu_reading_s = message.t_s
                    self.gpu_readings += 1
            case Inventory():
                self._take_inventory(message)
            case Topology():
                self._links = message.links
            case Inspection():
                self._subjects[message.subject].inspect(message)
            case Host():
                self._host = replace(message, condition=self._host.condition)
            case NodeCondition():
                self._host = replace(self._host, condition=message)
            case Event():
                self._events.add(message)
            case CallTimes():
                self.driver = replace(self.driver, call_s={call: round(s, 6) for call, s in message.seconds.items()})

    def extend(self, subject: str, key: str, times_s: Sequence[float], values: Sequence[float]) -> None:
        """Many readings of one metric that has a history, in order of time, and all of them plausible."""
        self.add(Reading(times_s[0], subject, {key: values[0]}, {}))
        self._subjects[subject].histories[key].extend(times_s[1:], values[1:])

    def has_seen_every_gpu(self) -> bool:
        """Whether each has been polled and then either inspected or found silent."""
        return all(self._subjects[uuid].is_seen for uuid in self.devices)

    def interrupt(self, subject: str | None = None) -> None:
        """Say that readings have stopped for a while: one subject's, or all."""
        for subject_history in [self._subjects[subject]] if subject else self._subjects.values():
            subject_history.interrupt()

    def snapshot(self, duration_s: float, detail: Detail = FULL) -> Recording:
        devices = [self._subjects[uuid].device(gpu, duration_s, detail) for uuid, gpu in self.devices.items()]
        topology = [[self._links.get(a, {}).get(b) for b in self.devices] for a in self.devices]
        return Recording(
            duration_s=round(duration_s, 3),
            interval_s=self._interval_s,
            driver=self.driver,
            devices=devices,
            topology=topology if self._links else [],
            host=self._subjects[HOST].measured(self._host, HOST_METRICS, duration_s, detail),
            events=self._events.events(),
        )

    def _take_inventory(self, inventory: Inventory) -> None:
        # What a replaced sampler finds adds to what is known; a GPU is never forgotten.
        if not self.devices:
            self.driver = inventory.driver
        for device in inventory.devices:
            if device.uuid not in self.devices:
                self.devices[device.uuid] = device
                self._subjects[device.uuid] = _DeviceHistory(self._interval_s, self._events, self._late_s)


class _DeviceHistory:
    """Everything read from one GPU, or from the host."""

    def __init__(self, interval_s: float, events: EventLog, late_s: float) -> None:
        self._interval_s = interval_s
        self._late_s = late_s
        self._events = events
        self.histories: dict[str, History] = {}
        self._tallied: set[str] = set()
        self._gaps: dict[str, str] = {}
        self._last_gap: tuple[float, str] | None = None
        self._counters: dict[str, CounterTally] = {}
        self._energy = EnergyTally(max(interval_s, SLOW_S))
        self._throttle = ThrottleTally(interval_s)
        self._condition = GpuCondition()
        self.is_seen = False
        self._wrong_s: dict[str, tuple[float, float]] = {}  # the first and the latest time that it was seen

    def add(self, reading: Reading) -> None:
        t_s, histories, gaps = reading.t_s, self.histories, self._gaps
        for key, raw in reading.values.items():
            if type(raw) is float or isinstance(raw, (int, float)):
                value = low = high = raw * 1.0  # Python is quickest when it compares like with like
            else:
                value, low, high = raw
            if not 0.0 <= low <= high <= _HIGHEST[key]:  # NaN fails this too
                self._miss(reading, key, "the value was implausible")
                continue
            if key in gaps:
                del gaps[key]
            if key in histories:
                histories[key].add(t_s, value, low, high)
            elif key in GPU_TALLIES:
                self._tally(reading, key, value)
            else:
                metric = METRICS[key]
                period_s = max(self._interval_s, metric.every_s)
                histories[key] = History(self._interval_s, period_s, metric.digits, self._late_s)
                histories[key].add(t_s, value, low, high)
        for key, reason in reading.gaps.items():
            if gaps.get(key) != reason:
                self._miss(reading, key, reason)
        is_silent = reading.values.keys() <= {"xid_events"}
        self._hold("silent", is_silent, t_s)
        self._hold("sensors", not is_silent and sensors_fail(reading.gaps), t_s)
        self.is_seen |= is_silent

    def interrupt(self) -> None:
        self._throttle.interrupt()
        for history in self.histories.values():
            history.interrupt()

    def inspect(self, inspection: Inspection) -> None:
        before, now, t_s = self._condition, inspection.condition, inspection.t_s
        busy = self.histories.get("utilization_pct")
        loaded = now if busy and busy.last >= UNDER_LOAD_PCT else GpuCondition()
        self._condition = replace(
            now,
            pcie_generation=max(before.pcie_generation or 0, loaded.pcie_generation or 0) or None,
            pcie_loaded_width=max(before.pcie_loaded_width or 0, loaded.pcie_width or 0) or None,
            temperature_limit_c=max(before.temperature_limit_c or 0, now.temperature_limit_c or 0) or None,
        )
        self.is_seen = True
        self._hold("links_down", bool(self._condition.links_down), t_s)
        self._hold("fabric", self._condition.fabric not in (None, "ready"), t_s)
        self._hold("fabric_faults", bool(now.fabric_faults), t_s)
        for key, count in {"pcie_replays": now.pcie_replays, **(now.nvlink_errors or {})}.items():
            if count is not None:
                self._counters.setdefault(key, CounterTally(count)).add(count)

    def measured(self, subject: _M, expected: Iterable[str], duration_s: float, detail: Detail) -> _M:
        read = self.histories.keys() | self._tallied
        return replace(
            subject,
            summary={key: history.summary() for key, history in self.histories.items()},
            series={
                key: history.series(duration_s, detail.points)
                for key, history in self.histories.items()
                if key in detail.metrics
            },
            gaps={key: self._gaps.get(key, "no reading was taken") for key in expected if key not in read},
        )

    def device(self, device: Device, duration_s: float, detail: Detail) -> Device:
        device = self.measured(device, GPU_METRICS | GPU_TALLIES, duration_s, detail)
        energy_j, method = self._energy.total(device.summary.get("power_w"))
        return replace(
            device,
            energy_j=energy_j,
            energy_method=method,
            counters={key: counter.total() for key, counter in self._counters.items()},
            throttle=self._throttle.by_reason(),
            slowdowns=self._throttle.by_group(),
            condition=self._condition,
            held_s={key: round(latest_s - first_s, 3) for key, (first_s, latest_s) in self._wrong_s.items()},
        )

    def _hold(self, key: str, is_wrong: bool, t_s: float) -> None:
        if is_wrong:
            self._wrong_s[key] = (self._wrong_s.get(key, (t_s,))[0], t_s)
        else:
            self._wrong_s.pop(key, None)

    def _miss(self, reading: Reading, key: str, reason: str) -> None:
        is_new = key not in self._gaps and (key in self.histories or key in self._tallied)
        if is_new and self._last_gap != (reading.t_s, reason):  # one event stands for all the metrics that it took
            self._last_gap, subject = (reading.t_s, reason), None if reading.subject == HOST else reading.subject
            self._events.add(Event(reading.t_s, "gap", f"readings missed: {reason}", subject))
        if key in self.histories:
            self.histories[key].interrupt()
        self._gaps[key] = reason

    def _tally(self, reading: Reading, key: str, value: float) -> None:
        self._tallied.add(key)
        if key == "energy_j":
            self._energy.add(reading.t_s, value)
        elif key == "throttle_reasons":
            for reason in self._throttle.add(reading.t_s, int(value)):
                if reason in HARMFUL_SLOWDOWNS:
                    self._events.add(Event(reading.t_s, "throttle", reason.replace("_", " "), reading.subject))
        elif key in self._counters:
            if self._counters[key].add(value):
                self._events.add(Event(reading.t_s, "ecc", f"{METRICS[key].label} rose", reading.subject))
        elif key != "xid_events":
            self._counters[key] = CounterTally(value)


def coarsened(recording: Recording, detail: Detail) -> Recording:
    """The same run with less history."""

    def thin(subject: _M) -> _M:
        series = {
            key: one.coarsened(recording.duration_s, detail.points, STORED_METRICS[key].digits)
            for key, one in subject.series.items()
            if key in detail.metrics
        }
        return replace(subject, series=series)

    devices, hosts = [thin(device) for device in recording.devices], [thin(host) for host in recording.hosts]
    return replace(recording, devices=devices, host=thin(recording.host), hosts=hosts)
