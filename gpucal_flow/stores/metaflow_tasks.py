"""Finds a Metaflow task's own profile: in its artifact or, if it was killed, in its card."""

from collections.abc import Iterator, Mapping
from typing import Any

import metaflow
from metaflow.cards import get_cards
from metaflow.exception import MetaflowException, MetaflowNotFound

from gpucal_flow.record.errors import GpucalError
from gpucal_flow.stores import outerbounds
from gpucal_flow.stores.files import parse_text

CARD_TYPE = "gpucal"
DEFAULT_PREFIX = "gpu_profile_"
_TASKS_NAMED = 5


def find_profile(source: Any) -> object:
    """`source` is a Task, Step or Run, or the pathspec of one. The last two must have one profiled task."""
    try:
        found = _from_pathspec(source) if isinstance(source, str) else source
        profiles = {t.pathspec: p for t in _tasks(found) if (p := own_profile(t)) is not None}
    except MetaflowNotFound:
        raise GpucalError("there is no such file, and Metaflow knows no such run or task") from None
    except MetaflowException as error:
        raise GpucalError(f"Metaflow could not open it: {' '.join(str(error).split())}") from None
    if len(profiles) == 1:
        return next(iter(profiles.values()))
    if not profiles:
        raise GpucalError("it has no GPU profile of its own; is the step decorated with @gpu_profile?")
    names = ", ".join(sorted(profiles)[:_TASKS_NAMED]) + (", ..." if len(profiles) > _TASKS_NAMED else "")
    raise GpucalError(f"it has {len(profiles)} profiled tasks; name one of them: {names}")


def own_profile(task: Any) -> object | None:
    """Artifacts are inherited by later steps, so one counts only if it names this task as its maker."""
    artifact: object = _artifact(task, f"{DEFAULT_PREFIX}data")
    makers = set(_lineage(task))
    if ours := _made_by(artifact, makers):
        return ours
    if card := latest_card(task, up_to_attempt=task.current_attempt):
        name = card["context"].get("artifact")
        return (name and _made_by(_artifact(task, name), makers)) or card
    if outerbounds.is_theirs(artifact) and not _is_inherited(task):
        return artifact
    return None


def latest_card(task: Any, up_to_attempt: int) -> dict[str, Any] | None:
    """Each attempt leaves a card. This is the payload of the last one that has any."""
    payloads = []
    for card in _cards(task):
        try:
            payload = (card.get_data() or {}).get("data") or parse_text(card.get())
        except ValueError:  # half-written, or an error card
            continue
        if isinstance(payload, dict) and (payload["context"]["attempt"] or 0) <= up_to_attempt:
            payloads.append(payload)
    return max(payloads, key=lambda p: (p["context"]["attempt"] or 0, p["state"] != "running"), default=None)


def _cards(task: Any) -> list[Any]:
    try:
        return list(get_cards(task, type=CARD_TYPE))
    except MetaflowException:  # which is how it says that the task has no cards at all
        return []


def _from_pathspec(pathspec: str) -> Any:
    kind = {2: metaflow.Run, 3: metaflow.Step, 4: metaflow.Task}[len(pathspec.split("/"))]
    return kind(pathspec, _namespace_check=False)  # a full pathspec is meant, whoever ran it


def _tasks(found: Any) -> Iterator[Any]:
    if isinstance(found, metaflow.Task):
        yield found
    else:
        for child in found:
            yield from _tasks(child)


def _artifact(task: Any, name: str) -> Any:
    try:
        return task[name].data
    except KeyError:
        return None


def _made_by(artifact: object, makers: set[str]) -> object | None:
    document = artifact.get(outerbounds.OUR_KEY) if isinstance(artifact, Mapping) else None
    return document if isinstance(document, Mapping) and document["context"]["task"] in makers else None


def _lineage(task: Any) -> Iterator[str]:
    """This task, and those that `resume` cloned it from."""
    yield task.pathspec
    if origin := task.origin_pathspec:
        yield from _lineage(_from_pathspec(origin))


def _is_inherited(task: Any) -> bool:
    """An Outerbounds artifact does not name its task, so compare it with the parents'."""
    name = f"{DEFAULT_PREFIX}data"
    return any(name in parent and parent[name].sha == task[name].sha for parent in task.parent_tasks)
