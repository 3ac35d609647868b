"""How to watch: from arguments, then GPUCAL_* variables, then defaults."""

import os
from dataclasses import dataclass
from pathlib import Path

from gpucal_flow.record.arguments import as_flag, as_number
from gpucal_flow.record.errors import GpucalError

DEFAULT_INTERVAL_S = 1.0
# A healthy NVSwitch node can take 15 to 20 s over one call.
DEFAULT_CALL_TIMEOUT_S = 30.0
_SECONDS = (0.01, 3600.0)


@dataclass(frozen=True)
class Settings:
    interval_s: float = DEFAULT_INTERVAL_S
    call_timeout_s: float = DEFAULT_CALL_TIMEOUT_S
    samples_path: Path | None = None
    simulate: str | None = None
    disabled: bool = False


def resolve_settings(interval: object = None, samples_path: object = None) -> Settings:
    if samples_path is not None and not (isinstance(samples_path, (str, os.PathLike)) and str(samples_path)):
        raise GpucalError(f"samples_path must be a file's path, not {samples_path!r}")
    return Settings(
        interval_s=_seconds_from_environment("GPUCAL_INTERVAL", DEFAULT_INTERVAL_S)
        if interval is None
        else as_number("interval", interval, *_SECONDS),
        call_timeout_s=_seconds_from_environment("GPUCAL_CALL_TIMEOUT", DEFAULT_CALL_TIMEOUT_S),
        # Absolute now, because the work may change directory.
        samples_path=None if samples_path is None else Path(samples_path).expanduser().absolute(),
        simulate=_scenario(os.environ.get("GPUCAL_SIMULATE")),
        disabled=as_flag("GPUCAL_DISABLE", os.environ.get("GPUCAL_DISABLE") or False),
    )


def _seconds_from_environment(name: str, default: float) -> float:
    return as_number(name, os.environ.get(name) or default, *_SECONDS)


def _scenario(name: str | None) -> str | None:
    if not name:
        return None
    from gpucal_flow.sources.simulated import SCENARIOS

    if name not in SCENARIOS:
        raise GpucalError(f"GPUCAL_SIMULATE must be one of {', '.join(SCENARIOS)}, not {name!r}")
    return name
