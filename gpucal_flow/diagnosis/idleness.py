"""GPUs that the task held and did not work."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from gpucal_flow.diagnosis.evidence import IDLE_PCT, SETTLED_S, busy_pct, is_the_tasks, mean_of, working_devices
from gpucal_flow.record.findings import Finding
from gpucal_flow.record.model import Device, Recording
from gpucal_flow.record.ownership import owned_devices, task_devices
from gpucal_flow.record.wording import counted, duration, gib, gpu_list

_UNDERUSED_PCT = 50.0
# Creating a CUDA context alone shows as a blip and takes several hundred MiB.
# A GPU that works in rare bursts, as for evaluation, goes higher.
_UNUSED_PCT, _A_BLIP_PCT, _CONTEXT_MIB = 1.0, 50.0, 1024


def gpu_idle(recording: Recording) -> Iterator[Finding]:
    """It claims no time lost, so that a rule that names the cause comes first."""
    devices = task_devices(recording)
    busy = [busy_pct(device, recording) for device in devices]
    if not devices or not all(pct is not None and pct < IDLE_PCT for pct in busy):
        return
    mean_pct = fmean(pct for pct in busy if pct is not None)
    is_ours = is_the_tasks(recording)
    peaks = [device.summary["memory_used_mib"].max for device in devices if "memory_used_mib" in device.summary]
    message = f"Busy {mean_pct:.0f}% of {duration(recording.duration_s)}"
    message += f", with at most {gib(max(peaks))} GiB in use." if peaks else "."
    if not is_ours:
        message += " Nothing shows that this task was meant to use a GPU."
    if recording.training and recording.training.set_up.device == "cpu":
        action = "The optimizer's parameters are on the CPU: move the model to the GPU, or run this step without one."
    elif peaks and max(peaks) < _CONTEXT_MIB:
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
    busy = {device.uuid: busy_pct(device, recording) for device in recording.devices}
    if not any((busy[device.uuid] or 0) >= IDLE_PCT for device in task_devices(recording)):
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
        yield _unused(f"{device.label} was not used", message, action, [device], working, recording.duration_s)
    if not unused and working < requested < len(recording.devices):  # a shared worker: we know how many, not which
        message = f"The step asked for {requested}, and only {working} of those on this worker did any work."
        title = f"{counted(requested - working, 'requested GPU')} went unused"
        yield _unused(
            title, message, _ask_for(working, recording), still, working, (requested - working) * recording.duration_s
        )


def _unused(title: str, message: str, action: str, still: Sequence[Device], working: int, lost_s: float) -> Finding:
    subject = still[0].uuid if len(still) == 1 else None
    evidence: dict[str, float | str | None] = {"idle": gpu_list(still), "working_gpus": working}
    return Finding("gpu-unused", "warn", title, message, action, "code", subject, evidence, "usage", lost_gpu_s=lost_s)


def _ask_for(gpus: int, recording: Recording) -> str:
    if 0 < (recording.context.requested_gpus or 0) <= gpus:  # it was given more than it asked for
        return "Leave it out of CUDA_VISIBLE_DEVICES, or spread the work over all of them."
    request = f"@resources(gpu={gpus})" if recording.context.orchestrator == "metaflow" else counted(gpus, "GPU")
    return f"Ask for {request}, or spread the work over all of them."


def gpu_underused(recording: Recording) -> Iterator[Finding]:
    """Only `info`, and with no time lost: this is the symptom, and other rules name its causes."""
    busy = mean_of(working_devices(recording), "utilization_pct")
    if busy is None or busy >= _UNDERUSED_PCT or recording.duration_s < SETTLED_S:
        return
    yield Finding(
        "gpu-underused",
        "info",
        f"The GPU was busy only {busy:.0f}% of the time",
        f"It waited for the host or for other GPUs in the rest of {duration(recording.duration_s)}.",
        None if recording.training else 'To see for what, mark the loop with gc.step() and gc.phase("data").',
        "code",
        evidence={"utilization_pct": round(busy, 1)},
        topic="usage",
    )
