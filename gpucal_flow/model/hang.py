"""What is kept of a time without progress: the stacks, and what each rank waited in. Field names are stored keys."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gpucal_flow.util.wording import number_ranges

MAX_RANKS = 2**17
_MAX_RUNS = 16
# In the finding's message, what comes after this quotes the stacks, and is cut off when they are redacted.
STACKS_LEAD = "Stacks: "


@dataclass(frozen=True)
class Frame:
    file: str
    """The name alone of a file of the user's, or a library's path within its packages' folder."""
    line: int
    function: str
    is_users: bool = False

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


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
    is_busy: bool = False
    """What the others wait for has shown signs of work, so it may only be slow."""


def grouped_stacks(stacks: Iterable[Stack]) -> list[Stack]:
    """Ranks with the same frames as one Stack, in the order given. Those of no rank stay as they are."""
    found: dict[object, Stack] = {}
    for stack in stacks:
        key = tuple(stack.frames), None if stack.ranks else stack.label
        ranks = sorted({*stack.ranks, *found.get(key, stack).ranks})
        found[key] = Stack(ranks, stack.frames, rank_list(ranks) if ranks else stack.label)
    return list(found.values())


def joined(hangs: Sequence[Hang]) -> Hang:
    """The hangs of a job's nodes, on one clock, as one. It stands while any of them does."""
    ends_s = [hang.end_s for hang in hangs if hang.end_s is not None]
    return Hang(
        start_s=min((hang.start_s for hang in hangs if hang.start_s is not None), default=None),
        end_s=max(ends_s) if len(ends_s) == len(hangs) else None,
        ranks=[rank for hang in hangs for rank in hang.ranks],
        groups={name: members for hang in hangs for name, members in hang.groups.items()},
        world_size=max(hang.world_size or 0 for hang in hangs) or None,
        holds_gil=any(hang.holds_gil for hang in hangs),
        is_busy=any(hang.is_busy for hang in hangs),
    )


def rank_list(ranks: Sequence[int]) -> str:
    """The ranks as text, such as "rank 3" or "ranks 0-7, 9, 10"."""
    words = number_ranges(ranks)
    more = ", ..." if len(words) > _MAX_RUNS else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(words[:_MAX_RUNS])}{more}"
