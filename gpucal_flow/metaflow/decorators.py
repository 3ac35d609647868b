"""@gpu_profile and @gpu_profile_all: they check their arguments, and add a card and a wrapper to steps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from metaflow import FlowMutator, StepMutator
from metaflow.exception import MetaflowException

from gpucal_flow.health.check.criteria import resolve_criteria
from gpucal_flow.metaflow import internals, resources, shipping
from gpucal_flow.metaflow.launch_hooks import forward_to_deployed_tasks
from gpucal_flow.metaflow.options import DecoratorSignature, Options, importable_name, parse_options, shipped_config
from gpucal_flow.metaflow.wrappers import GpuJoinGuard, GpuStop, GpuWatch
from gpucal_flow.monitor.sampler_process import SHIPPED_BINDING, binding_path
from gpucal_flow.storage.metaflow_tasks import CARD_TYPE
from gpucal_flow.util.arguments import as_path
from gpucal_flow.util.errors import GpucalError

CARD_ID = "gpu_profile"
_PLAIN = (str, int, float, bool, list, tuple, type(None))


class GpuProfileError(MetaflowException, GpucalError):
    headline = "Invalid @gpu_profile"


class gpu_profile(DecoratorSignature, StepMutator):
    """Profile a Metaflow step's GPUs, keep a live card and store the profile with the task. It goes above `@step`.

    :param interval: seconds between readings; 1 by default
    :param samples_path: also stream every reading to this CSV file
    :param torch: time PyTorch's steps and their phases; on by default
    :param price_per_hour: in dollars, for all that the task holds; by default, the list price of its GPUs
    :param flops_per_step: the work in one training step of all ranks, for MFU
    :param stacks: look at what the code is doing while the GPUs idle or hang; on by default
    :param hang_after_s: how long without progress is a hang; 300 by default
    :param stop_on: `"hang"`, `"idle"` or both: save the evidence, then end the work
    :param idle_after_s: how long all the GPUs must idle for `"idle"`; 1800 by default
    :param on_finding: called with the Finding and the Profile, once for each new warning or failure
    :param export: also send the metrics and findings to any of `"otlp"`, `"mlflow"` and `"wandb"`
    :param check: first check the GPUs at the level `"passive"`, `"smoke"` or `"burn"`, and fail the step if they fail
    :param check_options: the thresholds that `check()` takes, with `skip` and `config`
    :param baseline: `"last"` compares this task with the same step of the flow's last successful run
    :param autosize: ask for the CPUs and memory that earlier runs needed, and never for more than is written
    :param retry_by_cause: do not run the step again after a failure that is sure to repeat
    :param include_artifacts: store `gpu_profile_num_gpus` and `gpu_profile_data`
    :param artifact_prefix: the start of those two names
    :param max_memory_mb: accepted from flows written for the Outerbounds profiler; it has no effect
    """

    def _construct(self, *args: Any, **kwargs: Any) -> None:
        if args and callable(args[0]):
            _require_step(args[0])
        StepMutator.__init__(self, *args, **kwargs)
        _check_early("@gpu_profile", *self.get_args_kwargs())

    def __call__(self, step: Any = None, **kwargs: Any) -> Any:
        if step is not None:
            _require_step(step)
        return super().__call__(step, **kwargs)

    def init(self, *args: Any, **kwargs: Any) -> None:
        """Metaflow insists on this, yet does not call it under `--with`; `mutate` reads the arguments."""

    def mutate(self, mutable_step: Any) -> None:
        _attach("@gpu_profile", mutable_step, *self.get_args_kwargs())
        forward_to_deployed_tasks(self, mutable_step)

    def add_to_package(self) -> Iterator[tuple[str, str]]:
        return _files_to_ship(self.get_args_kwargs()[1])


class gpu_profile_all(DecoratorSignature, FlowMutator):
    """Put `@gpu_profile`, with these arguments, on each step that asks for a GPU or a MIG slice, and has none."""

    def _construct(self, *args: Any, **kwargs: Any) -> None:
        if args and hasattr(args[0], "__code__"):
            raise GpuProfileError("@gpu_profile_all goes on the flow's class; for one step, use @gpu_profile")
        FlowMutator.__init__(self, *args, **kwargs)
        _check_early("@gpu_profile_all", (), kwargs)
        self._arguments = kwargs

    def init(self, *args: Any, **kwargs: Any) -> None:
        """Called with any Config values filled in."""
        _parse("@gpu_profile_all", args, kwargs)
        self._arguments = kwargs

    def mutate(self, mutable_flow: Any) -> None:
        for _, step in mutable_flow.steps:
            asks = resources.asks_for_a_gpu([kwargs for _, _, _, kwargs in step.decorator_specs])
            if asks and _arguments_of(gpu_profile, step) is None:
                _attach("@gpu_profile_all", step, (), self._arguments)

    def add_to_package(self) -> Iterator[tuple[str, str]]:
        return _files_to_ship(self._arguments)


def _attach(decorator: str, step: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """This may run twice for a step, and Metaflow does not drop a second card."""
    options = _parse(decorator, args, kwargs)
    if not any(name == "card" and given.get("type") == CARD_TYPE for name, _, _, given in step.decorator_specs):
        step.add_decorator("card", deco_kwargs={"type": CARD_TYPE, "id": CARD_ID, "refresh_interval": 0})
    if not hasattr(StepMutator, "add_to_package"):
        internals.mend_an_early_release(step, lambda: _files_to_ship(kwargs))
    watch = {**_plain(kwargs), "requested": _requested(step)}
    if options.autosize:  # other steps do not pay for these imports
        from gpucal_flow.metaflow.autosize import Autosizer, GpuResize

        Autosizer().add_to(step)
        watch["resize"] = _arguments_of(GpuResize, step) or {"outcome": "not-applied"}
    if options.retry_by_cause:
        from gpucal_flow.metaflow.retries import RetryGate

        RetryGate().add_to(step, first=True)
    if options.settings.stop_on:
        GpuStop().add_to(step)
    step.add_decorator(GpuWatch, deco_kwargs=watch, duplicates=step.OVERRIDE)
    for _, other in step.flow.steps if options.artifacts else ():
        if internals.may_be_a_join(other):
            names = {*(_arguments_of(GpuJoinGuard, other) or {}).get("names", ()), *(options.artifacts or ())}
            other.add_decorator(GpuJoinGuard, deco_kwargs={"names": sorted(names)}, duplicates=step.OVERRIDE)


def _plain(value: Any) -> Any:
    """Metaflow stores a decorator's arguments as JSON."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if callable(value):
        return importable_name(value)
    return value if isinstance(value, _PLAIN) else sorted(value) if isinstance(value, set) else str(value)


