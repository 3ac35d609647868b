"""The shapes of a process's batches, which explain running out of memory. Field names are the stored keys."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class BatchShapes:
    """Each shape is that of a batch's first tensor."""

    count: int
    last: list[int]
    largest: list[int]
    """The first with the most elements."""
    since_largest: int
    """How many batches came after it."""
    largest_before: list[int] = field(default_factory=list)
    """The largest of those that came before it. Empty if it was the first."""
