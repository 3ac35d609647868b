"""Memory that nearly ran out, kept growing, was fragmented or went unused."""

import itertools
import math
from collections.abc import Iterator
from statistics import fmean

from gpucal_flow.diagnosis.rules import evidence
from gpucal_flow.model.findings import Finding, Status
from gpucal_flow.model.ownership import owned_devices, task_devices
from gpucal_flow.model.recording import Device, Measured, Recording
from gpucal_flow.sizing.advice.gpu_memory import NEAR_LIMIT, GpuMemory, fullest_share, memory_of
from gpucal_flow.sizing.advice.usage import usage_of
from gpucal_flow.util.wording import counted, duration, gib

# Shares of the card. Twice the batch can take twice the memory, and must leave a margin.
_UNDERUSED, _ROOM_TO_DOUBLE = 0.5, 0.4
# A leak raises the floor of each of this many parts of the run, by this share of the capacity in all.
_PARTS, _LEAK_SHARE = 5, 0.05
# The driver's figure includes a cache that takes minutes to fill.
_MIN_LEAK_S = 300.0
# The share of the allocator's memory that tensors never used; less is enough once it has had to retry.
_FRAGMENTED_SHARE, _RETRIED_SHARE, _MIN_SPARE_MIB = 0.3, 0.1, 1024
_DEFRAGMENT = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few fixed sizes."


def memory_near_limit(recording: Recording) -> Iterator[Finding]:
    """GPUs that nearly ran out of memory. A cache that fills the card is no risk, unless it had to be emptied."""
    for device in task_devices(recording):
        memory, usable_mib = memory_of(recording, device), device.memory_usable_mib
        if memory is None or not usable_mib:
            continue
        peak_mib = max(memory.needed_mib, memory.used_mib if memory.retries else 0)
        if peak_mib < NEAR_LIMIT * usable_mib:
            continue
        status: Status = "warn"
        title = f"{device.label} nearly ran out of memory"
        message = f"It peaked at {gib(peak_mib)} of {gib(usable_mib)} usable GiB ({peak_mib / usable_mib:.0%})."
        if memory.tensors_mib:
            message += f" PyTorch's tensors peaked at {gib(memory.tensors_mib)} GiB."
        used, own = device.summary["memory_used_mib"], device.summary.get("task_memory_mib")
        action: str | None = _near_limit_action(memory)
        # The task's share is read seldom, so compare it with the usual level and not with the peak.
        shared = own is not None and own.max < used.p50 / 2
        if own and shared:
            message += f" Only {gib(own.max)} GiB of that was this task's."
            action = "Stop the other processes on this GPU, or give the task a GPU of its own."
        elif memory.preallocator:
            title, status, action = f"{device.label} was filled by {memory.preallocator}", "info", None
            message += (
                f" {memory.preallocator} takes its share at the start, so this does not show what the work needs."
            )
        # Full before the work began, on a GPU that nothing ties to the task: a neighbour's, most likely.
        is_ours = device in owned_devices(recording) or recording.context.requested_gpus or used.min < 0.9 * used.max
        if not is_ours:
            status, action = "info", None
            message += " It was as full when this task began, and nothing shows that the task used it."
        yield Finding(
            "memory-near-limit",
            status,
            title,
            message,
            action,
            "environment" if shared or not is_ours else "code",
            device.uuid,
            {"peak_mib": used.max, "usable_mib": usable_mib, "needed_mib": round(memory.needed_mib, 1)},
            topic="usage",
        )


def _near_limit_action(memory: GpuMemory) -> str:
    if memory.retries and memory.used_mib - memory.needed_mib >= max(_MIN_SPARE_MIB, _RETRIED_SHARE * memory.used_mib):
        return _DEFRAGMENT
    action = "Lower the batch size or use a larger GPU."
    if memory.seems_preallocated:
        action += " Ignore this if your framework takes the whole card at the start, as JAX, TensorFlow and vLLM do."
    return action


