"""The catalogue of everything that is read repeatedly. Keys are stored, so they never change."""

from collections.abc import Mapping
from dataclasses import dataclass

# Calls that are slow, or whose answer seldom changes, wait this long between readings.
SLOW_S = 5.0
# CPU time is counted in 10 ms ticks, so a faster host reading would be mostly rounding.
HOST_S = 1.0
# Reasons for a gap that rules act on.
NOT_SUPPORTED = "not supported"
UNKNOWN_ERROR = 'the driver answered "Unknown Error"'
_ERROR_WORDS = ("Unknown Error", "ERR!")  # in that reason, and in a log of nvidia-smi


@dataclass(frozen=True)
class Metric:
    key: str
    label: str
    unit: str
    highest: float
    """Anything above this, or below zero, is a driver's nonsense and becomes a gap."""
    every_s: float = 0.0
    """The least time between two readings, whatever the interval."""
    digits: int = 0
    """Decimals kept in a stored series."""


def _table(*metrics: Metric) -> dict[str, Metric]:
    return {metric.key: metric for metric in metrics}


GPU_METRICS = _table(
    Metric("utilization_pct", "Utilisation", "%", 100),
    Metric("memory_used_mib", "Memory used", "MiB", 1e7),
    Metric("task_memory_mib", "This task's memory", "MiB", 1e7, SLOW_S),
    Metric("memory_activity_pct", "Memory activity", "%", 100),
    Metric("power_w", "Power", "W", 1e4, digits=1),
    Metric("power_limit_w", "Power limit", "W", 1e4, SLOW_S),
    Metric("temperature_c", "Temperature", "°C", 150),
    Metric("sm_clock_mhz", "SM clock", "MHz", 1e4),
    Metric("memory_clock_mhz", "Memory clock", "MHz", 5e4, SLOW_S),
    Metric("fan_pct", "Fan", "%", 200, SLOW_S),  # NVML lets a fan exceed 100%
    Metric("sm_activity_pct", "SM activity", "%", 100),
    Metric("sm_occupancy_pct", "SM occupancy", "%", 100),
    Metric("tensor_activity_pct", "Tensor core activity", "%", 100),
    Metric("dram_activity_pct", "Memory bandwidth used", "%", 100),
    Metric("pcie_rx_mib_s", "PCIe to the GPU", "MiB/s", 1e7),
    Metric("pcie_tx_mib_s", "PCIe from the GPU", "MiB/s", 1e7),
    Metric("nvlink_rx_mib_s", "NVLink received", "MiB/s", 1e8),
    Metric("nvlink_tx_mib_s", "NVLink sent", "MiB/s", 1e8),
)

# Read like the others, but stored as totals instead of a summary and a series.
GPU_TALLIES = _table(
    Metric("energy_j", "Energy counter", "J", 1e13, SLOW_S),
    Metric("ecc_corrected", "Corrected ECC errors", "", 1e15, SLOW_S),
    Metric("ecc_uncorrected", "Uncorrected ECC errors", "", 1e15),  # in every poll, or a reset could hide them
    Metric("throttle_reasons", "Throttle reasons", "", 2**32),
    Metric("xid_events", "Xid events", "", 1),  # 1 while the driver would tell us of one
)

HOST_METRICS = _table(
    Metric("cpu_cores", "CPU", "cores", 1e4, HOST_S, digits=2),
    Metric("cpu_throttled_pct", "CPU throttled", "%", 100, HOST_S),
    Metric("memory_mib", "Task's processes", "MiB", 1e10, HOST_S),
    Metric("cgroup_memory_mib", "Container", "MiB", 1e10, HOST_S),
    Metric("shm_used_mib", "/dev/shm", "MiB", 1e10, HOST_S),
    Metric("disk_read_mib_s", "Disk read", "MiB/s", 1e7, HOST_S, digits=1),
    Metric("disk_write_mib_s", "Disk write", "MiB/s", 1e7, HOST_S, digits=1),
    Metric("network_rx_mib_s", "Network in", "MiB/s", 1e7, HOST_S, digits=1),
    Metric("network_tx_mib_s", "Network out", "MiB/s", 1e7, HOST_S, digits=1),
)

METRICS = GPU_METRICS | GPU_TALLIES | HOST_METRICS
# All that a profile can hold: those, and what is worked out from them when a run is judged.
STORED_METRICS = METRICS | _table(Metric("collective_wait_pct", "Waiting in a collective", "%", 100))

# The bits of `throttle_reasons`, numbered as NVML numbers them. Idle (0x1) is left out: it slows nothing.
THROTTLE_REASONS = {
    "application_clocks": 0x2,
    "power_cap": 0x4,
    "hardware_slowdown": 0x8,
    "sync_boost": 0x10,
    "software_thermal": 0x20,
    "hardware_thermal": 0x40,
    "power_brake": 0x80,
    "display_clocks": 0x100,
    "board_limit": 0x200,
    "reliability": 0x400,
}
HARDWARE_SLOWDOWNS = ("hardware_slowdown", "hardware_thermal", "power_brake")
HARMFUL_SLOWDOWNS = (*HARDWARE_SLOWDOWNS, "software_thermal")
# A card at rest narrows and slows its PCIe link, so the link is judged as it was from this utilisation up.
UNDER_LOAD_PCT = 50
# From here a GPU is fully busy: there are always gaps between kernels.
FULLY_BUSY_PCT = 90


def sensors_fail(gaps: Mapping[str, str]) -> bool:
    """Whether temperature and power both answer "Unknown Error". Either alone is a quirk of some healthy models."""
    return all(any(words in gaps.get(key, "") for words in _ERROR_WORDS) for key in ("temperature_c", "power_w"))
