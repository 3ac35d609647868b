"""The arguments of @gpu_profile and @gpu_profile_all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpucal_flow.monitor.settings import Settings, resolve_settings
from gpucal_flow.record.arguments import as_flag, as_number, require_known
from gpucal_flow.record.errors import GpucalError
from gpucal_flow.stores.metaflow_tasks import DEFAULT_PREFIX

ARGUMENTS = ("interval", "include_artifacts", "artifact_prefix", "max_memory_mb", "samples_path")


@dataclass(frozen=True)
class Options:
    settings: Settings
    artifacts: tuple[str, str] | None
    """The names for the GPU count and for the data; None if no artifacts are wanted."""


def parse_options(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Options:
    """Values may be text, as `--with` gives them."""
    if args:
        raise GpucalError(f"it takes keyword arguments only, such as interval={args[0]!r}")
    require_known("argument", kwargs, ARGUMENTS)
    prefix = kwargs.get("artifact_prefix", DEFAULT_PREFIX)
    if not isinstance(prefix, str) or not f"{prefix}data".isidentifier():
        raise GpucalError(f"artifact_prefix must be the start of a Python name, not {prefix!r}")
    # The Outerbounds profiler's cap on its history. Ours is bounded at a few MB, so it has nothing to do.
    as_number("max_memory_mb", kwargs.get("max_memory_mb", 100), 1, 1e9)
    wanted = as_flag("include_artifacts", kwargs.get("include_artifacts", True))
    settings = resolve_settings(kwargs.get("interval"), kwargs.get("samples_path"))
    return Options(settings, (f"{prefix}num_gpus", f"{prefix}data") if wanted else None)
