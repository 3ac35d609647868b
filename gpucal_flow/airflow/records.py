"""Reads the stored tries of many tasks from Airflow's database, for the API server and the scheduler."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from airflow.models.dagrun import DagRun
from airflow.models.task_state_store import TaskStateStoreModel as State
from airflow.models.taskinstance import TaskInstance
from airflow.models.taskinstancehistory import TaskInstanceHistory as History
from airflow.models.xcom import XComModel as XCom
from airflow.utils.session import create_session
from sqlalchemy import Text, and_, cast, exists, func, label, or_, select
from sqlalchemy.orm import aliased

from gpucal_flow.airflow.stored import (
    FLEET_VIEW_KEY,
    STATE_KEY,
    SUMMARY_KEY,
    VIEW_KEY,
    XCOM_KEY,
    document_of,
    profile_in_state,
    summary_of,
)
from gpucal_flow.model.codec import FORMAT, Document
from gpucal_flow.result import Profile, xcom_of
from gpucal_flow.util.errors import GpucalError

MAX_TASKS = 5000
MAX_RETURNED_CHARS = 200_000
# Operators whose work runs elsewhere, and may return what `gpucal run --xcom` wrote.
_MAY_RETURN_A_PROFILE = ("pod", "kubernetes", "docker", "ssh", "bash")
_IDENTITY = ("dag_id", "run_id", "task_id", "map_index")
_STATE_PREFIX = STATE_KEY.format("")
_BATCH = 100

_TaskKey = tuple[str, str, str, int]


@dataclass(frozen=True)
class StoredTry:
    """One try of one task instance."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    try_number: int
    airflow_state: str | None
    summary: Document
    map_name: str | None = None
    """What a mapped task's `map_index_template` gave, or else its index."""

    def profile(self) -> Profile:
        """The summary as a Profile, ended as Airflow says. Raises GpucalError if the task stored a damaged one."""
        return profile_in_state(self.summary, self.airflow_state)


class _Written(NamedTuple):
    at: datetime
    summary: Document


def stored_tries(
    session: Any,
    dag_ids: Collection[str],
    *,
    run_id: str | None = None,
    task_id: str | None = None,
    since: datetime | None = None,
    limit: int = MAX_TASKS,
    unreadable: dict[str, str] | None = None,
) -> list[StoredTry]:
    """Every profiled try of at most `limit` task instances, the newest runs first. The caller authorises.

    A try whose profile is damaged, or too new, is left out. `unreadable` gets its name, with the reason.
    """
    chosen = [
        TaskInstance.dag_id.in_(dag_ids),
        *([] if run_id is None else [TaskInstance.run_id == run_id]),
        *([] if task_id is None else [TaskInstance.task_id == task_id]),
        *([] if since is None else [DagRun.run_after >= since]),
    ]
    names = (*_IDENTITY, "try_number", "state", "operator", "queued_dttm")
    query = (
        select(*(getattr(TaskInstance, name) for name in names), label("map_name", TaskInstance.rendered_map_index))
        .join(DagRun, and_(DagRun.dag_id == TaskInstance.dag_id, DagRun.run_id == TaskInstance.run_id))
        .where(*chosen, _is_profiled())
        .order_by(DagRun.run_after.desc(), *(getattr(TaskInstance, name) for name in _IDENTITY))
        .limit(limit)
    )
    return _TryReader(session, query, {} if unreadable is None else unreadable).tries()


def fleet_views(session: Any, dag_id: str, run_id: str) -> list[Any]:
    """The run's roll-ups that have ended, each with its report's `status` and `headline`."""
    report = (XCom.value["report", name].as_string().label(name) for name in ("status", "headline"))
    task = (TaskInstance.task_id, TaskInstance.map_index, TaskInstance.try_number, TaskInstance.state)
    query = select(*task, *report).join_from(TaskInstance, XCom, _same_task(XCom, TaskInstance))
    in_run = (XCom.dag_id == dag_id, XCom.run_id == run_id, XCom.key == FLEET_VIEW_KEY)
    return list(session.execute(query.where(*in_run, TaskInstance.state.in_(("success", "failed")))))


def has_report(ti_key: Any) -> bool:
    """Whether the tab has something to show for that task instance."""
    is_roll_up = exists().where(_same_task(XCom, TaskInstance), XCom.key == FLEET_VIEW_KEY)
    query = select(TaskInstance.id).where(_same_task(TaskInstance, ti_key), or_(_is_profiled(), is_roll_up))
    with create_session(scoped=False) as session:
        return session.scalar(query) is not None


def _is_profiled() -> Any:
    """The SQL condition that a TaskInstance has stored a profile."""
    return or_(
        exists().where(_same_task(XCom, TaskInstance), or_(XCom.key == XCOM_KEY, _is_returned_profile(TaskInstance))),
        exists().where(_same_task(State, TaskInstance), State.key.startswith(_STATE_PREFIX)),
    )


