"""Clocks held down by the hardware or by heat. Reaching the power cap is normal and is not judged."""

from collections.abc import Iterator, Sequence

from gpucal_flow.health.verdicts import Verdict, each_gpu, unread
from gpucal_flow.record.findings import Finding
from gpucal_flow.record.metrics import HARDWARE_SLOWDOWNS
from gpucal_flow.record.model import Device, Recording
from gpucal_flow.record.wording import duration

# Healthy cards show these for an instant, so only an unbroken run of polls counts.
SUSTAINED_S = 3.0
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
        if not (reason := _sustained(device, HARDWARE_SLOWDOWNS[::-1])):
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
        )

    return each_gpu(recording, "hardware-slowdown", judge, what="Hardware slowdown", passed="None that lasted")


def thermal_slowdown(recording: Recording) -> Iterator[Finding]:
    def judge(device: Device) -> Verdict:
        if "throttle_reasons" in device.gaps:
            return unread(device, "throttle_reasons")
        if not (reason := _sustained(device, ["software_thermal"])):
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
        )

    return each_gpu(recording, "thermal-slowdown", judge, what="Thermal slowdown", passed="None that lasted")


def _sustained(device: Device, reasons: Sequence[str]) -> str | None:
    lasted = (r for r in reasons if r in device.throttle and device.throttle[r].longest_s >= SUSTAINED_S)
    return next(lasted, None)
