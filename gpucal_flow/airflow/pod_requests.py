"""What a task asked the Kubernetes executor for, in its `executor_config`."""

import contextlib
import re
from typing import Any

_GPU = re.compile(r"/(gpu(\.shared)?$|mig-)")
_QUANTITY = re.compile(r"([\d.]+(?:[eE]\+?\d{1,2})?)(m|[kMGT]|[KMGT]i)?")
_SUFFIXES = {
    None: 1,
    "m": 1e-3,
    "k": 1e3,
    "M": 1e6,
    "G": 1e9,
    "T": 1e12,
    "Ki": 2**10,
    "Mi": 2**20,
    "Gi": 2**30,
    "Ti": 2**40,
}


def requested_by(task: Any) -> dict[str, Any]:
    """As fields of Context. A request is what the pod is billed for; a GPU is usually given as a limit alone."""
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        container = task.executor_config["pod_override"].spec.containers[0]
        resources = container.resources or {}
        resources = resources if isinstance(resources, dict) else resources.to_dict()  # Kubernetes takes either
        asked = {**(resources.get("limits") or {}), **(resources.get("requests") or {})}
        gpus = sum(_amount(value) for name, value in asked.items() if _GPU.search(name))
        return {
            "requested_gpus": int(gpus) or None,
            "requested_cpus": _amount(asked.get("cpu", 0)) or None,
            "requested_memory_mib": round(_amount(asked.get("memory", 0)) / 2**20) or None,
            "image": container.image if isinstance(container.image, str) else None,
        }
    return {}


def _amount(quantity: object) -> float:
    found = _QUANTITY.fullmatch(str(quantity))
    return float(found[1]) * _SUFFIXES[found[2]] if found else 0.0
