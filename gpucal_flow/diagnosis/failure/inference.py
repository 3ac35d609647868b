"""Infers the cause of a failure from its error, readings and findings. The most severe sign decides, not the last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from gpucal_flow.diagnosis.failure.root_error import root_of_line
from gpucal_flow.diagnosis.failure.signatures import BY_ID, Signature
from gpucal_flow.model.conditions import NodeCondition
from gpucal_flow.model.failure import RootError
from gpucal_flow.model.findings import Finding, overall_status, ranked
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Device, Measured, Recording
from gpucal_flow.sizing.advice.resize import has_less_memory
from gpucal_flow.util.wording import duration, gib

_FULL_SHARE = 0.9
# A launcher may take this long to end the other ranks, and the killed one's memory is free meanwhile.
_LAST_S = 45.0
# Faults that end a job. A slowdown or a poor link makes it late, and does not make it fail.
_FATAL_CHECKS = ("device-lost", "xid", "kernel-log", "ecc-uncorrected", "recovery-action", "gpu-links")
# These keep CUDA from starting, so they explain only an error of CUDA's.
_SET_UP_CHECKS = ("compute-mode", "fabric")
# A GPU's fault or a killed process may lie behind these, so the readings are asked first.
_FALLBACK_CAUSES = ("kernel-error", "peer-failure", "timeout", "exception", "unknown")
_ERROR_SAYS_SO = "The work's own error says so."
_ENLARGE_SHM = {
    "metaflow": "Raise shared_memory, in MB, in the step's @resources, @kubernetes or @batch.",
    "airflow": "Mount an emptyDir with medium: Memory at /dev/shm in the task's pod, or set DockerOperator's shm_size.",
    None: "Enlarge it: --shm-size for Docker, or an emptyDir with medium: Memory on Kubernetes.",
}


@dataclass(frozen=True)
class FailedRun:
    recording: Recording
    findings: Sequence[Finding]
    faults: list[Finding]
    """Those of this run that can end a job, the worst first."""
    root: RootError | None
    signature: Signature | None

    def matches(self, *ids: str) -> bool:
        return self.signature is not None and self.signature.id in ids

    @property
    def hang(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.id == "hang"), None)

    @property
    def was_killed(self) -> bool:
        return self.recording.state == "interrupted" or self.matches("sigkill")

    @property
    def has_no_error(self) -> bool:
        """It ended with no more than an exit code."""
        return self.recording.state == "failed" and (self.root is None or self.matches("child-failed"))


@dataclass(frozen=True)
class InferredCause:
    cause: str
    message: str = ""
    subject: str | None = None
    because: str | None = None
    action: str | None = None
    retry_helps: str | None = None
    """These three replace the cause's own."""
    evidence: dict[str, float | str | None] = field(default_factory=dict)


def failed_run(recording: Recording, findings: Sequence[Finding]) -> FailedRun:
    faults = [f for f in ranked(findings) if f.id in _FATAL_CHECKS and f.status in ("warn", "fail") and _is_new(f)]
    root = recording.root_error or root_of_line(recording.error or "")
    return FailedRun(recording, findings, faults, root, BY_ID.get(root.signature or "") if root else None)


def infer_cause(run: FailedRun) -> InferredCause:
    inferred = next(filter(None, (detect(run) for detect in _DETECTORS)))
    context = run.recording.context
    if inferred.cause == "host-out-of-memory" and context.autosize and has_less_memory(context):
        written = f"{context.autosize.written_memory_mib:,.0f} MiB"
        action = f"Autosize had cut its memory. A retry and the next runs get the {written} that you wrote."
        return replace(inferred, action=action, retry_helps="yes")
    return inferred


def _is_new(finding: Finding) -> bool:
    """Whether the fault arose during the run: an earlier one did not end it."""
    t_s = finding.evidence.get("t_s", 0)
    return isinstance(t_s, (int, float)) and t_s >= 0 and finding.evidence.get("new") != 0


def _from_finding(cause: str, finding: Finding, action: str | None = None) -> InferredCause:
    return InferredCause(cause, f"{finding.title}. {finding.message}", finding.subject, action=action)


def _fatal_fault(run: FailedRun) -> InferredCause | None:
    if lost := next((fault for fault in run.faults if fault.id == "device-lost"), None):
        return _from_finding("lost-gpu", lost)
    return _from_finding("hardware-fault", run.faults[0]) if run.faults and run.faults[0].status == "fail" else None


