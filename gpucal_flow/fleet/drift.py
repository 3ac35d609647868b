"""Nodes that are set up unlike the majority of those with the same GPU model. Drift only warns."""

from collections.abc import Iterator, Sequence

from gpucal_flow.fleet.results import NodeResult
from gpucal_flow.model.findings import Blame, Evidence, Finding
from gpucal_flow.util.wording import counted

_ALIGN = "Bring it into line with the others, unless the difference is meant."
# trait: (its name, whose fault, what to do)
TRAITS: dict[str, tuple[str, Blame, str]] = {
    "check-level": ("level of the check", "environment", "Check it again at the others' level."),
    "driver": ("driver", "environment", _ALIGN),
    "cuda": ("CUDA version", "environment", _ALIGN),
    "rocm": ("ROCm version", "environment", _ALIGN),
    "torch": ("torch version", "environment", _ALIGN),
    "nccl": ("NCCL version", "environment", _ALIGN),
    "kernel": ("kernel", "environment", _ALIGN),
    "nic-firmware": ("NIC firmware", "environment", _ALIGN),
    "port-count": ("number of active RDMA ports", "hardware", "Have its cables and switch ports checked."),
    "gpu-count": ("number of GPUs", "hardware", "Set min_gpus to fail a node that is short of GPUs."),
    "pcie-width": ("PCIe width", "hardware", "Have its slots and risers checked."),
    "pcie-generation": ("PCIe generation under load", "hardware", "Have its slots, risers and BIOS settings checked."),
    "memory-size": ("GPU memory size", "environment", "Compare its ECC mode with the others'."),
}
_MAX_LISTED_VALUES = 5


def drift(results: Sequence[NodeResult]) -> Iterator[Finding]:
    holders: dict[tuple[str, str], dict[str, list[str]]] = {}
    for result in results:
        for model, traits in result.traits.items():
            for trait, value in traits.items():
                holders.setdefault((trait, model), {}).setdefault(value, []).append(result.name)
    for (trait, model), by_value in holders.items():
        if len(by_value) > 1:
            yield from _drift_findings(trait, model, sorted(by_value.items(), key=lambda item: -len(item[1])))


def _drift_findings(trait: str, model: str, groups: list[tuple[str, list[str]]]) -> Iterator[Finding]:
    what, blame, action = TRAITS[trait]
    (usual, majority), *others = groups
    total = sum(len(names) for _, names in groups)
    if 2 * len(majority) <= total:  # nobody is the odd one out
        shares = (f"{value} on {counted(len(names), 'node')}" for value, names in groups[:_MAX_LISTED_VALUES])
        message = f"There is no majority: {', '.join(shares)}{', ...' if len(others) >= _MAX_LISTED_VALUES else '.'}"
        title = f"The {model} nodes disagree on the {what}"
        yield Finding(f"drift-{trait}", "warn", title, message, "Bring them into line.", blame, None, {"model": model})
        return
    message = f"It is {usual} on {len(majority):,} of the {total:,} {model} nodes."
    for value, names in others:
        evidence: Evidence = {"model": model, "value": value, "majority": usual}
        for name in names:
            yield Finding(f"drift-{trait}", "warn", f"The {what} is {value}", message, action, blame, name, evidence)
