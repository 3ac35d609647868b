"""An estimate, and how the formula makes one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from gpucal_flow.record.gpu_specs import GpuSpec
from gpucal_flow.record.plain import to_plain
from gpucal_flow.sizing import headroom
from gpucal_flow.sizing.memory.architecture import Architecture
from gpucal_flow.sizing.memory.cards import Card, advised_cards
from gpucal_flow.sizing.memory.choices import OPTIMIZERS
from gpucal_flow.sizing.memory.formula import GIB, PARTS, peak
from gpucal_flow.sizing.memory.job import Job, plan
from gpucal_flow.sizing.memory.models import Model
from gpucal_flow.sizing.memory.state import State

FORMAT, VERSION = "gpucal.estimate", 1


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Memory is in GiB, for each GPU."""

    evidence: Literal["formula", "trace"]
    model: str
    allocated_gib: float
    """The expected peak of tensors, as `torch.cuda.max_memory_allocated` would give it."""
    required_gib: float
    """What to provision: with the CUDA context, fragmentation and a margin."""
    parts: dict[str, float]
    """What `allocated_gib` is made of at its peak."""
    peak_at: str
    phases: dict[str, float]
    """`allocated_gib` of each method. The estimate is of the heaviest."""
    gpus: int = 1
    precision: str
    parameters: int
    trainable_parameters: int
    rough: bool = False
    unvalidated: list[str] = field(default_factory=list)
    """What this estimate rests on that was never compared with a run on a GPU."""
    settings: dict[str, Any]
    defaults: list[str]
    """The settings that were not given."""
    notes: list[str]
    cards: list[Card] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **to_plain(self)}


def in_gib(parts: Mapping[str, float]) -> dict[str, Any]:
    """The fields of an Estimate that follow from its parts in bytes."""
    allocated_gib = sum(parts.values()) / GIB
    return {
        "allocated_gib": round(allocated_gib, 6),
        "required_gib": round(headroom.required_gib(allocated_gib), 6),
        "parts": {name: round(parts[name] / GIB, 6) for name in PARTS if name in parts},
    }


def by_formula(model: Model, given: dict[str, Any], specs: Sequence[GpuSpec]) -> Estimate:
    shape = model.architecture
    planned = plan(shape, given)
    peaks = {job: peak(shape, job) for job in planned.phases}
    heaviest = max(peaks, key=lambda job: peaks[job].gib)
    return Estimate(
        evidence="formula",
        model=model.name,
        **in_gib(dict.fromkeys(PARTS, 0) | peaks[heaviest].parts),
        peak_at=peaks[heaviest].name,
        phases={job.method: round(moment.gib, 6) for job, moment in peaks.items()},
        gpus=heaviest.gpus,
        precision=heaviest.precision,
        parameters=shape.parameters,
        trainable_parameters=State(shape, heaviest).trainable,
        rough=model.is_rough,
        unvalidated=list(dict.fromkeys(name for job in peaks for name in _unvalidated(shape, job))),
        settings=planned.settings,
        defaults=planned.defaults,
        notes=list(dict.fromkeys([*model.notes, *planned.notes, *(n for job in peaks for n in _notes(shape, job))])),
        cards=advised_cards(shape, given, specs),
    )


def _unvalidated(model: Architecture, job: Job) -> list[str]:
    uses = {
        "GRPO": job.method == "grpo",
        "experts": model.experts > 0,
        "ZeRO": job.sharding.startswith("zero"),
        "tensor parallelism": job.sharding == "tensor",
    }
    return [name for name, used in uses.items() if used]


def _notes(model: Architecture, job: Job) -> Iterator[str]:
    state = State(model, job)
    if job.gpus > 1 and job.sharding == "none":
        yield "Without sharding, each GPU holds the whole model and its own batch."
    if job.gpus == 1 and job.sharding != "none":
        yield f"On one GPU, {job.sharding} has nothing to shard over: give --gpus."
    if job.method == "inference":
        yield "Servers such as vLLM take the whole card, and fill what is left with more cache."
        return
    if job.method == "grpo":
        trained = "adapters" if job.lora_rank else "all the weights beside a frozen copy (lora_rank trains adapters)"
        yield f"GRPO trains {trained}, on {job.sequences:,} sequences of {job.length:,} tokens at once, without vLLM."
    if OPTIMIZERS[job.optimizer].paged:
        yield "A paged optimizer's state is not counted: it moves to the host when the card is full, which is slow."
    if job.optimizer == "adamw" and state.trains_all:
        yield "adamw is the fused kernel. For torch.optim.AdamW without fused=True, choose adamw-foreach."
