"""What a source tells the monitor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpucal_flow.model.conditions import GpuCondition, NodeCondition
from gpucal_flow.model.hardware import Device, Driver, Event, Host

HOST = "host"


class Reading(NamedTuple):
    """One poll of one GPU, or of the host."""

    t_s: float
    subject: str
    """A UUID, or HOST."""
    values: dict[str, float | Sequence[float]]
    """By metric key: a number, or (mean, low, high) of the driver's own samples since the last poll."""
    gaps: dict[str, str]
    """Why a metric that was due has no value."""


@dataclass(frozen=True)
class Inventory:
    """What the driver has, or why it does not answer."""

    driver: Driver
    devices: list[Device] = field(default_factory=list)


@dataclass(frozen=True)
class Topology:
    links: dict[str, dict[str, str]]
    """By the two ends' UUIDs."""


@dataclass(frozen=True)
class Inspection:
    t_s: float
    subject: str
    condition: GpuCondition


@dataclass(frozen=True)
class CallTimes:
    """The median wall time of each driver call, in seconds; sent last, and only on request."""

    seconds: dict[str, float]


Message = Reading | Inventory | Topology | Inspection | Host | NodeCondition | Event | CallTimes
