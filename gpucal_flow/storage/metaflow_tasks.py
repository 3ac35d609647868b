"""Finds a Metaflow task's own profile: in its artifact or, if it was killed, in its card."""

import ast
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, TypeVar

import metaflow
from metaflow.cards import get_cards
from metaflow.exception import MetaflowException, MetaflowNotFound, MetaflowUnknownUser
from metaflow.metaflow_config import MAX_ATTEMPTS

from gpucal_flow.storage import outerbounds
from gpucal_flow.storage.files import parse_text
from gpucal_flow.util.errors import GpucalError, describe

_T = TypeVar("_T")
CARD_TYPE = "gpucal"
OWN_NODE = "node"
"""In the card of a @parallel step's first node, which shows the whole job: the key of that node's own payload."""
DEFAULT_PREFIX = "gpu_profile_"
# In a task's metadata, by attempt: `codec.brief` of its profile, as JSON.
BRIEF_FIELD = "gpucal-profile-{}"
LATEST = "latest"
NOT_PROFILED = "it has no GPU profile of its own; is the step decorated with @gpu_profile?"
_TASKS_NAMED = 5
_PAUSES_S = (0.05, 0.25, 1.0)


def find_profile(source: Any) -> object:
    """`source` is a Task, Step or Run, or the pathspec of one. The last two must have one profiled task."""
    with _asking_metaflow():
        found = from_pathspec(source) if isinstance(source, str) else source
        profiles = {t.pathspec: p for t in _tasks(found) if (p := own_profile(t)) is not None}
    if len(profiles) == 1:
        return next(iter(profiles.values()))
    if not profiles:
        raise GpucalError(NOT_PROFILED)
    names = ", ".join(sorted(profiles)[:_TASKS_NAMED]) + (", ..." if len(profiles) > _TASKS_NAMED else "")
    raise GpucalError(f"it has {len(profiles)} profiled tasks; name one of them: {names}")


def every_profile(pathspec: str, unreadable: dict[str, str]) -> Iterator[tuple[str, str | None, object]]:
    """(task, foreach input, profile) for each attempt under a run or a step. One bad task goes into `unreadable`."""
    with _asking_metaflow():
        for task in _tasks(from_pathspec(pathspec)):
            try:
                profiles = list(_attempts(task))
            except Exception as error:  # noqa: BLE001
                unreadable[task.pathspec] = describe(error)
            else:
                yield from ((task.pathspec, _foreach_input(task), profile) for profile in profiles)


def flow_names() -> list[str]:
    """Every flow in the store, whoever ran it."""
    with _asking_metaflow(), _in_every_namespace():
        return sorted(flow.id for flow in metaflow.Metaflow())


def runs_of(flow: str) -> list[Any]:
    """The flow's Runs, newest first, whoever started them."""
    with _asking_metaflow(missing="there is no such file or folder, and Metaflow knows no such flow"):
        return list(metaflow.Flow(flow, _namespace_check=False))


def has_step(run: Any, step: str) -> bool:
    with _asking_metaflow():
        return step in run


def open_pathspec(pathspec: str) -> Any:
    """A Run, a Step or a Task."""
    with _asking_metaflow():
        return from_pathspec(pathspec)


def brief_profiles(
    found: Any, unreadable: dict[str, str], *, step: str | None = None, since: datetime | None = None
) -> Iterator[tuple[str, object]]:
    """(task, profile) for each attempt under a Run, a Step or a Task. One bad task goes into `unreadable`.

    A profile is the brief one in the task's metadata where there is one, so that no artifact or card is fetched.
    `step` chooses among a Run's steps.
    """
    with _asking_metaflow():
        if not isinstance(found, metaflow.Run):
            parts = [found]
        else:
            parts = list(found) if step is None else [found[step]] if step in found else []
        for part in parts:
            tasks = (task for task in _tasks(part) if not since or task.created_at.astimezone() >= since)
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
    return not _between_writes(lambda: _cards(task))


def _briefs(metadata: Mapping[str, str]) -> list[object] | None:
    """None unless each attempt left one. A killed attempt does not."""
    names = [BRIEF_FIELD.format(attempt) for attempt in range(int(metadata.get("attempt", 0)) + 1)]
    if "origin-task-id" in metadata:  # a clone has its origin's metadata, and stands for the attempt that succeeded
        names = [name for attempt in range(MAX_ATTEMPTS) if (name := BRIEF_FIELD.format(attempt)) in metadata][-1:]
    return [parse_text(metadata[name]) for name in names] if all(name in metadata for name in names) else None


def failed_tasks(pathspec: str) -> list[str]:
    """Those under a run or a step whose latest attempt failed or was killed, profiled or not. @catch's do not count."""
    with _asking_metaflow():
        return sorted(task.pathspec for task in _tasks(from_pathspec(pathspec)) if _has_failed(task))


def own_profile(task: Any) -> object | None:
    """That of its latest attempt. Artifacts are inherited by later steps, so one counts only if it names this task."""
    artifact: object = _artifact(task, f"{DEFAULT_PREFIX}data")
    lineage = list(_lineage(task))
    makers, maker = {one.pathspec for one in lineage}, lineage[-1]
    ours = _made_by(artifact, makers)
    if ours and _attempt_of(ours) >= maker.current_attempt:
        return ours
    # A killed attempt saves no artifacts, and Metaflow then gives those of an earlier one.
    if card := latest_card(maker, up_to_attempt=maker.current_attempt):
        name = card["context"].get("artifact")
        ours = _made_by(_artifact(task, name), makers) if name else None
        if ours and _attempt_of(ours) >= _attempt_of(card):
            return ours
        was_killed = card["state"] == "running" and _is_over(maker, _attempt_of(card))
        return {**card, "state": "interrupted"} if was_killed else card
    if outerbounds.is_theirs(artifact) and not _is_inherited(task):
        return artifact
    return ours


