"""A Fleet: the verdict on many nodes. Field names are the stored keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from gpucal_flow.model.codec import Document
from gpucal_flow.model.findings import Finding, Status, overall_status
from gpucal_flow.model.plain import from_plain, to_plain
from gpucal_flow.util.errors import GpucalError

FORMAT = "gpucal.fleet"
VERSION = 1
_PASSING = ("pass", "warn")


@dataclass(frozen=True)
class Figure:
    label: str
    unit: str = ""
    higher_is_better: bool | None = None
    """Set on those that compare one node with another."""


FIGURES = {
    "tflops": Figure("GEMM speed", "TFLOPS", True),
    "memory_gb_s": Figure("Memory bandwidth", "GB/s", True),
    "host_copy_gb_s": Figure("Copy from the host", "GB/s", True),
    "all_reduce_busbw_gb_s": Figure("All-reduce bus bandwidth", "GB/s", True),
    "steady_c": Figure("Temperature under load", "°C", False),
    "idle_c": Figure("Temperature at rest", "°C", False),
    "clock_mhz": Figure("Clock", "MHz", True),
    "clock_variation_pct": Figure("Clock variation", "%"),
    "power_w": Figure("Power", "W"),
    "power_variation_pct": Figure("Power variation", "%"),
    "throttled_after_s": Figure("Slowed after", "s"),
    "new_ecc_corrected": Figure("New corrected errors"),
    "new_ecc_uncorrected": Figure("New uncorrected errors"),
    "gemms": Figure("GEMMs"),
    "wrong_results": Figure("Wrong results"),
    "matrix_size": Figure("Matrix size"),
}


@dataclass(frozen=True, kw_only=True)
class Node:
    host: str
    """Its short name. Of a queue or a task that never reported, the host is not known, and `source` stands in."""
    status: Status
    name: str
    """What its findings give as their subject: `host`. Older reports have `host/source` for tasks that share one."""
    source: str | None = None
    """The file, queue or task that its result came from; the first, if several share the host."""
    sources: dict[str, Status] = field(default_factory=dict)
    """Each of them, with the verdict on the GPUs that it saw."""
    is_host_known: bool = True
    gpus: int | None = None
    model: str | None = None
    """That of most of its GPUs."""
    figures: dict[str, float] = field(default_factory=dict)
    """From a burn: the worst among its GPUs of that model."""

    @property
    def passes(self) -> bool:
        return self.status in _PASSING


@dataclass(frozen=True, kw_only=True)
class Spread:
    """One figure of the burn, over all GPUs of one model."""

    model: str
    figure: str
    count: int
    min: float
    median: float
    max: float
    min_node: str
    max_node: str


@dataclass(frozen=True, kw_only=True)
class Fleet:
    simulated: bool = False
    screening_id: str | None = None
    created_at: datetime | None = None
    findings: list[Finding]
    nodes: list[Node]
    spreads: list[Spread] = field(default_factory=list)

    @property
    def status(self) -> Status:
        return overall_status(self.findings)

    @property
    def failing(self) -> list[str]:
        return list(dict.fromkeys(node.host for node in self.nodes if not node.passes))

    @property
    def passing(self) -> list[str]:
        """The hosts that passed. One that several tasks share passes only if they all do."""
        failing = set(self.failing)
        return list(dict.fromkeys(node.host for node in self.nodes if node.host not in failing))

    @property
    def passing_sources(self) -> list[str]:
        """The files, queues or tasks whose own result passed."""
        return [source for node in self.nodes for source, status in node.sources.items() if status in _PASSING]


def encode_fleet(fleet: Fleet) -> Document:
    head = {"format": FORMAT, "version": VERSION, "status": fleet.status}
    return {**head, "passing": fleet.passing, "failing": fleet.failing, **to_plain(fleet)}


def decode_fleet(document: object) -> Fleet:
    if not isinstance(document, Mapping) or document.get("format") != FORMAT:
        raise GpucalError(f'not a fleet report: it has no "format": "{FORMAT}"')
    if (version := document.get("version")) != VERSION:
        raise GpucalError(f"this fleet report has format version {version}, and this gpucal reads {VERSION}")
    return from_plain(Fleet, dict(document))
