"""GPUs that the task held and did not work."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from gpucal_flow.diagnosis.rules.evidence import SETTLED_S, busy_pct, is_the_tasks, working_devices
from gpucal_flow.diagnosis.rules.idle_lines import notable_lines
from gpucal_flow.model.busy import IDLE_PCT, WAITING, useful_pct
from gpucal_flow.model.findings import Evidence, Finding
from gpucal_flow.model.ownership import owned_devices, task_devices
from gpucal_flow.model.recording import Device, Recording
from gpucal_flow.sizing.advice.host_usage import in_the_body
from gpucal_flow.sizing.advice.terms import request_for
from gpucal_flow.sizing.advice.usage import usage_of
from gpucal_flow.sizing.prices.cost import held_devices
from gpucal_flow.util.wording import counted, duration, gib, gpu_list, unit_of_work

SPREAD_THE_WORK = "Spread the work over all the GPUs."
_UNDERUSED_PCT = 50.0
# Creating a CUDA context alone shows as a blip and takes several hundred MiB.
# A GPU that works in rare bursts, as for evaluation, goes higher.
_UNUSED_PCT, _MAX_BLIP_PCT, _CONTEXT_MIB = 1.0, 50.0, 1024


def gpu_idle(recording: Recording) -> Iterator[Finding]:
    """GPUs that were mostly idle. It claims no time lost, so that a rule that names the cause comes first."""
    devices = task_devices(recording)
    busy = [busy_pct(device, recording) for device in devices]
    if not devices or not all(pct is not None and in_the_body(pct, recording) < IDLE_PCT for pct in busy):
        return
    mean_pct = fmean(pct for pct in busy if pct is not None)
    is_ours = is_the_tasks(recording)
    peaks = [device.summary["memory_used_mib"].max for device in devices if "memory_used_mib" in device.summary]
    message = f"Busy {mean_pct:.0f}% of {duration(recording.duration_s)}"
    message += f", with at most {gib(max(peaks))} GiB in use." if peaks else "."
    if not is_ours:
        message += " Nothing shows that this task was meant to use a GPU."
    yield Finding(
        "gpu-idle",
        "warn" if is_ours else "info",
        "The GPU was mostly idle" if len(devices) == 1 else "The GPUs were mostly idle",
        message,
        _idle_action(recording) if is_ours else None,
        "code",
        devices[0].uuid if len(devices) == 1 else None,
        {"utilization_pct": round(mean_pct, 1)},
        topic="usage",
    )


def _idle_action(recording: Recording) -> str | None:
    usage, unit = usage_of(recording), unit_of_work(recording.context)
    if recording.training and recording.training.set_up.device == "cpu":
        action = "The model's parameters are on the CPU: move the model to the GPU."
    elif not usage.working:
        action = "Check that the model and its inputs are moved to the GPU."
    elif notable_lines(recording):
        return None
    else:
        return f"Move downloads and preprocessing to a {unit} without a GPU, or feed the GPU faster."
    if usage.working:
        return action
    when = "Or" if usage.is_gpu_count_sure else "If a whole run never uses it,"
    return f"{action} {when} run this {unit} without one."


def gpu_unused(recording: Recording) -> Iterator[Finding]:
    devices = task_devices(recording)  # a neighbour's work is not the task's
    if not any((busy_pct(device, recording) or 0) >= IDLE_PCT for device in devices):
        return
    idle = [device for device in devices if _is_unused(device, recording)]
    unused = idle if owned_devices(recording) else []
    working, requested = len(devices) - len(idle), recording.context.requested_gpus or 0
    for device in unused:
        memory = device.summary.get("memory_used_mib")
        message = f"It did no work in {duration(recording.duration_s)}, while {counted(working, 'other')} did."
        if memory and memory.max >= _CONTEXT_MIB and device in usage_of(recording).working:
            message += f" It held {gib(memory.max)} GiB."
            action = "Find what is loaded on it, and free that or spread the work over it too."
        else:
            action = _ask_for_fewer(recording)
        yield _unused(f"{device.label} was not used", message, action, [device], working, recording.duration_s)
    # A shared worker: we know how many, not which.
    if not unused and working < requested <= len(recording.devices):
        message = f"It asked for {requested}, and used only {working} of those on this worker."
        title = f"{counted(requested - working, 'requested GPU')} went unused"
        idle = [device for device in recording.devices if _is_unused(device, recording)]
        lost_s = (requested - working) * recording.duration_s
        yield _unused(title, message, _ask_for_fewer(recording), idle, working, lost_s)


def _is_unused(device: Device, recording: Recording) -> bool:
    """Whether it did no work. A rank that the others waited for is not unused: it has its own rule."""
    pct = busy_pct(device, recording)
    if pct is None or WAITING in device.summary:
        return False
    return pct < _UNUSED_PCT and device.summary["utilization_pct"].max < _MAX_BLIP_PCT


def _unused(title: str, message: str, action: str, idle: Sequence[Device], working: int, lost_s: float) -> Finding:
    subject = idle[0].uuid if len(idle) == 1 else None
    evidence: Evidence = {"idle": gpu_list(idle) if idle else None, "working_gpus": working}
    return Finding("gpu-unused", "warn", title, message, action, "code", subject, evidence, "usage", lost_gpu_s=lost_s)


def _ask_for_fewer(recording: Recording) -> str:
    """The action for an unused GPU, with the same count as the recommendation."""
    usage, context = usage_of(recording), recording.context
    if usage.gpus == context.requested_gpus and usage.gpus < len(owned_devices(recording)):
        return "It was shown more GPUs than it asked for. Leave this one out of CUDA_VISIBLE_DEVICES."
    if usage.gpus >= len(held_devices(recording)) or "unread" in usage.doubts or "partial" in usage.doubts:
        return SPREAD_THE_WORK
    request = request_for(recording, "gpus", usage.gpus)
    if not usage.is_gpu_count_sure:
        return f"{SPREAD_THE_WORK} If a whole run leaves it unused too, ask for {request}."
    if (context.task_count or 1) > 1:
        return f"{SPREAD_THE_WORK} If the other tasks on this request leave one unused too, ask for {request}."
    return f"Ask for {request}, or spread the work over all of them."


def gpu_underused(recording: Recording) -> Iterator[Finding]:
    """GPUs busy under half the time. Only `info`, with no time lost: it is a symptom, whose causes other rules name."""
    busy = useful_pct(working_devices(recording))
    if busy is None or in_the_body(busy, recording) >= _UNDERUSED_PCT or recording.duration_s < SETTLED_S:
        return
    yield Finding(
        "gpu-underused",
        "info",
        f"The GPU was busy only {busy:.0f}% of the time",
        f"It waited for the host or for other GPUs in the rest of {duration(recording.duration_s)}.",
        None
        if recording.training or recording.idle_lines
        else 'To see for what, mark the loop with gc.step() and gc.phase("data").',
        "code",
        evidence={"utilization_pct": round(busy, 1)},
        topic="usage",
    )
