"""What a run used, and whether that is safe to size the next one by."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from gpucal_flow.record.findings import Finding
from gpucal_flow.record.model import Device, Recording
from gpucal_flow.record.ownership import task_devices
from gpucal_flow.record.training import LEAST_STEPS, Training
from gpucal_flow.sizing import headroom
from gpucal_flow.sizing.cost import card_of, held_devices
from gpucal_flow.sizing.scaling import Pace

Doubt = Literal["gpu-out-of-memory", "host-out-of-memory", "failed", "running", "unread", "preallocated", "short"]
DOUBTS: dict[Doubt, str] = {
    "gpu-out-of-memory": "the GPU ran out of memory",
    "host-out-of-memory": "the host ran out of memory",
    "failed": "the run did not finish",
    "running": "the run has not ended",
    "unread": "the GPU's memory was not read",
    "preallocated": "the card seems to be preallocated, as by JAX, TensorFlow or vLLM",
    "short": "the run was too short to show its peak",
}

# A run shows its peak in this long, or in the shorter time if it did LEAST_STEPS and its memory had stopped rising.
_LONG_ENOUGH_S, _WITH_STEPS_S = 60.0, 10.0
# Two levels of memory this close are one level.
_LEVEL = 0.98
# JAX takes 75% of a card, vLLM 90% and TensorFlow nearly all.
_PREALLOCATED_SHARE = 0.72
# Creating a CUDA context shows as a blip. Work, even in rare bursts, goes higher.
_UNTOUCHED_MEAN_PCT, _UNTOUCHED_MAX_PCT = 1.0, 50.0
# How much more an out-of-memory failure needs is not known. This is enough to rule out cards of the same class.
_NEXT_SIZE_UP = 1.1


@dataclass(frozen=True)
class Usage:
    working: list[Device]
    """The task's GPUs, less those that it left untouched."""
    doubt: Doubt | None
    """Why nothing may be shrunk on this run's evidence."""
    peak_gib: float | None
    """On the fullest GPU."""
    card_gib: float | None
    """What a program could allocate on that GPU."""
    required_gib: float | None
    """What to provision for each GPU, going by the peak alone."""
    cpu_cores: float | None
    """The 95th percentile."""
    ram_gib: float | None
    needs_bf16: bool
    pace: Pace | None

    @property
    def safe_gib(self) -> float | None:
        """`required_gib`, but in doubt no less than the card that it had."""
        if self.doubt is None or self.card_gib is None:
            return None if self.doubt else self.required_gib
        return self.card_gib * (_NEXT_SIZE_UP if self.doubt == "gpu-out-of-memory" else 1)


def usage_of(recording: Recording, findings: Sequence[Finding]) -> Usage:
    training = recording.training or Training()
    working = _working(recording)
    judged = working or task_devices(recording)
    fullest = max(judged, key=lambda device: _peak_mib(device) or 0, default=None)
    peak_mib = _peak_mib(fullest) if fullest else None
    card_gib = _gib(fullest.memory_usable_mib) if fullest else None
    required_gib = _required_gib(peak_mib, training)
    if required_gib and card_gib and not any(finding.id == "memory-near-limit" for finding in findings):
        required_gib = min(required_gib, card_gib)  # it ran there with room to spare, whatever our margins add up to
    card = card_of(fullest) if fullest else None
    precision = training.set_up.precision
    cpu = recording.host.summary.get("cpu_cores")
    return Usage(
        working=working,
        doubt=_doubt(recording, findings, judged),
        peak_gib=_gib(peak_mib),
        card_gib=card_gib,
        required_gib=required_gib,
        cpu_cores=cpu.p95 if cpu else None,
        ram_gib=_gib(_ram_mib(recording)),
        # A job of unknown precision may be using bf16 wherever it has it.
        needs_bf16=precision.startswith("bf16") if precision else bool(fullest and (not card or card.has_bf16)),
        pace=Pace(card, _arithmetic(training), _busy_share(working, training)) if card and working else None,
    )


def imports_a_preallocator(recording: Recording, device: Device) -> bool:
    if "vllm" in recording.software:  # it takes its share through torch's allocator
        return True
    return bool({"jax", "tensorflow"} & recording.software.keys()) and not _is_torchs(recording, device)


def _working(recording: Recording) -> list[Device]:
    touched = [device for device in task_devices(recording) if not _is_untouched(device)]
    if held_devices(recording):
        return touched
    # Nothing ties a GPU to the task. One that was as full when the task began is a neighbour's.
    return [d for d in touched if (used := d.summary.get("memory_used_mib")) and used.min < used.max / 2]


