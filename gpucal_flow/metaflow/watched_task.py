"""The Session of one Metaflow task, which ends only after its artifacts have been saved.

Metaflow pickles and compresses the artifacts after the body, which can take longer and far more RAM than the
body did. So the readings go on until that is done, and our own artifacts are saved after the step's.
"""

import atexit
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from metaflow import Task, current

from gpucal_flow.health.check.criteria import resolve_criteria
from gpucal_flow.metaflow import internals
from gpucal_flow.metaflow.options import Options
from gpucal_flow.metaflow.task_context import task_context
from gpucal_flow.model import codec
from gpucal_flow.report.sections import LINK_NAMES
from gpucal_flow.report.text import log_text
from gpucal_flow.result import Profile, card_text_of, recording_of, report_of, restored
from gpucal_flow.session import Session, failure_of
from gpucal_flow.sinks.sink import FunctionSink
from gpucal_flow.sizing.advice.resize import Resize, announcement, resized
from gpucal_flow.storage import outerbounds
from gpucal_flow.storage.metaflow_tasks import BRIEF_FIELD, CARD_TYPE, latest_card
from gpucal_flow.workload.job import leave_parents_watch

if TYPE_CHECKING:
    from gpucal_flow.metaflow.retries import Retry


class WatchedTask:
    def __init__(self, flow: Any, options: Options, requested: dict[str, Any], resize: dict[str, Any] | None) -> None:
        self._flow = flow
        self._names = options.artifacts
        self._is_fallback = internals.is_catch_fallback(flow)
        self._baseline = None
        self.pointless_retry = _pointless_retry() if options.retry_by_cause and not self._is_fallback else None
        if options.baseline and not options.settings.disabled:  # other tasks do not pay for the import
            from gpucal_flow.metaflow.baseline import Baseline

            self._baseline = Baseline()
        context = task_context(flow, requested, options.artifacts and options.artifacts[1])
        if resize and not (self._is_fallback or self.pointless_retry):
            context = resized(context, Resize(**resize))
            _say(announcement(context))
        min_gpus = context.requested_gpus or 1
        criteria = None if options.check is None else resolve_criteria(options.check, default_min_gpus=min_gpus)
        sinks = [
            FunctionSink("the profile's artifacts", lambda profile: self._save(self._artifacts(profile)), "inline"),
            FunctionSink("the profile's figures", lambda profile: _register_figures(flow, profile), "inline"),
            FunctionSink("the card", _card_writer(flow), is_live=True),
            FunctionSink("the GPU summary", lambda profile: _say(log_text(report_of(profile))), "inline"),
        ]
        settings = options.settings
        if self.pointless_retry and self.pointless_retry.was_reported:
            settings = replace(settings, on_finding=None, export=())
        self._session = Session(settings, context, sinks, criteria)
        self._save: Callable[[dict[str, Any]], None] = self._set_on_the_flow
        self._watches_saving = self._body_ended = False
        self._error: BaseException | None = None
        self._drafts: dict[str, Any] = {}

    def begin(self) -> str | None:
        """Returns why the body must not run, if it must not."""
        if self._is_fallback or self.pointless_retry:
            return None
        is_hooked = internals.wrap_saving_of_artifacts(self._flow, self._saving)
        atexit.register(self._finish)  # finishes at least the card, if all else is skipped
        if reason := self._session.gate(_say):
            return reason
        if _was_started_by_control_task():
            leave_parents_watch()
        if self._baseline:
            self._baseline.look_up(self._flow)
        # A body that closes descriptors does so at its start, and a file that we had open would then be one of its own.
        self._session.start(wait_for_sinks=True)
        self._watches_saving = is_hooked
        return None

    @property
    def stop_error(self) -> Exception | None:
        return self._session.stop_error

    def end_body(self, error: BaseException | None) -> None:
        if self._body_ended or not self._session.is_open:
            return
        self._body_ended, self._error = True, error
        if not self._watches_saving:
            self._finish()
            return
        with self._session.harmlessly("finish the GPU profile"):
            self._session.end_work(failure_of(error))
            # For the user's own decorators, which may read them before anything is saved.
            self._drafts = self._artifacts(self._session.profile()) if self._names else {}
            self._set_on_the_flow(self._drafts)

    @contextlib.contextmanager
    def _saving(self, save: Callable[[dict[str, Any]], None]) -> Iterator[None]:
        """Around Metaflow's saving of the step's artifacts. `save` adds more to them."""
        error = sys.exc_info()[1]  # `sys.exit` skips `post_step`, and another decorator may fail after it
        self.end_body(error)
        if not self._session.is_open:
            yield
            return
        self._error = self._error or error
        ours = self._take_back_drafts()
        self._session.begin_saving()
        try:
            yield
        except BaseException as fault:
            self._error, ours = self._error or fault, []  # Metaflow keeps no artifact of this attempt
            raise
        finally:
            self._save = lambda artifacts: save({name: artifacts[name] for name in ours})
            self._finish()

    def _take_back_drafts(self) -> list[str]:
        """Returns the names that are ours to save: not those that the user's decorators have changed or deleted."""
        values = vars(self._flow)
        untouched = [name for name, draft in self._drafts.items() if name in values and values[name] is draft]
        for name in untouched:
            delattr(self._flow, name)
        ours, self._drafts = untouched if self._drafts else list(self._names or ()), {}
        return ours

    def _finish(self) -> None:
        def final() -> Profile | None:
            if self._is_fallback:
                return self._killed_attempt()
            if self.pointless_retry:
                return self.pointless_retry.profile
            return self._baseline.added_to(self._session.profile()) if self._baseline else self._session.profile()

        self._session.finish(failure_of(self._error), final)

    def _killed_attempt(self) -> Profile | None:
        """The body does not run in @catch's last attempt, so keep what the killed one left in its card."""
        card = latest_card(Task(current.pathspec), up_to_attempt=current.retry_count)
        if card is None:
            return None
        return restored(card if card["state"] == "failed" else {**card, "state": "interrupted"})

    def _artifacts(self, profile: Profile) -> dict[str, Any]:
        if not self._names:
            return {}
        data = outerbounds.to_artifact(recording_of(profile), profile.to_dict(), LINK_NAMES)
        return dict(zip(self._names, (len(profile.devices), data), strict=True))

    def _set_on_the_flow(self, artifacts: dict[str, Any]) -> None:
        for name, value in artifacts.items():
            setattr(self._flow, name, value)


