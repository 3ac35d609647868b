"""Explains a GPU that ran out of memory: where, what held the memory, and the one likeliest fix."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from gpucal_flow.model.failure import LINE_LEAD, RootError
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.training import EVALUATION, Rank, peers
from gpucal_flow.sizing.advice.gpu_memory import memory_of
from gpucal_flow.util.wording import gib

# PyTorch's allocator is fragmented when it holds this much that no tensor uses: a share of all, and at least.
_FRAGMENTED_SHARE, _MIN_FRAGMENTED_MIB = 0.1, 1024
# Shares of the card. Less in other processes would only have put the failure off, and less growth did not fill it.
_OTHERS_SHARE, _LEAK_SHARE = 0.2, 0.1
# A CUDA context, the libraries' handles and NCCL's buffers are outside the allocator too, and seldom take this much.
_MIN_OUTSIDE_MIB = 4096
# A leak raises the floor of each of this many parts of the run.
_LEAK_PARTS = 4
# Among few batches a new record may be chance, unless it is by this factor.
_MANY_BATCHES, _MUCH_LONGER = 20, 1.25
# An optimizer makes its state in the first step, so the second is the first to need all its memory.
_STEPS_TO_PEAK = 2
_FIRST_BATCHES = 2  # one may be fetched ahead
# Of the free memory, since the allocator cannot pack it tightly.
_USABLE_SHARE = 0.75
_PHASES = {
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer's update",
    "data": "the fetching of a batch",
    "evaluation": "evaluation",
    "generation": "generation",
    "loading": "the loading of a model",
}
_OF_A_STEP = ("forward", "backward", "optimizer", "data")

Evidence = dict[str, float | str | None]


class Fix(NamedTuple):
    reason: str
    """Stored as `likely_reason`."""
    because: str
    message: str
    action: str
    evidence: Evidence = {}  # noqa: RUF012
    may_pass: bool = False
    """What held the memory may be gone by the next attempt."""


class Explanation(NamedTuple):
    message: str
    evidence: Evidence
    fix: Fix | None
    """None if nothing shows which it is."""


@dataclass(frozen=True)
class _Shortage:
    recording: Recording
    findings: Sequence[Finding]
    mib: dict[str, float]
    """The message's figures, and the driver's where it gives none."""
    phase: str | None
    rank: Rank | None
    """The process that ran out, if it was followed."""

    @property
    def step(self) -> int | None:
        """The step that it was in, from 1."""
        phases = (*_OF_A_STEP, *(("generation", None) if self.is_inference else ()))
        if self.rank is None or self.phase not in phases or self.is_past_its_batches:
            return None
        # With no step so far, it may also be far into a loop whose steps we cannot see.
        shapes = self.rank.batch_shapes
        has_just_begun = shapes.count <= _FIRST_BATCHES if shapes else self.phase == "backward"
        return self.rank.count + 1 if self.rank.count or has_just_begun or self.phase == "optimizer" else None

    @property
    def is_past_its_batches(self) -> bool:
        """It was outside the model, and had finished every batch that it had fetched. The loop may be long over."""
        shapes = self.rank and self.rank.batch_shapes
        return bool(self.phase is None and self.rank and shapes and shapes.count <= self.rank.count)

    @property
    def is_inference(self) -> bool:
        return self.recording.training is not None and self.recording.training.kind == "inference"

    @property
    def shape(self) -> list[int] | None:
        """Of the batch that it was working on: the largest that may not have been done yet."""
        if self.rank is None or (shapes := self.rank.batch_shapes) is None or self.phase == "loading":
            return None
        return shapes.largest if self.is_on_the_largest else None if self.is_past_its_batches else shapes.last

    @property
    def is_on_the_largest(self) -> bool:
        """Micro-batches may all be fetched before the first is used, and the Hugging Face Trainer fetches one ahead."""
        if not (self.rank and (shapes := self.rank.batch_shapes) and (training := self.recording.training)):
            return False
        in_flight = max(shapes.count // (self.rank.count + 1), 1) + (training.set_up.trainer == "transformers")
        return shapes.since_largest < in_flight

    def would_fit_in(self, name: str) -> bool:
        return name in self.mib and self.mib.get("requested", 0) <= self.mib[name] + self.mib.get("free", 0)


def explain(recording: Recording, findings: Sequence[Finding], root: RootError) -> Explanation:
    rank = _rank(recording, root)
    regions = recording.training.regions if recording.training else []
    is_evaluating = (rank and rank.is_evaluating) or any(r.name == EVALUATION and r.is_open for r in regions)
    phase = EVALUATION if is_evaluating and root.phase in ("forward", None) else root.phase
    shortage = _Shortage(recording, findings, _from_the_driver(recording, rank) | root.figures_mib, phase, rank)
    fix = next(filter(None, (find(shortage) for find in _FIXES)), None)
    mib, frame = shortage.mib, root.frame
    evidence: Evidence = {
        "likely_reason": fix and fix.reason,
        "step": shortage.step,
        "phase": phase,
        "batch_shape": _shape(shortage.shape, "x") if shortage.shape else None,
        "file": frame.file if frame else None,
        "line": frame.line if frame else None,
        "tensors_mib": mib.get("allocated"),
        "reserved_mib": round(mib["allocated"] + mib["unallocated"], 2) if _has_both(mib) else None,
        "other_processes_mib": mib.get("other_processes"),
    }
    sentences = [_when(shortage), _what_held_it(shortage), fix.message if fix else _cannot_tell(shortage)]
    message = " ".join(filter(None, sentences))
    if frame:  # last, where redacting looks for it
        message += f"{LINE_LEAD}{frame.file}:{frame.line}{f': {frame.text}' if frame.text else '.'}"
    known = {name: value for name, value in evidence.items() if value is not None}
    return Explanation(message, known | (fix.evidence if fix else {}), fix)


def _rank(recording: Recording, root: RootError) -> Rank | None:
    """The rank that the error names, or the only process. Another's batches would not be the ones that failed."""
    ranks = recording.training.ranks if recording.training else []
    named = [rank for rank in ranks if root.rank is not None and rank.rank == root.rank]
    return named[-1] if named else ranks[0] if len(ranks) == len(peers(ranks)) == 1 else None


