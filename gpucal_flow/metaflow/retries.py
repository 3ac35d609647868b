"""retry_by_cause=True: a task whose failure would repeat does not run its body again.

`flow.py run` asks before it launches a retry. A scheduler such as Argo Workflows cannot be stopped from launching
one, so the task asks too, and raises the first error again in place of its body.
"""

from collections.abc import Iterator
from typing import Any

from metaflow import Task
from metaflow.exception import MetaflowException

from gpucal_flow.diagnosis.failure.retries import RetryVerdict, job_verdict, retry_verdict
from gpucal_flow.metaflow.launch_hooks import LaunchHook, PendingAttempt
from gpucal_flow.model.recording import Context
from gpucal_flow.result import Profile, recording_of, restored
from gpucal_flow.storage.metaflow_tasks import from_pathspec, own_profile
from gpucal_flow.util.errors import describe


class GpuTaskKilled(MetaflowException):
    headline = "The task is not run again"


class EarlierAttempt(Exception):
    """Its traceback, as the cause of the error that is raised again."""


class Retry:
    """A task's attempt after the first, judged by the one before. Nothing here raises."""

    def __init__(self, pathspec: str, attempt: int) -> None:
        self.profile: Profile | None = None
        self.was_reported = False
        """Whether that profile has been sent to `on_finding` and `export`. A killed attempt could not send its own."""
        self._error: Any = None
        self.verdict = RetryVerdict("default", "It left no profile, so your own retry policy holds.")
        try:
            task = Task(pathspec, attempt=attempt - 1, _namespace_check=False)
            self.profile = _ended_profile(task)
            if self.profile is None:
                return
            recording = recording_of(self.profile)
            self.was_reported = recording.state != "interrupted" or recording.context.attempt != attempt - 1
            self._error = task.exception if recording.state == "failed" else None
            nodes = (self.profile, *_other_nodes(pathspec, recording.context))
            verdict = job_verdict([retry_verdict(recording_of(node), node.findings) for node in nodes])
            if verdict.action == "stop" or recording.context.attempt == attempt - 1:
                self.verdict = verdict
        except Exception as error:  # noqa: BLE001
            self.verdict = RetryVerdict("default", f"Its profile could not be read ({describe(error)}).")

    @property
    def is_pointless(self) -> bool:
        return self.verdict.action == "stop"

    def __str__(self) -> str:
        return f"gpucal: retry_by_cause, on the attempt before: {self.verdict.reason}"

    def fail_again(self, flow: Any, inputs: Any = None) -> None:
        """Metaflow keeps an error's type, message and traceback as text, so this one has the same three."""
        if self._error is None:
            raise GpuTaskKilled(self.verdict.reason)
        module, _, name = self._error.type.rpartition(".")
        same = type(name, (Exception,), {"__module__": module})
        raise same(self._error.exception) from EarlierAttempt(f"\n{self._error.stacktrace}")


def _ended_profile(task: Any) -> Profile | None:
    document: Any = own_profile(task)
    if document is None:
        return None
    return restored({**document, "state": "interrupted"} if document["state"] == "running" else document)


def _other_nodes(pathspec: str, context: Context) -> Iterator[Profile]:
    """Those of the same attempt of a @parallel step. The first node may only have lost the one that failed."""
    for task in from_pathspec(pathspec.rpartition("/")[0]) if context.job_id else ():
        if task.pathspec != pathspec and task.current_attempt >= (context.attempt or 0):
            profile = _ended_profile(Task(task.pathspec, attempt=context.attempt, _namespace_check=False))
            other = recording_of(profile).context if profile else Context()
            if profile and (other.job_id, other.attempt) == (context.job_id, context.attempt):
                yield profile


class RetryGate(LaunchHook):
    """In `flow.py run`, ahead of @kubernetes and @batch, so that no machine is started for a pointless retry."""

    name = "gpu_retry_by_cause"

    def runtime_step_cli(self, cli_args: Any, retry_count: int, max_user_code_retries: int, ubf_context: Any) -> None:
        if 0 < retry_count <= max_user_code_retries and (launch := PendingAttempt.of(cli_args)):
            launch.share_metadata_with_the_client()
            if (retry := Retry(launch.pathspec, retry_count)).is_pointless:
                launch.give_up(retry.verdict.reason)
