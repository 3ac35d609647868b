"""What a run used, and whether that is safe to size the next one by."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from gpucal_flow.model.busy import WAITING
from gpucal_flow.model.findings import Finding, has_failed
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Device, Recording
from gpucal_flow.model.training import MIN_STEPS, Training
from gpucal_flow.sizing.advice.gpu_memory import SAME_LEVEL, memory_of, required_mib
from gpucal_flow.sizing.advice.host_usage import HostUsage, body_end_s, host_usage_of
from gpucal_flow.sizing.advice.scaling import Pace
from gpucal_flow.sizing.memory import headroom
from gpucal_flow.sizing.prices.cost import card_of, held_devices

Doubt = Literal[
    "gpu-memory-settings",
    "gpu-out-of-memory",
    "host-out-of-memory",
    "shared-memory",
    "hung",
    "failed",
    "fault",
    "running",
    "unread",
    "preallocated",
    "partial",
    "short",
    "leak",
]
# The gravest first.
DOUBTS: dict[Doubt, str] = {
    "gpu-memory-settings": "the GPU ran out of memory, which a setting may cure",
    "gpu-out-of-memory": "the GPU ran out of memory",
    "host-out-of-memory": "the host ran out of memory",
    "shared-memory": "/dev/shm was full",
    "hung": "the run hung",
    "failed": "the run did not finish",
    "fault": "a health check failed",
    "running": "the run has not ended",
    "unread": "the GPU's memory was not read",
    "preallocated": "the card seems to be preallocated, as by JAX, TensorFlow or vLLM",
    "partial": "this run saw only a part of what was requested",
    "short": "the run was too short, or read too seldom, to show its peak",
    "leak": "its memory was still growing",
}
# These say nothing against the count of GPUs that worked.
_OF_MEMORY_ALONE: set[Doubt] = {"preallocated", "leak"}
# The likely reasons for running out of GPU memory that a larger card is not the first answer to.
_CURABLE = ("fragmentation", "leak", "long-batch", "other-processes", "outside-pytorch", "capped")
_VLLM_SETTINGS = ("vllm-kv-cache", "vllm-free-memory")

# A run shows its peak in this long, or in the shorter time if it did MIN_STEPS and its memory had stopped rising.
_LONG_ENOUGH_S, _WITH_STEPS_S = 60.0, 10.0
LONG_ENOUGH = f"{_LONG_ENOUGH_S:g} s, or {_WITH_STEPS_S:g} s with {MIN_STEPS} steps and steady GPU memory"
# Creating a CUDA context shows as a blip. Work, even in rare bursts, goes higher.
_UNTOUCHED_MEAN_PCT, _UNTOUCHED_MAX_PCT = 1.0, 50.0
# How much more an out-of-memory failure needs is not known. This is enough to rule out cards of the same class.
_NEXT_SIZE_UP = 1.1


@dataclass(frozen=True)
class Usage:
    working: list[Device]
    """The task's GPUs, less those that it left untouched."""
    gpus: int
    """How many of those that it held it used."""
    doubts: list[Doubt]
    """Why nothing may be shrunk on this run's evidence, the gravest first."""
    peak_gib: float | None
    """The driver's figure, on the GPU that needed the most."""
    needed_gib: float | None
    """The same, without the allocator's cache."""
    card_gib: float | None
    """What a program could allocate on that GPU."""
    required_gib: float | None
    """What to provision for each GPU, going by the peak alone."""
    ran_short: bool
    """PyTorch's allocator had to empty its cache on that GPU."""
    host: HostUsage
    needs_bf16: bool
    pace: Pace | None

    @property
    def doubt(self) -> Doubt | None:
        return self.doubts[0] if self.doubts else None

    @property
    def is_gpu_count_sure(self) -> bool:
        return set(self.doubts) <= _OF_MEMORY_ALONE

    @property
    def safe_gib(self) -> float | None:
        """`required_gib`, but in doubt no less than the card that it had."""
        if self.doubt is None or self.card_gib is None:
            return None if self.doubt else self.required_gib
        return self.card_gib * (_NEXT_SIZE_UP if self.doubt == "gpu-out-of-memory" else 1)


def usage_of(recording: Recording, findings: Sequence[Finding] = ()) -> Usage:
    training = recording.training or Training()
    working = _working(recording)
    judged = working or task_devices(recording)
    fullest = max(judged, key=lambda device: _required_mib(recording, device) or 0, default=None)
    memory = memory_of(recording, fullest) if fullest else None
    card_gib = _gib(fullest.memory_usable_mib) if fullest else None
    required_gib = _gib(_required_mib(recording, fullest)) if fullest else None
    if memory is None and training.peak_allocated_mib:
        required_gib = headroom.required_gib(training.peak_allocated_mib / 1024)
        required_gib = min(required_gib, card_gib or required_gib)
    card = card_of(fullest) if fullest else None
    precision = training.set_up.precision
    return Usage(
        working=working,
        gpus=_gpus_used(recording, working),
        doubts=_doubts(recording, findings, judged),
        peak_gib=_gib(memory.used_mib - memory.neighbours_mib) if memory else None,
        needed_gib=_gib(memory.own_mib) if memory else None,
        card_gib=card_gib,
        required_gib=required_gib or None,
        ran_short=bool(memory and memory.retries),
        host=host_usage_of(recording, findings, working),
        # A job of unknown precision may be using bf16 wherever it has it.
        needs_bf16=precision.startswith("bf16") if precision else bool(fullest and (not card or card.has_bf16)),
        pace=Pace(card, _arithmetic(training), _busy_share(working, training)) if card and working else None,
    )


