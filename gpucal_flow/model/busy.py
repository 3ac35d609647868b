"""Busy, less the time that a GPU spent waiting in a collective, which the driver counts as busy."""

from collections.abc import Iterable
from statistics import fmean

from gpucal_flow.model.recording import Device

# Not read, but worked out when a run is judged. Only the GPUs of a job in which some waited have it.
WAITING = "collective_wait_pct"
# Below this, the step would finish about as soon without waiting for a GPU.
IDLE_PCT = 10.0


def waiting_pct(device: Device) -> float:
    """The share of the run in which it waited in a collective."""
    return device.summary[WAITING].mean if WAITING in device.summary else 0.0


def useful_pct(devices: Iterable[Device]) -> float | None:
    """Their mean utilisation without the waiting. None if no utilisation was read."""
    read = [device for device in devices if "utilization_pct" in device.summary]
    return fmean(max(d.summary["utilization_pct"].mean - waiting_pct(d), 0) for d in read) if read else None
