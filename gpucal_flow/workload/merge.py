"""The snapshots of a task's processes as one job."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpucal_flow.model.set_up import SetUp
from gpucal_flow.model.training import Inference, Rank, Region, Training, peers
from gpucal_flow.workload.regions import MAX_NAMES


def merged(snapshots: Sequence[Training], duration_s: float) -> Training | None:
    ranks = sorted((rank for one in snapshots for rank in one.ranks), key=lambda r: (r.rank or 0, r.first_s or 0))
    regions = _regions((region for one in snapshots for region in one.regions), duration_s)
    gap = next((one.gap for one in snapshots if one.gap), None)
    if not ranks:
        return Training(regions=regions, gap=gap) if regions or gap else None
    job = peers(ranks)
    # A slow rank's peers spend its delay waiting in their backward pass, so that is left out of the order.
    usual = sorted(job, key=lambda rank: (rank.mean_s or 0) - rank.phases_s.get("backward", 0))[(len(job) - 1) // 2]
    return Training(
        kind=usual.kind,
        count=max(rank.count for rank in job),
        mean_s=usual.mean_s,
        p50_s=usual.p50_s,
        p90_s=usual.p90_s,
        phases_s=usual.phases_s,
        clock=usual.clock,
        samples_per_s=round(sum(rank.samples_per_s or 0 for rank in job), 3) or None,
        flops_per_step=sum(rank.flops_per_step or 0 for rank in job) or None,
        first_s=min(_known(ranks, "first_s"), default=None),
        last_s=max(_known(ranks, "last_s"), default=None),
        peak_allocated_mib=max(_known(ranks, "peak_allocated_mib"), default=None),
        peak_reserved_mib=max(_known(ranks, "peak_reserved_mib"), default=None),
        allocation_retries=max(map(int, _known(ranks, "allocation_retries")), default=None),
        inference=_inference(usual, job),
        ranks=ranks,
        regions=regions,
        set_up=next((one.set_up for one in snapshots if usual in one.ranks), SetUp()),
        gap=gap,
    )


def _inference(usual: Rank, job: Sequence[Rank]) -> Inference | None:
    """The usual rank's, with the items and tokens of them all."""
    parts = [rank.inference for rank in job if rank.inference]
    return usual.inference and replace(
        usual.inference,
        items=sum(part.items for part in parts),
        tokens=sum(part.tokens or 0 for part in parts) or None,
        tokens_per_s=round(sum(part.tokens_per_s or 0 for part in parts), 3) or None,
    )


def _known(ranks: Sequence[Rank], name: str) -> list[float]:
    return [value for rank in ranks if (value := getattr(rank, name)) is not None]


def _regions(regions: Iterable[Region], duration_s: float) -> list[Region]:
    """Ranks mark the same regions, so the one that spent longest in each speaks for it."""
    longest: dict[str, Region] = {}
    for region in regions:
        if region.is_open and region.spans_s:  # a child writes only when it has news
            start_s, end_s = region.spans_s[-1]
            spans_s = [*region.spans_s[:-1], [start_s, max(duration_s, start_s)]]
            region = replace(region, spans_s=spans_s, total_s=round(region.total_s + spans_s[-1][1] - end_s, 3))
        if region.name not in longest or region.total_s > longest[region.name].total_s:
            longest[region.name] = region
    return sorted(longest.values(), key=lambda region: region.spans_s)[: MAX_NAMES + 3]  # with the rest, and our two
