"""The driver answers, and the GPUs are there and stay there."""

from collections.abc import Iterator

from gpucal_flow.health.rules.log import log_findings
from gpucal_flow.health.rules.verdicts import REPLACE_NODE, Unread, Verdict, per_gpu
from gpucal_flow.model.findings import Evidence, Finding, Status
from gpucal_flow.model.metrics import sensors_fail
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Device, Event, Recording
from gpucal_flow.model.tallies import POLLS_IN_A_STREAK
from gpucal_flow.util.wording import counted, duration

_RESTART_CONTAINER = (
    "Restart the container. It has most likely lost access to its devices, as happens when the host "
    "reloads systemd; this says nothing against the hardware."
)
_ADVICE = {
    "version-mismatch": "Reboot the node, or reload the NVIDIA kernel module, to finish the driver's upgrade.",
    "unknown-error": _RESTART_CONTAINER,
    "no-binding": "Install the binding in the task's environment: pip install nvidia-ml-py.",
    "lost": REPLACE_NODE,
}
_NVML_UNKNOWN_ERROR = "Unknown Error"  # NVML's own text, which a gap's stored reason quotes
_SEE_DOCTOR = "Run `gpucal doctor` on this node."
# A GPU that was read for less of the run than this is not reported as healthy.
_MIN_COVERAGE = 0.5
_COVERAGE_AFTER_S = 60.0


def driver(recording: Recording) -> Iterator[Finding]:
    found = recording.driver
    if recording.log:
        yield from log_findings(recording.log, recording.duration_s)
    elif found.state == "ready":
        yield Finding("driver", "pass", "Driver", f"The driver answers (version {found.version or 'unknown'}).")
    elif found.state == "disabled":
        yield Finding("driver", "unknown", "Profiling is switched off", "GPUCAL_DISABLE is set.")
    elif found.state == "starting":
        waited = duration(recording.duration_s)
        title = "Waiting for the GPU driver" if recording.state == "running" else "The driver had not answered"
        yield Finding("driver", "unknown", title, f"No answer after {waited}. A large node can take 20 s.")
    elif found.state == "error":
        statuses: dict[str | None, Status] = {"version-mismatch": "fail", "lost": "fail"}
        retrying = " It is being retried." if recording.state == "running" else ""
        yield Finding(
            "driver",
            statuses.get(found.problem, "unknown"),
            "The GPU driver could not be read",
            f"Nothing was measured: {found.detail}.{retrying}",
            _ADVICE.get(found.problem or "", _SEE_DOCTOR),
            "hardware" if found.problem == "lost" else "environment",
        )


def gpu_count(recording: Recording) -> Iterator[Finding]:
    found, have = recording.driver, len(recording.devices)
    if found.state not in ("ready", "absent"):
        return
    wanted = max(recording.criteria.min_gpus or 0, recording.context.requested_gpus or 0)
    why = found.detail or f"the node has {counted(found.gpu_count or 0, 'GPU')}"
    why += f", and {found.visibility}" if found.visibility else ""
    where = "the task's resource request, its container's GPU access and CUDA_VISIBLE_DEVICES."
    evidence: Evidence = {"expected": wanted, "actual": have}
    if have < wanted:
        title = f"Only {have} of {wanted} GPUs" if have else "No GPU was found"
        message = f"Expected at least {counted(wanted, 'GPU')}, found {have}: {why}."
        yield Finding("gpu-count", "fail", title, message, f"Check {where}", "environment", evidence=evidence)
    elif not have:
        message, action = f"This task sees no GPU: {why}.", f"If it should have one, check {where}"
        yield Finding("no-gpu", "unknown", "No GPU was found", message, action, "environment")
    elif wanted:
        message = f"Expected at least {counted(wanted, 'GPU')}, found {have}."
        yield Finding("gpu-count", "pass", "GPU count", message, evidence=evidence)


