"""What runs around a step's body, in the task's own process."""

from collections.abc import Callable
from typing import Any

from metaflow import UserStepDecorator
from metaflow.exception import MetaflowException

from gpucal_flow.metaflow import internals
from gpucal_flow.metaflow.options import parse_options
from gpucal_flow.metaflow.watched_task import WatchedTask
from gpucal_flow.util.errors import describe, warn


class GpuCheckFailed(MetaflowException):
    headline = "The GPU check failed"


class GpuWatch(UserStepDecorator):
    """Added by @gpu_profile. Only a check that the user asked for can change the step's outcome."""

    _task: WatchedTask | None = None

    def init(self, **kwargs: Any) -> None:
        """Metaflow insists on this; `pre_step` reads the arguments."""

    def pre_step(self, step_name: str, flow: Any, inputs: Any = None) -> Callable[..., None] | None:
        """Returns what to run in place of the body, if the gate stays shut or a retry is pointless."""
        _, kwargs = self.get_args_kwargs()
        requested, resize = kwargs.pop("requested", {}), kwargs.pop("resize", None)
        options, reason = parse_options((), kwargs), None
        try:
            self._task = WatchedTask(flow, options, requested, resize)
            reason = self._task.begin()
            if retry := self._task.pointless_retry:
                return retry.fail_again
        except Exception as error:
            if options.check is not None:  # a check that could not run has not passed
                raise
            warn(f"this step is not profiled ({describe(error)})")

        def refuse(*flow_and_inputs: Any) -> None:
            raise GpuCheckFailed(reason)

        return refuse if reason else None

    def post_step(self, step_name: str, flow: Any, exception: Exception | None = None) -> Any:
        if self._task:
            self._task.end_body(exception)
            if (stopped := self._task.stop_error) and not isinstance(exception, type(stopped)):
                return stopped  # the body swallowed it, or failed over its ended workers
        return exception  # None would swallow it


class GpuJoinGuard(UserStepDecorator):
    """Added to joins. Each branch's profile differs, which would fail `merge_artifacts`.

    A merge skips names that are already set, so those that conflict are set for as long as the body runs.
    """

    def init(self, **kwargs: Any) -> None:
        """Metaflow insists on this; `pre_step` reads the arguments."""

    def pre_step(self, step_name: str, flow: Any, inputs: Any = None) -> None:
        names = self.get_args_kwargs()[1]["names"]
        self._held = [name for name in names if inputs is not None and internals.may_conflict(inputs, name)]
        for name in self._held:
            setattr(flow, name, None)

    def post_step(self, step_name: str, flow: Any, exception: Exception | None = None) -> Any:
        for name in self._held:
            if vars(flow).get(name, True) is None:
                delattr(flow, name)
        return exception
