"""A Finding: one verdict, with its evidence, whose fault it is and what to do."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from gpucal_flow.model.recording import Recording
from gpucal_flow.util.errors import describe

Status = Literal["pass", "info", "skipped", "unknown", "warn", "fail"]
Blame = Literal["code", "environment", "hardware"]
Evidence = dict[str, float | str | None]

_GRAVEST_FIRST: tuple[Status, ...] = ("fail", "warn", "unknown", "info", "skipped", "pass")


@dataclass(frozen=True)
class Finding:
    """One verdict, with its evidence, whose fault it is and what to do. Branch on its `id`, not on its text."""

    id: str
    """Stable across releases, such as "input-bound"."""
    status: Status
    title: str = ""
    message: str = ""
    action: str | None = None
    """What to do about it."""
    blame: Blame | None = None
    subject: str | None = None
    """A GPU's UUID or a host's name."""
    evidence: dict[str, float | str | None] = field(default_factory=dict)
    """The figures that it rests on, by name."""
    topic: str = "health"
    """The question that it answers: "health", "usage" or "failure"."""
    optional: bool = False
    """An `unknown` that nobody asked about: listed as not checked, and left out of the status."""
    lost_gpu_s: float | None = None
    """An estimate of the GPU time that it cost. Without a GPU, each training process counts as one."""


Rule = Callable[[Recording], Iterable[Finding]]


def apply_rules(rules: Iterable[Rule], recording: Recording) -> list[Finding]:
    """A rule that raises becomes `unknown`, and the others still run."""
    findings: list[Finding] = []
    for rule in rules:
        try:
            findings.extend(rule(recording))
        except Exception as error:  # noqa: BLE001
            name = rule_id(rule)
            findings.append(Finding(name, "unknown", f"The {name} rule could not run", describe(error)))
    return findings


def rule_id(rule: Rule) -> str:
    return rule.__name__.replace("_", "-")


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """The cause of a failure comes first, then the gravest, and among those the costliest."""
    return sorted(findings, key=lambda f: (f.topic != "failure", _GRAVEST_FIRST.index(f.status), -(f.lost_gpu_s or 0)))


def overall_status(findings: Iterable[Finding]) -> Status:
    """The worst of pass < unknown < warn < fail. With no verdict at all, it is unknown."""
    present = {finding.status for finding in findings if not finding.optional}
    return next((s for s in _GRAVEST_FIRST if s in present and s not in ("info", "skipped")), "unknown")


def has_failed(recording: Recording) -> bool:
    """Whether the work failed or was killed."""
    return recording.state in ("failed", "interrupted")


def status_of(recording: Recording, findings: Iterable[Finding]) -> Status:
    """A run's status. Work that failed or was killed is "fail", whatever its findings say."""
    return "fail" if has_failed(recording) else overall_status(findings)


def capped(findings: Iterable[Finding], held_gpu_s: float) -> list[Finding]:
    """No finding loses more GPU time than was held."""
    return [replace(f, lost_gpu_s=held_gpu_s) if (f.lost_gpu_s or 0) > held_gpu_s else f for f in findings]
