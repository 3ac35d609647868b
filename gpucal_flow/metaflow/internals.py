"""The private Metaflow names that we use, but for those in launch_hooks.py. Each has a fallback and a test."""

import contextlib
import inspect
import io
import json
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from metaflow import current

from gpucal_flow.report.page import render_page
from gpucal_flow.storage.metaflow_tasks import CARD_TYPE

if TYPE_CHECKING:
    from gpucal_flow.result import CardText

MOVED = (AttributeError, ImportError, LookupError, StopIteration, TypeError)
"""What it looks like when a release has changed one of these names."""


class DirectCard:
    """Writes the card's files itself. The public refresh starts a process each time, at 200 times the cost."""

    def __init__(self, flow: Any, card_type: str = CARD_TYPE) -> None:
        from metaflow.datastore import FlowDataStore
        from metaflow.plugins.cards.card_datastore import CardDatastore, CardNameSuffix

        self._type, self._decorator = card_type, _ours_among(_decorators(flow), card_type)
        self._uuid, self._id = self._decorator._card_uuid, self._decorator.attributes["id"]
        self._data_suffix = CardNameSuffix.DATA
        store = self._decorator._flow_datastore
        root = CardDatastore.get_storage_root(store.TYPE)
        cards = FlowDataStore(store.flow_name, None, storage_impl=type(store._storage_impl), ds_root=root)
        self._store_of: Callable[[str], Any] = lambda pathspec: CardDatastore(cards, pathspec=pathspec)
        self._flow, self._store = flow, self._store_of(current.pathspec)
        inspect.signature(self._store.save_card).bind(self._uuid, card_type, "", card_id=self._id)
        inspect.signature(self._store.save_data).bind(self._uuid, card_type, {}, card_id=self._id)
        _keep_temporary_files_apart(self._store)
        # Otherwise a task that succeeds starts two more interpreters, to draw what we have already drawn.
        self._decorator.card_creator = _NoCardProcesses()

    def write(self, card: "CardText") -> None:
        token = "live" if card.is_live else "final"
        data, store = card.json, self._store
        self.write_page(render_page(data, reload_token=token))
        update = {"reload_token": token, "created_on": time.time()}
        try:  # `save_data` would have us parse the payload, only to serialise it again
            path = store.get_card_location(
                store._get_data_write_path(), self._type, self._uuid, self._id, self._data_suffix
            )
            save = store._backend.save_bytes
        except MOVED:
            store.save_data(self._uuid, self._type, {**update, "data": json.loads(data)}, card_id=self._id)
        else:
            save([(path, io.BytesIO(f'{json.dumps(update)[:-1]}, "data": {data}}}'.encode()))], overwrite=True)

    def peers_cards(self) -> list[Any]:
        """In a @parallel step's first node: the payload of each card that the other nodes have written."""
        from metaflow.plugins.cards.exception import CardNotPresentException

        found = []
        for task in getattr(self._flow, "_control_mapper_tasks", ())[1:]:
            store = self._store_of(f"{current.flow_name}/{task}")
            with contextlib.suppress(CardNotPresentException, ValueError):
                found += [store.get_card_data(path)["data"] for path in store.extract_data_paths(self._type)]
        return found

    def write_page(self, page: str) -> None:
        self._store.save_card(self._uuid, self._type, page, card_id=self._id)

    def register(self) -> None:
        """Add the card to the task's metadata, as `card create` does on releases that keep it there."""
        with contextlib.suppress(*MOVED):
            _register(self._decorator, self._uuid, self._decorator.all_cards_info()[self._uuid], "card-info")


def register_metadata(flow: Any, field: str, value: object, kind: str) -> None:
    """Add a JSON value to the running attempt's metadata."""
    with contextlib.suppress(*MOVED):
        _register(_card_decorator(flow), field, value, kind)


def _register(card_decorator: Any, field: str, value: object, kind: str) -> None:
    from metaflow.metadata_provider import MetaDatum

    entry = MetaDatum(field, json.dumps(value, separators=(",", ":")), kind, [f"attempt_id:{current.retry_count}"])
    card_decorator._metadata.register_metadata(current.run_id, current.step_name, current.task_id, [entry])


class _NoCardProcesses:
    def create(self, *args: Any, **kwargs: Any) -> None:
        pass


def _keep_temporary_files_apart(store: Any) -> None:
    """The local datastore puts one beside its target. If a kill leaves it there, none of the task's cards opens."""
    with contextlib.suppress(*MOVED):
        write = store._backend._atomic_write

        def write_in_the_folder_above(target: str, *args: Any, **kwargs: Any) -> None:
            path = Path(target)
            apart = path.parent.with_name(f"{path.name}.part")
            write(str(apart), *args, **kwargs)
            apart.replace(path)

        store._backend._atomic_write = write_in_the_folder_above


def wrap_saving_of_artifacts(
    flow: Any, around: Callable[[Callable[[dict[str, Any]], None]], AbstractContextManager[None]]
) -> bool:
    """Have Metaflow save the step's artifacts inside `around(save)`, however the step ends. Returns whether it will.

    `save` adds artifacts to the task's, which it can until Metaflow marks the task as done.
    """
    with contextlib.suppress(*MOVED):
        store = _card_decorator(flow)._task_datastore
        persist = store.persist
        inspect.signature(store.save_artifacts).bind((), len_hint=0)

        def save(artifacts: dict[str, Any]) -> None:
            if artifacts and getattr(store, "_persist", True):  # `spin` may be told to keep nothing
                store.save_artifacts(iter(artifacts.items()), len_hint=len(artifacts))

        def watched_persist(*args: Any, **kwargs: Any) -> Any:
            with around(save):
                return persist(*args, **kwargs)

        store.persist = watched_persist
        return True
    return False


