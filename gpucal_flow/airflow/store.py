"""What a try writes to Airflow's XCom and task state store, and reads back from them on the worker."""

import logging
from typing import Any

from gpucal_flow.airflow import compat
from gpucal_flow.airflow.stored import (
    STATE_KEY,
    SUMMARY_KEY,
    VIEW_KEY,
    XCOM_KEY,
    document_of,
    profile_in_state,
    summary_of,
)
from gpucal_flow.model.codec import Document
from gpucal_flow.result import Profile, restored, xcom_of
from gpucal_flow.util.errors import GpucalError

MAX_TRIES = 20
"""In the summary. Each earlier one costs a request."""

log = logging.getLogger("airflow.task.gpucal")


class TryStore:
    """One try's stored profile.

    A retry wipes XCom, and `clear_on_success` wipes the state store. So the state store has each try, and XCom has the
    latest try and a summary of them all.
    """

    def __init__(self, context: Any) -> None:
        self._context, self._ti = context, context["ti"]
        self._key = STATE_KEY.format(self._ti.try_number)
        self.state = _state_store(context)

    def earlier_parts(self) -> Profile | None:
        """What this try stored before it paused. XCom outlives a deferral, though not a reschedule."""
        ti = self._ti
        document = _stored_try(self._context, ti.try_number) or document_of(
            ti.xcom_pull(task_ids=ti.task_id, key=XCOM_KEY, map_indexes=ti.map_index)
        )
        return restored(document) if document and document["context"]["attempt"] == ti.try_number else None

    def write_state(self, payload: Document) -> None:
        self.state.set(self._key, payload)

    def write_xcom(self, payload: Document) -> None:
        """The profile, then what the pages need of it. A page can read only what is in Airflow's database."""
        self._ti.xcom_push(key=XCOM_KEY, value=payload)
        if self.state is None or not compat.may_push_to_database():
            return
        if compat.has_xcom_backend() and not document_of(compat.database_xcom(self._ti, XCOM_KEY)):
            compat.push_to_database(self._ti, VIEW_KEY, payload)
        compat.push_to_database(self._ti, SUMMARY_KEY, [*self._earlier_summaries(), summary_of(payload)])

    def _earlier_summaries(self) -> list[Document]:
        numbers = range(max(self._ti.try_number - MAX_TRIES, 0) + 1, self._ti.try_number)
        summaries = []
        for document in filter(None, (_stored_try(self._context, number) for number in numbers)):
            try:
                summaries.append(summary_of(xcom_of(_ended(document))))
            except GpucalError as error:
                log.warning("gpucal: an earlier try is left out of the summary (%s)", error)
        return summaries


def earlier_try(context: Any, try_number: int) -> Profile | None:
    """The profile of an earlier try of the running task, from the state store."""
    document = _stored_try(context, try_number)
    return _ended(document) if document else None


def _ended(document: Document) -> Profile:
    """A worker is not told how an earlier try ended, only that it has."""
    return profile_in_state(document, "success")


def _stored_try(context: Any, try_number: int) -> Document | None:
    state = _state_store(context)
    return None if state is None else document_of(state.get(STATE_KEY.format(try_number)))


def _state_store(context: Any) -> Any:
    return context.get("task_state_store") if compat.HAS_TAB else None
