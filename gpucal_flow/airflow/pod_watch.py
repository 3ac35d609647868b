"""The worker's side of a profiled pod: it takes the updates from the log, and gives them to the task's sinks."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from airflow.providers.cncf.kubernetes.utils.pod_manager import PodNotFoundException
from airflow.providers.common.compat.sdk import AirflowTaskTimeout
from kubernetes.client.exceptions import ApiException

from gpucal_flow.airflow import compat, pod_endings, pod_spec, retries
from gpucal_flow.airflow.pod_logs import LogFollower
from gpucal_flow.airflow.pod_options import PodOptions
from gpucal_flow.airflow.pod_requests import requested_in
from gpucal_flow.airflow.pod_trigger import ENDING_KEY
from gpucal_flow.airflow.session import task_settings
from gpucal_flow.airflow.sinks import task_sinks
from gpucal_flow.airflow.stored import XCOM_KEY
from gpucal_flow.airflow.task_context import task_context
from gpucal_flow.health.check.criteria import resolve_criteria
from gpucal_flow.health.check.run import refusal
from gpucal_flow.model import codec
from gpucal_flow.model.failure import RootError
from gpucal_flow.model.plain import from_plain
from gpucal_flow.model.recording import Context
from gpucal_flow.monitor.settings import RUN_OPTIONS
from gpucal_flow.result import Profile, recording_of
from gpucal_flow.session import alarm_paused
from gpucal_flow.sinks.dispatcher import Dispatcher, Snapshot
from gpucal_flow.sinks.optional import optional_sinks
from gpucal_flow.util.errors import GpucalError, describe
from gpucal_flow.wrapper.container import WrapperConfig
from gpucal_flow.wrapper.updates import UpdateReader

_API_TIMEOUT_S = 10
# It has the user's functions, and the libraries and the credentials to export with.
_FOR_THE_WORKER = ("on_finding", "export")

log = logging.getLogger("airflow.task.gpucal")


class PodWatch:
    """One pod, for as long as one process of its task lasts. A fault in here costs a warning, and never the task."""

    def __init__(self, operator: Any, context: Any, options: PodOptions, event: dict[str, Any] | None) -> None:
        """`event` is the trigger's, if the task resumes."""
        self._operator, self._context, self.options = operator, context, options
        self._container = operator.base_container_name
        self._criteria = resolve_criteria(options.gate) if options.gate else None
        self.task = task_context(context, self._criteria.min_gpus if self._criteria else None)
        self._reader = UpdateReader(self.task)
        sinks = task_sinks(context, options.artifact_path, options.conn_id)
        self._settings = task_settings(options.run)
        sinks += optional_sinks(self._settings, _warn)
        self._dispatcher = Dispatcher(sinks, self._snapshot, _warn)
        self._follower: LogFollower | None = None
        self._is_live = False
        self._ending = from_plain(RootError, ending) if (ending := (event or {}).get(ENDING_KEY)) else None
        self._has_resumed = event is not None
        self._airflows_ending = pod_endings.TIMED_OUT if event and event["status"] == "timeout" else None
        """What Airflow did to the pod, which then looks merely deleted."""
        self._node: str | None = None
        self.is_disabled = self._settings.disabled
        self.lacks_shell = False
        self.archive: dict[str, str] = {}
        """For the pod, if it was wrapped."""

    def wrap(self, pod: Any) -> None:
        try:
            config = WrapperConfig(
                self._placed(pod, pod_spec.container_of(pod, self._container)),
                self._options_for_the_pod(),
                self._criteria,
                sends_full_profile=bool(self.options.artifact_path or compat.option("artifact_path")),
                is_python_inside=hasattr(self._operator, "python_callable"),
            )
            self.archive = pod_spec.wrap(pod, self._container, config)
        except Exception as error:  # noqa: BLE001
            say_unprofiled(str(error) if isinstance(error, GpucalError) else describe(error))

    def follow(self, pod: Any) -> None:
        """Keep the live sinks current while the pod runs."""
        if self._follower is None:
            with _harmlessly("follow the pod's log"):
                self._follower = LogFollower(lambda: self._operator.client, pod, self._container, self._feed)
                self._follower.start(on_break=lambda: self._look_at(pod))

    def take_last_look(self, pod: Any) -> None:
        """Before the operator deletes the pod: how did it end, and what was its last update?"""
        with _harmlessly("read the pod's last update"):
            found = self._look_at(pod)
            if self._follower:
                self._follower.stop(wait=not (found and pod_endings.is_running(found, self._container)))
            if found and not self.lacks_shell and not pod_endings.is_final(self._reader.latest()):
                with contextlib.suppress(ApiException):  # a container that never ran, or was removed, has no log
                    LogFollower(lambda: self._operator.client, pod, self._container, self._reader.feed).read_all()

    def finish(self, error: BaseException | None) -> Profile | None:
        """Store the profile, if the pod sent one, and return it. `error` is what the task is raising."""
        profile = None
        with _harmlessly("finish the GPU profile"):
            self._dispatcher.stop()
            errors = (error, error and error.__context__)  # the operator raises another as it cleans up
            timed_out = pod_endings.TIMED_OUT if any(isinstance(one, AirflowTaskTimeout) for one in errors) else None
            deleted = pod_endings.POD_DELETED if isinstance(error, PodNotFoundException) else None
            ending = timed_out or self._airflows_ending or self._ending or deleted
            if last := self._reader.latest() or self._left_by_trigger():
                is_skip = isinstance(error, compat.AirflowSkipException) and not ending
                # The operator may return as if all were well: after `on_kill`, or if stopped work exits with 0.
                has_succeeded = is_skip or not (error or self._airflows_ending or pod_endings.is_final(last))
                profile = pod_endings.on_node(pod_endings.concluded(last, ending, has_succeeded), self._node)
                self._dispatcher.finish(profile)
                if error and not is_skip and self.options.retry_by_cause:
                    retries.judge_retry(self._context, lambda: profile)
            elif self._reader.problem:
                _warn(f"the pod's updates could not be read ({self._reader.problem})")
        return profile

    def note_kill(self) -> None:
        self._airflows_ending = pod_endings.STOPPED

    def refusal(self, profile: Profile) -> str | None:
        """Why the gate refused to run the work, if it did."""
        recording = recording_of(profile)
        return refusal(profile) if self._criteria and recording.is_check and recording.state == "finished" else None

    def _placed(self, pod: Any, container: Any) -> Context:
        """The task with its container's request, once `retry_by_cause` and `autosize` have changed the pod."""
        task = replace(self.task, **{name: value for name, value in requested_in(container).items() if value})
        if self.options.retry_by_cause:
            retries.keep_off_faulty_nodes(pod, container, lambda: retries.earlier_tries(self._context))
        if self.options.autosize:
            from gpucal_flow.airflow.autosize import size_operators_pod  # other pods do not pay for the import

            return size_operators_pod(container, task, self._context)
        return task

    def _options_for_the_pod(self) -> dict[str, str]:
        """Those that the task or the [gpucal] config gives, as text. The pod's own variables decide the others."""
        names = (name for name in RUN_OPTIONS if name in self.options.run or compat.option(name))
        values = vars(self._settings) | {"interval": self._settings.interval_s}
        chosen = {name: values[name] for name in names if name not in _FOR_THE_WORKER and values[name] is not None}
        return {name: ",".join(value) if isinstance(value, tuple) else str(value) for name, value in chosen.items()}

    def _feed(self, line: bytes) -> None:
        self._reader.feed(line)
        if not self._is_live and self._reader.latest():
            self._is_live = True
            self._dispatcher.start()

    def _snapshot(self) -> Snapshot:
        profile = self._reader.latest()
        assert profile  # the dispatcher starts with the first
        return Snapshot(profile, lambda: profile)

    def _look_at(self, pod: Any) -> Any:
        """Note how the pod has ended. Returns it as it is now, or None if the API does not have it."""
        try:
            name, namespace = pod.metadata.name, pod.metadata.namespace
            found = self._operator.client.read_namespaced_pod(name, namespace, _request_timeout=_API_TIMEOUT_S)
        except Exception as error:  # noqa: BLE001
            if isinstance(error, ApiException) and error.status == 404:
                self._ending = self._ending or pod_endings.POD_DELETED
            return None
        self._ending = pod_endings.ending_of(found, self._container) or self._ending
        self._node = found.spec.node_name
        self.lacks_shell = pod_endings.lacks_shell(found, self._container)
        return found

    def _left_by_trigger(self) -> Profile | None:
        """An evicted pod's log goes with it."""
        if not (self._has_resumed and compat.HAS_TAB):
            return None
        read = compat.database_xcom if compat.may_push_to_database() else compat.backend_xcom
        document = read(self._context["ti"], XCOM_KEY)
        return Profile(*codec.decode(document)) if document else None


def say_unprofiled(reason: str) -> None:
    _warn(f"this pod is neither checked nor profiled: {reason}")


@contextlib.contextmanager
def _harmlessly(purpose: str) -> Iterator[None]:
    try:
        with alarm_paused():
            yield
    except Exception as error:  # noqa: BLE001
        _warn(f"could not {purpose}; the work is not affected ({describe(error)})")


def _warn(message: str) -> None:
    log.warning("gpucal: %s", message)
