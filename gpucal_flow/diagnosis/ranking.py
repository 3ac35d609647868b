"""A whole run's steps and tasks, ranked by the GPU time that they held and did not use. Field names are stored keys."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpucal_flow.diagnosis.waste import waste_of
from gpucal_flow.record.findings import Finding, Status, overall_status, ranked
from gpucal_flow.record.model import Recording, State


@dataclass(frozen=True, kw_only=True)
class Spent:
    """None is unknown: no GPU was read that is known to be the task's, or it has no price."""

    held_gpu_s: float | None = None
    idle_gpu_s: float | None = None
    usd: float | None = None
    idle_usd: float | None = None


@dataclass(frozen=True, kw_only=True)
class TaskSpent(Spent):
    """One attempt."""

    task: str
    step: str
    attempt: int
    foreach: str | None
    """Its input, such as "sizes=7b"."""
    resumed_from: str | None
    """The task that did the work, if `resume` cloned this one."""
    simulated: bool
    state: State
    status: Status
    duration_s: float
    price_source: str | None
    finding: Finding | None
    """The first of its warnings and failures."""


@dataclass(frozen=True, kw_only=True)
class StepSpent(Spent):
    step: str
    attempts: int


def task_spent(task: str, foreach: str | None, recording: Recording, findings: Sequence[Finding]) -> TaskSpent:
    waste, maker = waste_of(recording), recording.context.task
    return TaskSpent(
        task=task,
        step=task.split("/")[2],
        attempt=recording.context.attempt or 0,
        foreach=foreach,
        resumed_from=maker if maker != task else None,
        simulated=recording.simulated,
        state=recording.state,
        status=overall_status(findings),
        duration_s=recording.duration_s,
        price_source=waste.price_source if waste else None,
        finding=next((finding for finding in ranked(findings) if finding.status in ("fail", "warn")), None),
        **_sums([waste] if waste else []),
    )


def steps_spent(tasks: Sequence[TaskSpent]) -> list[StepSpent]:
    by_step: dict[str, list[TaskSpent]] = {}
    for task in tasks:
        by_step.setdefault(task.step, []).append(task)
    steps = (StepSpent(step=step, attempts=len(own), **_sums(own)) for step, own in by_step.items())
    return sorted(steps, key=most_idle_first)


def total_spent(tasks: Sequence[TaskSpent]) -> Spent:
    return Spent(**_sums(tasks))


def most_idle_first(spent: Spent) -> tuple[bool, float]:
    return spent.idle_gpu_s is None, -(spent.idle_gpu_s or 0)


def _sums(parts: Sequence[object]) -> dict[str, float | None]:
    """Of the parts that are known."""
    names = ("held_gpu_s", "idle_gpu_s", "usd", "idle_usd")
    known = {name: [value for part in parts if (value := getattr(part, name)) is not None] for name in names}
    return {name: round(sum(values), 6) if values else None for name, values in known.items()}