def _pointless_retry() -> "Retry | None":
    """This attempt, if the one before it failed in a way that would repeat. A job's first node decides for all."""
    if not current.retry_count or (current.get("is_parallel") and current.parallel.node_index):
        return None
    from gpucal_flow.metaflow.retries import Retry

    retry = Retry(current.pathspec, current.retry_count)
    _say(str(retry))
    return retry if retry.is_pointless else None


def _say(text: str) -> None:
    print(text, flush=True)


def _was_started_by_control_task() -> bool:
    """Run locally, the first node of a @parallel step starts the others as its children."""
    is_local = os.environ.get("METAFLOW_RUNTIME_ENVIRONMENT", "local") == "local"
    return bool(is_local and current.get("is_parallel") and current.parallel.node_index)


def _register_figures(flow: Any, profile: Profile) -> None:
    """As task metadata, which a history reads without fetching any artifact."""
    field = BRIEF_FIELD.format(current.retry_count)
    internals.register_metadata(flow, field, codec.brief(profile.to_dict()), "gpucal-profile")


def _card_writer(flow: Any) -> Callable[[Profile], None]:
    try:
        card = internals.DirectCard(flow)
    except internals.MOVED:
        public = current.card.get(type=CARD_TYPE)[0]
        return lambda profile: public.refresh(json.loads(card_text_of(profile).json), force=True)
    card.register()
    if current.get("is_parallel") and not current.parallel.node_index:
        from gpucal_flow.metaflow.job_card import job_card_writer

        return job_card_writer(card.write, card.peers_cards)
    return lambda profile: card.write(card_text_of(profile))
