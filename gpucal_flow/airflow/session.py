"""The Session of one part of an Airflow task's try. A task that never defers has one part."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gpucal_flow.airflow import compat
from gpucal_flow.airflow.provider import OPTIONS
from gpucal_flow.airflow.sinks import task_sinks
from gpucal_flow.airflow.store import TryStore
from gpucal_flow.airflow.task_context import task_context
from gpucal_flow.model.criteria import Criteria
from gpucal_flow.model.failure import Failure
from gpucal_flow.monitor.settings import RUN_OPTIONS, Settings, resolve_settings
from gpucal_flow.result import Profile
from gpucal_flow.session import Session
from gpucal_flow.sinks.sink import FunctionSink, Sink
from gpucal_flow.util.errors import GpucalError, describe

log = logging.getLogger("airflow.task.gpucal")


class TaskSession(Session):
    """`context` is Airflow's. The options of a run that are not `given` come from the [gpucal] config."""

    def __init__(
        self,
        context: Any,
        criteria: Criteria | None = None,
        artifact_path: Any = None,
        conn_id: str | None = None,
        *,
        is_resumed: bool = False,
        given: Mapping[str, object] | None = None,
    ) -> None:
        store = TryStore(context)
        sinks = task_sinks(context, artifact_path, conn_id, store)
        if is_resumed or context.get("task_reschedule_count"):
            sinks = _after_earlier_parts(sinks, store)
        who = task_context(context, criteria.min_gpus if criteria else None)
        super().__init__(task_settings(given or {}), who, sinks, criteria, _warn)

    @contextlib.contextmanager
    def watching_task(self) -> Iterator[None]:
        """`watching`, where the work has failed if Airflow will say so."""
        with self.watching(compat.NOT_FAILURES):
            try:
                yield
            except SystemExit as end:
                if compat.EXIT_0_FAILS and end.code in (0, None):
                    self.finish(Failure("SystemExit: Airflow fails a task that calls sys.exit(), even with 0"))
                raise


def task_settings(given: Mapping[str, object]) -> Settings:
    """A typo in a worker's configuration costs one warning and that option, and fails no task."""
    configured = {name: compat.option(name) for name in RUN_OPTIONS if name in OPTIONS and name not in given}
    try:
        resolve_settings(**given)
    except GpucalError as error:  # in a GPUCAL_* variable or a template
        _warn(f"{error}; the defaults are used")
        return Settings()
    usable = dict(given)
    for name, value in configured.items():
        if value is not None:
            try:
                resolve_settings(**usable, **{name: value})
                usable[name] = value
            except GpucalError as error:
                _warn(f"[gpucal] {error}; its default is used")
    return resolve_settings(**usable)


def _after_earlier_parts(sinks: list[Sink], store: TryStore) -> list[Sink]:
    """The same sinks, which get each profile joined to what the try stored before it paused."""
    try:
        from gpucal_flow.airflow.parts import joined

        earlier = store.earlier_parts()
    except Exception as error:  # noqa: BLE001
        _warn(f"could not read this try's earlier parts, so its profile leaves them out ({describe(error)})")
        return sinks
    if earlier is None:
        return sinks
    whole = functools.lru_cache(1)(functools.partial(joined, earlier))

    def writer(sink: Sink) -> Callable[[Profile], object]:
        return lambda part: sink.write(whole(part))

    return [FunctionSink(sink.name, writer(sink), sink.delivery, sink.is_live) for sink in sinks]


def _warn(message: str) -> None:
    log.warning("gpucal: %s", message)
