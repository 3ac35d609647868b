"""The private Metaflow names through which we reach the launch of each attempt, and a deployment."""

import contextlib
from typing import Any

import metaflow
from metaflow.decorators import StepDecorator

from gpucal_flow.metaflow.internals import MOVED


class LaunchHook(StepDecorator):
    """A decorator of the classic kind. Only those are called by `flow.py run` for each attempt, or are deployed."""

    def __init__(self) -> None:
        super().__init__(inserted_by=["gpu_profile"])  # which keeps it off the tasks' command lines

    def add_to(self, mutable_step: Any, *, first: bool = False) -> None:
        decorators = mutable_step._my_step.decorators
        decorators[:] = [one for one in decorators if one.name != self.name]
        decorators.insert(0 if first else len(decorators), self)

    def go_last(self, flow: Any, step_name: str) -> None:
        """In a new list, because Metaflow is going through the old one."""
        step = getattr(type(flow), step_name)
        step.decorators = [*(one for one in step.decorators if one is not self), self]


class _Forwarded(LaunchHook):
    name = "gpu_profile_forwarded"

    def __init__(self, mutator: Any) -> None:
        super().__init__()
        self.inserted_by, self.make_decorator_spec = None, mutator.make_decorator_spec


def forward_to_deployed_tasks(mutator: Any, mutable_step: Any) -> None:
    """If `--with` gave it. Argo Workflows, Step Functions and Airflow pass on only the classic decorators."""
    with contextlib.suppress(*MOVED):
        if not mutator.statically_defined and mutator.inserted_by is None:
            _Forwarded(mutator).add_to(mutable_step)


class PendingAttempt:
    """An attempt that `flow.py run` is about to launch."""

    def __init__(self, cli_args: Any) -> None:
        self._cli_args, self._task = cli_args, cli_args.task
        self.pathspec = f"{self._task.flow_name}/{self._task.path}"
        self._metadata, self._has_catch = self._task.metadata.metadata_str(), self._task.error_retries > 0

    @classmethod
    def of(cls, cli_args: Any) -> "PendingAttempt | None":
        with contextlib.suppress(*MOVED):
            return cls(cli_args)
        return None

    def share_metadata_with_the_client(self) -> None:
        """Outside a task, the client does not know of `--metadata`."""
        if metaflow.get_metadata() != self._metadata:
            metaflow.metadata(self._metadata)

    def give_up(self, reason: str) -> None:
        """As if the retries were used up: the run fails now, or this is the local attempt in which @catch goes on."""
        from metaflow.runtime import TaskFailed

        if not self._has_catch:
            raise TaskFailed(self._task, reason)
        self._task.user_code_retries = self._cli_args.command_options["max-user-code-retries"] = self._task.retries - 1


def metadata_of(flow_datastore: Any) -> str:
    """The run's metadata provider, as `metaflow.metadata` takes it."""
    with contextlib.suppress(*MOVED):
        return str(flow_datastore._metadata.metadata_str())
    return str(metaflow.get_metadata())
