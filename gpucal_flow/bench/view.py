"""What to show of a bench: the verdict, bandwidth against size, and the figures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from gpucal_flow.bench.model import Bench, Transfer, rank_list, size_label
from gpucal_flow.model.findings import Finding, overall_status
from gpucal_flow.model.plain import to_plain
from gpucal_flow.report.page import LAYOUT_ASSETS, render_page
from gpucal_flow.report.view import Note, Report, Section, Tile, headlined
from gpucal_flow.util.wording import counted

_ASSETS = (*LAYOUT_ASSETS, "scales.js", str(Path(__file__).absolute().parent / "static" / "bench.js"))
_MAX_LISTED_GROUPS = 20


@dataclass(frozen=True)
class Point:
    """Bus bandwidth in GB/s at one size, over the groups of one shape."""

    size_bytes: int
    size: str
    lowest: float
    median: float
    highest: float


@dataclass(frozen=True)
class Curve:
    name: str
    points: list[Point]


@dataclass(frozen=True)
class Plot:
    title: str
    curves: list[Curve]


# By test, then by the groups' shape, then by size.
_Sorted = dict[str, dict[str, dict[int, list[Transfer]]]]


def build_bench_report(bench: Bench, findings: Sequence[Finding]) -> Report:
    by_test, status = _sorted(bench), overall_status(findings)
    notes = [Note(f.status, f.title, f.message, f.action, f.blame) for f in findings if f.status != "pass"]
    facts = [counted(bench.world_size, "rank"), counted(len({rank.host for rank in bench.ranks}), "node")]
    return Report(
        title="Bench",
        facts=[*facts, *sorted({rank.gpu for rank in bench.ranks if rank.gpu}), *filter(None, [bench.backend])],
        simulated=None,
        status=status,
        headline="Every result was correct, and nothing lags its peers." if status == "pass" else f"{notes[0].title}.",
        tiles=list(_tiles(bench, by_test)),
        notes=notes if status == "pass" else headlined(notes),
        gpu_labels=[],
        lead_charts=[],
        charts=[],
        marks=[],
        tables=[table for table in (_gemms(bench), _bandwidths(by_test)) if table.rows],
        folded=[table for table in (_slowest(bench, by_test), _ranks(bench)) if table.rows],
    )


def bench_page(bench: Bench, report: Report) -> str:
    plots = [
        Plot(test, [Curve(shape, [_point(alike) for alike in sizes.values()]) for shape, sizes in shapes.items()])
        for test, shapes in _sorted(bench).items()
    ]
    return render_page(to_plain({"report": report, "plots": plots}), assets=_ASSETS)


def _sorted(bench: Bench) -> _Sorted:
    by_test: _Sorted = {}
    for one in bench.transfers:
        shape = f"{len(one.ranks)} ranks on {counted(one.nodes, 'node')}"
        by_test.setdefault(one.test, {}).setdefault(shape, {}).setdefault(one.size_bytes, []).append(one)
    return by_test


def _tiles(bench: Bench, by_test: _Sorted) -> Iterator[Tile]:
    """Each test's widest groups, at its largest size."""
    if bench.gemms:
        yield Tile("gemm", f"{median(gemm.tflops for gemm in bench.gemms):,.4g} TFLOPS", "the median rank")
    for test, shapes in by_test.items():
        shape, sizes = list(shapes.items())[-1]
        point = _point(sizes[max(sizes)])
        yield Tile(test, f"{point.median:,.4g} GB/s", f"busbw at {point.size}, {shape}")


def _point(alike: Sequence[Transfer]) -> Point:
    speeds, size_bytes = [one.busbw_gb_s for one in alike], alike[0].size_bytes
    return Point(size_bytes, size_label(size_bytes), min(speeds), median(speeds), max(speeds))


def _gemms(bench: Bench) -> Section:
    alike: dict[tuple[str, str], list[float]] = {}
    for gemm in bench.gemms:
        key = (bench.ranks[gemm.rank].gpu or "CPU", f"{gemm.matrix_size}, {gemm.dtype}")
        alike.setdefault(key, []).append(gemm.tflops)
    rows = [[*key, f"{len(t):,}", *(f"{pick(t):,.4g}" for pick in (median, min, max))] for key, t in alike.items()]
    return Section("GEMM", ["GEMM on", "Matrices", "Ranks", "TFLOPS", "Slowest", "Fastest"], rows)


def _bandwidths(by_test: _Sorted) -> Section:
    rows = [
        [
            test,
            f"{len(alike):,} x {shape}",
            size_label(size_bytes),
            f"{median(one.time_s for one in alike) * 1e6:,.0f} us",
            f"{median(one.algbw_gb_s for one in alike):,.4g}",
            f"{median(one.busbw_gb_s for one in alike):,.4g}",
            f"{min(one.busbw_gb_s for one in alike):,.4g}",
            "WRONG" if any(one.wrong_ranks for one in alike) else "correct",
        ]
        for test, shapes in by_test.items()
        for shape, sizes in shapes.items()
        for size_bytes, alike in sizes.items()
    ]
    columns = ["Test", "Groups", "Size", "Time", "algbw GB/s", "busbw GB/s", "Slowest busbw", "Results"]
    return Section("Bandwidth", columns, rows)


def _slowest(bench: Bench, by_test: _Sorted) -> Section:
    rows = [
        [test, shape, size_label(one.size_bytes), f"{one.busbw_gb_s:,.4g}", rank_list(bench, one.ranks)]
        for test, shapes in by_test.items()
        for shape, sizes in shapes.items()
        for one in sorted(sizes[max(sizes)], key=lambda one: one.busbw_gb_s)[:_MAX_LISTED_GROUPS]
    ]
    return Section("The slowest groups of each kind", ["Test", "Shape", "Size", "busbw GB/s", "Who"], rows)


def _ranks(bench: Bench) -> Section:
    tflops = {gemm.rank: f"{gemm.tflops:,.4g}" for gemm in bench.gemms}
    rows = []
    for rank in bench.ranks:
        device = [rank.gpu or "CPU", rank.gpu_uuid or "", rank.torch or ""]
        rows.append([str(rank.rank), rank.host, str(rank.local_rank), *device, tflops.get(rank.rank, "")])
    return Section("Ranks", ["Rank", "Node", "Local rank", "Device", "UUID", "torch", "TFLOPS"], rows)
