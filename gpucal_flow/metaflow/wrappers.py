"""What runs around a step's body, in the task's own process."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from metaflow import UserStepDecorator
from metaflow.exception import MetaflowException

from gpucal_flow.metaflow import internals
from gpucal_flow.metaflow.launch_hooks import LaunchHook
from gpucal_flow.metaflow.options import parse_options
from gpucal_flow.util.errors import describe, warn

if TYPE_CHECKING:
    from gpucal_flow.metaflow.watched_task import WatchedTask


class GpuCheckFailed(MetaflowException):
    headline = "The GPU check failed"


class GpuWatch(UserStepDecorator):
    """Added by @gpu_profile. Only a check that the user asked for can change the step's outcome."""

    task: ClassVar["WatchedTask | None"] = None
    """A process runs one task."""

    def init(self, **kwargs: Any) -> None:
        """Metaflow insists on this; `pre_step` reads the arguments."""

    def pre_step(self, step_name: str, flow: Any, inputs: Any = None) -> Callable[..., None] | None:
        """Returns what to run in place of the body, if the gate refuses the work or a retry is pointless."""
        _, kwargs = self.get_args_kwargs()
        requested, resize = kwargs.pop("requested", {}), kwargs.pop("resize", None)
        options, reason = parse_options((), kwargs), None
        try:
            # Only here: `flow.py run` and every step without a profile import this file too.
            from gpucal_flow.metaflow.watched_task import WatchedTask

            GpuWatch.task = task = WatchedTask(flow, options, requested, resize)
            reason = task.begin()
            if retry := task.pointless_retry:
                return retry.fail_again
        except Exception as error:
            if options.check is not None:  # a check that could not run has not passed
                raise
            warn(f"this step is not profiled ({describe(error)})")

        def refuse(*flow_and_inputs: Any) -> None:
            raise GpuCheckFailed(reason)

        return refuse if reason else None

    def post_step(self, step_name: str, flow: Any, exception: Exception | None = None) -> Any:
        if self.task:
            self.task.end_body(exception)
            if (stopped := self.task.stop_error) and not isinstance(exception, type(stopped)):
                return stopped  # the body swallowed it, or failed over its ended workers
        return exception  # None would swallow it


class GpuStop(LaunchHook):
    """Added for `stop_on`. It stops the body with a KeyboardInterrupt, which other decorators would not be shown."""

    name = "gpu_stop_on"

    def task_decorate(self, step_func: Callable[..., None], *_: Any) -> Callable[..., None]:
        @functools.wraps(step_func)  # Metaflow 2.16 reads its `name`
        def body(*inputs: Any) -> None:
            try:
                step_func(*inputs)
            except KeyboardInterrupt as interrupt:
                if GpuWatch.task and (stopped := GpuWatch.task.stop_error):
                    raise stopped from interrupt
                raise

        return body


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
