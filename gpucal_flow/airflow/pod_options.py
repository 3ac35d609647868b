"""The `gpu_profile` argument of a pod's task: its keys, and their checking."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpucal_flow.airflow.operators import THRESHOLDS, check_run_options
from gpucal_flow.health.check.criteria import check_names
from gpucal_flow.monitor.settings import RUN_OPTIONS
from gpucal_flow.util.arguments import as_flag, as_function, require_known
from gpucal_flow.util.errors import GpucalError

_FLAGS = ("retry_on_failure", "autosize", "retry_by_cause")
_KEYS = (*THRESHOLDS, "check_options", "on_unhealthy", *_FLAGS, *RUN_OPTIONS, "artifact_path", "conn_id")


class PodOptions(NamedTuple):
    gate: dict[str, Any]
    """For `resolve_criteria`. There is no gate if it is empty."""
    run: dict[str, Any]
    """For `resolve_settings`."""
    retry_on_failure: bool = True
    autosize: bool = False
    retry_by_cause: bool = False
    on_unhealthy: Any = None
    artifact_path: Any = None
    conn_id: str | None = None


def parse_pod_options(given: object) -> PodOptions:
    """Refuses a wrong key or value by name."""
    if not isinstance(given, Mapping):
        raise GpucalError(f"gpu_profile must be a dict, such as {{'min_gpus': 8}}, not {given!r}")
    require_known("gpu_profile option", given, _KEYS)
    options = {name: value for name, value in given.items() if value is not None}
    if not isinstance(others := options.pop("check_options", {}), Mapping):
        raise GpucalError(f"check_options must be a dict, not {others!r}")
    gate = {**others, **{name: options.pop(name) for name in THRESHOLDS if name in options}}
    run = {name: options.pop(name) for name in RUN_OPTIONS if name in options}
    check_names(gate)
    check_run_options(run)
    options |= {name: as_flag(name, options[name]) for name in _FLAGS if name in options}
    if "on_unhealthy" in options:
        options["on_unhealthy"] = as_function("on_unhealthy", options["on_unhealthy"])
    return PodOptions(gate, run, **options)


def check_literals(given: object) -> None:
    """For a DAG file. Templates and XComArgs have no value yet; they are checked when the task runs."""
    if (known := _without_templates(given)) is not None:
        parse_pod_options(known)


def _without_templates(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _without_templates(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return None if any(_without_templates(item) is None for item in value) else value
    is_template = isinstance(value, str) and ("{{" in value or "{%" in value)
    return None if is_template or hasattr(type(value), "iter_references") else value
