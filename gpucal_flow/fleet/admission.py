"""Whose result counts. A node passes only on one whole, real result of this screening."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from gpucal_flow.fleet.results import NodeResult
from gpucal_flow.model.findings import Finding
from gpucal_flow.util.wording import duration

ANY_SCREENING = "any"
# Long enough to screen overnight and read the answer in the morning.
MAX_AGE_S = 24 * 3600.0
_AGAIN = "Check it again."
_MAX_LISTED_FILES = 5


@dataclass(frozen=True, kw_only=True)
class Screening:
    now: datetime
    id: str | None = None
    """None stands for the newest result's."""
    max_age_s: float = MAX_AGE_S
    expected: Sequence[str] | None = None
    one_per_host: bool = True
    """False for an orchestrator's tasks, of which several may share a host."""


def resolved(screening: Screening, results: Iterable[NodeResult]) -> Screening:
    """The screening with its id filled in from the newest result. It is still None if that has none."""
    if screening.id is not None:
        return screening
    read = (result for result in results if result.was_read)
    newest = max(read, key=lambda result: (not result.simulated, _made_at(result) or screening.now), default=None)
    return replace(screening, id=newest.screening_id if newest else None)


def staleness(result: NodeResult, screening: Screening) -> str | None:
    """Why a result is not this screening's, if it is not."""
    if screening.id not in (ANY_SCREENING, result.screening_id):
        theirs, ours = (repr(one) if one else "one with no id" for one in (result.screening_id, screening.id))
        return f"Its screening is {theirs}, and this is {ours}."
    made_at = _made_at(result)
    if made_at and (age_s := (screening.now - made_at).total_seconds()) > screening.max_age_s:
        return f"It is {duration(age_s)} old, and the limit is {duration(screening.max_age_s)}."
    return None


def rejection(results: Sequence[NodeResult], screening: Screening, *, among_real: bool) -> Finding | None:
    """Why a node's results do not count. It should have exactly one."""
    result = results[0]

    def rejected(check: str, title: str, message: str, action: str = _AGAIN) -> Finding:
        return Finding(check, "fail", title, message, action, subject=result.name, evidence={"source": result.source})

    if len(results) > 1:
        sources = ", ".join(str(one.source) for one in results[:_MAX_LISTED_FILES])
        message = f"There are {len(results)}: {sources}{', ...' if len(results) > _MAX_LISTED_FILES else '.'}"
        return rejected("duplicate-result", "More than one result", message, "Remove all but the right one.")
    if result.missing_reason:
        return rejected(
            "never-reported", "Never reported", result.missing_reason, "See whether it is up, or its check hung."
        )
    if result.unseen_reason:
        title, action = "The join cannot see its result", "Store the check there, or name its artifact in @gpu_fleet."
        return replace(rejected("result-not-visible", title, result.unseen_reason, action), status="unknown")
    if result.read_error:
        return rejected("unreadable-result", "The result cannot be read", f"{result.source}: {result.read_error}.")
    if reason := staleness(result, screening):
        action = "Check it again, with the same screening id as the others and the roll-up."
        return rejected("stale-result", "The result is from another screening", reason, action)
    if result.simulated and among_real:
        message = "Its GPUs were not measured, and the other nodes' were."
        action = "Check it again without GPUCAL_SIMULATE or GPUCAL_PROBE_DEVICE."
        return rejected("simulated-result", "The result is simulated", message, action)
    if result.state in ("running", "interrupted"):
        return rejected("unfinished-result", "The check did not finish", f"{result.source} holds only a snapshot.")
    return None


def _made_at(result: NodeResult) -> datetime | None:
    """When it was made, by the earlier of two clocks, so that neither a fast clock nor a copy makes it seem new."""
    return min(filter(None, (result.ended_at, result.stored_at)), default=None)
