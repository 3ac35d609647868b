"""GPUs that the task held and did not work."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from gpucal_flow.record.findings import Finding
from gpucal_flow.record.model import Device, Recording
from gpucal_flow.record.ownership import owned_devices, task_devices
from gpucal_flow.record.wording import counted, duration, gib, gpu_list

# Fewer readings, or less time, than this give no diagnosis.
_LEAST_READINGS, _LEAST_S = 5, 2.0
# A running step may still be loading its data.
_START_UP_S = 60.0
# Below this mean, the step would finish about as soon without waiting for a GPU.
_IDLE_PCT = 10.0
# Creating a CUDA context alone shows as a blip and takes several hundred MiB.
# A GPU that works in rare bursts, as for evaluation, goes higher.
_UNUSED_PCT, _A_BLIP_PCT, _CONTEXT_MIB = 1.0, 50.0, 1024


def gpu_idle(recording: Recording) -> Iterator[Finding]:
    devices = task_devices(recording)
    busy = [_busy_pct(device, recording) for device in devices]
    if not devices or not all(pct is not None and pct < _IDLE_PCT for pct in busy):
        return
    mean_pct = fmean(pct for pct in busy if pct is not None)
    # With every visible GPU idle, a request is wasted whichever of them was meant.
    is_ours = bool(owned_devices(recording) or recording.context.requested_gpus)
    peaks = [device.summary["memory_used_mib"].max for device in devices if "memory_used_mib" in device.summary]
    message = f"Busy {mean_pct:.0f}% of {duration(recording.duration_s)}"
    message += f", with at most {gib(max(peaks))} GiB in use." if peaks else "."
    if not is_ours:
        message += " Nothing shows that this task was meant to use a GPU."
    if peaks and max(peaks) < _CONTEXT_MIB:
        action = "Check that the model and its inputs are moved to the GPU, or run this step without one."
    else:
        action = "Move downloads and preprocessing to a step without a GPU, or feed the GPU faster."
    yield Finding(
        "gpu-idle",
        "warn" if is_ours else "info",
        "The GPU was mostly idle" if len(devices) == 1 else "The GPUs were mostly idle",
        message,
        action if is_ours else None,
        "code",
        devices[0].uuid if len(devices) == 1 else None,
        {"utilization_pct": round(mean_pct, 1)},
        topic="usage",
    )


def gpu_unused(recording: Recording) -> Iterator[Finding]:
    busy = {device.uuid: _busy_pct(device, recording) for device in recording.devices}
    if not any((busy[device.uuid] or 0) >= _IDLE_PCT for device in task_devices(recording)):
        return
    still = [d for d in recording.devices if (pct := busy[d.uuid]) is not None and pct < _UNUSED_PCT]
    still = [device for device in still if device.summary["utilization_pct"].max < _A_BLIP_PCT]
    owned = owned_devices(recording)
    unused = [device for device in still if device in owned]
    working = len(recording.devices) - len(still)
    requested = recording.context.requested_gpus or 0
    for device in unused:
        memory = device.summary.get("memory_used_mib")
        message = f"It did no work in {duration(recording.duration_s)}, while {counted(working, 'other')} did."
        action = _ask_for(working, recording)
        if memory and memory.max >= _CONTEXT_MIB:
            message += f" It held {gib(memory.max)} GiB."
            action = "Find what is loaded on it: spread the work over it too, or free it and ask for fewer GPUs."
        yield _unused(f"{device.label} was not used", message, action, [device], working)
    if not unused and working < requested < len(recording.devices):  # a shared worker: we know how many, not which
        message = f"The step asked for {requested}, and only {working} of those on this worker did any work."
        title = f"{counted(requested - working, 'requested GPU')} went unused"
        yield _unused(title, message, _ask_for(working, recording), still, working)


def _unused(title: str, message: str, action: str, still: Sequence[Device], working: int) -> Finding:
    subject = still[0].uuid if len(still) == 1 else None
    evidence: dict[str, float | str | None] = {"idle": gpu_list(still), "working_gpus": working}
    return Finding("gpu-unused", "warn", title, message, action, "code", subject, evidence, topic="usage")


def _ask_for(gpus: int, recording: Recording) -> str:
    if 0 < (recording.context.requested_gpus or 0) <= gpus:  # it was given more than it asked for
        return "Leave it out of CUDA_VISIBLE_DEVICES, or spread the work over all of them."
    request = f"@resources(gpu={gpus})" if recording.context.orchestrator == "metaflow" else counted(gpus, "GPU")
    return f"Ask for {request}, or spread the work over all of them."


def _busy_pct(device: Device, recording: Recording) -> float | None:
    """None when there is too little to go on."""
    summary = device.summary.get("utilization_pct")
    least_s = _START_UP_S if recording.state == "running" else _LEAST_S
    if summary is None or summary.count < _LEAST_READINGS:
        return None
    covered_s = recording.duration_s if summary.covered_s is None else summary.covered_s
    return summary.mean if covered_s >= max(least_s, recording.duration_s / 2) else None
