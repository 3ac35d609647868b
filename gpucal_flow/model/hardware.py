"""A run's GPUs, host and driver, and their events. Field names are the stored keys.

They are apart from the Recording so that the sampler, which makes them, loads nothing else of it.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from gpucal_flow.model.conditions import AtRest, GpuCondition, NodeCondition, Probe, Slowdown
from gpucal_flow.model.series import Series, Summary

DriverState = Literal["starting", "ready", "absent", "error", "disabled"]


@dataclass(frozen=True, kw_only=True)
class Measured:
    """Readings by metric key. A metric is in `summary`, or in `gaps` with the reason."""

    summary: dict[str, Summary] = field(default_factory=dict)
    series: dict[str, Series] = field(default_factory=dict)
    gaps: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Counter:
    start: int
    change: int


@dataclass(frozen=True)
class Throttle:
    total_s: float
    longest_s: float
    """From the first to the last of an unbroken run of three or more readings."""


@dataclass(frozen=True, kw_only=True)
class Device(Measured):
    """A GPU, or a MIG slice of one."""

    uuid: str
    name: str | None = None
    vendor: str | None = None
    index: int | None = None
    mig_index: int | None = None
    parent_uuid: str | None = None
    """The card, if this is a MIG slice or an AMD partition of one."""
    pci_bus_id: str | None = None
    compute_capability: str | None = None
    memory_total_mib: int | None = None
    memory_reserved_mib: int | None = None
    assigned: bool = False
    """A visibility variable gave this GPU to the task."""
    energy_j: float | None = None
    energy_method: str | None = None
    counters: dict[str, Counter] = field(default_factory=dict)
    throttle: dict[str, Throttle] = field(default_factory=dict)
    slowdowns: dict[str, Slowdown] = field(default_factory=dict)
    """For the groups "hardware" and "harmful", if one of their reasons was seen."""
    condition: GpuCondition = field(default_factory=GpuCondition)
    """As last inspected."""
    held_s: dict[str, float] = field(default_factory=dict)
    """For how long "links_down", "fabric", "fabric_faults", "sensors" or "silent" has been the case, if it still is."""
    at_rest: AtRest | None = None
    probe: Probe | None = None
    host: str | None = None
    """In a merged profile: the name of its node."""

    @property
    def label(self) -> str:
        label = self.uuid[:12] if self.index is None else device_label(self.index, self.mig_index)
        return f"{self.host} {label}" if self.host else label

    @property
    def memory_usable_mib(self) -> int | None:
        """What a program could allocate on an empty card."""
        if not self.memory_total_mib:
            return None
        return self.memory_total_mib - (self.memory_reserved_mib or 0)


def device_label(index: int, mig_index: int | None = None) -> str:
    return f"GPU {index}" if mig_index is None else f"GPU {index} MIG {mig_index}"


@dataclass(frozen=True, kw_only=True)
class Membership:
    """A host's part in a job of several nodes."""

    state: Literal["running", "finished", "failed", "interrupted", "missing"]
    node_index: int | None = None
    ranks: list[int] = field(default_factory=list)
    error: str | None = None
    start_s: float | None = None
    """When its own profile began, in the job's time. None, like `end_s`, for a missing node."""
    end_s: float | None = None
    clock_offset_s: float = 0.0
    """How far its clock was found to be ahead of the first node's."""
    profiles_started_at: list[datetime] = field(default_factory=list)
    """The `started_at` of each of its own profiles, by which a history knows them."""


@dataclass(frozen=True, kw_only=True)
class Host(Measured):
    name: str | None = None
    platform: str | None = None
    cpu_limit_cores: float | None = None
    memory_limit_mib: int | None = None
    earlier_peak_mib: float | None = None
    """The peak resident memory of the task's own process before the run. It is in no reading."""
    shm_total_mib: int | None = None
    condition: NodeCondition | None = None
    member: Membership | None = None
    """Set in a merged profile."""


@dataclass(frozen=True)
class Driver:
    state: DriverState = "starting"
    version: str | None = None
    cuda_version: str | None = None
    problem: str | None = None
    """Why it is not ready, as a key that rules can act on."""
    detail: str | None = None
    """The same, in words."""
    gpu_count: int | None = None
    """GPUs on the node, the task's or not."""
    visibility: str | None = None
    """The variable that chose among them, as NAME=value."""
    notes: list[str] = field(default_factory=list)
    call_s: dict[str, float] = field(default_factory=dict)
    """In a check: the median time of each driver call."""


@dataclass(frozen=True)
class Event:
    t_s: float
    kind: str
    detail: str = ""
    subject: str | None = None
    code: int | None = None
    end_s: float | None = None
    count: int = 1
