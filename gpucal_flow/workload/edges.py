"""An edge: one moment of a training loop, as the hooks and the marks queue it for the Timeline."""

from typing import Any


class Stamp:
    """When the GPU reached an edge, on the host's clock. `t_s` is None until that is known."""

    __slots__ = ("t_s", "weight")

    def __init__(self, t_s: float | None, weight: float) -> None:
        self.t_s = t_s
        self.weight = weight
        """How many steps this one stands for, if all its edges are stamped, and otherwise 0."""


Edge = tuple[str, str, float, int, Any, Stamp | None]
"""What happened, to a span of which name, when the host got there, on which thread, a detail, and the GPU's time."""

ENTER = "enter"
"""Opens a span. A fetch's detail is its iterator's id, or what kind of pass over a loader it starts."""
LEAVE = "leave"
"""Closes a span. A fetch's detail is the size of its batch, 0 if that is unknown, or EXHAUSTED."""
STEP = "step"
"""Ends a step. Its detail, if given, stands in for the batches' samples."""
LAST_LEAVE = "last leave"
"""LEAVE and STEP at once."""
RESTART = "restart"
"""Forgets the step under way."""
REGION = "region"
"""A region that the user marked has closed. Its detail is how long it took."""
CALLED, PREFILLED, RETURNED = "called", "prefilled", "returned"
"""A model's call in an inference: its start, the end of `generate`'s prefill, and its end."""
EVALUATED = "evaluated"
"""Ends a call in an evaluation that has no loader. Its detail is when that began, or None if it was told of already."""

NEW_PASS, NEW_PASS_WITHOUT_GRAD, EXHAUSTED = -1, -2, -3
