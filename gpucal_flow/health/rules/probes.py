"""What happened when the GPUs were given work: whether it ran, and whether it came back right."""

import re
from collections.abc import Iterator

from gpucal_flow.health.rules.verdicts import HARDWARE_ERROR, REPLACE_NODE, Verdict, each_gpu
from gpucal_flow.model.conditions import AtRest, Probe
from gpucal_flow.model.findings import Blame, Evidence, Finding, Status
from gpucal_flow.model.recording import Device, Recording
from gpucal_flow.util.wording import counted, duration

_RIGHT_BUILD = "Install a build of torch for this GPU and driver. Under @pypi or @conda, check which was resolved."
# In CUDA's own error messages, which a probe's `detail` quotes. Our kernels have no bugs that could cause the second.
_CUDA_DEVICE_BUSY, _CUDA_FAULT = "busy or unavailable", f"{HARDWARE_ERROR}|illegal|launch failure"
_BEFORE_THE_LOAD = ("import", "smoke")


def torch_no_gpu(recording: Recording) -> Iterator[Finding]:
    """A torch that cannot use the GPU. It fails a probe; a run that only imported it may not have needed the GPU."""
    unusable = [d.probe.detail for d in recording.devices if d.probe and d.probe.outcome == "no-gpu"]
    is_cpu_build = recording.software.get("torch_build") == "cpu" and not recording.simulated
    if unusable or (recording.devices and is_cpu_build):
        why = unusable[0] if unusable else f"torch {recording.software.get('torch')} is a CPU-only build"
        message = f"The driver sees {counted(len(recording.devices), 'GPU')}, but {why}."
        title = "torch cannot use the GPU"
        yield Finding("torch-no-gpu", "fail" if unusable else "warn", title, message, _RIGHT_BUILD, "environment")


def smoke(recording: Recording) -> Iterator[Finding]:
    if recording.criteria.level not in ("smoke", "burn"):
        return

    def check_gpu(device: Device) -> Verdict:
        probe = device.probe or Probe()
        if probe.smoke_correct is None:
            return _unfinished("smoke", "smoke test", device, probe)
        if probe.smoke_correct:
            return None
        title, message = f"{device.label} gave a wrong result", "A small, exact multiplication did not match the CPU's."
        return Finding("smoke", "fail", title, message, REPLACE_NODE, "hardware")

    yield from each_gpu(recording, "smoke", check_gpu, what="Smoke test", passed="Allocated and multiplied correctly")


def burn(recording: Recording) -> Iterator[Finding]:
    if recording.criteria.level != "burn":
        return
    whole, planned = recording.burn, duration(recording.criteria.burn_s)
    ran = whole and duration((whole.ended_s or recording.duration_s) - whole.started_s)
    if recording.state == "running":
        message = f"{ran} of {planned}." if ran else "Taking the idle baseline and starting the probes."
        yield Finding("burn", "unknown", "The burn-in is running", message)
        return
    if whole and whole.stop_cause:
        is_hardware = whole.stop_cause != "lost telemetry"
        yield Finding(
            "burn",
            "fail" if is_hardware else "unknown",
            f"The burn-in was stopped for {whole.stop_cause} on {recording.label_of(whole.stop_subject)}",
            f"The watchdog ended the load after {ran} of {planned}. What was measured until then is kept.",
            REPLACE_NODE if is_hardware else "Run `gpucal doctor` on this node, then check it again.",
            "hardware" if is_hardware else None,
            whole.stop_subject,
            {"cause": whole.stop_cause},
        )
        return

    def check_gpu(device: Device) -> Verdict:
        probe = device.probe or Probe()
        if probe.outcome != "done":
            return _unfinished("burn", "burn-in", device, probe)
        busy = device.summary.get("utilization_pct")
        if not (probe.figures.get("gemms") and probe.figures.get("tflops")) or (busy and not busy.max):
            message = "The load ended with no work done, or the driver saw none."
            return Finding("burn", "fail", f"{device.label} did no work", message, REPLACE_NODE)
        return None

    yield from each_gpu(recording, "burn", check_gpu, what="Burn-in", passed=f"Held the load for {planned}")


def wrong_results(recording: Recording) -> Iterator[Finding]:
    for device in recording.devices:
        figures = device.probe.figures if device.probe else {}
        if gemms := int(figures.get("gemms", 0)):
            wrong = int(figures.get("wrong_results", 0))
            evidence: Evidence = {"gemms": gemms, "wrong": wrong}
            if wrong:
                title, message = f"{device.label} gave wrong results", f"{wrong:,} of {gemms:,} equal GEMMs differed."
                yield Finding("wrong-results", "fail", title, message, REPLACE_NODE, "hardware", device.uuid, evidence)
            else:
                title, message = f"Results of {device.label}", f"All {gemms:,} GEMMs agreed."
                yield Finding("wrong-results", "pass", title, message, subject=device.uuid, evidence=evidence)


def _unfinished(check: str, what: str, device: Device, probe: Probe) -> Finding:
    def finding(status: Status, title: str, message: str, action: str | None, blame: Blame | None) -> Finding:
        return Finding(
            check, status, f"{device.label} {title}", message, action, blame, evidence={"stage": probe.stage}
        )

    not_run = f"did not get its {what}"
    if probe.outcome == "no-torch":
        action = "Install torch: pip install 'gpucal-flow[torch]'."
        return finding("unknown", not_run, f"torch could not be imported ({probe.detail}).", action, "environment")
    if probe.outcome == "hung" and probe.stage == "import":
        action = "Raise probe_timeout_s if torch is on a slow disk."
        return finding("unknown", not_run, f"While torch was imported there was {probe.detail}.", action, "environment")
    if probe.outcome == "refused" and probe.smoke_correct:
        return finding("fail", not_run, f"The reason: {probe.detail}.", None, None)
    has_own_context = any(process.owner == "task" for process in (device.at_rest or AtRest()).processes or ())
    if has_own_context and _CUDA_DEVICE_BUSY in (probe.detail or ""):
        message = "The GPU takes one process at a time, and this task's own already has it."
        return finding("unknown", not_run, message, "Make the check before the task starts CUDA.", "environment")
    if probe.outcome in ("hung", "error") and (probe.stage in _BEFORE_THE_LOAD) == (check == "smoke"):
        title = f"hung in its {what}" if probe.outcome == "hung" else f"failed its {what}"
        message = f"In the probe: {probe.detail}."
        # Any other error may be a wrong wheel, or a lack of memory.
        if probe.outcome == "hung" or re.search(_CUDA_FAULT, probe.detail or ""):
            return finding("fail", title, message, REPLACE_NODE, "hardware")
        action = "Check torch's build, the GPU's compute mode, and the free memory of the GPU and of the host."
        return finding("fail", title, message, action, "environment")
    reasons = {"running": "it has not finished", "no-gpu": "torch cannot use it"}
    reasons |= dict.fromkeys(("refused", "unsure"), probe.detail or "")
    if probe.smoke_correct is not False:
        reasons["stopped"] = "it was interrupted"
    reason = reasons.get(probe.outcome, "its smoke test did not pass")
    return finding("unknown", not_run, f"The reason: {reason}.", None, None)
