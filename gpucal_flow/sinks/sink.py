"""What a destination must provide."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from gpucal_flow.result import Profile

Delivery = Literal["parallel", "ordered", "inline", "background"]
"""How a sink gets the final profile.

"parallel": on a thread of its own, beside the other sinks. This is what a new destination wants.
"ordered": on a thread of its own, once the sinks listed before it have finished or timed out.
"inline": as "ordered", but on the task's thread, so with no timeout. Only for a channel that belongs to that thread.
"background": on a thread of its own, before all others, and nothing waits for it but the task's end, briefly.
"""


class Sink(Protocol):
    """A destination for profiles. It needs no error handling, timeout or lock of its own."""

    @property
    def name(self) -> str:
        """Completes the warning "could not write ..."."""

    @property
    def is_live(self) -> bool:
        """Whether it also gets snapshots while the work runs, always on a thread of its own."""

    @property
    def delivery(self) -> Delivery: ...

    def write(self, profile: Profile, /) -> object:
        """Store the profile. Calls never overlap, and the final profile comes last."""


@dataclass(frozen=True)
class FunctionSink:
    """A Sink that is one function."""

    name: str
    write: Callable[[Profile], object]
    delivery: Delivery = "parallel"
    is_live: bool = False
