"""Where an Airflow task's profile goes: object storage, the gauges, the tab, XCom and the log."""

import json
import logging
from dataclasses import replace
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gpucal_flow.airflow import compat
from gpucal_flow.airflow.gauges import send_gauges
from gpucal_flow.airflow.store import TryStore
from gpucal_flow.airflow.stored import payload_of
from gpucal_flow.airflow.task_context import task_path
from gpucal_flow.model.codec import Document
from gpucal_flow.report.text import log_text
from gpucal_flow.result import Profile, recording_of, report_of, with_totals
from gpucal_flow.sinks.sink import FunctionSink, Sink
from gpucal_flow.storage.files import write_atomically

log = logging.getLogger("airflow.task.gpucal")


def task_sinks(
    context: Any, artifact_path: Any = None, conn_id: str | None = None, store: TryStore | None = None
) -> list[Sink]:
    """`context` is Airflow's. Without an `artifact_path`, the [gpucal] config's is used."""
    ti, store, sinks = context["ti"], store or TryStore(context), list[Sink]()
    if not artifact_path:
        artifact_path, conn_id = compat.option("artifact_path"), conn_id or compat.option("conn_id")
    artifacts = _ObjectStore(ti, artifact_path, conn_id)
    if artifact_path:
        name = f"the GPU profile under {artifact_path}"
        sinks += [FunctionSink(name, artifacts.connect, "inline"), FunctionSink(name, artifacts.write)]
    sinks.append(FunctionSink("the GPU metrics", lambda p: send_gauges(ti, p), is_live=compat.sends_metrics()))

    def write_state(profile: Profile) -> None:
        store.write_state(artifacts.xcom(profile))

    if store.state is not None:
        is_live = compat.threads_may_write() and not _is_async(ti.task)
        sinks.append(FunctionSink("the GPU tab's snapshot", write_state, "ordered" if is_live else "inline", is_live))
    return [
        *sinks,
        FunctionSink("the GPU profile to XCom", lambda p: store.write_xcom(artifacts.xcom(p)), "inline"),
        FunctionSink("the GPU summary", _log_summary, "inline"),
    ]


def _is_async(task: Any) -> bool:
    """An async task's own writes fail, instead of waiting, while another thread has the channel."""
    return bool(getattr(task, "is_async", False)) or iscoroutinefunction(getattr(task, "python_callable", None))


class _ObjectStore:
    """The full profile and its page, under `artifact_path`."""

    def __init__(self, ti: Any, root: Any, conn_id: str | None) -> None:
        self._ti, self.root, self._conn_id = ti, root, conn_id
        self._path: Any = None
        self._stored: Profile | None = None

    def connect(self, _: Profile) -> None:
        """Look the connection up, which only the task's thread may do."""
        root = self.root
        if isinstance(root, str) or self._conn_id or not hasattr(root, "fs"):
            root = compat.storage_path(str(root), self._conn_id)
        # Quoted, because a run's id is free text, and neither "/" nor ".." may lead out of the folder.
        folder = root.joinpath(*(quote(name, safe=":+").replace("..", "%2E%2E") for name in task_path(self._ti)))
        folder.fs  # noqa: B018 - the look-up
        self._path = folder / f"try_{self._ti.try_number}.json"

    def write(self, profile: Profile) -> None:
        if (path := self._path) is None:  # `connect` has said why
            return
        recording = recording_of(profile)
        recording = replace(recording, context=replace(recording.context, artifact=str(path)))
        stored = with_totals(Profile(recording, profile.findings), profile.totals)
        _write_atomically(path, json.dumps(stored.to_dict(), separators=(",", ":")).encode())
        _write_atomically(path.with_suffix(".html"), stored.to_html().encode())
        self._stored = stored

    def xcom(self, profile: Profile) -> Document:
        """The profile as an XCom value, which names the full one's address only if it got there."""
        return payload_of(self._stored or profile)


def _write_atomically(path: Any, data: bytes) -> None:
    """An object store shows an object only once it is whole. A file needs a rename for that."""
    if path.protocol in ("", "file", "local"):
        write_atomically(Path(path.path), data)
    else:
        path.write_bytes(data)


def _log_summary(profile: Profile) -> None:
    for line in log_text(report_of(profile)).splitlines():
        log.info("%s", line)
