"""Finds a Metaflow task's own profile: in its artifact or, if it was killed, in its card."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import metaflow
from metaflow.cards import get_cards
from metaflow.exception import MetaflowException, MetaflowNotFound, MetaflowUnknownUser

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
    with asking_metaflow():
        found = from_pathspec(source) if isinstance(source, str) else source
        profiles = {t.pathspec: p for t in tasks_under(found) if (p := own_profile(t)) is not None}
    if len(profiles) == 1:
        return next(iter(profiles.values()))
    if not profiles:
        raise GpucalError(NOT_PROFILED)
    names = ", ".join(sorted(profiles)[:_TASKS_NAMED]) + (", ..." if len(profiles) > _TASKS_NAMED else "")
    raise GpucalError(f"it has {len(profiles)} profiled tasks; name one of them: {names}")


def failed_tasks(pathspec: str) -> list[str]:
    """Those under a run or a step whose latest attempt failed or was killed, profiled or not. @catch's do not count."""
    with asking_metaflow():
        return sorted(task.pathspec for task in tasks_under(from_pathspec(pathspec)) if _has_failed(task))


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
    found = between_writes(lambda: list(_payloads(task)))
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
    for card in cards_of(task):
        with contextlib.suppress(ValueError):  # half-written, or an error card
            payload = (card.get_data() or {}).get("data") or parse_text(card.get())
            yield payload.get(OWN_NODE, payload) if isinstance(payload, dict) else payload


def between_writes(read: Callable[[], _T]) -> _T:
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
def asking_metaflow(missing: str = "there is no such file, and Metaflow knows no such run or task") -> Iterator[None]:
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


def _forget_the_namespace() -> None:
    with contextlib.suppress(MetaflowUnknownUser):
        metaflow.namespace(False)  # "not chosen yet"


def cards_of(task: Any) -> list[Any]:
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
    with asking_metaflow():
        runs = list(metaflow.Flow(flow, _namespace_check=False))
        if not runs:
            raise MetaflowNotFound(pathspec)
        return "/".join([next((run for run in runs if run.is_in_namespace()), runs[0]).pathspec, *rest])


def tasks_under(found: Any) -> Iterator[Any]:
    if isinstance(found, metaflow.Task):
        yield found
    else:
        for child in found:
            yield from tasks_under(child)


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
