"""The training or inference loop on the card: its phases, ranks, regions and set-up."""

from collections.abc import Callable
from operator import itemgetter

from gpucal_flow.model.plain import to_plain
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.totals import RegionTotals, Totals
from gpucal_flow.model.training import PHASES, Generation, Inference, Rank, Region
from gpucal_flow.report.view import Band, Section, Share, table_of
from gpucal_flow.util import wording

_MAX_RANK_ROWS = 16


def phase_shares(recording: Recording) -> list[Share]:
    """All of PHASES, so that each keeps its colour. One that was not seen has no share."""
    phases_s = recording.training.phases_s if recording.training else {}
    if not (step_s := sum(phases_s.values())):
        return []
    return [
        Share(phase, round(phases_s[phase] / step_s, 4), wording.brief(phases_s[phase]))
        if phase in phases_s
        else Share(phase, 0, "not seen")
        for phase in PHASES
    ]


def bands(recording: Recording) -> list[Band]:
    return [Band(region.name, region.spans_s) for region in recording.regions]


def tables(recording: Recording, totals: Totals) -> list[Section]:
    inference = recording.training and recording.training.inference
    step = "batch" if inference else "step"
    ranks: dict[str, Callable[[Rank], str | None]] = {
        "Rank": lambda rank: "main" if rank.rank is None else str(rank.rank),
        "GPU": lambda rank: recording.label_of(rank.gpu),
        "Steps": lambda rank: None if rank.inference else f"{rank.count:,}",
        "Batches": lambda rank: f"{rank.count:,}" if rank.inference else None,
        "Items/s": lambda rank: _said(wording.rate, rank.samples_per_s) if rank.inference else None,
        "First after": lambda rank: _said(wording.duration, rank.first_s),
        f"Median {step}": lambda rank: _said(wording.brief, rank.p50_s),
        "p90": lambda rank: _said(wording.brief, rank.p90_s),
        f"Mean {step}": lambda rank: _said(wording.brief, rank.mean_s),
        **{phase.title(): _phase_cell(phase) for phase in PHASES},
        "Peak allocated": lambda rank: _said(_gib, rank.peak_allocated_mib),
        "Reserved": lambda rank: _said(_gib, rank.peak_reserved_mib),
        "Retries": lambda rank: _said("{:,.0f}".format, rank.allocation_retries),
    }
    shown = recording.training.ranks[:_MAX_RANK_ROWS] if recording.training else []
    regions = [_region_cells(*pair) for pair in zip(recording.regions, totals.regions, strict=False)]
    columns = {name: itemgetter(name) for cells in regions for name in cells}
    found = [table_of("Ranks", ranks, shown), table_of("Regions", columns, regions)]
    return [*_inference_tables(inference), *found] if inference else found


def _inference_tables(inference: Inference) -> list[Section]:
    through: dict[str, Callable[[Inference], str | None]] = {
        "Items": lambda one: _said("{:,.0f}".format, one.items or None),
        "Tokens": lambda one: _said("{:,.0f}".format, one.tokens),
        "Tokens/s": lambda one: _said(wording.rate, one.tokens_per_s),
        "Padding": lambda one: _said("{:.0%}".format, one.padding_share),
        "Called at": lambda one: one.place,
    }
    generated: dict[str, Callable[[Generation], str | None]] = {
        "Calls of generate": lambda one: f"{one.calls:,}",
        "Prefill": lambda one: wording.brief(one.prefill_s),
        "Decode": lambda one: wording.brief(one.decode_s),
        "To the first token": lambda one: wording.brief(one.prefill_s / (one.calls or 1)),
        "Prompt tokens": lambda one: f"{one.prompt_tokens:,}",
        "New tokens": lambda one: f"{one.new_tokens:,}",
        "Decoded tokens/s": lambda one: _said(wording.rate, one.decode_tokens_per_s),
    }
    generations = [inference.generation] if inference.generation else []
    return [table_of("Inference", through, [inference]), table_of("Generation", generated, generations)]


def _region_cells(region: Region, totals: RegionTotals) -> dict[str, str | None]:
    return {
        "Region": region.name,
        "Times": f"{region.count:,}",
        "In all": wording.brief(region.total_s),
        "Of the run": f"{totals.run_share:.0%}",
        "Steps": f"{region.steps:,}" if region.steps else None,
        "Busy": _said("{:.0f}%".format, totals.busy_pct),
        "Peak memory": _said(_gib, totals.peak_memory_mib),
        "Power": _said("{:.0f} W".format, totals.power_w),
    }


def set_up_section(recording: Recording) -> Section:
    known = to_plain(recording.training.set_up) if recording.training else {"places": {}}
    places = known.pop("places")
    rows = [
        [name.replace("_", " "), _plainly(value), places.get(name, "")]
        for name, value in known.items()
        if value is not None
    ]
    return Section(f"{recording.training.kind.title() if recording.training else 'Training'} set-up", rows=rows)


def _phase_cell(phase: str) -> Callable[[Rank], str | None]:
    return lambda rank: _said(wording.brief, rank.phases_s.get(phase))


def _said(say: Callable[[float], str], value: float | None) -> str | None:
    return None if value is None else say(value)


def _gib(mib: float) -> str:
    return f"{wording.gib(mib)} GiB"


def _plainly(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else str(value)