def latest_card(task: Any, up_to_attempt: int) -> dict[str, Any] | None:
    """Each attempt leaves a card. This is the payload of the last one that has any."""
    found = _between_writes(lambda: list(_payloads(task)))
    payloads = (p for p in found if isinstance(p, dict) and _attempt_of(p) <= up_to_attempt)
    return max(payloads, key=lambda p: (_attempt_of(p), p["state"] != "running"), default=None)


def _attempt_of(document: Mapping[str, Any]) -> int:
    return document["context"]["attempt"] or 0


def _has_failed(task: Any) -> bool:
    attempt = task.current_attempt
    verdict = metaflow.Task(task.pathspec, attempt=attempt, _namespace_check=False).metadata_dict.get("attempt_ok")
    return _is_over(task, attempt) if verdict is None else verdict != "True"


def _is_over(task: Any, attempt: int) -> bool:
    """Whether Metaflow knows that this attempt has failed. A scheduler such as Argo tells only by starting another."""
    if from_pathspec(task.pathspec).current_attempt > attempt:
        return True
    with contextlib.suppress(AttributeError, ImportError, LookupError, TypeError):  # these are private names
        from metaflow.client.filecache import FileCache

        metadata, (flow, *ids) = task.metadata_dict, task.path_components
        datastore = FileCache()._get_flow_datastore(metadata["ds-type"], metadata["ds-root"], flow)
        files = datastore.get_task_datastore(*ids, data_metadata={"objects": {}, "info": {}})
        (ending,) = files.load_metadata([f"{attempt}.runtime"], add_attempt=False).values()
        return not ending["success"]
    return False


def _payloads(task: Any) -> Iterator[object]:
    for card in _cards(task):
        with contextlib.suppress(ValueError):  # half-written, or an error card
            payload = (card.get_data() or {}).get("data") or parse_text(card.get())
            yield payload.get(OWN_NODE, payload) if isinstance(payload, dict) else payload


def _between_writes(read: Callable[[], _T]) -> _T:
    """Metaflow cannot list a task's cards while another card's temporary file lies among them."""
    pauses_s = list(_PAUSES_S)
    while True:
        try:
            return read()
        except Exception as error:
            if not str(error).startswith("Invalid file name"):  # it has no class of its own
                raise
            if not pauses_s:
                raise GpucalError(f"Metaflow cannot list its cards ({error}). Delete that file from mf.cards") from None
        time.sleep(pauses_s.pop(0))


@contextlib.contextmanager
def _asking_metaflow(missing: str = "there is no such file, and Metaflow knows no such run or task") -> Iterator[None]:
    try:
        with _even_without_a_user():
            yield
    except MetaflowNotFound:
        raise GpucalError(missing) from None
    except OSError as error:  # requests' errors are these too
        raise GpucalError(f"Metaflow's store could not be read: {describe(error)}") from None
    except MetaflowException as error:
        raise GpucalError(f"Metaflow could not open it: {' '.join(str(error).split())}") from None


@contextlib.contextmanager
def _even_without_a_user() -> Iterator[None]:
    """Metaflow's client wants a user's name even for a pathspec, and takes root, as in most containers, for none."""
    with contextlib.ExitStack() as afterwards:
        try:
            metaflow.get_namespace()
        except MetaflowUnknownUser:
            metaflow.namespace(None)
            afterwards.callback(_forget_the_namespace)
        yield


@contextlib.contextmanager
def _in_every_namespace() -> Iterator[None]:
    chosen = metaflow.get_namespace()
    metaflow.namespace(None)
    try:
        yield
    finally:
        metaflow.namespace(chosen)


def _forget_the_namespace() -> None:
    with contextlib.suppress(MetaflowUnknownUser):
        metaflow.namespace(False)  # "not chosen yet"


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


def _cards(task: Any) -> list[Any]:
    try:
        return list(get_cards(task, type=CARD_TYPE))
    except MetaflowException:  # which is how it says that the task has no cards at all
        return []


def from_pathspec(pathspec: str) -> Any:
    kind = {2: metaflow.Run, 3: metaflow.Step, 4: metaflow.Task}[len(pathspec.split("/"))]
    return kind(resolved(pathspec), _namespace_check=False)  # a full pathspec is meant, whoever ran it


def resolved(pathspec: str) -> str:
    """With a run's id in place of "latest": the user's own latest run or, if they have none, anyone's."""
    flow, run, *rest = pathspec.split("/")
    if run != LATEST:
        return pathspec
    with _asking_metaflow():
        runs = list(metaflow.Flow(flow, _namespace_check=False))
        if not runs:
            raise MetaflowNotFound(pathspec)
        return "/".join([next((run for run in runs if run.is_in_namespace()), runs[0]).pathspec, *rest])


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


def _made_by(artifact: object, makers: set[str]) -> Mapping[str, Any] | None:
    document = artifact.get(outerbounds.OUR_KEY) if isinstance(artifact, Mapping) else None
    return document if isinstance(document, Mapping) and document["context"]["task"] in makers else None


def _lineage(task: Any) -> Iterator[Any]:
    """This task, and those that `resume` cloned it from."""
    yield task
    if origin := task.origin_pathspec:
        yield from _lineage(from_pathspec(origin))


def _is_inherited(task: Any) -> bool:
    """An Outerbounds artifact does not name its task, so compare it with the parents'."""
    name = f"{DEFAULT_PREFIX}data"
    return any(name in parent and parent[name].sha == task[name].sha for parent in task.parent_tasks)
