"""A run that is too young, or ended too soon, for its use of the GPUs to be diagnosed."""

from collections.abc import Iterator

from gpucal_flow.diagnosis.rules.evidence import SETTLED_S, busy_pct, timed_inference, timed_training
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Recording
from gpucal_flow.util.wording import counted, duration


def too_short(recording: Recording) -> Iterator[Finding]:
    """A run with too few readings to diagnose. It is no fault, so `skipped`; it replaces a report's "no problems"."""
    read = [device for device in task_devices(recording) if "utilization_pct" in device.summary]
    if recording.is_check or any(busy_pct(device, recording) is not None for device in read):
        return
    is_timed = timed_training(recording) or timed_inference(recording)
    if recording.state == "running" and recording.duration_s < SETTLED_S:
        message = f"A step may still be loading in its first {duration(SETTLED_S)}."
        yield Finding("too-short", "skipped", "Too early to judge", message, topic="usage")
    elif read and recording.state in ("running", "finished") and not is_timed:
        count = max(device.summary["utilization_pct"].count for device in read)
        title = "Too short to diagnose" if recording.duration_s < SETTLED_S else "Too few readings to diagnose"
        message = f"{counted(count, 'reading')} in {duration(recording.duration_s)} cannot show how the GPUs were used."
        yield Finding("too-short", "skipped", title, message, evidence={"readings": count}, topic="usage")
