"""Which charts a recording gets, and which events are marked on them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpucal_flow.model.busy import WAITING
from gpucal_flow.model.metrics import METRICS
from gpucal_flow.model.recording import Event, Measured, Recording
from gpucal_flow.model.totals import Totals
from gpucal_flow.report.nodes import others_of, spread_of
from gpucal_flow.report.view import Band, Chart, Limit, Mark

_PER_GIB = 1 / 1024
_MAX_MARKS = 40
_HARMLESS_EVENTS = ("resumed",)

_LEAD = (
    Chart("Utilisation", "%", "gpu", ["utilization_pct"], top=100),
    Chart("Memory", "GiB", "gpu", ["memory_used_mib"], scale=_PER_GIB),
)
_OTHERS = (
    Chart("Waiting in a collective", "%", "gpu", [WAITING], top=100),
    Chart("Power", "W", "gpu", ["power_w"]),
    Chart("Temperature", "°C", "gpu", ["temperature_c"]),
    Chart("SM clock", "MHz", "gpu", ["sm_clock_mhz"]),
    Chart("Memory activity", "%", "gpu", ["memory_activity_pct"], top=100),
    Chart("SM activity", "%", "gpu", ["sm_activity_pct"], top=100),
    Chart("Tensor core activity", "%", "gpu", ["tensor_activity_pct"], top=100),
    Chart("Memory bandwidth used", "%", "gpu", ["dram_activity_pct"], top=100),
    Chart("PCIe to the GPU", "GiB/s", "gpu", ["pcie_rx_mib_s"], scale=_PER_GIB),
    Chart("NVLink sent", "GiB/s", "gpu", ["nvlink_tx_mib_s"], scale=_PER_GIB),
    Chart("Host CPU", "cores", "host", ["cpu_cores"]),
    Chart("Host memory", "GiB", "host", ["memory_mib", "cgroup_memory_mib", "shm_used_mib"], scale=_PER_GIB),
    Chart("CPU throttled", "%", "host", ["cpu_throttled_pct"], top=100),
    Chart("Disk and network", "MiB/s", "host", [key for key in METRICS if key.startswith(("disk", "network"))]),
)

CHARTED = frozenset(key for chart in (*_LEAD, *_OTHERS) for key in chart.metrics)
ESSENTIAL = frozenset(
    ("utilization_pct", "memory_used_mib", "power_w", "temperature_c", "cpu_cores", "memory_mib", WAITING)
)


def choose(recording: Recording, outliers: Sequence[int] | None = None) -> tuple[list[Chart], list[Chart]]:
    """The charts of the first screen, and the rest. One with nothing to draw is left out."""
    lead, rest = (
        [one for chart in _drawable(charts, recording) for one in _for_nodes(chart, recording, outliers)]
        for charts in (_LEAD, _OTHERS)
    )
    return lead, rest


def _for_nodes(chart: Chart, recording: Recording, outliers: Sequence[int] | None) -> list[Chart]:
    """Several hosts, and too many GPUs, are drawn as their spread."""
    if chart.scope == "gpu" and outliers is not None:
        return [replace(chart, spread=spread_of(others_of(recording, outliers), chart.metrics[0]))]
    if chart.scope == "gpu" or len(recording.hosts) < 2:
        return [chart]
    titles = chart.names if len(chart.names) > 1 else [chart.title]
    return [
        replace(chart, title=title, metrics=[], names=[], spread=spread_of(recording.hosts, key))
        for title, key in zip(titles, chart.metrics, strict=True)
    ]


def marks(recording: Recording) -> list[Mark]:
    # A gap shows as a gap, so under pressure its mark is the first to go.
    events = sorted(distinct_events(recording), key=lambda event: event.kind == "gap")[:_MAX_MARKS]
    texts = (": ".join(filter(None, (recording.label_of(e.subject), e.detail))) for e in events)
    return [Mark(e.t_s, e.end_s, text, e.kind not in _HARMLESS_EVENTS) for e, text in zip(events, texts, strict=True)]


def distinct_events(recording: Recording) -> list[Event]:
    """An older profile has a gap for each metric, and a lost GPU's gaps only repeat its loss."""
    lost_s = {event.subject: event.t_s for event in reversed(recording.events_of("device-lost"))}
    news = (e for e in recording.events if e.kind != "gap" or e.t_s < lost_s.get(e.subject, math.inf))
    return list({replace(event, count=1): event for event in news}.values())


def bands(totals: Totals) -> list[Band]:
    """The times in which GPUs that read busy were waiting, named by whom they waited for."""
    return [
        Band(f"waiting for {wait.waiting_for}" if wait.waiting_for else "waiting in a collective", wait.spans_s)
        for wait in totals.waits
    ]


def _drawable(charts: Iterable[Chart], recording: Recording) -> list[Chart]:
    chosen = []
    for chart in charts:
        subjects: Iterable[Measured] = recording.devices if chart.scope == "gpu" else [recording.host]
        if keys := [key for key in chart.metrics if any(key in subject.series for subject in subjects)]:
            names = [METRICS[key].label for key in keys] if chart.scope == "host" else []
            chosen.append(replace(chart, metrics=keys, names=names, limit=_limit(chart.metrics[0], recording)))
    return chosen


def _limit(key: str, recording: Recording) -> Limit | None:
    devices, host = recording.devices, recording.host
    limits: dict[str, tuple[str, list[float | None]]] = {
        "memory_used_mib": ("capacity", [device.memory_total_mib for device in devices]),
        "power_w": (
            "limit",
            [d.summary["power_limit_w"].max for d in devices if "power_limit_w" in d.summary],
        ),
        "cpu_cores": ("available", [host.cpu_limit_cores]),
        "memory_mib": ("limit", [host.memory_limit_mib]),
    }
    label, values = limits.get(key, ("", []))
    known = {value for value in values if value}
    return Limit(max(known), label if len(known) == 1 else f"largest {label}") if known else None
