"""The list of a run's tries, as the tab draws it: every cell's text, and the value by which it sorts."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

from gpucal_flow.model.codec import Document
from gpucal_flow.model.findings import Status
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.totals import Totals
from gpucal_flow.report.view import Tile
from gpucal_flow.result import Profile, recording_of, report_of
from gpucal_flow.util import wording


@dataclass(frozen=True)
class ListCell:
    text: str = "\N{EN DASH}"
    value: float | str | None = None
    note: str = ""


@dataclass(frozen=True)
class ListRow:
    task_id: str
    map_index: int
    map_name: str | None
    try_number: int
    state: str | None
    """Airflow's."""
    status: Status
    headline: str
    cells: dict[str, ListCell] = field(default_factory=dict)
    """By column."""


def _gpu_time(gpu_s: float) -> str:
    size, unit = next(((s, u) for s, u in ((3600, "hours"), (60, "min")) if gpu_s >= 2 * s), (1, "s"))
    return f"{gpu_s / size:,.1f} GPU-{unit}"


# label: (field of Totals, its wording)
_SUMS: dict[str, tuple[str, Callable[[float], str]]] = {
    "Held": ("held_gpu_s", _gpu_time),
    "Idle": ("idle_gpu_s", _gpu_time),
    "Cost": ("usd", wording.dollars),
    "Idle cost": ("idle_usd", wording.dollars),
    "Energy": ("energy_j", wording.energy),
}
COLUMNS = ("Host", "Ran", "Busy", "Peak memory", "Idle", "Cost", "Energy")


def cells_of(profile: Profile) -> dict[str, ListCell]:
    recording, totals = recording_of(profile), profile.totals
    models = Counter((device.name or "unknown GPU").removeprefix("NVIDIA ") for device in task_devices(recording))
    gpus = ", ".join(f"{count} \N{MULTIPLICATION SIGN} {model}" for model, count in models.items())
    cells = {
        "Host": ListCell(recording.host.name or ListCell.text, recording.host.name, gpus),
        "Ran": ListCell(wording.duration(recording.duration_s), recording.duration_s),
    }
    if recording.is_check:
        return cells
    if totals.busy_pct is not None:
        cells["Busy"] = ListCell(f"{totals.busy_pct:.0f}%", totals.busy_pct)
    if peak := totals.peak_memory:
        capacity = f" of {wording.gib(peak.total_mib)}" if peak.total_mib else ""
        cells["Peak memory"] = ListCell(f"{wording.gib(peak.needed_mib)}{capacity} GiB", peak.needed_mib)
    for label, (name, say) in _SUMS.items():
        if label in COLUMNS and (value := getattr(totals, name)) is not None:
            cells[label] = ListCell(say(value), value)
    return cells


def verdict_of(profile: Profile, summary: Document) -> tuple[Status, str]:
    """The task's own words, which rest on readings that a summary lacks, unless it did not know that it failed."""
    report = summary.get("report")
    if not isinstance(report, dict) or (profile.status == "fail" and report.get("status") != "fail"):
        report = vars(report_of(profile))
    simulated = "Simulated data. " if recording_of(profile).simulated else ""
    return cast(Status, str(report.get("status"))), f"{simulated}{report.get('headline')}"


def total_tiles(profiles: Sequence[Profile]) -> list[Tile]:
    """The sums over every try that did work. Simulated tries count only where all are simulated."""
    worked = [profile for profile in profiles if not recording_of(profile).is_check]
    real = [profile for profile in worked if not recording_of(profile).simulated]
    counted: list[Totals] = [profile.totals for profile in real or worked]
    tiles = []
    for label, (name, say) in _SUMS.items():
        if known := [value for totals in counted if (value := getattr(totals, name)) is not None]:
            share = f"{len(known):,} of " if len(known) < len(worked) else ""
            note = f"{share}{len(worked):,} {'try' if len(worked) == 1 else 'tries'}"
            is_estimate = name.endswith("usd") and any(totals.price_is_estimate for totals in counted)
            note += ", simulated" if not real else ", estimated" if is_estimate else ""
            tiles.append(Tile(label, say(sum(known)), note))
    return tiles
