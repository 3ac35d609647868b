"""A task's key figures as gauges, through Airflow's own StatsD or OpenTelemetry client."""

from statistics import fmean
from typing import Any

from gpucal_flow.airflow import compat
from gpucal_flow.model.ownership import cards_of, task_devices
from gpucal_flow.result import Profile, recording_of


def send_gauges(ti: Any, profile: Profile) -> None:
    recording = recording_of(profile)
    # A dashboard could not say that a run is simulated, or that it is only the gate so far.
    if recording.simulated or (recording.state == "running" and (recording.is_check or not recording.devices)):
        return
    for name, value in _figures(profile).items():
        if value is not None:
            # Both ways, as Airflow sends its own: plain StatsD has no tags.
            compat.gauge(f"gpucal.{name}", value, {"dag_id": ti.dag_id, "task_id": ti.task_id})
            compat.gauge(f"gpucal.{name}.{ti.dag_id}.{ti.task_id}", value, {})


def _figures(profile: Profile) -> dict[str, float | None]:
    recording = recording_of(profile)
    devices = task_devices(recording)
    busy, memory = ([d.summary[k] for d in devices if k in d.summary] for k in ("utilization_pct", "memory_used_mib"))
    joules = [card.energy_j for card in cards_of(devices) if card.energy_j is not None]
    busy_now, memory_now = ([one.last for one in summaries if one.last is not None] for summaries in (busy, memory))
    is_running = recording.state == "running"  # a gauge keeps its last value, so these return to 0 at the end
    return {
        "gpus": len(devices),
        "utilization_pct": fmean(one.mean for one in busy) if busy else None,
        "peak_memory_mib": max((one.max for one in memory), default=None),
        "energy_j": sum(joules) if joules else None,
        "problems": sum(finding.status in ("warn", "fail") for finding in profile.findings),
        "current_utilization_pct": fmean(busy_now) * is_running if busy_now else None,
        "current_memory_mib": max(memory_now) * is_running if memory_now else None,
    }