def _from_the_driver(recording: Recording, rank: Rank | None) -> dict[str, float]:
    devices = task_devices(recording)
    own = [device for device in devices if len(devices) == 1 or (rank and rank.gpu == device.uuid)]
    if not own or not own[0].memory_usable_mib:
        return {}
    memory = memory_of(recording, own[0])
    others = {"other_processes": memory.neighbours_mib} if memory and memory.neighbours_mib else {}
    return {"total": own[0].memory_usable_mib, **others}


def _when(shortage: _Shortage) -> str:
    unit, done = "batch" if shortage.is_inference else "step", shortage.rank.count if shortage.rank else 0
    places = [_PHASES.get(shortage.phase or ""), shortage.step and f"{unit} {shortage.step:,}"]
    where = " of ".join(map(str, filter(None, places)))
    parts = [
        where and f"in {where}",
        done and not shortage.step and f"after {unit} {done:,}",
        shortage.shape and f"on a batch of shape {_shape(shortage.shape)}",
    ]
    return f"It failed {', '.join(map(str, said))}." if (said := [*filter(None, parts)]) else ""


def _what_held_it(shortage: _Shortage) -> str:
    mib, rank, text = shortage.mib, shortage.rank, ""
    if _has_both(mib):
        reserved = _size(mib["allocated"] + mib["unallocated"])
        text = f"Tensors held {_size(mib['allocated'])} of the {reserved} that PyTorch had reserved"
    elif rank and rank.peak_allocated_mib and rank.peak_reserved_mib:
        reserved = _size(rank.peak_reserved_mib)
        text = f"Tensors peaked at {_size(rank.peak_allocated_mib)}, and PyTorch reserved up to {reserved}"
    if text:
        text += f", on a GPU of {_size(mib['total'])}." if "total" in mib else "."
    if others := mib.get("other_processes"):
        text += f" Other processes held {_size(others)}."
    return text.strip()


def _cannot_tell(shortage: _Shortage) -> str:
    if shortage.is_past_its_batches:
        return "That was outside the model, so see first what that line holds at once."
    if shortage.rank and shortage.rank.count >= _STEPS_TO_PEAK:
        return "Earlier steps fitted, and nothing recorded shows what was different about this one."
    return "Nothing shows whether it never fits, or grew over time." if _has_both(shortage.mib) else ""