def _doubt(recording: Recording, findings: Sequence[Finding], devices: Sequence[Device]) -> Doubt | None:
    training, host = recording.training or Training(), recording.host.condition
    causes = {finding.evidence.get("cause") for finding in findings if finding.id == "failure-cause"}
    calibrated = recording.context.calibrated
    signs: dict[Doubt, object] = {
        "gpu-out-of-memory": "gpu-out-of-memory" in causes,
        "host-out-of-memory": "host-out-of-memory" in causes or (host and host.oom_kills),
        "failed": recording.state in ("failed", "interrupted") and not calibrated,
        # A killed task's last card says "running" for ever, so a live card must be as safe as a failed one's.
        "running": recording.state == "running",
        "unread": not training.peak_allocated_mib and any(_peak_mib(device) is None for device in devices),
        "preallocated": any(_is_preallocated(recording, device) for device in devices),
        "short": not calibrated and not _is_long_enough(recording.duration_s, training, devices),
    }
    return next((doubt for doubt, sign in signs.items() if sign), None)


def _is_long_enough(duration_s: float, training: Training, devices: Sequence[Device]) -> bool:
    if duration_s >= _LONG_ENOUGH_S:
        return True
    return duration_s >= _WITH_STEPS_S and training.count >= LEAST_STEPS and all(map(_had_settled, devices))


def _had_settled(device: Device) -> bool:
    """It reached its peak before the last quarter of the run."""
    series = device.series.get("memory_used_mib")
    peaks = [peak for peak in series.max if peak is not None] if series else []
    return bool(peaks) and max(peaks[: len(peaks) * 3 // 4], default=0) >= _LEVEL * max(peaks)


def _is_preallocated(recording: Recording, device: Device) -> bool:
    if imports_a_preallocator(recording, device):
        return True
    # The framework may be in a child process, where we do not see it.
    used = device.summary.get("memory_used_mib")
    is_large = used and device.memory_total_mib and used.max >= _PREALLOCATED_SHARE * device.memory_total_mib
    return bool(used and is_large and used.p50 >= _LEVEL * used.max and not _is_torchs(recording, device))


def _is_torchs(recording: Recording, device: Device) -> bool:
    """Its allocator accounts for most of the memory, whatever else was imported beside it."""
    used, training = device.summary.get("memory_used_mib"), recording.training or Training()
    return bool(used and (training.peak_reserved_mib or 0) > used.max / 2)


def _is_untouched(device: Device) -> bool:
    busy, peak_gib = device.summary.get("utilization_pct"), _gib(_peak_mib(device))
    if busy is None or peak_gib is None:
        return False
    return peak_gib < headroom.CONTEXT_GIB and busy.mean < _UNTOUCHED_MEAN_PCT and busy.max < _UNTOUCHED_MAX_PCT


def _peak_mib(device: Device) -> float | None:
    """The whole card's, unless most of that was a neighbour's: the task's own share is read less often."""
    used, own = device.summary.get("memory_used_mib"), device.summary.get("task_memory_mib")
    if used is None:
        return None
    return own.max if own and 0 < own.max < used.min / 2 else used.max


def _required_gib(peak_mib: float | None, training: Training) -> float | None:
    if training.peak_allocated_mib:
        # The driver's figure holds the allocator's cache, which a smaller card would do without.
        beside_gib = ((peak_mib or 0) - (training.peak_reserved_mib or training.peak_allocated_mib)) / 1024
        return headroom.required_gib(training.peak_allocated_mib / 1024) + max(beside_gib - headroom.CONTEXT_GIB, 0)
    return peak_mib / 1024 * (1 + headroom.MARGIN) if peak_mib else None


def _ram_mib(recording: Recording) -> float | None:
    """A task that asked for memory has a container of its own, whose figure also counts /dev/shm."""
    keys = ("memory_mib", "cgroup_memory_mib") if recording.context.requested_memory_mib else ("memory_mib",)
    return max((recording.host.summary[key].max for key in keys if key in recording.host.summary), default=None)


def _arithmetic(training: Training) -> str | None:
    precision = training.set_up.precision
    return "tf32" if precision == "fp32" and training.set_up.tf32 else precision and precision.removesuffix("-mixed")


def _busy_share(working: Sequence[Device], training: Training) -> float:
    """While it was training, if we know when that was."""
    first_s, last_s = training.first_s or 0, training.last_s or float("inf")
    readings = [
        pct
        for series in (device.series["utilization_pct"] for device in working if "utilization_pct" in device.series)
        for index, pct in enumerate(series.mean)
        if pct is not None and first_s <= index * series.step_s <= last_s
    ]
    return fmean(readings) / 100 if readings else 1.0


def _gib(mib: float | None) -> float | None:
    return None if mib is None else mib / 1024
