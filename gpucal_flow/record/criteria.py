"""What a caller asks of the GPUs. It is stored with the Recording, so that rules stay pure."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpucal_flow.record.arguments import as_count, as_number, require_known
from gpucal_flow.record.errors import GpucalError


@dataclass(frozen=True)
class Criteria:
    min_gpus: int | None = None
    min_free_memory_gib: float | None = None
    max_temperature_c: float | None = None
    gpu_name: str | None = None
    min_driver_version: str | None = None
    min_compute_capability: str | None = None


def parse_criteria(given: Mapping[str, object]) -> Criteria:
    """Values may be text, as templates and command lines give them. None leaves the default."""
    require_known("threshold", given, _PARSERS)
    return Criteria(**{name: _PARSERS[name](name, value) for name, value in given.items() if value is not None})


def _between(lowest: float, highest: float) -> Callable[[str, object], float]:
    return lambda name, value: as_number(name, value, lowest, highest)


def _model(name: str, value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, int)) or not re.search(r"\w", str(value)):
        raise GpucalError(f"{name} must be part of a GPU's name, such as 'H100' or 'A100|H100', not {value!r}")
    return str(value)


def _version(name: str, value: object) -> str:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})*", str(value).strip()):
        raise GpucalError(f"{name} must be a version such as '8.0' or '550.54', not {value!r}")
    return str(value).strip()


def _driver_version(name: str, value: object) -> str:
    if isinstance(value, float) and not value.is_integer():
        raise GpucalError(f"{name} must be text, such as '550.90': as a number, 550.90 cannot be told from 550.9")
    return _version(name, value)


_PARSERS: dict[str, Callable[[str, object], Any]] = {
    "min_gpus": as_count,
    "min_free_memory_gib": _between(0, 10_000),
    "max_temperature_c": _between(0, 150),
    "gpu_name": _model,
    "min_driver_version": _driver_version,
    "min_compute_capability": _version,
}
