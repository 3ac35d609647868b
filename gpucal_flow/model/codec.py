"""The stored profile: a Recording, its findings and its analysis as one versioned JSON object."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpucal_flow.model.findings import Finding, status_of
from gpucal_flow.model.plain import from_plain, to_plain
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.series import LONGEST_RUN_S
from gpucal_flow.model.totals import Analysis
from gpucal_flow.util.errors import GpucalError

FORMAT = "gpucal.profile"
VERSION = 1
_REQUIRED_KEYS = ("duration_s", "devices", "findings")
# A node has at most 64 MIG slices, and each has some 30 findings. A report takes time by the square of both.
MAX_ENTRIES = {"devices": 1024, "findings": 10_000}
_BRIEF_KEYS = (
    *("format", "version", "totals", "recommendation", "findings", "devices"),
    *("simulated", "state", "started_at", "duration_s", "context"),
)
# Of these lists: how many entries it keeps, and which of their keys.
_BRIEF_LISTS = {
    "hosts": (MAX_ENTRIES["devices"], ("name", "member")),
    "idle_lines": (3, ("file", "line", "function", "text", "idle_gpu_s")),
}
_QUIET = ("pass", "info", "skipped", "unknown")

Document = dict[str, Any]


def encode(recording: Recording, findings: Sequence[Finding], analysis: Analysis | None = None) -> Document:
    head = {"format": FORMAT, "version": VERSION, "status": status_of(recording, findings)}
    return {**head, **(to_plain(analysis) if analysis else {}), "findings": to_plain(findings), **to_plain(recording)}


def decode(document: object) -> tuple[Recording, list[Finding]]:
    if not isinstance(document, Mapping) or document.get("format") != FORMAT:
        raise GpucalError(f'not a gpucal profile: it has no "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise GpucalError("damaged profile: version should be a whole number from 1")
    if version > VERSION:
        raise GpucalError(
            f"this profile has format version {version}, newer than this gpucal reads ({VERSION}): upgrade gpucal-flow"
        )
    try:
        if missing := [key for key in _REQUIRED_KEYS if key not in document]:
            raise GpucalError(f"{missing[0]} is missing")
        for key, limit in MAX_ENTRIES.items():
            if isinstance(document[key], list) and len(document[key]) > limit:
                raise GpucalError(f"it has over {limit:,} {key}")
        recording = from_plain(Recording, dict(document))
        if not 0 <= recording.duration_s < LONGEST_RUN_S:
            raise GpucalError("duration_s is out of range")
        return recording, from_plain(list[Finding], document["findings"], "findings")
    except GpucalError as error:
        raise GpucalError(f"damaged profile: {error}") from None


def brief(document: Mapping[str, Any]) -> Document:
    """A stored profile's verdicts and figures, without its readings and passed checks. It decodes as a profile does.

    Of its GPUs, it names the last and those that were at fault. What is malformed stays, for `decode` to refuse.
    """
    kept = {key: document[key] for key in _BRIEF_KEYS if key in document}
    if isinstance(findings := document.get("findings"), list):
        kept["findings"] = [one for one in findings if not isinstance(one, dict) or one.get("status") not in _QUIET]
    if isinstance(devices := document.get("devices"), list):
        subjects = _subjects(document)
        named = [one for one in devices[:-1] if not isinstance(one, dict) or one.get("uuid") in subjects]
        kept["devices"] = [_only(one, "uuid", "name", "vendor", "host") for one in (*named, *devices[-1:])]
    for key, (count, fields) in _BRIEF_LISTS.items():
        if isinstance(entries := document.get(key), list):
            kept[key] = [_only(one, *fields) for one in entries[:count]]
    kept["host"] = _only(document.get("host", {}), "name")
    return kept | {"criteria": _only(document.get("criteria", {}), "level")}


def blames_hardware(document: Mapping[str, Any]) -> bool:
    return bool(_subjects(document))


def _subjects(document: Mapping[str, Any]) -> list[object]:
    """What the faults of the hardware were found in."""
    findings = document.get("findings")
    found = (one for one in findings if isinstance(one, dict)) if isinstance(findings, list) else ()
    return [one.get("subject") for one in found if one.get("blame") == "hardware" and one.get("status") not in _QUIET]


def _only(value: object, *keys: str) -> object:
    return {key: value[key] for key in keys if key in value} if isinstance(value, dict) else value


def decode_analysis(document: Mapping[str, Any]) -> Analysis | None:
    """None if the profile was stored without totals."""
    if document.get("totals") is None:
        return None
    try:
        return from_plain(Analysis, dict(document))
    except GpucalError as error:
        raise GpucalError(f"damaged profile: {error}") from None
