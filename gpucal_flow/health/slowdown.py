"""Clocks held down by the hardware or by heat. Reaching the power cap is normal and is not judged."""

from collections.abc import Iterator, Sequence

from gpucal_flow.health.verdicts import Unread, Verdict, each_gpu, unread
from gpucal_flow.record.findings import Finding
from gpucal_flow.record.metrics import HARDWARE_SLOWDOWNS
from gpucal_flow.record.model import Device, Recording
from gpucal_flow.record.wording import duration

_WORDS = {
    "hardware_slowdown": "a hardware slowdown",
    "hardware_thermal": "overheating",
    "power_brake": "the power brake",
    "software_thermal": "heat",
}


def hardware_slowdown(recording: Recording) -> Iterator[Finding]:
    def judge(device: Device) -> Verdict:
        if "throttle_reasons" in device.gaps:
            return unread(device, "throttle_reasons")
        # The general bit accompanies the other two, so name a specific cause where there is one.
        if not (reason := _sustained(device, HARDWARE_SLOWDOWNS[::-1], recording)):
            return None
        cause = "power supply" if reason == "power_brake" else "cooling and power supply"
        return Finding(
            "hardware-slowdown",
            "fail",
            f"{device.label} was slowed by {_WORDS[reason]}",
            f"The hardware cut its clocks by half or more for {duration(device.throttle[reason].total_s)}.",
            f"Run the step on another node, and have this one's {cause} checked.",
            "hardware",
            evidence={"reason": reason, "seconds": device.throttle[reason].total_s},
            lost_gpu_s=_lost_s(device, reason, recording),
        )

    return each_gpu(recording, "hardware-slowdown", judge, what="Hardware slowdown", passed="None that lasted")


def thermal_slowdown(recording: Recording) -> Iterator[Finding]:
    def judge(device: Device) -> Verdict:
        if "throttle_reasons" in device.gaps:
            return unread(device, "throttle_reasons")
        if not (reason := _sustained(device, ["software_thermal"], recording)):
            return None
        temperature = device.summary.get("temperature_c")
        peak = f", at up to {temperature.max:.0f} °C" if temperature else ""
        return Finding(
            "thermal-slowdown",
            "warn",
            f"{device.label} was slowed by heat",
            f"The driver lowered its clocks for {duration(device.throttle[reason].total_s)}{peak}.",
            "Have the node's cooling checked. The step is correct, but slower than it should be.",
            "hardware",
            evidence={"seconds": device.throttle[reason].total_s},
            lost_gpu_s=_lost_s(device, reason, recording),
        )

    return each_gpu(recording, "thermal-slowdown", judge, what="Thermal slowdown", passed="None that lasted")


def temperature(recording: Recording) -> Iterator[Finding]:
    def judge(device: Device) -> Verdict:
        read, limit_c = device.summary.get("temperature_c"), device.condition.temperature_limit_c
        if read is None or limit_c is None:
            return Unread("the card does not give its limit") if read else unread(device, "temperature_c")
        if read.p95 <= limit_c:
            return None
        return Finding(
            "temperature",
            "warn",
            f"{device.label} is too hot",
            f"It reached {read.max:.0f} °C, and its own limit is {limit_c:.0f} °C.",
            "Have the node's cooling checked.",
            "hardware",
            evidence={"max_c": read.max, "limit_c": limit_c},
        )

    return each_gpu(recording, "temperature", judge, what="Temperature", passed="Within the card's own limit")


def power_limit(recording: Recording) -> Iterator[Finding]:
    def judge(device: Device) -> Verdict:
        limit, default_w = device.summary.get("power_limit_w"), device.condition.default_power_limit_w
        if limit is None or default_w is None:
            return Unread("the card does not give it")
        if not is_power_lowered(device):
            return None
        return Finding(
            "power-limit",
            "warn",
            f"{device.label} has a lowered power limit",
            f"It may draw {limit.last:.0f} W, against a default of {default_w:.0f} W, so it is slower.",
            "If the site means this, skip the power-limit check.",
            "environment",
            evidence={"limit_w": limit.last, "default_w": default_w},
        )

    return each_gpu(recording, "power-limit", judge, what="Power limit", passed="At its default")


def is_power_lowered(device: Device) -> bool:
    limit, default_w = device.summary.get("power_limit_w"), device.condition.default_power_limit_w
    return bool(limit and limit.last and default_w and limit.last < default_w - 1)


def was_slowed(device: Device) -> bool:
    return not device.throttle.keys().isdisjoint(_WORDS)


def _lost_s(device: Device, reason: str, recording: Recording) -> float | None:
    """By how far the clock fell short of its best, and no more than the time for which it was held down."""
    clock = device.summary.get("sm_clock_mhz")
    if clock is None or not clock.max or recording.criteria.level:  # a check has no work to lose
        return None
    return round(min(recording.duration_s * (1 - clock.mean / clock.max), device.throttle[reason].total_s), 1)


def _sustained(device: Device, reasons: Sequence[str], recording: Recording) -> str | None:
    least_s = recording.criteria.sustained_s
    return next((r for r in reasons if r in device.throttle and device.throttle[r].longest_s >= least_s), None)
