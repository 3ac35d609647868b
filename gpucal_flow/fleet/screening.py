"""Gathers the nodes' results, from a folder or from an orchestrator's tasks, and rolls them up."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from gpucal_flow.fleet.admission import Screening
from gpucal_flow.fleet.model import Fleet
from gpucal_flow.fleet.node_files import NodeFile, node_files
from gpucal_flow.fleet.results import NodeResult, summarise
from gpucal_flow.fleet.rollup import awaited, roll_up
from gpucal_flow.model import codec
from gpucal_flow.model.findings import overall_status
from gpucal_flow.util.errors import GpucalError
from gpucal_flow.util.hosts import compact, is_host, short_host
from gpucal_flow.util.wording import counted, printable

_POLL_S = 1.0
_UNUSED = ("series", "summary")


def screen_folder(
    folder: Path, screening: Screening, *, wait_s: float = 0, say: Callable[[str], None] = lambda line: None
) -> Fleet:
    """The verdict, after up to `wait_s` for the expected nodes. A file is read again only if it has changed."""
    deadline_s = time.monotonic() + wait_s
    known: dict[NodeFile, NodeResult | None] = {}
    announced: list[str] = []
    while True:
        known = {file: known[file] if file in known else _from_file(file) for file in node_files(folder)}
        results = [result for result in known.values() if result]
        screening = replace(screening, now=datetime.now(timezone.utc))
        left_s = deadline_s - time.monotonic()
        if left_s <= 0 or not (pending := awaited(results, screening)):
            return roll_up(results, screening)
        if pending != announced:
            say(f"Waiting for {counted(len(pending), 'node')}: {compact(pending)}")
            announced = pending
        time.sleep(min(_POLL_S, left_s))


def screen_tasks(results: Sequence[NodeResult], run_id: str) -> Fleet:
    """The verdict on a run's tasks. A result counts as this run's unless it names another.

    A task that left no result is taken for the host of its name only if the others are named for their hosts too.
    """
    read = [result for result in results if result.was_read]
    are_hosts = bool(read) and all(short_host(result.source or "") == result.host for result in read)
    results = [result if result.was_read else _placed(result, are_hosts) for result in results]
    results = [replace(result, screening_id=result.screening_id or run_id) for result in results]
    return roll_up(results, Screening(now=datetime.now(timezone.utc), id=run_id, one_per_host=False))


def _placed(result: NodeResult, is_a_host: bool) -> NodeResult:
    if is_a_host and is_host(result.host):
        return replace(result, host=short_host(result.host))
    return replace(result, is_host_known=False)


def absent(source: str, why: str) -> NodeResult:
    return NodeResult(host=source, source=source, missing_reason=why)


def result_of(document: object, source: str, host: str | None = None) -> NodeResult:
    """A stored profile as one node's result. `host`, or else `source`, names the node if the profile does not."""
    host = host or source
    try:
        recording, findings = codec.decode(_without_series(document))
        if not is_host(name := recording.host.name or "unnamed"):
            raise GpucalError("host.name is not a host's name")
        assert isinstance(document, Mapping)
        if document.get("status") == "fail" and overall_status(findings) != "fail":
            raise GpucalError("its status is fail, and no finding says why")
    except GpucalError as error:
        return NodeResult(host=host, source=source, read_error=str(error))
    return summarise(recording, findings, host=short_host(name) if recording.host.name else host, source=source)


def _from_file(file: NodeFile) -> NodeResult | None:
    """The file's result, or None for our other kinds of file, such as a benchmark's, which may share the folder."""
    source = printable(file.path.name)
    try:
        document = file.read()
    except GpucalError as error:
        return NodeResult(host=file.host, source=source, read_error=str(error))
    kind = str(document.get("format")) if isinstance(document, Mapping) else ""
    if kind.startswith("gpucal.") and kind != codec.FORMAT:
        return None
    return replace(result_of(document, source, file.host), stored_at=file.stored_at)


def _without_series(document: Any) -> object:
    """The document without the GPUs' readings, which the roll-up does not use and which are slow to validate."""
    if not isinstance(document, Mapping) or not isinstance(document.get("devices"), list):
        return document
    devices = [
        {key: value for key, value in device.items() if key not in _UNUSED} if isinstance(device, dict) else device
        for device in document["devices"]
    ]
    return {**document, "devices": devices}
