"""How a training or inference job is set up. One record with two readers: the running job, and its source."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class SetUp:
    """None means that a reader could not tell, and no advice is drawn from it."""

    trainer: str | None = None
    """"transformers" or "lightning", whose arguments have names of their own; None for a plain loop.

    An inference may also have "pipeline" or "sentence-transformers".
    """
    device: str | None = None
    """Such as "cuda" or "cpu"."""

    # The training set's DataLoader, or that of the inference.
    batch_size: int | None = None
    loader_workers: int | None = None
    pin_memory: bool | None = None
    persistent_workers: bool | None = None
    prefetch_factor: int | None = None

    precision: str | None = None
    """One of "fp32", "fp16", "bf16", "fp16-mixed" and "bf16-mixed"."""
    deprecated_amp: bool | None = None
    """It uses torch.cuda.amp's autocast or GradScaler."""
    tf32: bool | None = None
    """For matrix products."""
    convolutions: bool | None = None
    cudnn_benchmark: bool | None = None
    compiled: bool | None = None

    parallel: str | None = None
    """One of "none", "data-parallel", "ddp", "fsdp" and "deepspeed"."""
    backend: str | None = None
    world_size: int | None = None

    autograd: bool | None = None
    """In inference: the model's calls record a graph, which nothing differentiates."""
    optimizer: str | None = None
    checkpointing: bool | None = None
    lora: bool | None = None
    parameters: int | None = None
    trainable_parameters: int | None = None

    places: dict[str, str] = field(default_factory=dict)
    """By field name, the "file:line" that decides it."""
