"""GpuCheckOperator. DAG files import this every 30 s, so the monitor is imported only to execute."""

import contextlib
import inspect
import logging
import os
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpucal_flow.airflow import compat
from gpucal_flow.health.check.criteria import check_names, resolve_criteria
from gpucal_flow.monitor.settings import RUN_OPTIONS, resolve_settings
from gpucal_flow.util.arguments import as_flag
from gpucal_flow.util.errors import GpucalError

if TYPE_CHECKING:
    from gpucal_flow.airflow.pod_options import PodOptions
    from gpucal_flow.airflow.session import TaskSession
    from gpucal_flow.model.criteria import Criteria
    from gpucal_flow.model.findings import Finding
    from gpucal_flow.result import Profile

THRESHOLDS = (
    "level",
    "min_gpus",
    "min_free_memory_gib",
    "max_temperature_c",
    "gpu_name",
    "min_driver_version",
    "min_compute_capability",
)
_SKIP_EXIT_CODE = 99  # as in BashOperator

log = logging.getLogger("airflow.task.gpucal")


class GpuCheckOperator(compat.BaseOperator):
    """Check the worker's GPUs and then, if there is work, run it on them under the monitor.

    The profile goes to the XCom key ``gpu_profile`` whatever happens. The task returns the work's result.

    :param level: ``"passive"`` (the default), ``"smoke"`` or ``"burn"`` (templated)
    :param check_options: any other threshold, ``skip``, or ``config`` for a TOML file on the worker (templated)
    :param min_gpus: the fewest GPUs that the task must see; 1 by default (templated)
    :param min_free_memory_gib: the free memory that each must have (templated)
    :param max_temperature_c: the hottest that each may be (templated)
    :param gpu_name: words that each one's name must contain; ``|`` separates choices (templated)
    :param min_driver_version: such as ``"550.54"`` (templated)
    :param min_compute_capability: such as ``"8.0"`` (templated)
    :param retry_on_failure: whether a failed check may use the task's retries
    :param on_unhealthy: called with the context and the Profile when the check fails, say to drain the worker
    :param python_callable: the work; it gets ``op_args``, ``op_kwargs`` and the context keys that it names
    :param op_args: the function's positional arguments (templated)
    :param op_kwargs: its keyword arguments (templated)
    :param bash_command: the work, as a shell command; its last line of output is the result (templated)
    :param env: variables added to the command's environment (templated)
    :param interval: seconds between readings
    :param torch: whether to time PyTorch's steps and their phases; it does by default
    :param price_per_hour: in dollars, for all that the task holds; the catalogue's by default
    :param flops_per_step: the work in one training step of all ranks, for MFU
    :param stacks: look at what the code is doing while the GPUs idle or hang; on by default
    :param hang_after_s: how long without progress is a hang; 300 by default
    :param stop_on: ``"hang"``, ``"idle"`` or both: save the evidence, then end the work
    :param idle_after_s: how long all the GPUs must idle for ``"idle"``; 1800 by default
    :param on_finding: called with the Finding and the Profile, once for each new warning or failure
    :param export: also send the metrics and findings to any of ``"otlp"``, ``"mlflow"`` and ``"wandb"``
    :param autosize: cut its ``pod_override``'s CPUs and memory to what earlier runs needed
    :param retry_by_cause: do not retry after a failure that is sure to repeat, and keep a pod off a faulty node
    :param samples_path: a CSV file on the worker that gets every reading (templated)
    :param artifact_path: a folder, as an ObjectStoragePath or its URL, for the full profile and page (templated)
    :param conn_id: the connection for ``artifact_path`` (templated)
    :param kwargs: those of every Airflow operator, such as ``task_id``, ``queue`` and ``retries``
    """

    template_fields: Sequence[str] = (
        *THRESHOLDS,
        *("check_options", "op_args", "op_kwargs", "bash_command", "env", "samples_path", "artifact_path", "conn_id"),
    )
    template_fields_renderers = {"op_args": "py", "op_kwargs": "py", "bash_command": "bash", "env": "json"}  # noqa: RUF012
    shallow_copy_attrs: Sequence[str] = ("python_callable", "op_kwargs", "on_unhealthy", "on_finding")
    ui_color = "#d9f0e3"

    def __init__(
        self,
        *,
        level: str | None = None,
        check_options: Mapping[str, Any] | None = None,
        min_gpus: int | str | None = None,
        min_free_memory_gib: float | str | None = None,
        max_temperature_c: float | str | None = None,
        gpu_name: str | None = None,
        min_driver_version: str | None = None,
        min_compute_capability: float | str | None = None,
        retry_on_failure: bool = True,
        on_unhealthy: Callable[[Any, "Profile"], object] | None = None,
        python_callable: Callable[..., Any] | None = None,
        op_args: Collection[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        bash_command: str | None = None,
        env: Mapping[str, str] | None = None,
        interval: float | None = None,
        torch: bool | None = None,
        price_per_hour: float | None = None,
        flops_per_step: float | None = None,
        stacks: bool | None = None,
        hang_after_s: float | None = None,
        stop_on: str | Sequence[str] | None = None,
        idle_after_s: float | None = None,
        on_finding: Callable[["Finding", "Profile"], object] | str | None = None,
        export: str | Sequence[str] | None = None,
        autosize: bool = False,
        retry_by_cause: bool = False,
        samples_path: str | None = None,
        artifact_path: Any = None,
        conn_id: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.level = level
        self.check_options = check_options
        self.min_gpus = min_gpus
        self.min_free_memory_gib = min_free_memory_gib
        self.max_temperature_c = max_temperature_c
        self.gpu_name = gpu_name
        self.min_driver_version = min_driver_version
        self.min_compute_capability = min_compute_capability
        self.retry_on_failure = retry_on_failure
        self.on_unhealthy = on_unhealthy
        self.python_callable = python_callable
        self.op_args = op_args or ()
        self.op_kwargs = op_kwargs or {}
        self.bash_command = bash_command
        self.env = env
        self.interval = interval
        self.torch = torch
        self.price_per_hour = price_per_hour
        self.flops_per_step = flops_per_step
        self.stacks = stacks
        self.hang_after_s = hang_after_s
        self.stop_on = stop_on
        self.idle_after_s = idle_after_s
        self.on_finding = on_finding
        self.export = export
        self.autosize = as_flag("autosize", autosize)
        self.retry_by_cause = as_flag("retry_by_cause", retry_by_cause)
        self.samples_path = samples_path
        self.artifact_path = artifact_path
        self.conn_id = conn_id
        self._shell: Any = None
        self._resumed: TaskSession | None = None
        self._validate_literals()

    def execute(self, context: Any) -> Any:
        try:
            criteria = resolve_criteria(self._options())
        except GpucalError as error:
            raise compat.AirflowFailException(str(error)) from None  # a retry would render the same
        if self._resumed:  # a subclass that waits first, and comes here afterwards
            self._resumed.finish(None)
        session = self._session(context, criteria, is_resumed=self._resumed is not None)
        refusal = session.gate(lambda line: self.log.info("%s", line))
        if refusal or (self.python_callable is None and self.bash_command is None):
            session.finish(None)
            if refusal:
                refuse(self, context, session.profile(), refusal)
            return None
        with self._retrying(context, session), session.watching_task():
            if self.python_callable:
                return _call(self.python_callable, self.op_args, self.op_kwargs, context)
            return self._run_shell()

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Any) -> Any:
        """A part that follows a deferral is profiled with the others. Only `execute` has the gate."""
        self._resumed = self._session(context, None, is_resumed=True)
        with self._retrying(context, self._resumed), self._resumed.watching_task():
            return super().resume_execution(next_method, next_kwargs, context)

    def on_kill(self) -> None:
        # This runs inside a signal handler, so it must not write to Airflow.
        if self._shell and self._shell.sub_process and self._shell.sub_process.poll() is None:
            self._shell.send_sigterm()

    def _session(self, context: Any, criteria: "Criteria | None", is_resumed: bool) -> "TaskSession":
        from gpucal_flow.airflow.session import TaskSession

        given = {"samples_path": self.samples_path, **self._settings()}
        return TaskSession(context, criteria, self.artifact_path, self.conn_id, is_resumed=is_resumed, given=given)

    def _retrying(self, context: Any, session: "TaskSession") -> contextlib.AbstractContextManager[None]:
        if not self.retry_by_cause:
            return contextlib.nullcontext()
        from gpucal_flow.airflow.retries import retrying_by_cause

        return retrying_by_cause(context, session.profile)

    def _options(self) -> dict[str, Any]:
        if _is_literal(self.check_options) and not isinstance(self.check_options, Mapping):
            raise GpucalError(f"check_options must be a dict, not {self.check_options!r}")
        others = self.check_options if isinstance(self.check_options, Mapping) else {}
        return {**others, **{name: value for name in THRESHOLDS if (value := getattr(self, name)) is not None}}

    def _settings(self) -> dict[str, Any]:
        return {name: value for name in RUN_OPTIONS if (value := getattr(self, name)) is not None}

    def _validate_literals(self) -> None:
        """Templates and XComArgs have no value yet; they are checked when the task runs."""
        check_names({name: value if _is_literal(value) else None for name, value in self._options().items()})
        check_run_options(self._settings())
        if self.python_callable is not None and self.bash_command is not None:
            raise GpucalError("give python_callable or bash_command, not both")
        for name in ("python_callable", "on_unhealthy"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise GpucalError(f"{name} must be a function, not {getattr(self, name)!r}")

    def _run_shell(self) -> str:
        from gpucal_flow.airflow.output_tail import OutputTail

        self._shell = compat.subprocess_hook()
        tail = OutputTail.of(self._shell)
        environment = {**os.environ, **{name: str(value) for name, value in (self.env or {}).items()}}
        try:
            result = self._shell.run_command(["bash", "-c", self.bash_command], env=environment)
        finally:
            self.on_kill()  # after a timeout, free the GPUs before our last reading and not after it
        if result.exit_code == _SKIP_EXIT_CODE:
            raise compat.AirflowSkipException(f"The command exited with {_SKIP_EXIT_CODE}.")
        if result.exit_code:
            cause = subprocess.CalledProcessError(result.exit_code, "bash", stderr=tail.text())
            raise compat.AirflowException(f"The command failed with exit code {result.exit_code}.") from cause
        return str(result.output)


def check_run_options(given: Mapping[str, Any]) -> None:
    """Refuse a wrong argument. A wrong GPUCAL_* variable is the machine's, and costs a warning as the task runs."""
    if not given:
        return
    try:
        resolve_settings()
    except GpucalError:
        return
    resolve_settings(**given)


def refuse(options: "GpuCheckOperator | PodOptions", context: Any, gate: "Profile", reason: str) -> None:
    """Fail a task whose gate refused its work."""
    if options.on_unhealthy:
        try:
            options.on_unhealthy(context, gate)
        except Exception:
            log.exception("on_unhealthy raised; the task fails for its check all the same")
    raise (compat.AirflowException if options.retry_on_failure else compat.AirflowFailException)(reason) from None


def _is_literal(value: object) -> bool:
    if isinstance(value, str):
        return "{{" not in value and "{%" not in value
    if isinstance(value, (list, tuple)):
        return all(map(_is_literal, value))
    return isinstance(value, (int, float, dict))


def _call(function: Callable[..., Any], args: Collection[Any], kwargs: Mapping[str, Any], context: Any) -> Any:
    """As PythonOperator calls it: with the context keys that it names, or all of them for **kwargs."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    positional = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD][: len(args)]
    offered = {key: context[key] for key in context if (takes_all or key in parameters) and key not in positional}
    result = function(*args, **{**offered, **kwargs})
    if inspect.iscoroutine(result):
        import asyncio

        return asyncio.run(result)
    return result