class _TryReader:
    """Reads the summaries, then only the whole profiles that are newer: of running and killed tries, and old ones."""

    def __init__(self, session: Any, query: Any, unreadable: dict[str, str]) -> None:
        self._unreadable = unreadable
        self._session, self._from = session, query.subquery()
        self._chosen = self._from.c
        self._tasks = {_key(row): row for row in session.execute(query)}
        self._states = {(_key(row), row.try_number): row.state for row in self._rows(History, "try_number", "state")}
        self._states |= {(key, task.try_number): task.state for key, task in self._tasks.items() if task.state}
        self._found: dict[tuple[_TaskKey, int], _Written] = {}

    def tries(self) -> list[StoredTry]:
        self._read_summaries()
        self._read_state_store()
        self._read_xcom()
        order = {key: place for place, key in enumerate(self._tasks)}
        return [
            StoredTry(*key, number, self._states.get((key, number)), written.summary, self._tasks[key].map_name)
            for (key, number), written in sorted(self._found.items(), key=lambda item: (order[item[0][0]], item[0][1]))
        ]

    def _read_summaries(self) -> None:
        for row in self._rows(XCom, "value", "timestamp", where=XCom.key == SUMMARY_KEY):
            for value in row.value if isinstance(row.value, list) else ():
                self._add(_key(row), _attempt_of(value), row.timestamp, value)

    def _read_state_store(self) -> None:
        wanted = {}
        for row in self._rows(State, "id", "key", "updated_at", where=State.key.startswith(_STATE_PREFIX)):
            number = row.key.removeprefix(_STATE_PREFIX)
            if number.isdecimal() and self._is_news(_key(row), int(number), row.updated_at):
                wanted[row.id] = (_key(row), int(number), row.updated_at)
        ids = list(wanted)
        for start in range(0, len(ids), _BATCH):
            batch = select(State.id, State.value).where(State.id.in_(ids[start : start + _BATCH]))
            for row in self._session.execute(batch):
                self._add(*wanted[row.id], row.value)

    def _read_xcom(self) -> None:
        other = aliased(XCom)
        is_summarised = exists().where(
            _same_task(other, XCom), other.key == SUMMARY_KEY, other.timestamp >= XCom.timestamp
        )
        is_whole = or_(and_(XCom.key.in_((XCOM_KEY, VIEW_KEY)), ~is_summarised), _is_returned_profile(self._chosen))
        for row in self._rows(XCom, "key", "value", "timestamp", where=is_whole):
            key, number = _key(row), _attempt_of(row.value)
            task = self._tasks[key]
            if row.key == "return_value":  # it names no try, and stays until the next one starts
                is_current = task.state in ("success", "failed") and row.timestamp >= (
                    task.queued_dttm or row.timestamp
                )
                number = task.try_number if is_current and (key, task.try_number) not in self._found else None
            self._add(key, number, row.timestamp, row.value)

    def _is_news(self, key: _TaskKey, number: int, at: datetime) -> bool:
        return (key, number) not in self._found or self._found[key, number].at < at

    def _add(self, key: _TaskKey, number: int | None, at: datetime, value: object) -> None:
        if number is None or not self._is_news(key, number, at) or not (document := document_of(value)):
            return
        try:
            if not document.get("is_summary"):  # a killed task's cause is in its readings, so this comes first
                document = summary_of(xcom_of(profile_in_state(document, self._states.get((key, number)))))
        except GpucalError as error:
            path = "/".join(map(str, key)).removesuffix("/-1")
            self._unreadable[f"{path}, try {number}"] = str(error)
        else:
            self._found[key, number] = _Written(at, document)

    def _rows(self, model: Any, *names: str, where: Any = True) -> Iterator[Any]:
        columns = (getattr(model, name) for name in (*_IDENTITY, *names))
        query = select(*columns).select_from(model).join(self._from, _same_task(model, self._chosen)).where(where)
        rows = self._session.execute(query.execution_options(yield_per=_BATCH))
        return (row for row in rows if _key(row) in self._tasks)  # a task may have started since the first query


def _is_returned_profile(task: Any) -> Any:
    text = cast(XCom.value, Text)
    return and_(
        XCom.key == "return_value",
        or_(*(task.operator.icontains(word) for word in _MAY_RETURN_A_PROFILE)),
        func.length(text) < MAX_RETURNED_CHARS,
        or_(text.contains(FORMAT), text.startswith('"eyJ')),
    )


def _same_task(one: Any, other: Any) -> Any:
    return and_(*(getattr(one, name) == getattr(other, name) for name in _IDENTITY))


def _key(row: Any) -> _TaskKey:
    return row.dag_id, row.run_id, row.task_id, row.map_index


def _attempt_of(value: object) -> int | None:
    context = (document_of(value) or {}).get("context")
    attempt = context.get("attempt") if isinstance(context, dict) else None
    return attempt if type(attempt) is int else None
