"""A whole run's steps and tasks, ranked by the GPU time that they held and did not use. Field names are stored keys."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gpucal_flow.model.findings import Finding, Status, overall_status, ranked, status_of
from gpucal_flow.model.recording import Recording, State
from gpucal_flow.model.totals import Totals
from gpucal_flow.util.errors import shown_error
from gpucal_flow.util.grouping import grouped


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
    host: str | None
    foreach: str | None
    """Its input, such as "sizes=7b"."""
    resumed_from: str | None
    """The task that did the work, if `resume` cloned this one."""
    simulated: bool
    state: State
    error: str | None
    status: Status
    duration_s: float
    price_source: str | None
    price_is_estimate: bool
    finding: Finding | None
    """The cause of its failure, or else the first of its warnings and failures."""
    too_short: bool
    """It has too few readings to diagnose its use of the GPUs."""

    @property
    def has_failed(self) -> bool:
        return self.state in ("failed", "interrupted")


@dataclass(frozen=True, kw_only=True)
class StepSpent(Spent):
    step: str
    attempts: int
    failed_attempts: int
    status: Status


def task_spent(
    task: str, foreach: str | None, recording: Recording, findings: Sequence[Finding], totals: Totals
) -> TaskSpent:
    # Time that was held and never read would count as busy in the run's sums.
    read, maker = Totals() if totals.idle_gpu_s is None else totals, recording.context.task
    return TaskSpent(
        task=task,
        step=task.split("/")[2],
        attempt=recording.context.attempt or 0,
        host=recording.host.name,
        foreach=foreach,
        resumed_from=maker if maker != task else None,
        simulated=recording.simulated,
        state=recording.state,
        error=shown_error(recording.error),
        status=status_of(recording, findings),
        duration_s=recording.duration_s,
        price_source=read.price_source,
        price_is_estimate=read.price_is_estimate,
        finding=next((f for f in ranked(findings) if f.topic == "failure" or f.status in ("fail", "warn")), None),
        too_short=totals.too_short,
        **sums_of([read]),
    )


def steps_spent(tasks: Sequence[TaskSpent], failed_tasks: Collection[str] = ()) -> list[StepSpent]:
    """`failed_tasks` are those whose failure no profile shows."""
    by_step = grouped(tasks, lambda task: task.step)
    return sorted((_step_spent(step, own, failed_tasks) for step, own in by_step.items()), key=most_idle_first)


def _step_spent(step: str, tasks: Sequence[TaskSpent], failed_tasks: Collection[str]) -> StepSpent:
    others = [task for task in failed_tasks if task.split("/")[2] == step]
    failed = sum(task.has_failed for task in tasks) + len(others)
    status = "fail" if others else rolled_up(tasks)
    return StepSpent(step=step, attempts=len(tasks), failed_attempts=failed, status=status, **sums_of(tasks))


def rolled_up(tasks: Sequence[TaskSpent]) -> Status:
    """The worst of their statuses. It is no pass while one seems to run, because a killed task looks the same."""
    status = overall_status(Finding(task.task, task.status) for task in tasks)
    is_open = is_too_short(tasks) or any(task.state == "running" for task in tasks)
    return "unknown" if status == "pass" and is_open else status


def is_too_short(tasks: Sequence[TaskSpent]) -> bool:
    """Most of their GPU time was held by tasks that are too short to diagnose."""
    held_s = [sum(task.held_gpu_s or 0 for task in tasks if task.too_short is short) for short in (True, False)]
    return held_s[0] > held_s[1]


def total_spent(tasks: Sequence[TaskSpent]) -> Spent:
    return Spent(**sums_of(tasks))


def most_idle_first(spent: Spent) -> tuple[bool, float]:
    return spent.idle_gpu_s is None, -(spent.idle_gpu_s or 0)


def sums_of(parts: Sequence[object]) -> dict[str, float | None]:
    """Of the parts that are known."""
    names = ("held_gpu_s", "idle_gpu_s", "usd", "idle_usd")
    known = {name: [value for part in parts if (value := getattr(part, name)) is not None] for name in names}
    return {name: round(sum(values), 6) if values else None for name, values in known.items()}
