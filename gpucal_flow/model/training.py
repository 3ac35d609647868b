"""What a training or inference loop did: its steps, their phases, and the regions that its author marked."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpucal_flow.model.batch_shapes import BatchShapes
from gpucal_flow.model.set_up import SetUp

PHASES = ("data", "forward", "backward", "optimizer", "other")
# Regions that need no mark. As phases, both are part of "other".
EVALUATION, CHECKPOINT = "evaluation", "checkpoint"
# Fewer steps than this give no diagnosis from their times.
MIN_STEPS = 50
# The same for inference, where the cure is often fewer and larger batches.
MIN_BATCHES = 10


@dataclass(frozen=True, kw_only=True)
class Generation:
    """All the calls of transformers' `generate`. Prefill lasts until the first token's logits; the rest is decode."""

    calls: int
    prefill_s: float
    decode_s: float
    prompt_tokens: int
    new_tokens: int
    decode_tokens_per_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class Reloads:
    """A model that was loaded again with the weights that it had before."""

    count: int
    """Not counting the first load."""
    lost_s: float
    """From the last model call before each of those loads to the first after it."""
    model: str
    """The name of its class."""
    place: str | None = None
    """The "file:line" that builds it."""


@dataclass(frozen=True, kw_only=True)
class Inference:
    """What went through the models of a loop that does not learn."""

    has_marked_steps: bool = False
    """Its steps are calls of `gc.step()`, and not the batches that we found."""
    items: int = 0
    tokens: int | None = None
    """Those read and those generated, without the inputs' padding."""
    tokens_per_s: float | None = None
    padding_share: float | None = None
    """Of the input tokens, by the attention masks."""
    padded_length: int | None = None
    """The length of every batch's mask, if they all had the same."""
    place: str | None = None
    """The "file:line" that calls the model."""
    generation: Generation | None = None
    reloads: Reloads | None = None


@dataclass(frozen=True, kw_only=True)
class Steps:
    """Times leave the first steps out, which compile and warm up; they are None until later ones end."""

    kind: Literal["training", "inference"] = "training"
    count: int = 0
    """Completed optimizer steps, batches of inference, or calls of `gc.step()`."""
    mean_s: float | None = None
    p50_s: float | None = None
    p90_s: float | None = None
    phases_s: dict[str, float] = field(default_factory=dict)
    """The mean time that a step spends in each of PHASES."""
    clock: str = "host"
    """"cuda" when the steps and their phases were timed on the GPU."""
    samples_per_s: float | None = None
    flops_per_step: float | None = None
    """Estimated from the parameters and the tokens, for a dense transformer."""
    first_s: float | None = None
    """When the first step ended, from the start of the run."""
    last_s: float | None = None
    peak_allocated_mib: float | None = None
    peak_reserved_mib: float | None = None
    allocation_retries: int | None = None
    inference: Inference | None = None

    @property
    def min_count(self) -> int:
        """How many steps it takes to judge by their times."""
        return MIN_BATCHES if self.kind == "inference" else MIN_STEPS


@dataclass(frozen=True)
class Stalls:
    """Steps that took many times the usual, as when a checkpoint is written or an epoch begins."""

    count: int
    lost_s: float
    every_steps: int | None = None
    """The usual distance between two, if they keep one."""
    phase: str | None = None
    """Where most of that time went: one of PHASES, or a region's name. None for GPU work of an unknown phase."""


@dataclass(frozen=True, kw_only=True)
class Rank(Steps):
    """One process that trains or infers."""

    rank: int | None = None
    gpu: str | None = None
    """The UUID of its GPU."""
    stalls: Stalls | None = None
    longest_s: float | None = None
    allocated_mib: list[float] = field(default_factory=list)
    """The allocator's level between steps, at evenly spaced steps of the run."""
    resting_mib: float | None = None
    """The last such level that was read, in the warm-up too."""
    batch_shapes: BatchShapes | None = None
    is_evaluating: bool = False
    """It was last seen amid a loader's pass that no backward pass learns from."""


@dataclass(frozen=True)
class Region:
    """All the blocks that `gc.phase()` gave one name, or all the evaluations or checkpoints."""

    name: str
    count: int
    total_s: float
    spans_s: list[list[float]] = field(default_factory=list)
    """[start, end] of each block. When there are many, neighbours are joined."""
    steps: int = 0
    is_open: bool = False


@dataclass(frozen=True, kw_only=True)
class Training(Steps):
    """The ranks as one job: the median rank's times, all ranks' samples, and the fullest rank's memory."""

    ranks: list[Rank] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    set_up: SetUp = field(default_factory=SetUp)
    gap: str | None = None
    """Why phases are missing."""


def peers(ranks: Sequence[Rank]) -> list[Rank]:
    """The ranks that worked together with the one that made the most steps. A task may run several jobs.

    One that trains comes before any that infers. Workers that infer need no rank to be one job.
    """
    lead = max(ranks, key=lambda rank: (rank.kind == "training" and rank.count > 0, rank.count), default=None)
    if lead is None:
        return []
    start_s, end_s = lead.first_s or 0, lead.last_s or 0
    together = [r for r in ranks if r.kind == lead.kind and (r.first_s or 0) <= end_s and start_s <= (r.last_s or 0)]
    if lead.rank is None:
        return (together if lead.kind == "inference" else None) or [lead]
    return list({**{rank.rank: rank for rank in together if rank.rank is not None}, lead.rank: lead}.values())
