"""Finds the attempts of many runs, each of them once: in folders, in Metaflow's store and on an Airflow server."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time, timedelta, timezone
from typing import Any

from gpucal_flow.model.task_summary import TaskSummary
from gpucal_flow.result import Profile
from gpucal_flow.runs import folders
from gpucal_flow.runs.summaries import UNNAMED, summary_of, summary_of_profile
from gpucal_flow.util.arguments import as_path
from gpucal_flow.util.errors import GpucalError, MissingExtraError, needs_extra
from gpucal_flow.util.grouping import grouped

_AGO = re.compile(r"([0-9]{1,5}(?:\.[0-9]+)?) ?(m|min|h|d|w)")
_UNITS = {"m": "minutes", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_LAUNCHER = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed|uv|poetry|conda|env|(ba)?sh|srun|mpirun")
_METAFLOW_NAME = re.compile(r"[A-Za-z_]\w*(/[\w.-]+){0,3}(?<!\.json)(?<!\.html)(?<!\.gz)(?<!\.csv)")


@dataclass
class Gathered:
    since: datetime | None = None
    tasks: list[TaskSummary] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    """By its source, why each profile that was skipped could not be read."""
    notes: list[str] = field(default_factory=list)


def gather(sources: Iterable[object] | None, since: datetime | None = None) -> Gathered:
    """None is every Metaflow flow. A source that is not there is an error; a bad profile is skipped."""
    found = Gathered(since)
    tasks = (task for number, source in enumerate(sources or (), 1) for task in _read(source, number, found))
    found.tasks = list(_named_by_folder(counted_once(_metaflow(None, found) if sources is None else tasks, since)))
    return found


def counted_once(tasks: Iterable[TaskSummary], since: datetime | None = None) -> list[TaskSummary]:
    """A profile may be found in a copy, in a resumed run's clone, as a snapshot, or merged with other nodes'."""
    kept: dict[object, TaskSummary] = {}
    for task in tasks:
        if since and not (task.started_at and task.started_at >= since):
            continue
        other = kept.setdefault(task.identity, task)
        if _finality(task) > _finality(other):
            kept[task.identity] = task
    return _with_each_node_once(list(kept.values()))


def _with_each_node_once(tasks: list[TaskSummary]) -> list[TaskSummary]:
    """A merged profile stands for its nodes, unless one of them was still running and its own profile is here."""
    own = {_start_of(task, task.started_at) for task in tasks if not task.nodes}
    kept_jobs, covered = set[int](), set[object]()
    for job in sorted((task for task in tasks if task.nodes), key=lambda job: (-len(job.nodes), -job.duration_s)):
        members = (node.member for node in job.nodes if node.member)
        states = {_start_of(job, at): member.state for member in members for at in member.profiles_started_at}
        if covered.isdisjoint(states) and not any(start in own for start in states if states[start] == "running"):
            kept_jobs.add(id(job))
            covered.update(states)
    return [t for t in tasks if (id(t) in kept_jobs if t.nodes else _start_of(t, t.started_at) not in covered)]


def _start_of(task: TaskSummary, started_at: datetime | None) -> object:
    return started_at, task.flow, task.flow and task.run, task.is_check


def _named_by_folder(tasks: Sequence[TaskSummary]) -> Iterator[TaskSummary]:
    """Neither a task with no name nor a launcher's name says which job it is, so its folder does."""
    programs = grouped((task for task in tasks if task.folder and not task.flow), lambda task: task.step)
    vague = {name for name, own in programs.items() if _LAUNCHER.fullmatch(name) and len({t.folder for t in own}) > 1}
    for task in tasks:
        if task.folder and not task.flow and (task.step == UNNAMED or task.step in vague):
            yield replace(task, step=task.folder if task.step == UNNAMED else f"{task.folder}/{task.step}")
        else:
            yield task


def _finality(task: TaskSummary) -> tuple[bool, float, bool]:
    return task.state in ("finished", "failed"), task.duration_s, task.has_failed


def as_time(name: str, value: object) -> datetime | None:
    """A time, or how long ago. A date or a time without a zone is local."""
    given = value
    try:
        if isinstance(value, str):
            text = value.strip()
            ago = _AGO.fullmatch(text.lower())
            value = timedelta(**{_UNITS[ago[2]]: float(ago[1])}) if ago else _parse_time(text)
        if isinstance(value, timedelta):
            return datetime.now(timezone.utc) - abs(value)
        if isinstance(value, date):
            return (value if isinstance(value, datetime) else datetime.combine(value, time())).astimezone(timezone.utc)
    except (ValueError, OverflowError, OSError):
        pass
    if given is None:
        return None
    raise GpucalError(f"{name} must be an age such as 12h, 7d or 4w, or a date such as 2026-12-01, not {given!r}")


def _parse_time(text: str) -> datetime | None:
    return datetime.fromisoformat(text.replace("Z", "+00:00")) if text[4:5] == "-" else None


def _read(source: Any, number: int, found: Gathered) -> Iterator[TaskSummary]:
    if isinstance(source, Profile):
        yield summary_of_profile(source, f"profile {number}")
    elif isinstance(source, Mapping):
        try:
            yield summary_of(source, f"profile {number}")
        except GpucalError as error:
            found.unreadable[f"profile {number}"] = str(error)
    elif hasattr(source, "protocol") and hasattr(source, "rglob"):  # ObjectStoragePath, or another UPath
        yield from folders.in_object_store(source, found.unreadable)
    elif isinstance(source, (str, os.PathLike)) or hasattr(source, "pathspec"):
        yield from _named(source, found)
    else:
        given = "None" if source is None else f"a {type(source).__name__}"
        raise GpucalError(f"cannot read a history from {given}: give a flow's name, a folder or Airflow's URL")


def _named(source: Any, found: Gathered) -> Iterator[TaskSummary]:
    name = getattr(source, "pathspec", None) or os.fspath(source)
    if name.startswith(("http://", "https://")):
        from gpucal_flow.runs.airflow_api import served_tasks

        yield from served_tasks(name, found.since, found.unreadable, found.notes)
    elif "://" in name:
        raise GpucalError("for a bucket, pass Airflow's ObjectStoragePath(url) to gc.history, or sync it to a folder")
    elif name and not hasattr(source, "pathspec") and os.path.exists(as_path(name)):  # noqa: PTH110
        yield from folders.in_path(as_path(name), found.unreadable)
    elif _METAFLOW_NAME.fullmatch(name) and not isinstance(source, os.PathLike):
        yield from _metaflow(name, found)
    else:
        raise GpucalError(f"there is no file or folder {name!r}")


def _metaflow(name: str | None, found: Gathered) -> Iterator[TaskSummary]:
    purpose = f"{name} is no folder, and a flow" if name else "No folder was named, and the history of all flows"
    with needs_extra("metaflow", package="metaflow", purpose=purpose):
        from gpucal_flow.runs import metaflow_runs
    try:
        yield from metaflow_runs.named_tasks(name, found.since, found.unreadable)
    except GpucalError as error:
        raise error if isinstance(error, MissingExtraError) or not name else GpucalError(f"{name}: {error}") from None
