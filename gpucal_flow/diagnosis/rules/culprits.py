"""Which ranks a hung job waits for, from what each rank has entered and completed."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from gpucal_flow.model.hang import MAX_RANKS, Collective, Hang, RankState

Reason = Literal["absent", "stalled", "mismatched", "holds-gil"]
"""It has not entered what its peers wait in; has not completed what they have; called another collective; or is only
known to hold the GIL."""
_POINT_TO_POINT = ("send", "recv")


@dataclass(frozen=True)
class Culprits:
    reasons: dict[int, Reason]
    """By rank, in order."""
    waiting: list[int]
    """The other ranks that wait in a collective."""
    collective: str | None
    """The commonest of those that they wait in."""
    unseen: list[int]
    """Ranks of the job of which nothing is known."""


def culprits_of(hang: Hang) -> Culprits:
    ranks = {state.rank: state for state in hang.ranks}
    waits = {wait for state in ranks.values() for wait in state.waits_in}
    members = {wait: _members(wait, ranks, hang) for wait in waits}
    absent = {wait: [one for one in members[wait] if not _has_entered(one, wait)] for wait in waits}
    reasons: dict[int, Reason] = {one.rank: "absent" for some in absent.values() for one in some if not one.waits_in}
    for state in ranks.values():
        # All that it has enqueued since is behind its oldest, so only that one can be its own fault.
        for oldest in state.waits_in[:1]:
            if not absent[oldest] and any(_has_completed(one, oldest) for one in members[oldest]):
                reasons[state.rank] = "stalled"
    reasons = reasons or dict.fromkeys(_mismatched(ranks), "mismatched")
    if not reasons and not all(state.holds_gil for state in ranks.values()):
        reasons = {state.rank: "holds-gil" for state in ranks.values() if state.holds_gil}
    waiting = [state for _, state in sorted(ranks.items()) if state.waits_in and state.rank not in reasons]
    names = Counter(state.waits_in[0].name for state in waiting)
    return Culprits(
        dict(sorted(reasons.items())),
        [state.rank for state in waiting],
        next((name for name, _ in names.most_common(1)), None),
        [rank for rank in range(min(hang.world_size or 0, MAX_RANKS)) if rank not in ranks],
    )


def _members(wait: Collective, ranks: Mapping[int, RankState], hang: Hang) -> list[RankState]:
    """The seen ranks that it needs. gloo does not list a group's, so those that have used the group stand in."""
    listed = [wait.peer] if wait.peer is not None else hang.groups.get(wait.group or "")
    if listed:
        return [ranks[rank] for rank in listed if rank in ranks]
    users = [state for state in ranks.values() if wait.group in state.completed]
    is_the_first = wait.seq is None or wait.seq <= 1
    return list(ranks.values()) if is_the_first and all(_has_entered(one, wait) for one in users) else users


def _has_completed(state: RankState, wait: Collective) -> bool:
    return wait.seq is not None and state.completed.get(wait.group or "", -1) >= wait.seq


def _has_entered(state: RankState, wait: Collective) -> bool:
    return _has_completed(state, wait) or any((one.group, one.seq) == (wait.group, wait.seq) for one in state.waits_in)


def _mismatched(ranks: Mapping[int, RankState]) -> list[int]:
    """Those that called another collective than most of their group did, at the same turn."""
    turns: dict[object, dict[int, str]] = {}
    for state in ranks.values():
        for wait in state.waits_in:
            if wait.name not in _POINT_TO_POINT:
                turns.setdefault((wait.group, wait.seq), {})[state.rank] = wait.name
    odd = []
    for names in turns.values():
        usual, count = Counter(names.values()).most_common(1)[0]
        odd += [rank for rank, name in names.items() if name != usual and 2 * count > len(names)]
    return odd