def _gpu_out_of_memory(run: FailedRun) -> InferredCause | None:
    if run.root is None or not run.matches("cuda-out-of-memory", "xla-out-of-memory"):
        return None
    from gpucal_flow.diagnosis.failure.out_of_memory import explain  # other tasks do not pay for the import

    message, evidence, fix = explain(run.recording, run.findings, run.root)
    if "reserved_mib" not in evidence:  # a sentence must come before the line, for redacting to find that
        message = f"{_gpu_peak(run.recording) or _ERROR_SAYS_SO} {message.strip()}".strip()
    inferred = InferredCause("gpu-out-of-memory", message, evidence=evidence)
    if fix is None:
        return inferred
    return replace(inferred, because=fix.because, action=fix.action, retry_helps="unknown" if fix.may_pass else None)


def _pod_ended(run: FailedRun) -> InferredCause | None:
    if run.signature is None or not run.signature.id.startswith("pod-"):
        return None
    subject = run.recording.host.name if run.signature.cause == "host-out-of-memory" else None
    return InferredCause(run.signature.cause, "Kubernetes says so.", subject)


def _explicit_error(run: FailedRun) -> InferredCause | None:
    """An error that names its own cause."""
    if run.signature is None or (cause := run.signature.cause) in _FALLBACK_CAUSES:
        return None
    if cause == "shared-memory":
        return _shared_memory(run.recording)
    reading = _READINGS[cause](run.recording) if cause in _READINGS else ""
    subject = run.recording.host.name if cause == "host-out-of-memory" else None
    retry_helps = "unknown" if run.matches("vllm-free-memory") else None  # the other processes may be gone by then
    return InferredCause(cause, reading or _ERROR_SAYS_SO, subject, retry_helps=retry_helps)


def _host_memory(run: FailedRun) -> InferredCause | None:
    host = run.recording.host
    if (host.condition or NodeCondition()).oom_kills:
        message = "The kernel killed a process of this task's cgroup for lack of memory."
        return InferredCause("host-out-of-memory", message, host.name)
    key = "cgroup_memory_mib" if "cgroup_memory_mib" in host.summary else "memory_mib"
    used = _last_peak(host, key, run.recording.duration_s)
    if run.was_killed and host.memory_limit_mib and used >= _FULL_SHARE * host.memory_limit_mib:
        message = f"It was killed with {gib(used)} of {gib(host.memory_limit_mib)} GiB in use."
        return InferredCause("host-out-of-memory", message, host.name)
    return None


def _non_fatal_xid(run: FailedRun) -> InferredCause | None:
    # Xid 94 ends one program and leaves the GPU fit. Lesser warnings, such as a retrained link, end none.
    if contained := next((fault for fault in run.faults if fault.evidence.get("xid") == 94), None):
        return _from_finding("passing-fault", contained)
    if bug := next((fault for fault in run.faults if fault.blame == "code"), None):
        is_named = run.signature is not None and run.signature.cause == "kernel-error"
        return _from_finding("application-xid", bug, run.signature.action if run.signature and is_named else None)
    return None


def _node_set_up(run: FailedRun) -> InferredCause | None:
    fault = next((f for f in run.findings if f.id in _SET_UP_CHECKS and f.status == "fail"), None)
    return (
        _from_finding("node-setup", fault) if fault and run.matches("cuda-error", "library-not-initialized") else None
    )


def _library_without_memory(run: FailedRun) -> InferredCause | None:
    if not run.matches("library-not-initialized"):
        return None
    fullest = _fullest(run.recording)
    message = "This error often means that no GPU memory was left for the library's handle"
    if fullest is None:
        return InferredCause("unknown", f"{message}, but the GPU's memory was not read.")
    peak, total = fullest.summary["memory_used_mib"].max, fullest.memory_total_mib or 0
    reached = f"{gib(peak)} of {gib(total)} GiB"
    if peak >= _FULL_SHARE * total:
        return InferredCause("gpu-out-of-memory", f"{message}, and {fullest.label} reached {reached}.", fullest.uuid)
    return InferredCause("unknown", f"{message}, but {fullest.label} was seen to reach only {reached}.")


def _stopped(run: FailedRun) -> InferredCause | None:
    """Our own `stop_on`, which explains whatever errors the work then ended with."""
    if (reason := run.recording.stopped_on) not in ("hang", "idle"):
        return None
    action = run.hang.action if run.hang and reason == "hang" else None
    return InferredCause(reason, action=action, evidence={"stopped_on": reason})


