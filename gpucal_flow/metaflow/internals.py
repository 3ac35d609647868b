"""Every private Metaflow name that we use. Each has a fallback, and a test that pins it."""

import contextlib
import inspect
import io
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from metaflow import current

from gpucal_flow.api.result import CardText
from gpucal_flow.report.page import render_page
from gpucal_flow.stores.metaflow_tasks import CARD_TYPE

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
        self._store = CardDatastore(cards, pathspec=current.pathspec)
        inspect.signature(self._store.save_card).bind(self._uuid, card_type, "", card_id=self._id)
        inspect.signature(self._store.save_data).bind(self._uuid, card_type, {}, card_id=self._id)
        _keep_temporary_files_apart(self._store)
        # Otherwise a task that succeeds starts two more interpreters, to draw what we have already drawn.
        self._decorator.card_creator = _NoCardProcesses()

    def write(self, card: CardText) -> None:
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

    def write_page(self, page: str) -> None:
        self._store.save_card(self._uuid, self._type, page, card_id=self._id)

    def register(self) -> None:
        """Add the card to the task's metadata, as `card create` does on releases that keep it there."""
        with contextlib.suppress(*MOVED):
            from metaflow.metadata_provider import MetaDatum

            info = json.dumps(self._decorator.all_cards_info()[self._uuid])
            entry = MetaDatum(self._uuid, info, "card-info", [f"attempt_id:{current.retry_count}"])
            self._decorator._metadata.register_metadata(current.run_id, current.step_name, current.task_id, [entry])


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


def call_before_artifacts_are_saved(flow: Any, hook: Callable[[], None]) -> None:
    """`sys.exit` skips `post_step`, but Metaflow still saves the artifacts on its way out."""
    with contextlib.suppress(*MOVED):
        store = _card_decorator(flow)._task_datastore
        persist = store.persist

        def hook_then_persist(*args: Any, **kwargs: Any) -> Any:
            hook()
            return persist(*args, **kwargs)

        store.persist = hook_then_persist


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
