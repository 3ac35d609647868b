"""Making a stored profile fit to pass on: a content id, and hashes in place of what names a machine or user."""

import json
import re
from typing import Any

from gpucal_flow.model.codec import Document
from gpucal_flow.model.failure import LINE_LEAD
from gpucal_flow.model.hang import STACKS_LEAD
from gpucal_flow.util.secrets import without_secrets

_UUID = re.compile(r"(GPU|MIG)-(?!redacted)[0-9A-Za-z][0-9A-Za-z:./-]*")
# Keys whose text, or whose entries' text, may quote an exception or a URL.
_FREE_TEXT = ("error", "text", "detail", "message", "gaps", "gap", "notes", "artifact", "samples_path", "path")
_NAMES_NODES = (*_FREE_TEXT, "name", "host", "hosts", "subject", "title", "action", "waiting_for", "idle", "label")
# By a finding's id, where its message begins to quote the code.
_CODE_LEADS = {"hang": f" {STACKS_LEAD}", "failure-cause": LINE_LEAD}
_CODE_EVIDENCE = ("file", "line", "function")
# As a shell exits when it cannot run a command, whose "name" may then be a whole command line.
_NEVER_STARTED = ("exit code 126", "exit code 127")


def with_content_id(document: Document) -> Document:
    """The same content has the same id, and the same text: the keys come back sorted."""
    content = json.dumps(
        {k: v for k, v in document.items() if k != "content_id"}, sort_keys=True, separators=(",", ":")
    )
    return dict(sorted({**json.loads(content), "content_id": f"sha256:{digest(content, 64)}"}.items()))


def verified(document: Document) -> Document | None:
    """A copy of it, if its content id is that of its content."""
    if "content_id" not in document:
        return None
    try:
        copy = with_content_id(document)
    except (TypeError, ValueError, RecursionError):  # a caller's dict that is not JSON
        return None
    return copy if copy["content_id"] == document["content_id"] else None


def redacted(document: Document) -> Document:
    """The same machine always gets the same hashes, so shared results can still be compared.

    Secrets are blanked too, because older releases stored exceptions as they were.
    """
    document = _without_code(document)
    if document.get("error") in _NEVER_STARTED and not document["context"]["orchestrator"]:
        document = {**document, "context": {**document["context"], "task": "command"}}
    host = document["host"]["name"]
    names = {device["uuid"]: f"GPU-redacted-{digest(device['uuid'])}" for device in document["devices"]}
    names |= {host: f"host-{digest(host)}"} if host else {}
    # A merged profile's findings name its hosts anywhere. One that is known by its number alone names no machine.
    node_names = (one["name"] for one in document.get("hosts", ()))
    nodes = {name: f"host-{digest(name)}" for name in node_names if name and " " not in name}
    any_node = re.compile(rf"(?<![\w-])({'|'.join(map(re.escape, sorted(nodes, reverse=True)))})(?![\w-])")
    user = document["context"]["user"]
    alias = f"user-{digest(user)}" if user else ""

    def hide(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: hide(item, key if key == "gaps" else name) for name, item in value.items()}
        if isinstance(value, list):
            return [hide(item, key) for item in value]
        if not isinstance(value, str):
            return value
        if key in ("uuid", "subject", "stop_subject", "name") and value in names:
            return names[value]
        if nodes and key in _NAMES_NODES:
            value = any_node.sub(lambda found: nodes[found[0]], value)
        if key == "user" and value == user:
            return alias
        if user:  # as a folder, or in Metaflow's branch "user.NAME". Elsewhere, "root" or "airflow" is just a word.
            value = re.sub(rf"(?:(?<=/)|(?<=\buser\.)){re.escape(user)}(?![\w-])", alias, value)
        if key in _FREE_TEXT:
            value = without_secrets(value)
        if host and key in (*_FREE_TEXT, "task"):
            value = re.sub(rf"(?<![\w-]){re.escape(host)}(?![\w-])", names[host], value)
        return _UUID.sub(lambda found: f"GPU-redacted-{digest(found[0])}", value)

    return dict(hide(document))


def _without_code(document: Document) -> Document:
    """Without all that was read from stacks and source files."""

    def cut(finding: Document) -> Document:
        if not (lead := _CODE_LEADS.get(finding["id"])):
            return finding
        evidence = {key: value for key, value in finding["evidence"].items() if key not in _CODE_EVIDENCE}
        return {**finding, "message": finding["message"].partition(lead)[0], "evidence": evidence}

    findings = [cut(finding) for finding in document["findings"] if finding["id"] != "idle-line"]
    root_error = document.get("root_error") and {**document["root_error"], "frame": None}
    return {**document, "findings": findings, "idle_lines": [], "stacks": [], "root_error": root_error}


def digest(text: str, length: int = 12) -> str:
    import hashlib  # loads OpenSSL, which a sampler does not need

    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:length]
