"""The arguments of @gpu_profile and @gpu_profile_all."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from gpucal_flow.health.check.criteria import check_names
from gpucal_flow.model.sharing import digest
from gpucal_flow.monitor.settings import RUN_OPTIONS, Settings, resolve_settings
from gpucal_flow.processes.launcher import PACKAGE
from gpucal_flow.storage.metaflow_tasks import DEFAULT_PREFIX
from gpucal_flow.util.arguments import as_flag, as_number, require_known
from gpucal_flow.util.errors import GpucalError
from gpucal_flow.util.signatures import implemented_by, keywords_of


class DecoratorSignature:
    """The constructor that both decorators show. Metaflow needs the arguments as written, so `_construct` gets them."""

    @implemented_by(lambda decorator, /, *args, **kwargs: decorator._construct(*args, **kwargs))
    def __init__(
        self,
        decorated: Callable[..., Any] | None = None,
        /,
        *,
        interval: float | None = None,
        samples_path: str | os.PathLike[str] | None = None,
        torch: bool | None = None,
        price_per_hour: float | None = None,
        flops_per_step: float | None = None,
        stacks: bool | None = None,
        hang_after_s: float | None = None,
        stop_on: str | Sequence[str] | None = None,
        idle_after_s: float | None = None,
        on_finding: Callable[[Any, Any], object] | str | None = None,
        export: str | Sequence[str] | None = None,
        check: str | bool | None = None,
        check_options: Mapping[str, Any] | None = None,
        baseline: str | None = None,
        autosize: bool = False,
        retry_by_cause: bool = False,
        include_artifacts: bool = True,
        artifact_prefix: str = DEFAULT_PREFIX,
        max_memory_mb: int = 100,
    ) -> None: ...


ARGUMENTS = keywords_of(DecoratorSignature)
CALLBACKS = SimpleNamespace()


@dataclass(frozen=True)
class Options:
    settings: Settings
    artifacts: tuple[str, str] | None
    """The names for the GPU count and for the data; None if no artifacts are wanted."""
    check: dict[str, Any] | None
    """The gate's level and options; None if there is no gate."""
    baseline: bool
    autosize: bool
    retry_by_cause: bool


def parse_options(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Options:
    """The checked arguments. Values may be text, as `--with` gives them."""
    if args:
        raise GpucalError(f"it takes keyword arguments only, such as interval={args[0]!r}")
    require_known("argument", kwargs, ARGUMENTS)
    prefix = kwargs.get("artifact_prefix", DEFAULT_PREFIX)
    if not isinstance(prefix, str) or not f"{prefix}data".isidentifier():
        raise GpucalError(f"artifact_prefix must be the start of a Python name, not {prefix!r}")
    # The Outerbounds profiler's cap on its history. Ours is bounded at a few MB, so it has nothing to do.
    as_number("max_memory_mb", kwargs.get("max_memory_mb", 100), 1, 1e9)
    wanted = as_flag("include_artifacts", kwargs.get("include_artifacts", True))
    baseline = str(kwargs.get("baseline")).lower()
    if baseline not in ("last", "none", "false"):
        raise GpucalError(f'baseline must be "last" or None, not {kwargs["baseline"]!r}')
    settings = resolve_settings(**{name: kwargs.get(name) for name in ("samples_path", *RUN_OPTIONS)})
    artifacts = (f"{prefix}num_gpus", f"{prefix}data") if wanted else None
    autosize, retry_by_cause = (as_flag(name, kwargs.get(name) or False) for name in ("autosize", "retry_by_cause"))
    return Options(
        settings, artifacts, _check(kwargs), baseline == "last", autosize and not settings.disabled, retry_by_cause
    )


def importable_name(function: Callable[..., Any]) -> str:
    """A name that finds even a lambda again. Each task runs the flow's file, and so gives out the same names."""
    known = vars(CALLBACKS)
    name = next((name for name, one in known.items() if one is function), f"function_{len(known)}")
    known[name] = function
    return f"{__name__}:CALLBACKS.{name}"


def shipped_config(path: object) -> str:
    """Where a check's TOML file travels in the code package, beside our own files."""
    return f"gpucal_flow/_shipped/{digest(str(path))}/{Path(str(path)).name}"


def _check(kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    level, options = kwargs.get("check"), kwargs.get("check_options") or {}
    if not isinstance(options, Mapping):
        raise GpucalError(f"check_options must be a dict, not {options!r}")
    if str(level).lower() == "false" or (level is None and not options):
        return None
    check = {**options, **({} if str(level).lower() in ("none", "true") else {"level": level})}
    check_names(check)
    if "config" in check and (shipped := PACKAGE.parent / shipped_config(check["config"])).is_file():
        check["config"] = shipped
    return check
