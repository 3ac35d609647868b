"""Which findings are signs of the same cause, so that a page says that cause once."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from gpucal_flow.model.findings import Finding

# Against the node's other GPUs, and against the fleet's.
_SLOW = {"low-clock", "gemm-speed", "memory-bandwidth", "slow-gemm-speed", "slow-memory-bandwidth"}
# By a cause's id, the ids of its signs. Of two that are equally grave, the earlier here is the cause.
_SIGNS: dict[str, set[str]] = {
    "device-lost": {"xid", "kernel-log", "recovery-action", "readings", "sensors", "smoke", "burn", "gpu-links"},
    "cooling": {"hardware-slowdown", "thermal-slowdown", "temperature", *_SLOW},
    "hardware-slowdown": {"cooling", "thermal-slowdown", "temperature", *_SLOW},
    "thermal-slowdown": {"temperature", *_SLOW},
    "power-limit": _SLOW,
    "low-clock": _SLOW,
    "gemm-speed": {"slow-gemm-speed"},
    "memory-bandwidth": {"slow-memory-bandwidth"},
    "host-copy": {"slow-host-copy"},
}
# By a failure's cause, the id of the finding that saw it coming.
_WARNED_OF_BY: dict[object, str] = {"hang": "hang", "idle": "gpu-idle", "gpu-out-of-memory": "memory-near-limit"}
_ORDER = {cause: place for place, cause in enumerate(_SIGNS)}
_GRAVITY = {"fail": 0, "warn": 1}


def by_cause(
    findings: Iterable[Finding], gpus_of: Callable[[Finding], Sequence[Hashable]]
) -> list[tuple[Finding, list[Finding]]]:
    """Each finding that is no other's sign, with its own signs, in the given order. No sign is the graver."""
    causes: dict[int, tuple[Finding, list[Finding]]] = {}
    of_gpu: dict[Hashable, list[tuple[Finding, list[Finding]]]] = {}
    for place, finding in sorted(enumerate(findings), key=lambda pair: _rank(pair[1])):
        gpus = gpus_of(finding)
        known = of_gpu.get(gpus[0], []) if gpus else []
        signs = next((signs for cause, signs in known if finding.id in _SIGNS.get(cause.id, ())), None)
        if signs is None:
            causes[place] = (finding, [])
            for gpu in gpus:
                of_gpu.setdefault(gpu, []).append(causes[place])
        else:
            signs.append(finding)
    return [causes[place] for place in sorted(causes)]


def is_sign_of_failure(finding: Finding, failure: Finding) -> bool:
    return failure.id == "failure-cause" and finding.id == _WARNED_OF_BY.get(failure.evidence.get("cause"))


def sentences(signs: Iterable[Finding]) -> list[str]:
    return [f"{sign.title}. {sign.message}" for sign in signs]


def _rank(finding: Finding) -> tuple[int, int]:
    return _GRAVITY.get(finding.status, len(_GRAVITY)), _ORDER.get(finding.id, len(_ORDER))