def ending_doubts(recording: Recording) -> dict[Doubt, bool]:
    """Whether each of the doubts that follow from the run's state holds."""
    return {
        "failed": has_failed(recording) and not recording.context.calibrated,
        # A killed task's last card says "running" for ever, so a live card must be as safe as a failed one's.
        "running": recording.state == "running",
    }


def is_a_fault(finding: Finding) -> bool:
    """Work on a broken GPU does not show what it would use of a sound one."""
    return finding.topic == "health" and finding.status == "fail"


def _required_mib(recording: Recording, device: Device) -> float | None:
    memory = memory_of(recording, device)
    return required_mib(memory, device.memory_usable_mib) if memory else None


def _working(recording: Recording) -> list[Device]:
    touched = [device for device in task_devices(recording) if not _is_untouched(recording, device)]
    if held_devices(recording):
        return touched
    # Nothing ties a GPU to the task. One that was as full when the task began is a neighbour's.
    return [d for d in touched if (used := d.summary.get("memory_used_mib")) and used.min < used.max / 2]


def _gpus_used(recording: Recording, working: Sequence[Device]) -> int:
    """On a shared worker we may be counting a neighbour's GPUs, or those of another task of the same step."""
    context = recording.context
    own_share = context.requested_gpus if (context.task_count or 1) > 1 else None
    return min(len(working), own_share or len(held_devices(recording)) or len(working))


def _doubts(recording: Recording, findings: Sequence[Finding], devices: Sequence[Device]) -> list[Doubt]:
    training, context, host = recording.training or Training(), recording.context, recording.host.condition
    failure = next((finding.evidence for finding in findings if finding.id == "failure-cause"), {})
    cause, warnings = failure.get("cause"), {finding.id for finding in findings if finding.status in ("warn", "fail")}
    memories = [memory_of(recording, device) for device in devices]
    is_fragmented = failure.get("fragmented_mib") or "memory-fragmented" in warnings
    reason = failure.get("likely_reason")
    is_curable = reason in _CURABLE if reason else is_fragmented
    is_vllms = failure.get("signature") in _VLLM_SETTINGS
    is_one_slurm_task = context.scheduler == "slurm" and (context.task_count or 1) > 1
    has_few_readings = any(finding.id == "too-short" for finding in findings)
    is_short = has_few_readings or not _is_long_enough(body_end_s(recording), training, devices)
    signs: dict[Doubt, object] = {
        "gpu-memory-settings": cause == "gpu-out-of-memory" and (is_curable or is_vllms),
        "gpu-out-of-memory": cause == "gpu-out-of-memory",
        "host-out-of-memory": cause == "host-out-of-memory" or (host and host.oom_kills),
        "shared-memory": cause == "shared-memory",
        "hung": cause == "hang" or "hang" in warnings,
        **ending_doubts(recording),
        "fault": any(map(is_a_fault, findings)),
        "unread": not training.peak_allocated_mib and None in memories,
        "preallocated": any(memory and memory.seems_preallocated for memory in memories),
        "partial": is_one_slurm_task or (context.requested_gpus or 0) > len(recording.devices),
        "short": not context.calibrated and is_short,
        "leak": "memory-leak" in warnings,
    }
    return [doubt for doubt in DOUBTS if signs[doubt]]


def _is_long_enough(duration_s: float, training: Training, devices: Sequence[Device]) -> bool:
    if duration_s >= _LONG_ENOUGH_S:
        return True
    return duration_s >= _WITH_STEPS_S and training.count >= MIN_STEPS and all(map(_had_settled, devices))


def _had_settled(device: Device) -> bool:
    """It reached its peak before the last quarter of the run."""
    series = device.series.get("memory_used_mib")
    peaks = [peak for peak in series.max if peak is not None] if series else []
    return bool(peaks) and max(peaks[: len(peaks) * 3 // 4], default=0) >= SAME_LEVEL * max(peaks)


def _is_untouched(recording: Recording, device: Device) -> bool:
    """A rank that others waited for is part of the job, however little it did."""
    busy, memory = device.summary.get("utilization_pct"), memory_of(recording, device)
    if busy is None or memory is None or WAITING in device.summary:
        return False
    is_empty = memory.used_mib - memory.neighbours_mib < headroom.CONTEXT_GIB * 1024
    return is_empty and busy.mean < _UNTOUCHED_MEAN_PCT and busy.max < _UNTOUCHED_MAX_PCT


def _arithmetic(training: Training) -> str | None:
    precision = training.set_up.precision
    return "tf32" if precision == "fp32" and training.set_up.tf32 else precision and precision.removesuffix("-mixed")


def _busy_share(working: Sequence[Device], training: Training) -> float:
    """While it was training, if we know when that was. A faster GPU would wait as long in a collective."""

    def readings(device: Device, key: str) -> list[float]:
        series, first_s, last_s = device.series.get(key), training.first_s or 0, training.last_s or float("inf")
        points = ((index * series.step_s, pct) for index, pct in enumerate(series.mean)) if series else ()
        return [pct for t_s, pct in points if pct is not None and first_s <= t_s <= last_s]

    shares = [
        max(fmean(busy) - fmean(readings(device, WAITING) or [0]), 0) / 100
        for device in working
        if (busy := readings(device, "utilization_pct"))
    ]
    return fmean(shares) if shares else 1.0


def _gib(mib: float | None) -> float | None:
    return None if mib is None else mib / 1024
