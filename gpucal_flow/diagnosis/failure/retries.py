"""`retry_by_cause=True`: may the work run again after this failure? One pure decision for every orchestrator."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from gpucal_flow.diagnosis.failure.signatures import BY_ID
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.recording import Recording

# The readings alone can suggest these, which is too little to give up on.
_NEED_THEIR_MESSAGE = ("gpu-out-of-memory", "shared-memory")
# The signatures of a process of the task that died.
_DEATHS = ("sigkill", "child-failed")


class RetryVerdict(NamedTuple):
    action: Literal["stop", "retry", "default"]
    """"default" keeps the user's own policy. Nothing adds to the user's number of retries."""
    reason: str
    avoid_node: bool = False


def retry_verdict(recording: Recording, findings: Sequence[Finding]) -> RetryVerdict:
    """For the profile of an attempt that failed, was killed, or was refused by its gate."""
    failure = next((finding for finding in findings if finding.id == "failure-cause"), None)
    if failure is None:
        unfit = next((f for f in findings if f.status == "fail" and f.blame == "hardware"), None)
        if unfit and recording.is_check:
            return RetryVerdict("retry", f"The check failed: {unfit.title}. A retry can help, on another node.", True)
        return RetryVerdict("default", "Its profile shows no failure, so your own retry policy holds.")
    helps = failure.evidence.get("retry_helps")
    if helps in ("yes", "elsewhere"):
        return RetryVerdict("retry", f"{failure.title}. A retry can help.", avoid_node=helps == "elsewhere")
    if helps == "no" and _is_sure_to_repeat(failure, recording):
        return RetryVerdict("stop", f"{failure.title}. That would repeat, so it is not run again.")
    return RetryVerdict("default", f"{failure.title}. That may not repeat, so your own retry policy holds.")


def job_verdict(nodes: Sequence[RetryVerdict]) -> RetryVerdict:
    """The nodes of one job run again together or not at all. Bad hardware may lie behind any other node's error."""
    return min(nodes, key=lambda verdict: (not verdict.avoid_node, verdict.action != "stop"))


def _is_sure_to_repeat(failure: Finding, recording: Recording) -> bool:
    cause, signature = failure.evidence.get("cause"), BY_ID.get(str(failure.evidence.get("signature")))
    is_named = signature is not None and signature.cause == cause
    if cause == "host-out-of-memory":  # on a shared worker, the cgroup's count of kills may be of another task's
        return is_named or recording.state == "interrupted" or (signature is not None and signature.id in _DEATHS)
    if cause == "application-xid":  # it may be another process's, or one that the work outlived
        return signature is not None and (signature.cause == "kernel-error" or signature.id == "cuda-error")
    if cause in _NEED_THEIR_MESSAGE:
        return is_named
    return cause != "exception"  # which may as well be a download that timed out
