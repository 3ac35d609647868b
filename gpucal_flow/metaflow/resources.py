"""What a step asked for, and through which decorators."""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gpucal_flow.model.recording import Request
from gpucal_flow.sizing.advice.terms import POD_GPU

DECORATORS = ("resources", "kubernetes", "batch")
_AMOUNTS = ("gpu", "cpu", "memory", "disk", "shared_memory")
_NUMBERS = (*_AMOUNTS, "tmpfs_size", "ephemeral_storage", "max_swap", "swappiness", "efa", "inferentia")
# Any other argument is stored by name only: labels, roles and log options can hold anything.
_NEVER_SECRET = (
    *_NUMBERS,
    *("image", "image_pull_policy", "queue", "compute_pool", "node_selector", "tolerations", "qos"),
    *("gpu_vendor", "extended_resources", "use_tmpfs", "tmpfs_tempdir", "tmpfs_path"),
)
_NUMBER = re.compile(r"\d+(\.\d+)?")
MAX_VALUE_CHARS = 400


def requested(decorators: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Fields of Context, from each decorator's arguments. Metaflow's memory is in MB, which Batch takes as MiB."""
    decorators = list(decorators)
    images = (arguments.get("image") for arguments in decorators)
    return {
        "requested_gpus": int(_largest(decorators, "gpu") or 0) or None,
        "requested_cpus": _largest(decorators, "cpu"),
        "requested_memory_mib": _largest(decorators, "memory"),
        "image": next((image for image in images if isinstance(image, str)), None),
    }


def asks_for_a_gpu(decorators: Sequence[Mapping[str, Any]]) -> bool:
    """By `gpu=`, or by name among @kubernetes' `extended_resources`, as for a MIG slice."""
    extended = [given for one in decorators if isinstance(given := one.get("extended_resources"), Mapping)]
    names = {name for given in extended for name in given if POD_GPU.search(str(name))}
    return bool(_largest(decorators, "gpu")) or any(_largest(extended, name) for name in names)


def request(decorator: str, given: Mapping[str, Any], *, in_source: bool) -> Request:
    """A task gets a decorator that `--with` added with every default filled in, so only its amounts are kept."""
    sources = {name: _as_source(name, value) for name, value in given.items() if value is not None}
    if not in_source:
        return Request(decorator, {name: sources[name] for name in _AMOUNTS if name in sources}, in_source=False)
    kept = {name: text for name, text in sources.items() if name in _NEVER_SECRET and len(text) <= MAX_VALUE_CHARS}
    return Request(decorator, kept, [name for name in sources if name not in kept])


def _largest(decorators: Iterable[Mapping[str, Any]], resource: str) -> float | None:
    """A value may be None, 4, "4.0" or a Config's."""
    amounts = [0.0]
    for arguments in decorators:
        with contextlib.suppress(TypeError, ValueError):
            wanted: Any = arguments.get(resource)
            amounts.append(float(wanted() if callable(wanted) else wanted))
    return max(amounts) or None


def _as_source(name: str, value: object) -> str:
    """Metaflow turns memory=16000 into "16000.0"."""
    if name in _NUMBERS and _NUMBER.fullmatch(str(value)):
        return str(value).removesuffix(".0")
    return repr(value)