def memory_leak(recording: Recording) -> Iterator[Finding]:
    """Memory that grew steadily: by the allocator's level between steps, or the driver's and the host's figures."""
    training, host = evidence.timed_training(recording), recording.host
    devices = task_devices(recording)
    capacity_mib = min(filter(None, (device.memory_usable_mib for device in devices)), default=None)
    start_s = (training.first_s or 0) if training else recording.duration_s / 10
    end_s = (training.last_s or 0) if training else recording.duration_s
    is_long = end_s - start_s >= _MIN_LEAK_S
    suspects = []
    if training and any(rank.allocated_mib for rank in training.ranks):
        suspects = [(recording.label_of(r.gpu), r.gpu, r.allocated_mib, capacity_mib) for r in training.ranks]
    elif is_long:
        levels = ((d, _needed_levels(recording, d, start_s, end_s)) for d in evidence.working_devices(recording))
        suspects = [(device.label, device.uuid, mib, device.memory_usable_mib) for device, mib in levels]
    if training and is_long:  # before the steps begin, a growing process is only loading its data
        suspects.append(("the host", host.name, _between(host, "memory_mib", start_s, end_s), host.memory_limit_mib))
    for label, subject, levels_mib, limit_mib in suspects:
        if not limit_mib or (grown_mib := _steady_growth(levels_mib)) < _LEAK_SHARE * limit_mib:
            continue
        full_in_s = max(limit_mib - levels_mib[-1], 0) / grown_mib * (end_s - start_s)
        yield Finding(
            "memory-leak",
            "warn",
            f"Memory kept growing on {label or 'a GPU'}",
            f"It grew steadily by {gib(grown_mib)} GiB in {duration(end_s - start_s)}. "
            f"At that rate it is full {duration(full_in_s)} later.",
            "Look for what each step adds to a list or a total. Keep loss.item(), not the tensor and its graph.",
            "code",
            subject if label else None,
            {"grown_mib": round(grown_mib), "full_in_s": round(full_in_s)},
            topic="usage",
        )


def memory_fragmented(recording: Recording) -> Iterator[Finding]:
    ranks = recording.training.ranks if recording.training else []
    if not ranks:
        return
    rank = max(ranks, key=lambda one: (one.allocation_retries or 0, one.peak_reserved_mib or 0))
    reserved_mib, allocated_mib = rank.peak_reserved_mib or 0, rank.peak_allocated_mib or 0
    retries = rank.allocation_retries
    min_spare_mib = max(_MIN_SPARE_MIB, (_RETRIED_SHARE if retries else _FRAGMENTED_SHARE) * reserved_mib)
    if not allocated_mib or reserved_mib - allocated_mib < min_spare_mib:
        return
    message = f"Its allocator held {gib(reserved_mib)} GiB for tensors that peaked at {gib(allocated_mib)} GiB."
    if retries:
        message += f" It had to empty its cache and try again {counted(retries, 'time')}."
    elif recording.state == "finished":
        message += " It never ran short."
    yield Finding(
        "memory-fragmented",
        "warn" if retries else "info",
        "PyTorch's GPU memory was fragmented" if retries else "Much of the GPU memory in use was PyTorch's cache",
        message,
        _DEFRAGMENT
        if retries
        else "On a smaller or a shared card, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        "code",
        evidence={"reserved_mib": reserved_mib, "allocated_mib": allocated_mib, "retries": retries},
        topic="usage",
    )


def memory_underused(recording: Recording) -> Iterator[Finding]:
    """Training that needed under half the GPU's memory, once its peak is known: there the batch size can be raised."""
    training = evidence.timed_training(recording)
    if not training or training.set_up.device != "cuda" or not evidence.working_devices(recording):
        return
    usage = usage_of(recording)
    if usage.doubt or (share := fullest_share(recording, usage.working)) is None or share >= _UNDERUSED:
        return
    set_up, action, is_training = training.set_up, "Try a larger batch", training.kind == "training"
    if size := set_up.batch_size:
        action = f"Try a batch of {2 * size if share < _ROOM_TO_DOUBLE else math.ceil(1.5 * size)} (now {size})"
    yield Finding(
        "memory-underused",
        "info",
        f"The work needed {share:.0%} of the GPU's memory",
        "A larger batch makes better use of a GPU"
        + (", and exchanges gradients less often." if (set_up.world_size or 1) > 1 and is_training else "."),
        f"{'Try without activation checkpointing' if set_up.checkpointing else action}, or a smaller GPU.",
        "code",
        evidence={"peak_share": round(share, 3)},
        topic="usage",
    )


def _needed_levels(recording: Recording, device: Device, from_s: float, to_s: float) -> list[float]:
    """The driver's figure, up to the most that the work needed: what grew beyond that was the allocator's cache."""
    memory = memory_of(recording, device)
    return [min(mib, memory.needed_mib) for mib in _between(device, "memory_used_mib", from_s, to_s)] if memory else []


def _between(subject: Measured, key: str, from_s: float, to_s: float) -> list[float]:
    return subject.series[key].between(from_s, to_s) if key in subject.series else []


def _steady_growth(levels: list[float]) -> float:
    """The growth over the whole span, or 0. A cache fills and then levels off; a leak is still growing at the end."""
    if len(levels) < 2 * _PARTS:
        return 0
    floors = [min(levels[len(levels) * i // _PARTS : len(levels) * (i + 1) // _PARTS]) for i in range(_PARTS)]
    rises = [b - a for a, b in itertools.pairwise(floors)]
    return fmean(rises) * _PARTS if min(rises) > fmean(rises) / 2 else 0
