"""The keys under which a try's profile is stored, and the forms that it has there. It needs no Airflow."""

import base64
import json
from dataclasses import replace

from gpucal_flow.model import codec
from gpucal_flow.model.codec import Document
from gpucal_flow.model.findings import overall_status
from gpucal_flow.result import Profile, restored, with_failure_cause, with_totals, xcom_of
from gpucal_flow.util.errors import GpucalError

# The tab's script names these too.
XCOM_KEY = "gpu_profile"
SUMMARY_KEY = "gpu_summary"
VIEW_KEY = "gpu_profile_view"
FLEET_VIEW_KEY = "gpu_fleet_view"
STATE_KEY = "gpu_profile.try_{}"

FAILED_STATES = ("failed", "up_for_retry", "restarting")
ENDED_STATES = ("success", "skipped", "removed", "upstream_failed", *FAILED_STATES)

MAX_PAYLOAD_BYTES = 256 * 1024
"""Four times what one is made to fit. Only text that a pod wrote can be longer."""
_MAX_FINDINGS = 8
_MAX_ROWS = 3
_RUN_KEYS = (
    *("format", "version", "status", "simulated", "state", "error", "root_error", "started_at", "duration_s"),
    "stopped_on",
)
_DEVICE_KEYS = ("uuid", "name", "vendor", "index", "mig_index", "parent_uuid", "memory_total_mib", "assigned", "host")
_HOST_KEYS = ("name", "cpu_limit_cores", "memory_limit_mib", "shm_total_mib", "member")
_LINE_KEYS = ("file", "line", "function", "idle_gpu_s")
_REPORT_KEYS = ("title", "facts", "simulated", "status", "headline", "tiles", "error")
_REPORT_LISTS = ("gpu_labels", "lead_charts", "charts", "marks", "tables", "folded")


def payload_of(profile: Profile) -> Document:
    """A profile as Airflow's database gets it."""
    payload = xcom_of(profile)
    if len(json.dumps(payload)) > MAX_PAYLOAD_BYTES:
        raise GpucalError(f"it does not fit in {MAX_PAYLOAD_BYTES // 1024} KiB")
    return payload


def summary_of(payload: Document) -> Document:
    """A page's payload without its readings: a few KB that `gpucal_flow.load` still opens and the tab still draws."""
    findings, report = payload["findings"], payload["report"]
    problems = [finding for finding in findings if finding["status"] != "pass" and not finding["optional"]]
    problems.sort(key=lambda finding: finding["topic"] != "failure" and finding["blame"] != "hardware")
    passes = [finding for finding in findings if finding["status"] == "pass"]
    return {
        **_only(payload, _RUN_KEYS),
        "is_summary": True,
        "context": _only(payload["context"], tuple(payload["context"])),
        "totals": _only(payload["totals"], tuple(payload["totals"].keys() - {"waits", "regions", "device_busy_pct"})),
        "recommendation": payload["recommendation"],
        "criteria": _only(payload["criteria"], ("level",)),
        "host": _only(payload["host"], _HOST_KEYS),
        "hosts": [_only(host, _HOST_KEYS) for host in payload["hosts"]],
        "idle_lines": [_only(line, _LINE_KEYS) | {"text": line["text"]} for line in payload["idle_lines"][:_MAX_ROWS]],
        "devices": [_identity(device) for device in payload["devices"]],
        "findings": [*problems[:_MAX_FINDINGS], *passes[:1]],  # without a pass, the status would be "unknown"
        "report": {
            **_only(report, _REPORT_KEYS),
            **{key: [] for key in _REPORT_LISTS},
            **{key: report[key][:_MAX_ROWS] for key in ("notes", "stacks")},
        },
    }


def document_of(value: object) -> Document | None:
    """The profile that a stored value holds, if it holds one. Docker's is JSON as text, and SSH's is that in base64."""
    try:
        if isinstance(value, str):
            value = json.loads(base64.b64decode(value) if value.startswith("eyJ") else value)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) and value.get("format") == codec.FORMAT else None


def profile_in_state(document: Document, airflow_state: str | None) -> Profile:
    """A stored profile, ended as Airflow says that its try did.

    A killed task leaves "running" behind, a deferred one leaves "finished", and a task can fail after its work.
    """
    recording, findings = codec.decode(document)
    state = recording.state
    if airflow_state not in ENDED_STATES:
        state = "running" if state == "finished" else state
    elif state == "running":
        return restored({**document, "state": "interrupted"})
    elif state == "finished" and airflow_state in FAILED_STATES:
        is_refusal = recording.is_check and overall_status(findings) == "fail"  # no work ran, and the check says why
        state = state if is_refusal else "failed"
    if state == recording.state != "running":
        return restored(document)
    profile = Profile(replace(recording, state=state), findings)
    if state == "failed":
        profile = with_failure_cause(replace(recording, state=state), findings)
    analysis = codec.decode_analysis(document)
    return with_totals(profile, analysis.totals) if analysis else profile


def _identity(device: Document) -> Document:
    """With the one reading that shows a GPU to be the task's."""
    summary = _only(device.get("summary", {}), ("task_memory_mib",))
    return {**_only(device, _DEVICE_KEYS), **({} if device.get("assigned") else {"summary": summary})}


def _only(mapping: Document, keys: tuple[str, ...]) -> Document:
    return {key: value for key, value in mapping.items() if key in keys and value is not None}
