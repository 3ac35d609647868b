"""Why the work most likely failed, and whether a retry can help. The worst sign decides, not the last."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpucal_flow.health.verdicts import HARDWARE_ERROR
from gpucal_flow.record.conditions import NodeCondition
from gpucal_flow.record.findings import Blame, Finding, Status, overall_status, ranked
from gpucal_flow.record.model import Recording
from gpucal_flow.record.ownership import task_devices
from gpucal_flow.record.wording import gib

_GPU_MEMORY = re.compile(
    r"(CUDA|HIP)[\w :]* out of memory|CUBLAS_STATUS_ALLOC_FAILED|RESOURCE_?EXHAUSTED.*(OOM|out of memory|allocat)",
    re.IGNORECASE,
)
_HOST_MEMORY = re.compile(r"^\w*(?<!OutOf)MemoryError|DefaultCPUAllocator|Cannot allocate memory|std::bad_alloc")
_KILLED = re.compile(r"exit code 137$|signal: Killed|SIGKILL")
_FULL = 0.9
# Faults that end a job. A slowdown or a poor link makes it late, and does not make it fail.
_FATAL_CHECKS = ("device-lost", "xid", "kernel-log", "ecc-uncorrected", "recovery-action", "gpu-links")


class _Cause(NamedTuple):
    because: str
    status: Status
    blame: Blame | None
    retry_helps: str
    action: str


_ELSEWHERE, _NO_RETRY = "A retry can help, on another node.", "A retry will not help."
_CAUSES = {
    "lost-gpu": _Cause("a GPU was lost", "fail", "hardware", "elsewhere", _ELSEWHERE),
    "hardware-fault": _Cause("of a hardware fault", "fail", "hardware", "elsewhere", _ELSEWHERE),
    "passing-fault": _Cause("of a passing fault in a GPU", "warn", "hardware", "yes", "A retry can help."),
    "gpu-out-of-memory": _Cause(
        "the GPU ran out of memory", "warn", "code", "no", f"{_NO_RETRY} Lower the batch size, or use a larger GPU."
    ),
    "host-out-of-memory": _Cause(
        "the host ran out of memory", "warn", "code", "no", f"{_NO_RETRY} Ask for more, or use fewer loader workers."
    ),
    "application-xid": _Cause(
        "of a bug in GPU code", "warn", "code", "no", f"{_NO_RETRY} Find the kernel with CUDA_LAUNCH_BLOCKING=1."
    ),
    "exception": _Cause(
        "of its own error, on healthy hardware",
        "info",
        "code",
        "no",
        "A retry helps only if that error is a passing one.",
    ),
    "unknown": _Cause("", "info", None, "unknown", "See the task's log."),
}


def failure_cause(recording: Recording, findings: Sequence[Finding]) -> list[Finding]:
    if recording.state not in ("failed", "interrupted"):
        return []
    cause, message, subject = _cause(recording, findings)
    because, status, blame, retry, action = _CAUSES[cause]
    title = "The work failed" if recording.state == "failed" else "The work was cut off"
    title += f", most likely because {because}" if because else "; the readings do not say why"
    evidence: dict[str, float | str | None] = {"cause": cause, "retry_helps": retry}
    return [Finding("failure-cause", status, title, message, action, blame, subject, evidence, topic="failure")]


def _cause(recording: Recording, findings: Sequence[Finding]) -> tuple[str, str, str | None]:
    error = recording.error or ""
    signs = [f for f in ranked(findings) if f.id in _FATAL_CHECKS and f.status in ("warn", "fail") and _is_new(f)]

    def told(cause: str, finding: Finding) -> tuple[str, str, str | None]:
        return cause, f"{finding.title}. {finding.message}", finding.subject

    if lost := next((f for f in signs if f.id == "device-lost"), None):
        return told("lost-gpu", lost)
    if signs and signs[0].status == "fail":
        return told("hardware-fault", signs[0])
    if re.search(HARDWARE_ERROR, error):
        return "hardware-fault", "The work's own error says so.", None
    if _GPU_MEMORY.search(error):
        return "gpu-out-of-memory", _gpu_peak(recording), None
    if evidence := _host_memory_evidence(recording):
        return "host-out-of-memory", evidence, recording.host.name
    # Xid 94 ends one program and leaves the GPU fit. Lesser warnings, such as a retrained link, end none.
    if contained := next((f for f in signs if f.evidence.get("xid") == 94), None):
        return told("passing-fault", contained)
    if bug := next((f for f in signs if f.blame == "code"), None):
        return told("application-xid", bug)
    if error.startswith("exit code") and any(finding.id == "memory-near-limit" for finding in findings):
        return "gpu-out-of-memory", f"{_gpu_peak(recording)} The command's own output will confirm it.", None
    healthy = overall_status(f for f in findings if f.topic == "health") in ("pass", "warn") and not signs
    if healthy and recording.state == "failed" and not _KILLED.search(error):
        return "exception", "The GPUs reported no fault that would end a job.", None
    return "unknown", "No sign of a GPU fault or of a lack of memory was recorded.", None


def _is_new(finding: Finding) -> bool:
    """A fault from before the run did not end it."""
    t_s = finding.evidence.get("t_s", 0)
    return isinstance(t_s, (int, float)) and t_s >= 0 and finding.evidence.get("new") != 0


def _gpu_peak(recording: Recording) -> str:
    read = [d for d in task_devices(recording) if "memory_used_mib" in d.summary and d.memory_total_mib]
    if not read:
        return "The work's own error says so."
    fullest = max(read, key=lambda device: device.summary["memory_used_mib"].max)
    peak, total = gib(fullest.summary["memory_used_mib"].max), gib(fullest.memory_total_mib or 0)
    return f"{fullest.label} was seen to reach {peak} of {total} GiB; one large request can fail well below that."


def _host_memory_evidence(recording: Recording) -> str | None:
    host, error = recording.host, recording.error or ""
    if (host.condition or NodeCondition()).oom_kills:
        return "The kernel killed a process of this task's cgroup for lack of memory."
    if _HOST_MEMORY.search(error):
        return "The work's own error says so."
    used = host.summary.get("cgroup_memory_mib") or host.summary.get("memory_mib")
    was_killed = recording.state == "interrupted" or _KILLED.search(error)
    if was_killed and used and host.memory_limit_mib and (used.last or 0) >= _FULL * host.memory_limit_mib:
        return f"It was killed with {gib(used.last or 0)} of {gib(host.memory_limit_mib)} GiB in use."
    return None
