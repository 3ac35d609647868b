"""GPU time and money in words, alike in a run's report and in a history."""

from collections.abc import Callable

from gpucal_flow.report.tiles import NO_VALUE
from gpucal_flow.report.view import Tile
from gpucal_flow.runs.ranking import Spent
from gpucal_flow.util.wording import dollars, duration


def spent_tiles(total: Spent, is_estimate: bool) -> list[Tile]:
    about = "about " if is_estimate else ""
    tiles = [
        Tile("GPU time held", gpu_time(total.held_gpu_s) or NO_VALUE),
        Tile("GPU time idle", gpu_time(total.idle_gpu_s) or NO_VALUE, idle_share(total) or ""),
    ]
    if total.usd is not None and total.idle_usd is not None:
        note = "at list prices" if is_estimate else ""
        tiles += [
            Tile("Cost", _dollars(total.usd, about) or "", note),
            Tile("Cost of idling", _dollars(total.idle_usd, about) or "", note),
        ]
    return tiles


def gpu_time(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds / 3600:,.1f} h" if seconds >= 7200 else duration(seconds)


def _dollars(usd: float | None, about: str = "") -> str | None:
    return None if usd is None else (about if usd >= 0.005 else "") + dollars(usd)


def idle_share(spent: Spent) -> str | None:
    return f"{spent.idle_gpu_s / spent.held_gpu_s:.0%}" if spent.held_gpu_s and spent.idle_gpu_s is not None else None


SPENT_COLUMNS: dict[str, Callable[[Spent], str | None]] = {
    "Idle GPU time": lambda spent: gpu_time(spent.idle_gpu_s),
    "Held": lambda spent: gpu_time(spent.held_gpu_s),
    "Idle": idle_share,
    "Idle cost": lambda spent: _dollars(spent.idle_usd),
    "Cost": lambda spent: _dollars(spent.usd),
}
