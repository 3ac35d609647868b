"""What is kept of a time without progress: the stacks, and what each rank waited in. Field names are stored keys."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Frame:
    file: str
    """The name alone of a file of the user's, or a library's path within its packages' folder."""
    line: int
    function: str
    is_users: bool = False


@dataclass(frozen=True)
class Stack:
    """Threads that stood at the same place."""

    ranks: list[int] = field(default_factory=list)
    """The ranks whose main thread this is. Empty for other threads, and for processes that are no rank."""
    frames: list[Frame] = field(default_factory=list)
    """The innermost first."""
    label: str = ""
    """Whose it is, in words, such as "ranks 0, 2, 3" or "2 workers of rank 1"."""

    @property
    def users_frame(self) -> Frame | None:
        """The innermost frame of the user's own code."""
        return next((frame for frame in self.frames if frame.is_users), None)


@dataclass(frozen=True)
class Collective:
    """A collective, send or receive that a rank has entered and not completed."""

    name: str
    group: str | None = None
    """The process group's name. None if only the rank's stack shows it."""
    seq: int | None = None
    """Its number among the group's collectives. None for a send or a receive."""
    peer: int | None = None
    """The other rank of a send or a receive."""


@dataclass(frozen=True)
class RankState:
    rank: int
    waits_in: list[Collective] = field(default_factory=list)
    """The oldest of each process group, the oldest first."""
    completed: dict[str, int] = field(default_factory=dict)
    """By process group, the number of the last collective that it is known to have completed."""
    holds_gil: bool = False


@dataclass(frozen=True)
class Hang:
    """The latest time in which the work made no progress for `hang_after_s`."""

    start_s: float | None = None
    """None for flight-recorder dumps, which do not say."""
    end_s: float | None = None
    """When the work moved again, if it did."""
    ranks: list[RankState] = field(default_factory=list)
    """Those that were seen. The others are on other nodes, have exited, or left no dump."""
    groups: dict[str, list[int]] = field(default_factory=dict)
    """The members of the process groups in which a rank waits, where they are known."""
    world_size: int | None = None
    holds_gil: bool = False
    """Some process held the GIL throughout, whether it is a rank or not."""