def device_lost(recording: Recording) -> Iterator[Finding]:
    ours = {None, *(device.uuid for device in task_devices(recording))}
    lost = _first_of_each(recording.events_of("device-lost"))
    for event in lost:
        label = recording.label_of(event.subject) or "A GPU"
        message = f"At {duration(event.t_s)}: {event.detail}."
        if event.subject in ours:
            yield Finding("device-lost", "fail", f"{label} was lost", message, REPLACE_NODE, "hardware", event.subject)
        else:
            message += " This task was not using it."
            yield Finding("device-lost", "info", f"{label} was lost", message, None, "hardware", event.subject)
    for event in _first_of_each(recording.events_of("device-unreadable")):
        message = f"The driver lists it but does not describe it: {event.detail}."
        yield Finding("device-lost", "unknown", "A GPU could not be opened", message, _SEE_DOCTOR, None, event.subject)
    if recording.devices and not lost and not recording.log:
        yield Finding("device-lost", "pass", "GPUs present", "No GPU was lost.")


def driver_hang(recording: Recording) -> Iterator[Finding]:
    return _outages(recording, "driver-hang", "A driver call hung")


def driver_crash(recording: Recording) -> Iterator[Finding]:
    return _outages(recording, "driver-crash", "A driver call crashed")


def _outages(recording: Recording, kind: str, title: str) -> Iterator[Finding]:
    if not (events := recording.events_of(kind)):
        return
    first, times = events[0], sum(event.count for event in events)
    where = f" on {label}" if (label := recording.label_of(first.subject)) else ""
    set_aside = "".join(f" Then {event.detail}." for event in _first_of_each(recording.events_of("set-aside")))
    yield Finding(
        kind,
        "fail" if recording.is_check and kind == "driver-hang" and times > 1 else "warn",
        title,
        f"At {duration(first.t_s)}{where}, {first.detail} ({counted(times, 'time')} in all).{set_aside}",
        "Only our sampler was affected. If the work's own CUDA calls stall too, move to another node.",
        "environment",
        first.subject,
        {"count": times},
    )


def readings(recording: Recording) -> Iterator[Finding]:
    """GPUs that were hardly read, or no longer answer. They leave the status unknown."""
    lost = {event.subject for event in recording.events_of("device-lost")}
    for device in task_devices(recording):
        covered_s = max((summary.covered_s or 0.0 for summary in device.summary.values()), default=0.0)
        long_enough = recording.duration_s >= max(_COVERAGE_AFTER_S, 4 * (recording.interval_s or 0))
        sparse = long_enough and covered_s < _MIN_COVERAGE * recording.duration_s and not recording.log
        silent = not device.summary and (recording.state != "running" or long_enough)
        stopped = device.held_s.get("silent", -1) >= recording.criteria.sustained_s
        if device.uuid in lost or not (sparse or silent or stopped):
            continue
        missed = [event.detail for event in recording.events_of("gap") if event.subject == device.uuid]
        why = missed[-1] if missed else device.gaps.get("memory_used_mib", "the driver answered late or seldom")
        yield Finding(
            "readings",
            "unknown",
            f"{device.label} {'stopped answering' if stopped and device.summary else 'was hardly read'}",
            f"Readings cover {duration(covered_s)} of {duration(recording.duration_s)}: {why}.",
            _RESTART_CONTAINER if _NVML_UNKNOWN_ERROR in why else None if recording.log else _SEE_DOCTOR,
            "environment",
            device.uuid,
        )


def sensors(recording: Recording) -> Iterator[Finding]:
    """Failed sensors. A GPU that answers nothing is left to `readings`: a container may have lost its devices."""
    for device in task_devices(recording):
        polls = max((summary.count for summary in device.summary.values()), default=0)
        never_read = sensors_fail(device.gaps) and polls >= POLLS_IN_A_STREAK
        if never_read or device.held_s.get("sensors", -1) >= recording.criteria.sustained_s:
            yield Finding(
                "sensors",
                "warn",
                f"The sensors of {device.label} have failed",
                'Temperature and power both answer "Unknown Error", which nvidia-smi shows as ERR!.',
                "Have the GPU reset. If that does not clear it, have the card and its power supply checked.",
                "hardware",
                device.uuid,
            )


@per_gpu("The driver's recovery advice", passed="None needed")
def recovery_action(device: Device, recording: Recording) -> Verdict:
    advice = device.condition.recovery_action
    if advice is None:
        return Unread("this driver does not give it")
    if advice == "none":
        return None
    message, action = f"The driver's own advice is to {advice}.", f"Use another node, and {advice}."
    return Finding("recovery-action", "fail", f"{device.label} needs recovery", message, action, "hardware")


def _first_of_each(events: list[Event]) -> list[Event]:
    return list({event.subject or event.detail: event for event in reversed(events)}.values())[::-1]
