"""A request for resources, in the terms of where the work ran."""

import math
import re
from collections.abc import Callable
from typing import Literal

from gpucal_flow.model.recording import Context, Recording, Request
from gpucal_flow.util.amounts import figure

Resource = Literal["gpus", "cpus", "ram_gib", "shm_gib"]

_METAFLOW_ARGUMENTS: dict[Resource, str] = {
    "gpus": "gpu",
    "cpus": "cpu",
    "ram_gib": "memory",
    "shm_gib": "shared_memory",
}
POD_GPU = re.compile(r"/(gpu(\.shared)?$|mig-)")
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


def platform_of(context: Context) -> str | None:
    """Who takes the request: "metaflow", "airflow", "slurm" or nobody."""
    return context.orchestrator or context.scheduler


def request_for(recording: Recording, resource: Resource, amount: float) -> str:
    """What follows "Ask for", such as "@kubernetes(gpu=3)", "--gres=gpu:3" or "3 GPUs"."""
    spell = _SPELLINGS.get(platform_of(recording.context) or "")
    return (spell and spell(recording, resource, amount)) or in_words(resource, amount)


def in_words(resource: Resource, amount: float) -> str:
    plural = "" if amount == 1 else "s"
    units = {"gpus": f"GPU{plural}", "cpus": f"CPU{plural}", "ram_gib": "GiB of RAM", "shm_gib": "GiB of /dev/shm"}
    return f"{figure(amount)} {units[resource]}"


def metaflow_argument(resource: Resource, amount: float) -> tuple[str, str]:
    return _METAFLOW_ARGUMENTS[resource], f"{round(amount * 1024) if resource.endswith('_gib') else amount:.12g}"


def decorators_for(context: Context, argument: str) -> list[Request]:
    """Those in the flow's file that must change. Metaflow takes the largest value, so that is all which name it."""
    written = [request for request in context.requests if request.in_source] or [Request("resources")]
    naming = [request for request in written if argument in request.arguments]
    return naming or [min(written, key=lambda request: request.decorator != "resources")]


def requested_shm_gib(context: Context) -> float:
    """A Metaflow step's `shared_memory`, or 0."""
    values = (request.arguments.get("shared_memory", "").strip("'") for request in context.requests)
    return max((int(mib) for mib in values if mib.isdecimal() and len(mib) < 10), default=0) / 1024


def pod_entry(recording: Recording, resource: Resource, amount: float) -> tuple[str, str]:
    if resource == "gpus":
        named = (name for part in recording.context.pod_resources.values() for name in part if POD_GPU.search(name))
        vendor = "amd" if any(device.vendor == "amd" for device in recording.devices) else "nvidia"
        return next(named, f"{vendor}.com/gpu"), f"{amount:g}"
    return ("cpu", f"{amount:g}") if resource == "cpus" else ("memory", _size(amount, "Gi", "Mi"))


def pod_quantity(quantity: object) -> float:
    """A Kubernetes quantity, such as "500m" or "4Gi". 0 if it is not one."""
    found = _QUANTITY.fullmatch(str(quantity))
    return float(found[1]) * _SUFFIXES[found[2]] if found else 0.0


def _decorator(recording: Recording, resource: Resource, amount: float) -> str:
    name, value = metaflow_argument(resource, amount)
    return " and ".join(f"@{one.decorator}({name}={value})" for one in decorators_for(recording.context, name))


def _pod_resource(recording: Recording, resource: Resource, amount: float) -> str:
    name, value = pod_entry(recording, resource, amount)
    if resource == "shm_gib":
        return f"an emptyDir volume at /dev/shm, with medium: Memory and sizeLimit: {value}"
    return f"{name}: {value} in the pod's resources"


def _slurm_flag(recording: Recording, resource: Resource, amount: float) -> str | None:
    """Slurm has no flag for /dev/shm."""
    size = _size(amount, "G", "M")
    flags = {"gpus": f"--gres=gpu:{amount:g}", "cpus": f"--cpus-per-task={amount:g}", "ram_gib": f"--mem={size}"}
    return flags.get(resource)


def _size(gib: float, gib_suffix: str, mib_suffix: str) -> str:
    return f"{gib:.0f}{gib_suffix}" if gib % 1 == 0 else f"{math.ceil(gib * 1024)}{mib_suffix}"


_SPELLINGS: dict[str, Callable[[Recording, Resource, float], str | None]] = {
    "metaflow": _decorator,
    "airflow": _pod_resource,
    "slurm": _slurm_flag,
}
