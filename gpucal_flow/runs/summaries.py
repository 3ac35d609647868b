"""From a stored profile to its TaskSummary. The totals of one that ended are taken as they were stored."""

from collections.abc import Mapping
from typing import Any

from gpucal_flow.loading import load
from gpucal_flow.model import codec
from gpucal_flow.model.findings import Finding, ranked
from gpucal_flow.model.recording import Context, Recording
from gpucal_flow.model.task_summary import TaskSummary
from gpucal_flow.model.totals import Analysis
from gpucal_flow.result import Profile, recording_of

UNNAMED = "unnamed"


def summary_of(document: object, source: str, *, name: str = UNNAMED) -> TaskSummary | None:
    """None for a health check's result. Raises GpucalError for what `load` would refuse.

    `name` is the step's, if the profile does not name its task.
    """
    if isinstance(document, Mapping) and is_self_contained(document):
        recording, findings = codec.decode(codec.brief(document))
        if analysis := codec.decode_analysis(document):
            return _summary(recording, findings, analysis, source, name)
    return summary_of_profile(load(document), source, name=name)


def summary_of_profile(profile: Profile, source: str, *, name: str = UNNAMED) -> TaskSummary | None:
    analysis = Analysis(profile.totals, profile.recommendation)
    return _summary(recording_of(profile), profile.findings, analysis, source, name)


def is_self_contained(document: Mapping[str, Any]) -> bool:
    """Whether its figures stand without its readings. A killed task's cause and advice are worked out from them."""
    is_whole = document.get("totals") is not None and "recommendation" in document
    return is_whole and document.get("state") in ("finished", "failed")


def _summary(
    recording: Recording, findings: list[Finding], analysis: Analysis, source: str, name: str
) -> TaskSummary | None:
    if recording.is_check:
        return None
    flow, run, step = _place(recording.context) or (None, source, recording.context.task or name)
    device = recording.devices[-1] if recording.devices else None
    return TaskSummary(
        source=source,
        flow=flow,
        step=step,
        run=run,
        context=recording.context,
        state=recording.state,
        simulated=recording.simulated,
        started_at=recording.started_at,
        duration_s=recording.duration_s,
        host=recording.host.name,
        gpu=device.name if device else None,
        vendor=device.vendor if device else None,
        totals=analysis.totals,
        recommendation=analysis.recommendation,
        findings=ranked(finding for finding in findings if finding.status in ("warn", "fail")),
    )


def _place(context: Context) -> tuple[str, str, str] | None:
    """The flow, the run and the step. An Airflow task has an index only if mapped, and its run is free text."""
    parts = (context.task or "").split("/")
    if not context.orchestrator or len(parts) < 3:
        return None
    if len(parts) > 3 and (context.orchestrator == "metaflow" or parts[-1].isdecimal()):
        parts.pop()
    return parts[0], "/".join(parts[1:-1]), parts[-1]
