"""A TaskSummary: what a history keeps of one attempt's profile."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timezone

from gpucal_flow.model.findings import Finding
from gpucal_flow.model.idle_lines import IdleLine
from gpucal_flow.model.recommendation import Recommendation
from gpucal_flow.model.recording import Context, Host, State
from gpucal_flow.model.totals import Totals
from gpucal_flow.util.grouping import grouped

_UNDATED = datetime.fromtimestamp(0, timezone.utc)


@dataclass(frozen=True, kw_only=True, slots=True)
class TaskSummary:
    """One attempt of one task, without its readings."""

    source: str
    """Where its profile is: a file, a pathspec or an Airflow task instance."""
    flow: str | None
    """The flow or the DAG. None outside an orchestrator."""
    step: str
    run: str
    """The run's id. Outside an orchestrator it is the Slurm job's that its nodes share, or else its file."""
    context: Context
    state: State
    simulated: bool
    started_at: datetime | None
    duration_s: float
    host: str | None
    gpu: str | None
    """The name of its last GPU."""
    vendor: str | None
    gpu_hosts: dict[str, str | None] = field(default_factory=dict)
    """By UUID, the host of its last GPU and of each that was at fault."""
    is_check: bool = False
    """It is a health check's result, such as that of a gate that refused the work."""
    nodes: list[Host] = field(default_factory=list)
    """The names and members of a merged profile's. Their own profiles may be found too."""
    folder: str | None = None
    """The name of the folder that holds its job's profiles, if it was read from one."""
    totals: Totals
    recommendation: Recommendation | None
    findings: list[Finding] = field(default_factory=list)
    """Its warnings and failures, the gravest first."""
    idle_lines: list[IdleLine] = field(default_factory=list)
    """The worst few."""

    @property
    def identity(self) -> tuple[object, ...]:
        """What every copy and every snapshot of one attempt have in common."""
        where = () if self.flow else (self.host, *list(self.gpu_hosts)[-1:], None if self.started_at else self.source)
        return self.context.task, self.context.attempt, self.started_at, self.is_check, len(self.nodes), *where

    @property
    def task_id(self) -> str | None:
        """What the attempts of one task have in common. Outside an orchestrator each profile is a task."""
        return self.context.task if self.flow else self.source

    @property
    def hardware(self) -> tuple[str | None, int | None]:
        """The model of its GPUs, and how many it held."""
        return self.gpu, self.recommendation.requested.gpus if self.recommendation else None

    @property
    def name(self) -> str:
        """The step's name in a history, such as "TrainFlow/train"."""
        return f"{self.flow}/{self.step}" if self.flow else self.step

    @property
    def has_failed(self) -> bool:
        """It failed or was killed, or it is a health check that failed."""
        is_refused = self.is_check and any(finding.status == "fail" for finding in self.findings)
        return is_refused or self.state in ("failed", "interrupted")

    @property
    def cause(self) -> str | None:
        """Why it failed, as the `failure-cause` finding has it."""
        return next((str(f.evidence.get("cause")) for f in self.findings if f.id == "failure-cause"), None)

    @property
    def doubts(self) -> list[str]:
        """The ids of the reasons why it does not show what the step needs, the gravest first."""
        reasons = self.recommendation.reasons if self.recommendation else []
        doubts = [reason.id for reason in reasons if reason.resource is None]
        return doubts or ["failed"] * (self.has_failed and not self.context.calibrated)


def oldest_first(tasks: Iterable[TaskSummary]) -> list[TaskSummary]:
    return sorted(tasks, key=lambda task: (task.started_at or _UNDATED, task.context.attempt or 0, task.source))


def by_run(tasks: Iterable[TaskSummary]) -> list[list[TaskSummary]]:
    """One step's attempts, a list for each run. Both are in the order in which they began."""
    return list(grouped(oldest_first(tasks), lambda task: task.run).values())


def last_attempts(run: Iterable[TaskSummary]) -> list[TaskSummary]:
    return list({task.task_id: task for task in oldest_first(run)}.values())