def _capped(shortage: _Shortage) -> Fix | None:
    mib = shortage.mib
    if "allowed" not in mib or mib.get("requested", math.inf) > mib.get("free", 0):
        return None
    message = f"PyTorch was allowed only {_size(mib['allowed'])}, and {_size(mib['free'])} were still free."
    action = "Raise the share in torch.cuda.set_per_process_memory_fraction, or lower the batch size."
    return Fix("capped", "PyTorch reached the limit that was set on its GPU memory", message, action)


def _other_processes(shortage: _Shortage) -> Fix | None:
    mib = shortage.mib
    is_much = mib.get("other_processes", 0) >= _OTHERS_SHARE * mib.get("total", math.inf)
    if not (is_much and shortage.would_fit_in("other_processes")):
        return None
    action = "Stop the other processes, or give the task a GPU of its own. If they are your ranks, give each its own."
    return Fix("other-processes", "other processes held the GPU's memory", "", action, may_pass=True)


def _outside_pytorch(shortage: _Shortage) -> Fix | None:
    """A container may not see its neighbours' processes, and PyTorch does not count another library's memory."""
    mib = shortage.mib
    if not (_has_both(mib) and {"total", "free"} <= mib.keys()):
        return None
    rest = mib["total"] - mib["free"] - mib["allocated"] - mib["unallocated"]
    if rest < max(_OTHERS_SHARE * mib["total"], _MIN_OUTSIDE_MIB) or mib.get("requested", 0) > rest + mib["free"]:
        return None
    return Fix(
        "outside-pytorch",
        "something other than PyTorch held the GPU's memory",
        f"Another {_size(rest)} were in use outside its allocator.",
        "Look in nvidia-smi on the host for another process on this GPU. If there is none, look for another library "
        "in yours: JAX and TensorFlow take most of a GPU when they start.",
        may_pass=True,
    )


def _leak(shortage: _Shortage) -> Fix | None:
    levels, host = shortage.rank.allocated_mib if shortage.rank else [], shortage.recording.host.name
    seen = (f for f in shortage.findings if f.id == "memory-leak" and (f.subject is None or f.subject != host))
    if _rises_steadily(levels):
        grown_mib = levels[-1] - levels[0]
        message = f"Between steps, tensors grew from {_size(levels[0])} to {_size(levels[-1])}."
    elif finding := next(seen, None):
        grown_mib = float(finding.evidence.get("grown_mib") or 0)
        message = f"Its memory had grown steadily, by {_size(grown_mib)}."
    else:
        return None
    mib = shortage.mib
    would_have_fitted = mib.get("requested", 0) <= grown_mib + mib.get("unallocated", 0) + mib.get("free", math.inf)
    if grown_mib < _LEAK_SHARE * mib.get("total", max(levels, default=0)) or not would_have_fitted:
        return None
    action = "Look for what each step adds to a list or a total. Keep loss.item(), or .detach().cpu(), not the tensor."
    because = "a leak from step to step filled the GPU's memory"
    return Fix("leak", because, message, action, {"grown_mib": round(grown_mib)})


