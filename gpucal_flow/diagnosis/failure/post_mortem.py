"""The `failure-cause` finding: why the work most likely failed, and whether a retry can help."""

import textwrap
from collections.abc import Sequence

from gpucal_flow.diagnosis.failure.causes import CAUSES, RETRY_ADVICE
from gpucal_flow.diagnosis.failure.inference import FailedRun, InferredCause, failed_run, infer_cause
from gpucal_flow.model.findings import Finding, has_failed
from gpucal_flow.model.recording import Recording

_MAX_QUOTED_CHARS = 160
_ENDINGS = {"sigkill": "The task was killed", "stopped": "The task was stopped", "segfault": "The work crashed"}


def failure_cause(recording: Recording, findings: Sequence[Finding]) -> list[Finding]:
    """One finding if the work failed or was killed, and otherwise none."""
    if not has_failed(recording):
        return []
    run = failed_run(recording, findings)
    return [_finding(run, infer_cause(run))]


def _finding(run: FailedRun, inferred: InferredCause) -> Finding:
    cause, root, signature = CAUSES[inferred.cause], run.root, run.signature
    title = (
        _ENDINGS["sigkill"] if run.was_killed else _ENDINGS.get(signature.id if signature else "", "The work failed")
    )
    because = inferred.because or cause.because
    title += f", most likely because {because}" if because else "; the cause is unknown"
    title = f"gpucal stopped the work because {because}" if "stopped_on" in inferred.evidence else title
    action = inferred.action or (signature.action if signature and signature.cause == inferred.cause else None)
    retry_helps = inferred.retry_helps or cause.retry_helps
    retry = "" if inferred.cause == "exception" else RETRY_ADVICE.get(retry_helps, "")
    evidence = {"cause": inferred.cause, "retry_helps": retry_helps, **inferred.evidence}
    evidence |= {"signature": signature.id} if signature else {}
    evidence |= {"rank": root.rank} if root and root.rank is not None else {}
    message, action = f"{_quoted(run)} {inferred.message}".strip(), f"{retry} {action or cause.action}".strip()
    return Finding("failure-cause", "fail", title, message, action, cause.blame, inferred.subject, evidence, "failure")


def _quoted(run: FailedRun) -> str:
    """The root error, unless the page's line on how the work ended has it already."""
    root, error = run.root, " ".join((run.recording.error or "").split())
    if root is None or (error[:100] in root.text and root.rank is None):
        return ""
    who = "The underlying error was" if root.rank is None else f"Rank {root.rank} ended with"
    return f'{who} "{textwrap.shorten(root.text, _MAX_QUOTED_CHARS, placeholder=" ...")}".'
