"""What to say of a hang that a watchdog saw, or that flight-recorder dumps show."""

from collections.abc import Sequence
from typing import NamedTuple

from gpucal_flow.diagnosis.rules.culprits import Culprits, Reason, culprits_of
from gpucal_flow.model.findings import Evidence
from gpucal_flow.model.hang import STACKS_LEAD, Hang, Stack, rank_list
from gpucal_flow.util.grouping import grouped

_MAX_NAMED_STACKS = 3
# For one rank, and for several.
_REASONS: dict[Reason, tuple[str, str]] = {
    "absent": ("has not entered what its peers wait in", "have not entered what their peers wait in"),
    "stalled": (
        "has not completed a collective that its peers have, so its GPU has stopped",
        "have not completed a collective that their peers have, so their GPUs have stopped",
    ),
    "mismatched": ("called a different collective", "called a different collective"),
    "holds-gil": ("holds the GIL", "hold the GIL"),
}
_ACTIONS: dict[Reason, str] = {
    "absent": "Find what keeps {0} from the collective, such as a branch, a lock or a short shard of data.",
    "stalled": "Look for a CUDA error or an Xid in the log of {0}, and run gpucal check on that node.",
    "mismatched": "Make every rank call the same collectives in one order. TORCH_DISTRIBUTED_DEBUG=DETAIL checks it.",
    "holds-gil": "Find the compiled call that does not return in {0}.",
}


class HangText(NamedTuple):
    waits_for: str
    """For the end of a title, such as ", waiting for rank 3"."""
    message: str
    action: str
    evidence: Evidence


def described(hang: Hang, stacks: Sequence[Stack], by_readings: tuple[str, Evidence] | None) -> HangText:
    """`by_readings` is what the GPUs' readings say of it, which counts where the ranks name no culprit."""
    culprits = culprits_of(hang)
    said, evidence = _of_ranks(culprits, hang), Evidence()
    is_from_dumps = hang.start_s is None
    # Dumps are of the whole job, so ranks that left none are all that the others can be waiting for.
    ranks = list(culprits.reasons) or (culprits.unseen if is_from_dumps else [])
    if ranks:
        evidence["culprit_ranks"] = _numbers(ranks)
    elif by_readings:
        said.append(by_readings[0])
        evidence |= by_readings[1]
    if is_from_dumps and culprits.unseen:
        evidence["missing_ranks"] = _numbers(culprits.unseen)
    places = [(stack, frame) for stack in stacks if (frame := stack.users_frame)]
    places.sort(key=lambda place: not (place[0].ranks and _is_to_blame(place[0], evidence)))
    if places:  # last, where redacting looks for it
        named = (f"{stack.label} at {frame}" for stack, frame in places[:_MAX_NAMED_STACKS])
        said.append(f"{STACKS_LEAD}{'; '.join(named)}.")
        if _is_to_blame(places[0][0], evidence):
            evidence |= {"file": places[0][1].file, "line": places[0][1].line}
    action = " ".join(_ACTIONS[reason].format(rank_list(some)) for reason, some in _by_reason(culprits).items())
    waits_for = f", waiting for {rank_list(ranks)}" if ranks else ""
    return HangText(waits_for, " ".join(said), action or _without_a_culprit(culprits, stacks), evidence)


def _is_to_blame(stack: Stack, blamed: Evidence) -> bool:
    """A rank that only waits is not."""
    return not stack.ranks or str(stack.ranks[0]) in str(blamed.get("culprit_ranks")).split(",")


def _of_ranks(culprits: Culprits, hang: Hang) -> list[str]:
    """Sentences on who waits for whom."""
    said = []
    if waiting := culprits.waiting:
        several = len({s.waits_in[0].name for s in hang.ranks if s.waits_in and s.rank not in culprits.reasons}) > 1
        what = f"collectives such as {culprits.collective}" if several else culprits.collective
        said.append(f"{rank_list(waiting).capitalize()} {'wait' if waiting[1:] else 'waits'} in {what}.")
    elif hang.start_s is not None:
        said.append("No step has ended, and the task's processes have stood still.")
    for reason, ranks in _by_reason(culprits).items():
        said.append(f"{rank_list(ranks).capitalize()} {_REASONS[reason][len(ranks) > 1]}.")
    if hang.is_busy:
        said.append("There are signs of work meanwhile, so it may only be slow, and stop_on leaves it running.")
    holding = sorted(state.rank for state in hang.ranks if state.holds_gil)
    if hang.holds_gil and "holds-gil" not in culprits.reasons.values():
        said.append(f"One call in {rank_list(holding) if holding else 'a process'} has held the GIL throughout.")
    if culprits.unseen and hang.start_s is None:
        said.append(f"There is no dump from {rank_list(culprits.unseen)}.")
    elif culprits.unseen and not culprits.reasons:
        said.append(f"Not seen here, so on another node or exited: {rank_list(culprits.unseen)}.")
    return said


def _by_reason(culprits: Culprits) -> dict[Reason, list[int]]:
    return grouped(culprits.reasons, culprits.reasons.__getitem__)


def _without_a_culprit(culprits: Culprits, stacks: Sequence[Stack]) -> str:
    if culprits.unseen:
        return f"Look at {rank_list(culprits.unseen)}: in the log, and in the profile of its node."
    if culprits.waiting:
        return f"{_ACTIONS['mismatched']} If they do, test the links with gpucal bench."
    first = "Start from the stacks." if stacks else "Read the end of the log."
    return f"{first} If the work is only slow there, raise hang_after_s."


def _numbers(ranks: list[int]) -> str:
    return ",".join(map(str, ranks))
