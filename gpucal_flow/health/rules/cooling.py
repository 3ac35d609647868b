"""How a GPU took the heat of a burn, and whether poor cooling, a hot room or a power cap held it back."""

from collections.abc import Iterator
from statistics import fmean, median, pstdev

from gpucal_flow.health.rules.occupancy import is_shared
from gpucal_flow.health.rules.slowdown import is_power_lowered
from gpucal_flow.health.rules.verdicts import peers_of
from gpucal_flow.model.conditions import Burn
from gpucal_flow.model.findings import Blame, Evidence, Finding
from gpucal_flow.model.recording import Device, Recording
from gpucal_flow.util.wording import duration

_THERMAL_REASONS = ("software_thermal", "hardware_thermal")
# Airflow order alone makes the GPUs of one healthy node differ by up to about this much.
_CLEARLY_HOTTER_C = 10
# A heat sink takes about this long to settle, so a shorter burn can hide a fault but not invent one.
_SETTLED_S = 60
_NEAR_THE_LIMIT_C = 1


def burn_figures(device: Device, recording: Recording) -> dict[str, float]:
    """What the monitor saw of one GPU under the load. "Steady" is the load's last third."""
    burn = recording.burn
    if burn is None:
        return {}
    figures: dict[str, float | None] = {"idle_c": device.at_rest.temperature_c if device.at_rest else None}
    for key, name, spread in (
        ("temperature_c", "steady_c", None),
        ("sm_clock_mhz", "clock_mhz", "clock_variation_pct"),
        ("power_w", "power_w", "power_variation_pct"),
    ):
        if steady := _steady(device, key, burn, recording):
            figures[name] = fmean(steady)
            if spread and fmean(steady):
                figures[spread] = 100 * pstdev(steady) / fmean(steady)
    slowed = (e for e in recording.events_of("throttle") if e.subject == device.uuid and e.t_s >= burn.started_s)
    figures["throttled_after_s"] = next((event.t_s - burn.started_s for event in slowed), None)
    for key in ("ecc_corrected", "ecc_uncorrected"):
        figures[f"new_{key}"] = device.counters[key].change if key in device.counters else None
    return {name: round(value, 1) for name, value in figures.items() if value is not None}


def cooling(recording: Recording) -> Iterator[Finding]:
    if recording.burn is None or recording.state == "running":
        return
    length_s = (recording.burn.ended_s or recording.duration_s) - recording.burn.started_s
    for device in recording.devices:
        figures = _figures(device)
        if "gemms" not in figures or is_shared(device):  # a neighbour's load heats a shared card too
            continue
        if "steady_c" not in figures or "idle_c" not in figures:
            message = f"{device.label} gave no temperature, so its heat was not watched."
            yield Finding("cooling", "unknown", "Cooling not checked", message, subject=device.uuid, optional=True)
            continue
        summary = f"It went from {figures['idle_c']:.0f} °C idle to {figures['steady_c']:.0f} °C under load"
        summary += (
            f", and slowed after {duration(figures['throttled_after_s'])}." if "throttled_after_s" in figures else "."
        )
        if cause := _cause(device, recording, length_s):
            name, confidence, reason = cause
            title, action, blame = _CAUSES[name]
            message = f"{summary} {reason} Confidence: {confidence}."
            evidence: Evidence = {"cause": name, "confidence": confidence}
            yield Finding("cooling", "warn", title.format(device.label), message, action, blame, device.uuid, evidence)
        else:
            summary += "" if length_s >= _SETTLED_S else " So short a load may not have reached its final temperature."
            yield Finding("cooling", "pass", f"{device.label}: cooling", summary, subject=device.uuid)


_CAUSES: dict[str, tuple[str, str, Blame]] = {
    "poor cooling": ("{} is poorly cooled", "Have its fan, heat sink and thermal paste checked.", "hardware"),
    "hot room": ("{} takes in hot air", "Have the room's or the rack's cooling checked.", "environment"),
    "power cap": (
        "{} is held back by a power cap",
        "Restore the default limit if the cap is not meant.",
        "environment",
    ),
}


def _cause(device: Device, recording: Recording, length_s: float) -> tuple[str, str, str] | None:
    """The cause, the confidence in it and the reason for it."""
    figures, criteria = _figures(device), recording.criteria
    limit_c = device.condition.temperature_limit_c
    slowed = any(
        r in device.throttle and device.throttle[r].longest_s >= criteria.sustained_s for r in _THERMAL_REASONS
    )
    overheated = (
        recording.burn and recording.burn.stop_cause == "overheating" and recording.burn.stop_subject == device.uuid
    )
    if not (slowed or overheated or (limit_c and figures["steady_c"] >= limit_c - _NEAR_THE_LIMIT_C)):
        capped = "power_cap" in device.throttle and device.throttle["power_cap"].total_s >= length_s / 2
        if capped and is_power_lowered(device):
            return "power cap", "high", "It stayed cool, and ran at a power limit below its default."
        return None

    peers = [
        theirs for peer in peers_of(device, recording) if {"steady_c", "idle_c"} <= (theirs := _figures(peer)).keys()
    ]
    if peers and figures["steady_c"] - median(peer["steady_c"] for peer in peers) >= _CLEARLY_HOTTER_C:
        return "poor cooling", "high", "Its peers stayed much cooler in the same air."
    if all(one["idle_c"] >= criteria.hot_room_idle_c for one in (figures, *peers)):
        if peers:
            return "hot room", "medium", "Every GPU was hot before the load, unless a job had only just ended."
        return "hot room", "low", "It was hot before the load, but there is no peer to compare it with."
    return "poor cooling", "medium", "It began cool, so the air is not the cause; no cooler peer confirms it."


def _figures(device: Device) -> dict[str, float]:
    return device.probe.figures if device.probe else {}


def _steady(device: Device, key: str, burn: Burn, recording: Recording) -> list[float]:
    series = device.series.get(key)
    if series is None:
        return []
    ended_s = burn.ended_s or recording.duration_s
    first, last = (int(t_s / series.step_s) for t_s in (ended_s - (ended_s - burn.started_s) / 3, ended_s))
    # The last bucket may already hold the idle that follows, unless it is the only one.
    return [value for value in series.mean[first : max(last - 1, first + 1)] if value is not None]