def _hang(run: FailedRun) -> InferredCause | None:
    if (hang := run.hang) is None or not (run.was_killed or run.matches("task-timeout", "stopped")):
        return None
    because = "it hung, and timed out" if run.matches("task-timeout") else None
    return InferredCause("hang", f"{hang.title}.", hang.subject, because, hang.action if run.recording.hang else None)


def _full_memory_and_no_error(run: FailedRun) -> InferredCause | None:
    recording, host = run.recording, run.recording.host
    if not run.has_no_error:
        return None
    if (
        host.shm_total_mib
        and _last_peak(host, "shm_used_mib", recording.duration_s) >= _FULL_SHARE * host.shm_total_mib
    ):
        return _shared_memory(recording)
    if any((finding.id, finding.status) == ("memory-near-limit", "warn") for finding in run.findings):
        return InferredCause("gpu-out-of-memory", f"{_gpu_peak(recording)} The work's own output will confirm it.")
    return None


def _fallback(run: FailedRun) -> InferredCause:
    cause = run.signature.cause if run.signature else "exception" if run.root else "unknown"
    health = overall_status(finding for finding in run.findings if finding.topic == "health")
    is_healthy = health in ("pass", "warn") and not run.faults
    if cause == "timeout":
        return InferredCause(cause, f"It reached its time limit after {duration(run.recording.duration_s)}.")
    if cause == "peer-failure":
        message = "A collective fails on every rank when one of them dies, hangs or cannot be reached."
        culprits = run.hang and run.hang.evidence.get("culprit_ranks")
        return InferredCause(cause, message + (f" The readings point to rank {culprits}." if culprits else ""))
    if cause == "kernel-error" or (cause == "exception" and is_healthy and not run.was_killed):
        return InferredCause(cause, "The GPUs reported no fault that would end a job." if is_healthy else "")
    action = BY_ID["sigkill"].action if run.was_killed else None
    if run.was_killed and run.recording.saving and run.recording.saving.is_open:
        return InferredCause(
            "unknown", "It was saving its artifacts, which is where RAM often runs out.", action=action
        )
    if cause == "exception" and not run.was_killed:
        return InferredCause(
            "unknown", "It raised an error of its own, but the readings do not rule out a GPU's fault."
        )
    return InferredCause("unknown", "Nothing that was recorded shows why.", action=action)


_DETECTORS: tuple[Callable[[FailedRun], InferredCause | None], ...] = (
    _fatal_fault,
    _stopped,
    _gpu_out_of_memory,
    _pod_ended,
    _explicit_error,
    _host_memory,
    _non_fatal_xid,
    _node_set_up,
    _library_without_memory,
    _hang,
    _full_memory_and_no_error,
    _fallback,
)


def _shared_memory(recording: Recording) -> InferredCause:
    total_mib, orchestrator = recording.host.shm_total_mib, recording.context.orchestrator
    message = "DataLoader workers and NCCL pass their data through it."
    message += f" Its size here is {total_mib:,} MiB." if total_mib else ""
    action = _ENLARGE_SHM.get(orchestrator, _ENLARGE_SHM[None])
    return InferredCause("shared-memory", message, recording.host.name, action=action)


def _last_peak(subject: Measured, key: str, duration_s: float) -> float:
    series, summary = subject.series.get(key), subject.summary.get(key)
    peaks = series.max[series.buckets(duration_s - _LAST_S, duration_s)] if series else []
    return max(filter(None, [*peaks, summary.last if summary else None]), default=0)


def _fullest(recording: Recording) -> Device | None:
    read = [d for d in task_devices(recording) if "memory_used_mib" in d.summary and d.memory_total_mib]
    return max(read, key=lambda d: d.summary["memory_used_mib"].max / (d.memory_total_mib or 1), default=None)


def _gpu_peak(recording: Recording) -> str:
    if (fullest := _fullest(recording)) is None:
        return ""
    peak, total = gib(fullest.summary["memory_used_mib"].max), gib(fullest.memory_total_mib or 0)
    return f"{fullest.label} was seen to reach {peak} of {total} GiB; one large request can fail well below that."


def _what_it_ran_on(recording: Recording) -> str:
    cards = {
        f"{d.name} (compute capability {d.compute_capability})" for d in task_devices(recording) if d.compute_capability
    }
    driver = f", with a driver for CUDA {recording.driver.cuda_version}" if recording.driver.cuda_version else ""
    return f"It ran on {', '.join(sorted(cards))}{driver}." if cards else ""


_READINGS = {"gpu-out-of-memory": _gpu_peak, "incompatible-build": _what_it_ran_on}