def _arguments_of(decorator: Any, step: Any) -> Mapping[str, Any] | None:
    specs = step.decorator_specs
    return next((kwargs for _, full_name, _, kwargs in specs if full_name == decorator.decorator_name), None)


def _requested(step: Any) -> dict[str, Any]:
    return resources.requested(kwargs for _, _, _, kwargs in step.decorator_specs)


def _require_step(function: Any) -> None:
    if isinstance(function, type):
        raise GpuProfileError("@gpu_profile goes on a step; for a whole flow, use @gpu_profile_all")
    if not hasattr(function, "is_step") and hasattr(function, "__name__"):
        raise GpuProfileError(f"@gpu_profile must be above @step, and on {function.__name__} it is not")


def _check_early(decorator: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Fail on the line that is wrong. A Config's values are not known yet, so they wait for `mutate`."""
    _parse(decorator, args, {name: value for name, value in kwargs.items() if isinstance(value, _PLAIN)})


def _parse(decorator: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Options:
    try:
        options = parse_options(args, kwargs)
        if options.check is not None:
            resolve_criteria(options.check)
        return options
    except GpucalError as error:
        raise GpuProfileError(f"{decorator}: {error}") from None


def _files_to_ship(kwargs: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Metaflow packages our files but not our dependencies, and nvidia-ml-py is one file."""
    yield from shipping.files_not_included()
    if (path := binding_path()) and path.is_file():
        yield str(path), SHIPPED_BINDING
    if (check := parse_options((), kwargs).check) and "config" in check:
        yield str(as_path(check["config"])), shipped_config(kwargs["check_options"]["config"])