def _rises_steadily(levels: Sequence[float]) -> bool:
    if (count := len(levels)) < _LEAK_PARTS:
        return False
    floors = [min(levels[count * i // _LEAK_PARTS : count * (i + 1) // _LEAK_PARTS]) for i in range(_LEAK_PARTS)]
    rises = [later - earlier for earlier, later in itertools.pairwise(floors)]
    return min(rises) > max(fmean(rises) / 3, 0)


def _fragmentation(shortage: _Shortage) -> Fix | None:
    mib = shortage.mib
    if not (_has_both(mib) and shortage.would_fit_in("unallocated")):
        return None
    if (spare := mib["unallocated"]) < max(_MIN_FRAGMENTED_MIB, _FRAGMENTED_SHARE * (mib["allocated"] + spare)):
        return None
    return Fix(
        "fragmentation",
        "the GPU ran out of memory through fragmentation",
        f"The other {_size(spare)} were in blocks too small to use.",
        "First set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few fixed sizes.",
        {"fragmented_mib": spare},
    )


def _larger_batch(shortage: _Shortage) -> Fix | None:
    """The batch that failed was larger than any that had fitted."""
    rank, shape = shortage.rank, shortage.shape
    if not (rank and shape and (shapes := rank.batch_shapes) and (before := shapes.largest_before)):
        return None
    is_telling = shapes.count >= _MANY_BATCHES or math.prod(shape) >= _MUCH_LONGER * math.prod(before)
    if not (shortage.is_on_the_largest and is_telling and rank.count >= _STEPS_TO_PEAK):
        return None
    message = f"The largest batch before it, which fitted, was {_shape(before)}."
    if math.prod(shape[1:]) <= math.prod(before[1:]):  # it has more samples, and none is longer
        whose = "the evaluation's" if shortage.phase == EVALUATION else "the"
        return _too_large(message, f"Lower {whose} batch size to {before[0]}.", before[0])
    action = f"Truncate or drop samples longer than {_shape(before[1:])}, or put the long ones in smaller batches."
    return Fix("long-batch", "one long batch ran the GPU out of memory", message, action)


def _never_fits(shortage: _Shortage) -> Fix | None:
    mib, step = shortage.mib, shortage.step
    if mib.get("requested", 0) > mib.get("total", math.inf):
        message = f"One tensor of {_size(mib['requested'])} is larger than the whole GPU."
        return _too_large(message, "Check that tensor's shape. Lower the batch size, or compute it in chunks.")
    if shortage.phase == "loading":
        action = "Load it in bf16 or quantized, and free any earlier copy; or shard it, or use a larger GPU."
        return _too_large("The weights did not fit, whatever the batch size.", action)
    if shortage.phase == EVALUATION and shortage.rank and shortage.rank.count >= _STEPS_TO_PEAK:
        action = "Lower the evaluation's batch size, run it under torch.no_grad(), and move its outputs to the CPU."
        return _too_large("The training's own steps fitted.", action)
    if shortage.phase == "optimizer" and step == 1:
        action = "Use an 8-bit or a fused optimizer, LoRA, or ZeRO or FSDP to shard its state; or a larger GPU."
        return _too_large("The optimizer's state did not fit, and a smaller batch frees little of that.", action)
    if step is None or step > (1 if shortage.is_inference else _STEPS_TO_PEAK):
        return None
    if size := _fitting_batch_size(shortage):
        message = "Only the first step fitted. Later ones also hold what it left, such as the optimizer's state."
        return _too_large(message, f"Lower the batch size to {size}, which leaves room for that.", size)
    return _too_large("How much more it needs is not known.", "Lower the batch size, or use a larger GPU.")


def _fitting_batch_size(shortage: _Shortage) -> int | None:
    """The first step's batch took at most the peak so far. This is the share of it that fits beside what stays."""
    rank, shape, mib, training = shortage.rank, shortage.shape, shortage.mib, shortage.recording.training
    if not (rank and shape and training and rank.count and rank.resting_mib and rank.peak_allocated_mib):
        return None
    if training.set_up.batch_size not in (None, shape[0]) or (rank.batch_shapes and rank.batch_shapes.largest_before):
        return None
    room_mib = mib["allocated"] + mib["unallocated"] + mib.get("free", 0) if _has_both(mib) else rank.peak_allocated_mib
    size = math.floor(shape[0] * _USABLE_SHARE * (room_mib - rank.resting_mib) / rank.peak_allocated_mib)
    return size if 0 < size < shape[0] else None


def _too_large(message: str, action: str, batch_size: int | None = None) -> Fix:
    evidence: Evidence = {"fitting_batch_size": batch_size} if batch_size else {}
    return Fix("too-large", "the GPU ran out of memory", message, action, evidence)


_FIXES: tuple[Callable[[_Shortage], Fix | None], ...] = (
    _capped,
    _other_processes,
    _leak,
    _fragmentation,
    _larger_batch,
    _outside_pytorch,
    _never_fits,
)


def _has_both(mib: dict[str, float]) -> bool:
    return "allocated" in mib and "unallocated" in mib


def _shape(shape: Sequence[int], times: str = " x ") -> str:
    return times.join(map(str, shape))


def _size(mib: float) -> str:
    return f"{gib(mib)} GiB" if mib >= 1024 else f"{mib:.0f} MiB"