class DecoratorArguments(NamedTuple):
    name: str
    arguments: dict[str, Any]
    given: dict[str, Any]
    """Those that are not defaults."""
    in_source: bool


def decorator_arguments(flow: Any) -> list[DecoratorArguments]:
    """Of the running step, with the values of Configs filled in."""
    with contextlib.suppress(*MOVED):
        return [
            DecoratorArguments(
                one.name,
                one.attributes,
                {name: value for name, value in one.attributes.items() if name in one._user_defined_attributes},
                one.statically_defined and not one.inserted_by,
            )
            for one in _decorators(flow)
        ]
    return []


def parameters_and_configs(flow: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each as it is stored. Through the flow's own attribute, an IncludeFile would be downloaded."""
    with contextlib.suppress(*MOVED):
        kinds = {one["name"]: one["type"] for one in current.graph["parameters"]}
        stored = dict(flow._datastore.load_artifacts(list(kinds))) if kinds else {}
        # An included file's address ends with the hash of its content.
        values = {
            name: value.descriptor["url"].rpartition("/")[2] if hasattr(value, "descriptor") else value
            for name, value in stored.items()
        }
        configs = {name: value for name, value in values.items() if kinds[name] == "Config"}
        return {name: value for name, value in values.items() if name not in configs}, configs
    return {}, {}


@dataclass(frozen=True)
class ForeachSplit:
    """A foreach, or the nodes of a @parallel step, that the running task is one branch of."""

    step: str
    """Where it began."""
    artifact: str | None
    """The list of its inputs. None where the branches differ only in their index."""
    index: int
    count: int | None


def enclosing_splits(flow: Any) -> list[ForeachSplit] | None:
    """The outermost first, or None if that cannot be told. The public `foreach_stack` would load every input."""
    with contextlib.suppress(*MOVED):
        splits = []
        for frame in flow._foreach_stack:
            steps = current.graph["steps"]
            step = next(name for name in steps if name != frame.step and frame.step in steps[name]["next"])
            is_parallel = frame.var == "_parallel_ubf_iter"
            count = flow._parallel_ubf_iter.num_parallel if is_parallel else frame.num_splits
            artifact = frame.var if frame.num_splits and not is_parallel else None
            splits.append(ForeachSplit(step, artifact, frame.index or 0, count))
        return splits
    return None


def iteration(flow: Any) -> list[int]:
    """Which pass this is, of a step that loops."""
    return list(vars(flow).get("_iteration_stack", ()))


def iteration_of(task: Any) -> list[int]:
    try:
        return list(task["_iteration_stack"].data)
    except KeyError:
        return []


def foreach_indices(task: Any) -> list[int]:
    """A finished task's place in each foreach around it. The metadata is cheaper to ask, but a clone may have none."""
    if path := task.metadata_dict.get("foreach-execution-path"):
        indices = (frame.rpartition(":")[2] for frame in path.split(","))
        return [int(index) if index.isdecimal() else 0 for index in indices]  # a control task's may be "None"
    return [frame.index or 0 for frame in task["_foreach_stack"].data]


def is_catch_fallback(flow: Any) -> bool:
    """After a task is killed, @catch runs one more attempt in which the step's body is left out."""
    with contextlib.suppress(*MOVED):
        counts = [decorator.step_task_retry_count() for decorator in _decorators(flow)]
        return any(fallbacks for _, fallbacks in counts) and current.retry_count > max(n or 0 for n, _ in counts)
    return False


def may_be_a_join(mutable_step: Any) -> bool:
    with contextlib.suppress(*MOVED):
        return len(inspect.signature(mutable_step._my_step).parameters) > 1
    return True


def mend_an_early_release(mutable_step: Any, files: Callable[[], Iterable[tuple[str, str]]]) -> None:
    """Have our card's decorator do two things that Metaflow 2.16 does not do for mutators and wrappers.

    It asks only classic decorators what to add to the code package. And it fails any wrapped step whose
    function @parallel or @catch has replaced, for want of a `name` on the replacement.
    """

    def named(function: Any, *args: Any) -> Any:
        if not hasattr(function, "name"):
            function.name = current.step_name
        return function

    with contextlib.suppress(*MOVED):
        card = _ours_among(mutable_step._my_step.decorators)
        card.add_to_package, card.task_decorate = files, named


def ended_well(branch: Any) -> bool:
    """Whether a join's input ran its body to the end, and @catch has caught nothing on the way there."""
    return bool(getattr(branch, "_success", False)) and getattr(branch, "_catch_exception", None) is None


def may_conflict(inputs: Iterable[Any], name: str) -> bool:
    """Whether a join's inputs hold different artifacts of this name. It compares hashes and loads none."""
    with contextlib.suppress(*MOVED):
        return len({dict(branch._datastore.items()).get(name) for branch in inputs} - {None}) > 1
    return True


def _decorators(flow: Any) -> list[Any]:
    return list(getattr(flow, current.step_name).decorators)


def _card_decorator(flow: Any) -> Any:
    return _ours_among(_decorators(flow))


def _ours_among(decorators: Iterable[Any], card_type: str = CARD_TYPE) -> Any:
    return next(d for d in decorators if d.name == "card" and d.attributes["type"] == card_type)
