"""How to watch: from arguments, then GPUCAL_* variables, then defaults."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpucal_flow.util.arguments import as_choices, as_flag, as_function, as_number, as_path
from gpucal_flow.util.errors import GpucalError

DEFAULT_INTERVAL_S = 1.0
# A healthy NVSwitch node can take 15 to 20 s over one call.
DEFAULT_CALL_TIMEOUT_S = 30.0
DEFAULT_HANG_AFTER_S = 300.0
DEFAULT_IDLE_AFTER_S = 1800.0
STOP_REASONS = ("hang", "idle")
DESTINATIONS = ("otlp", "mlflow", "wandb")
RUN_OPTIONS = (
    *("interval", "torch", "price_per_hour", "flops_per_step"),
    *("stacks", "hang_after_s", "stop_on", "idle_after_s", "on_finding", "export"),
)
"""What every adapter passes to `resolve_settings` as it was given. `samples_path` may be a template."""
_SECONDS = (0.01, 3600.0)
_PATIENCE_S = (0.1, 365 * 86400.0)


@dataclass(frozen=True)
class Settings:
    interval_s: float = DEFAULT_INTERVAL_S
    call_timeout_s: float = DEFAULT_CALL_TIMEOUT_S
    samples_path: Path | None = None
    simulate: str | None = None
    disabled: bool = False
    torch: bool = True
    price_per_hour: float | None = None
    flops_per_step: float | None = None
    capture: bool = True
    """Whether to read a command's standard error for the cause of its failure."""
    stacks: bool = True
    hang_after_s: float = DEFAULT_HANG_AFTER_S
    stop_on: tuple[str, ...] = ()
    idle_after_s: float = DEFAULT_IDLE_AFTER_S
    on_finding: Callable[[Any, Any], object] | None = None
    """Called with a Finding and the Profile."""
    export: tuple[str, ...] = ()


def resolve_settings(
    interval: object = None,
    samples_path: object = None,
    *,
    torch: object = None,
    price_per_hour: object = None,
    flops_per_step: object = None,
    stacks: object = None,
    hang_after_s: object = None,
    stop_on: object = None,
    idle_after_s: object = None,
    on_finding: object = None,
    export: object = None,
) -> Settings:
    if samples_path is not None and not (isinstance(samples_path, (str, os.PathLike)) and str(samples_path)):
        raise GpucalError(f"samples_path must be a file's path, not {samples_path!r}")
    return Settings(
        interval_s=_optional_number("interval", interval, *_SECONDS) or DEFAULT_INTERVAL_S,
        call_timeout_s=_optional_number("call_timeout", None, *_SECONDS) or DEFAULT_CALL_TIMEOUT_S,
        # Absolute now, because the work may change directory.
        samples_path=None if samples_path is None else as_path(samples_path).absolute(),
        simulate=_scenario(os.environ.get("GPUCAL_SIMULATE")),
        disabled=as_flag("GPUCAL_DISABLE", os.environ.get("GPUCAL_DISABLE") or False),
        torch=as_flag(*_given("torch", torch) or ("torch", True)),
        capture=as_flag("GPUCAL_CAPTURE", os.environ.get("GPUCAL_CAPTURE") or True),
        price_per_hour=_optional_number("price_per_hour", price_per_hour, 0, 1e6),
        flops_per_step=_optional_number("flops_per_step", flops_per_step, 1, 1e19),
        stacks=as_flag(*_given("stacks", stacks) or ("stacks", True)),
        hang_after_s=_optional_number("hang_after_s", hang_after_s, *_PATIENCE_S) or DEFAULT_HANG_AFTER_S,
        stop_on=as_choices(*_given("stop_on", stop_on) or ("stop_on", ()), STOP_REASONS),
        idle_after_s=_optional_number("idle_after_s", idle_after_s, *_PATIENCE_S) or DEFAULT_IDLE_AFTER_S,
        on_finding=None if on_finding is None else as_function("on_finding", on_finding),
        export=as_choices(*_given("export", export) or ("export", ()), DESTINATIONS),
    )


def _given(name: str, value: object) -> tuple[str, object] | None:
    """The argument, or else its variable, with the name by which to refuse it."""
    if value is None:
        name = f"GPUCAL_{name.upper()}"
        value = os.environ.get(name) or None
    return None if value is None else (name, value)


def _optional_number(name: str, value: object, lowest: float, highest: float) -> float | None:
    given = _given(name, value)
    return given and as_number(*given, lowest, highest)


def _scenario(name: str | None) -> str | None:
    if not name:
        return None
    from gpucal_flow.sources.simulated import SCENARIOS

    if name not in SCENARIOS:
        raise GpucalError(f"GPUCAL_SIMULATE must be one of {', '.join(SCENARIOS)}, not {name!r}")
    return name
