"""retry_by_cause=True: tells Airflow whether to retry, and leaves the task's error as it is."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpucal_flow.airflow import compat
from gpucal_flow.airflow.pod_requests import avoid_nodes, name_the_node
from gpucal_flow.airflow.store import MAX_TRIES, earlier_try
from gpucal_flow.diagnosis.failure.retries import RetryVerdict, retry_verdict
from gpucal_flow.result import Profile, recording_of
from gpucal_flow.util.errors import describe

log = logging.getLogger("airflow.task.gpucal")


@contextlib.contextmanager
def retrying_by_cause(context: Any, final_profile: Callable[[], Profile | None]) -> Iterator[None]:
    """Around the work and the end of its profile."""
    _refuse_to_repeat_a_kill(context)
    try:
        yield
    except compat.NOT_FAILURES:
        raise
    except BaseException:
        judge_retry(context, final_profile)
        raise


def judge_retry(context: Any, final_profile: Callable[[], Profile | None]) -> None:
    """For a try that is about to raise its error."""
    with _harmlessly("judge whether a retry can help"):
        if profile := final_profile():
            _tell_airflow(context["ti"], _verdict_on(profile))


def keep_off_faulty_nodes(pod: Any, container: Any, earlier: Callable[[], Iterable[Profile]]) -> None:
    """`earlier` gives the profiles of this task instance's other tries."""
    with _harmlessly("keep the pod off a faulty node"):
        name_the_node(container)
        hosts = {recording_of(profile).host.name for profile in earlier() if _verdict_on(profile).avoid_node}
        if nodes := sorted(filter(None, hosts)):
            done = "avoids" if avoid_nodes(pod, nodes) else "is pinned to a node, so it cannot avoid"
            log.info("gpucal: retry_by_cause: this try's pod %s %s", done, ", ".join(nodes))


def earlier_tries(context: Any) -> list[Profile]:
    """On a worker."""
    now = context["ti"].try_number
    return [*filter(None, (earlier_try(context, number) for number in range(max(now - MAX_TRIES, 1), now)))]


def _verdict_on(profile: Profile) -> RetryVerdict:
    return retry_verdict(recording_of(profile), profile.findings)


def _refuse_to_repeat_a_kill(context: Any) -> None:
    """A try that was killed could tell Airflow nothing. But whoever clears a task means it to run."""
    ti, verdict = context["ti"], None
    with _harmlessly("read the try before"):
        is_automatic = ti.try_number > ti.max_tries - (ti.task.retries or 0) + 1
        before = earlier_try(context, ti.try_number - 1) if is_automatic else None
        verdict = _verdict_on(before) if before and recording_of(before).state == "interrupted" else None
    if verdict and verdict.action == "stop":
        raise compat.AirflowFailException(f"Try {ti.try_number - 1}: {verdict.reason}")


def _tell_airflow(ti: Any, verdict: RetryVerdict) -> None:
    log.info("gpucal: retry_by_cause: %s", verdict.reason)
    if verdict.action == "default":
        return
    if compat.VERSION >= (3, 3):
        ti.task.retry_policy = _Policy(verdict, ti.task.retry_policy)
    elif verdict.action == "stop":
        compat.forgo_retries(ti)


class _Policy:
    """Airflow's RetryPolicy, for this try only. Where the user's own retries too, its delay is kept."""

    def __init__(self, verdict: RetryVerdict, users: Any) -> None:
        self._verdict, self._users = verdict, users

    def evaluate(self, **arguments: Any) -> Any:
        from airflow.sdk.definitions.retry_policy import RetryAction, RetryDecision

        if self._verdict.action == "stop":
            return RetryDecision.fail(self._verdict.reason)
        theirs = self._users.evaluate(**arguments) if self._users else None
        return (
            theirs
            if theirs and theirs.action is RetryAction.RETRY
            else RetryDecision.retry(reason=self._verdict.reason)
        )


@contextlib.contextmanager
def _harmlessly(purpose: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001
        log.warning("gpucal: retry_by_cause could not %s (%s)", purpose, describe(error))
