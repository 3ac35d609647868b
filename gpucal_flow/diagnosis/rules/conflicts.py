"""Advice that another finding contradicts. Each rule sees only the readings, so this is settled after them all."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpucal_flow.diagnosis.rules.idleness import SPREAD_THE_WORK
from gpucal_flow.diagnosis.rules.saturation import FUSE_KERNELS
from gpucal_flow.model.findings import Finding
from gpucal_flow.sizing.advice.host_usage import LOADER_FINDINGS
from gpucal_flow.sizing.advice.usage import is_a_fault

# The accuracy of a line's idle time.
_SAME_LOSS = 0.25
# By a finding's id, the action that is left of its own.
_NO_MORE_GPU_MEMORY = {"memory-underused": None, "batch-of-one": None, "sms-idle": FUSE_KERNELS}
_NO_MORE_RAM = dict.fromkeys((*LOADER_FINDINGS, "pin-memory", "idle-line"))
_ONE_FIX_FOR_MEMORY = dict.fromkeys(("memory-near-limit", "memory-fragmented", "memory-leak"))
_NO_CUT = {**_NO_MORE_GPU_MEMORY, "gpu-unused": SPREAD_THE_WORK, "gpu-idle": None}

# By a finding's id and, for a failure, its cause.
_RULED_OUT_BY: dict[tuple[str, object], Mapping[str, str | None]] = {
    ("hang", None): {**_NO_CUT, "idle-line": None},
    ("batch-of-one", None): {"memory-underused": None},
    ("idle-line", None): {"step-overhead": None},
    ("memory-leak", None): _NO_MORE_GPU_MEMORY,
    ("failure-cause", None): _NO_CUT,
    ("failure-cause", "host-out-of-memory"): _NO_MORE_RAM,
    ("failure-cause", "shared-memory"): _NO_MORE_RAM,
}


def without_conflicts(findings: Sequence[Finding]) -> list[Finding]:
    """The findings without contradicted actions. The one about a failure, or about running out, keeps its own."""
    keys = [(finding.id, cause) for finding in findings for cause in (None, finding.evidence.get("cause"))]
    actions = {name: action for key in keys for name, action in _RULED_OUT_BY.get(key, {}).items()}
    causes = [finding.evidence for finding in findings if finding.id == "failure-cause"]
    if any(cause.get("likely_reason") or cause.get("fragmented_mib") for cause in causes):
        actions |= _ONE_FIX_FOR_MEMORY
    actions |= _NO_CUT if any(map(is_a_fault, findings)) else {}
    findings = [_behind_its_line(finding, findings) for finding in findings]
    return [replace(one, action=actions[one.id]) if one.id in actions and one.action else one for one in findings]


def _behind_its_line(finding: Finding, findings: Sequence[Finding]) -> Finding:
    """Stalls that cost what a named line cost are that line's, and its warning has the more exact fix."""
    if finding.id != "periodic-stalls" or not (stalled_s := finding.lost_gpu_s):
        return finding
    lines_s = (one.lost_gpu_s or 0 for one in findings if (one.id, one.status) == ("idle-line", "warn"))
    is_named = any(abs(line_s - stalled_s) <= _SAME_LOSS * stalled_s for line_s in lines_s)
    return replace(finding, status="info", action=None) if is_named else finding
