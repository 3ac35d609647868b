"""What `gpucal bench` was asked for, and what it measured. Field names are the stored keys."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpucal_flow.model.codec import Document
from gpucal_flow.model.findings import Finding, overall_status
from gpucal_flow.model.plain import to_plain
from gpucal_flow.util.wording import number_ranges

FORMAT = "gpucal.bench"
VERSION = 1
TESTS = ("gemm", "all-reduce", "all-to-all", "pairwise", "ring")
SIZE_UNITS = {"G": 2**30, "M": 2**20, "K": 2**10}
_MAX_LISTED_HOSTS = 4


@dataclass(frozen=True)
class BenchPlan:
    tests: list[str]
    sizes_bytes: list[int]
    group_sizes: list[int]
    """In ranks. If empty: each node, neighbouring nodes, and all."""
    iterations: int
    gemm_s: float
    timeout_s: float
    backend: str | None = None
    tolerance_pct: float | None = None


@dataclass(frozen=True)
class RankInfo:
    rank: int
    host: str
    local_rank: int
    gpu: str | None = None
    """Its model; None on a CPU."""
    gpu_uuid: str | None = None
    torch: str | None = None


@dataclass(frozen=True)
class Gemm:
    rank: int
    tflops: float
    dtype: str
    matrix_size: int
    wrong_results: int


@dataclass(frozen=True)
class Transfer:
    """One test, in one group of ranks, at one size. Its times are those of the group's slowest rank."""

    test: str
    ranks: list[int]
    nodes: int
    size_bytes: int
    time_s: float
    best_time_s: float
    algbw_gb_s: float
    busbw_gb_s: float
    wrong_ranks: list[int]
    """Those that received something other than what was due."""


@dataclass(frozen=True)
class Stop:
    """Why the bench ended early."""

    cause: Literal["silent", "error", "hung", "interrupted"]
    during: str
    ranks: list[int]
    detail: str | None = None


@dataclass(frozen=True)
class Bench:
    plan: BenchPlan
    world_size: int
    backend: str | None = None
    ranks: list[RankInfo] = field(default_factory=list)
    """Those that came to the rendezvous."""
    gemms: list[Gemm] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    stop: Stop | None = None

    def hosts_of(self, ranks: Collection[int]) -> list[str]:
        return list(dict.fromkeys(rank.host for rank in self.ranks if rank.rank in ranks))

    def host_of(self, ranks: Collection[int]) -> str | None:
        """The host of these ranks, if they are all on one."""
        hosts = self.hosts_of(set(ranks))
        return hosts[0] if len(hosts) == 1 else None


def bench_document(bench: Bench, findings: Sequence[Finding]) -> Document:
    head = {"format": FORMAT, "version": VERSION, "status": overall_status(findings)}
    return {**head, "findings": to_plain(findings), **to_plain(bench)}


def size_label(size_bytes: int) -> str:
    for unit, size in SIZE_UNITS.items():
        if size_bytes % size == 0:
            return f"{size_bytes // size} {unit}iB"
    return f"{size_bytes:,} B"


def rank_list(bench: Bench, ranks: Collection[int]) -> str:
    """The ranks as text, such as "ranks 8-15 on gpu02". A rank that never joined has no known host."""
    hosts = bench.hosts_of(set(ranks))
    where = ", ".join(hosts) if len(hosts) <= _MAX_LISTED_HOSTS else f"{len(hosts):,} nodes"
    numbers = ", ".join(number_ranges(ranks))
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {numbers}{f' on {where}' if hosts else ''}"
