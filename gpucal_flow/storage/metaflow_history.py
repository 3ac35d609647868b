"""Lists Metaflow's flows and runs, and the profile of each attempt under one."""

import ast
import contextlib
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

import metaflow
from metaflow.metaflow_config import MAX_ATTEMPTS

from gpucal_flow.storage.files import parse_text
from gpucal_flow.storage.metaflow_tasks import (
    BRIEF_FIELD,
    asking_metaflow,
    between_writes,
    cards_of,
    from_pathspec,
    own_profile,
    tasks_under,
)
from gpucal_flow.util.errors import describe


def every_profile(pathspec: str, unreadable: dict[str, str]) -> Iterator[tuple[str, str | None, object]]:
    """(task, foreach input, profile) for each attempt under a run or a step. One bad task goes into `unreadable`."""
    with asking_metaflow():
        for task in tasks_under(from_pathspec(pathspec)):
            try:
                profiles = list(_attempts(task))
            except Exception as error:  # noqa: BLE001
                unreadable[task.pathspec] = describe(error)
            else:
                yield from ((task.pathspec, _foreach_input(task), profile) for profile in profiles)


def flow_names() -> list[str]:
    """Every flow in the store, whoever ran it."""
    with asking_metaflow(), _in_every_namespace():
        return sorted(flow.id for flow in metaflow.Metaflow())


def runs_of(flow: str) -> list[Any]:
    """The flow's Runs, newest first, whoever started them."""
    with asking_metaflow(missing="there is no such file or folder, and Metaflow knows no such flow"):
        return list(metaflow.Flow(flow, _namespace_check=False))


def has_step(run: Any, step: str) -> bool:
    with asking_metaflow():
        return step in run


def open_pathspec(pathspec: str) -> Any:
    """A Run, a Step or a Task."""
    with asking_metaflow():
        return from_pathspec(pathspec)


def brief_profiles(
    found: Any, unreadable: dict[str, str], *, step: str | None = None, since: datetime | None = None
) -> Iterator[tuple[str, object]]:
    """(task, profile) for each attempt under a Run, a Step or a Task. One bad task goes into `unreadable`.

    A profile is the brief one in the task's metadata where there is one, so that no artifact or card is fetched.
    `step` chooses among a Run's steps.
    """
    with asking_metaflow():
        if not isinstance(found, metaflow.Run):
            parts = [found]
        else:
            parts = list(found) if step is None else [found[step]] if step in found else []
        for part in parts:
            tasks = (task for task in tasks_under(part) if not since or task.created_at.astimezone() >= since)
            yield from _of_one_step(tasks, unreadable)


def _of_one_step(tasks: Iterator[Any], unreadable: dict[str, str]) -> Iterator[tuple[str, object]]:
    is_profiled = False
    for task in tasks:
        try:
            metadata = task.metadata_dict
            profiles = _briefs(metadata) or list(_attempts(task))
        except Exception as error:  # noqa: BLE001
            unreadable[task.pathspec] = describe(error)
            continue
        is_profiled |= bool(profiles)
        if not is_profiled and metadata.get("attempt_ok") == "True" and _is_undecorated(task):
            return  # its other tasks may be thousands
        yield from ((task.pathspec, _as_it_ended(profile, metadata)) for profile in profiles)


def _as_it_ended(profile: Any, metadata: Mapping[str, str]) -> object:
    """An attempt can fail after its profile was stored."""
    context = profile.get("context") if isinstance(profile, dict) and profile.get("state") == "finished" else None
    if not isinstance(context, dict):
        return profile
    was_retried = str(context.get("attempt") or 0) != metadata.get("attempt", "0") and "origin-task-id" not in metadata
    return {**profile, "state": "failed"} if was_retried or metadata.get("attempt_ok") == "False" else profile


def _is_undecorated(task: Any) -> bool:
    """Of a task that succeeded and left no profile. One that has a card of ours was profiled, and lost it."""
    return not between_writes(lambda: cards_of(task))


def _briefs(metadata: Mapping[str, str]) -> list[object] | None:
    """None unless each attempt left one. A killed attempt does not."""
    names = [BRIEF_FIELD.format(attempt) for attempt in range(int(metadata.get("attempt", 0)) + 1)]
    if "origin-task-id" in metadata:  # a clone has its origin's metadata, and stands for the attempt that succeeded
        names = [name for attempt in range(MAX_ATTEMPTS) if (name := BRIEF_FIELD.format(attempt)) in metadata][-1:]
    return [parse_text(metadata[name]) for name in names] if all(name in metadata for name in names) else None


def _attempts(task: Any) -> Iterator[object]:
    """An attempt that left nothing, or @catch's last one, shows the profile of the one before, which counts once."""
    seen = set()
    for attempt in range(task.current_attempt, -1, -1):
        profile: Any = own_profile(metaflow.Task(task.pathspec, attempt=attempt, _namespace_check=False))
        if profile is not None and (made_in := profile.get("context", {}).get("attempt")) not in seen:
            seen.add(made_in)
            yield profile


def _foreach_input(task: Any) -> str | None:
    """Such as "sizes=7b", cut short by Metaflow. A clone's metadata may not say, and its origin's does."""
    metadata = task.metadata_dict
    if "foreach-execution-path" not in metadata and (origin := task.origin_pathspec):
        return _foreach_input(from_pathspec(origin))
    inputs = metadata.get("foreach-stack")
    if isinstance(inputs, str):  # a list, which the metadata service gives as text
        with contextlib.suppress(ValueError, SyntaxError):
            inputs = ast.literal_eval(inputs)
    return ", ".join(inputs) if isinstance(inputs, list) else inputs


@contextlib.contextmanager
def _in_every_namespace() -> Iterator[None]:
    chosen = metaflow.get_namespace()
    metaflow.namespace(None)
    try:
        yield
    finally:
        metaflow.namespace(chosen)
