"""From a stored profile to its TaskSummary. The totals of one that ended are taken as they were stored."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpucal_flow.loading import load
from gpucal_flow.model import codec
from gpucal_flow.model.findings import ranked
from gpucal_flow.model.idle_lines import IdleLine
from gpucal_flow.model.plain import from_plain
from gpucal_flow.model.recording import Context
from gpucal_flow.model.task_summary import TaskSummary
from gpucal_flow.model.totals import Analysis, Totals
from gpucal_flow.result import Profile
from gpucal_flow.util.errors import GpucalError

UNNAMED = "unnamed"
_UNNAMED = Context(task=UNNAMED)
_SUMS = ("held_gpu_s", "idle_gpu_s", "usd", "idle_usd")


def summary_of(document: object, source: str, *, unnamed: Context = _UNNAMED) -> TaskSummary:
    """Raises GpucalError for what `load` would refuse. `unnamed` names the task, if the profile does not."""
    if not isinstance(document, Mapping):
        raise GpucalError("not a gpucal profile: it is not a JSON object")
    return _summary(document if is_self_contained(document) else load(document).to_dict(), source, unnamed)


def summary_of_profile(profile: Profile, source: str) -> TaskSummary:
    return _summary(profile.to_dict(), source, _UNNAMED)


def is_self_contained(document: Mapping[str, Any]) -> bool:
    """Whether its figures stand without its readings. A killed task's cause and advice are worked out from them."""
    is_whole = document.get("totals") is not None and "recommendation" in document
    return is_whole and document.get("state") in ("finished", "failed")


def _summary(document: Mapping[str, Any], source: str, unnamed: Context) -> TaskSummary:
    brief = codec.brief(document)
    recording, findings = codec.decode(brief)
    analysis = codec.decode_analysis(brief) or Analysis(Totals())
    if negative := [name for name in _SUMS if (getattr(analysis.totals, name) or 0) < 0]:
        raise GpucalError(f"damaged profile: totals.{negative[0]} is negative")
    context = recording.context
    if not context.task:
        context = replace(context, orchestrator=unnamed.orchestrator, task=unnamed.task)
    flow, run, step = _place(context) or (None, context.job_id or source, str(context.task))
    device = recording.devices[-1] if recording.devices else None
    return TaskSummary(
        source=source,
        flow=flow,
        step=step,
        run=run,
        context=context,
        state=recording.state,
        simulated=recording.simulated,
        started_at=recording.started_at,
        duration_s=recording.duration_s,
        host=recording.host.name,
        gpu=device.name if device else None,
        vendor=device.vendor if device else None,
        gpu_hosts={one.uuid: one.host or recording.host.name for one in recording.devices},
        is_check=recording.is_check,
        nodes=recording.hosts,
        totals=analysis.totals,
        recommendation=analysis.recommendation,
        findings=ranked(findings),
        idle_lines=from_plain(list[IdleLine], brief.get("idle_lines", []), "idle_lines"),
    )


def _place(context: Context) -> tuple[str, str, str] | None:
    """The flow, the run and the step. An Airflow task has an index only if mapped, and its run is free text."""
    parts = (context.task or "").split("/")
    if not context.orchestrator or len(parts) < 3:
        return None
    if len(parts) > 3 and (context.orchestrator == "metaflow" or parts[-1].isdecimal()):
        parts.pop()
    return parts[0], "/".join(parts[1:-1]), parts[-1]
