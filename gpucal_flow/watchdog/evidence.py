"""Turns what the ranks said into what is stored: a Hang, and a few short stacks."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpucal_flow.diagnosis.rules.culprits import culprits_of
from gpucal_flow.model.hang import Frame, Hang, RankState, Stack, grouped_stacks
from gpucal_flow.util.wording import clipped, printable
from gpucal_flow.watchdog.flight_recorder import DEFAULT_GROUP
from gpucal_flow.workload.frames import file_name, is_user_file

MAX_STACKS, MAX_FRAMES, MAX_NAME_CHARS = 12, 24, 100
# Another Python's, as a child's or a dump's may be.
_LIBRARY = re.compile(r".*(?:-packages|/lib(?:64)?/python3[\d.t]*)/")


class Place(NamedTuple):
    """A frame as it was read, with its whole path."""

    path: str
    line: int
    function: str


def hang_of(
    start_s: float | None, ranks: Sequence[RankState], groups: Mapping[str, list[int]], world_size: int
) -> Hang:
    """Of the process groups, only those in which some rank waits are kept."""
    waited_in = {wait.group for state in ranks for wait in state.waits_in}
    groups = {DEFAULT_GROUP: list(range(world_size)), **groups}
    return Hang(
        start_s=start_s,
        ranks=[replace(one, completed={g: n for g, n in one.completed.items() if g in waited_in}) for one in ranks],
        groups={name: members for name, members in groups.items() if name in waited_in and members},
        world_size=world_size or None,
    )


def stacks_of(stacks: Iterable[Stack], hang: Hang) -> list[Stack]:
    """Grouped: the culprits' first, then the other ranks', and then as given."""
    culprits = culprits_of(hang).reasons.keys()
    return sorted(grouped_stacks(stacks), key=lambda stack: (not culprits & stack.ranks, not stack.ranks))[:MAX_STACKS]


def frames_of(places: Iterable[Place]) -> list[Frame]:
    """The innermost frames. The user's own are kept in preference to a library's, but for the first few."""
    frames = [frame_of(place) for place in places]
    kept = sorted(range(len(frames)), key=lambda depth: depth >= MAX_FRAMES // 3 and not frames[depth].is_users)
    return [frames[depth] for depth in sorted(kept[:MAX_FRAMES])]


def frame_of(place: Place) -> Frame:
    library = _LIBRARY.match(place.path)
    file = place.path[library.end() :] if library else file_name(place.path.replace("/", os.sep))
    file, function = (printable(clipped(text, MAX_NAME_CHARS)) for text in (file, place.function))
    return Frame(file, place.line, function, not library and is_user_file(place.path))
