"""What a history says. Field names are the keys of its JSON."""

from dataclasses import dataclass, field
from datetime import datetime

from gpucal_flow.model.findings import Finding, Status
from gpucal_flow.model.recommendation import StepRecommendation
from gpucal_flow.runs.ranking import Spent

FORMAT, VERSION = "gpucal.history", 1


@dataclass(frozen=True, kw_only=True)
class GroupSpent(Spent):
    """The sums of a flow, a user, a project or a step. Each attempt counts."""

    name: str | None
    """None is the tasks that name no flow, user or project."""
    runs: int
    tasks: int
    attempts: int
    failed_attempts: int
    unread_attempts: int
    """They read no GPU that is known to be theirs, and are in no sum."""
    unpriced_attempts: int
    """They are in the sums of GPU time, but not in those of dollars."""
    status: Status


@dataclass(frozen=True, kw_only=True)
class RunPoint:
    """One run of a step."""

    run: str
    started_at: datetime | None
    state: str
    """"finished", "running" or "failed", by the last attempt of each task."""
    usd: float | None
    idle_share: float | None
    step_time_s: float | None
    """The median of its tasks'."""
    peak_memory_mib: float | None
    """What its fullest GPU needed."""


@dataclass(frozen=True, kw_only=True)
class LevelShift:
    """The latest lasting change in one figure of a step's runs."""

    figure: str
    """A field of RunPoint."""
    run: str
    """The first one at the new level."""
    started_at: datetime | None
    before: float
    after: float
    differences: list[str]
    """What that run's profile records that the one before it did not have, such as "parameter batch_size"."""


@dataclass(frozen=True, kw_only=True)
class CommonFinding(Finding):
    """The latest instance of the finding that most of a step's recent runs had."""

    runs: int
    of_runs: int


@dataclass(frozen=True, kw_only=True)
class CommonIdleLine:
    """The line at which the GPUs idled longest, over a step's recent runs."""

    file: str
    line: int
    function: str
    text: str | None
    idle_gpu_s: float
    runs: int
    of_runs: int


@dataclass(frozen=True)
class Monthly:
    """Estimates for 30 days, at the pace of a step's latest runs."""

    runs: float
    usd: float
    idle_usd: float
    saving_usd: float
    """From the recommendation's fewer or cheaper GPUs. CPUs and RAM have no price of their own."""


@dataclass(frozen=True, kw_only=True)
class StepHistory(GroupSpent):
    name: str
    flow: str | None
    step: str
    gpu: str | None
    """The model that it last ran on."""
    recommendation: StepRecommendation | None
    monthly_estimate: Monthly | None
    """None without a price, or if the runs are too few or too close together to show a pace."""
    finding: CommonFinding | None
    idle_line: CommonIdleLine | None
    changes: list[LevelShift]
    trend: list[RunPoint]
    """Oldest first."""


@dataclass(frozen=True, kw_only=True)
class RepeatedFault:
    """A GPU or a host that was at fault more than once."""

    host: str | None
    gpu: str | None
    """Its UUID. None if it is the host, or several of its GPUs."""
    status: Status
    attempts: int
    """Tasks and health checks that met a fault there."""
    failed_attempts: int
    last_at: datetime | None
    attempts_since: int
    """Those on that host since then, which met none."""
    finding: Finding
    """The latest."""


@dataclass(frozen=True, kw_only=True)
class HistoryRecord(Spent):
    """A whole history. Each list has the most idle first."""

    simulated: bool = False
    """All of its runs are. Beside real runs, simulated ones are only in `simulated_steps`."""
    orchestrator: str | None = None
    """The one that ran all of its tasks, if one did."""
    status: Status = "unknown"
    since: datetime | None = None
    first_started_at: datetime | None = None
    last_started_at: datetime | None = None
    runs: int = 0
    tasks: int = 0
    attempts: int = 0
    failed_attempts: int = 0
    unread_attempts: int = 0
    unpriced_attempts: int = 0
    price_is_estimate: bool = False
    steps: list[StepHistory] = field(default_factory=list)
    flows: list[GroupSpent] = field(default_factory=list)
    users: list[GroupSpent] = field(default_factory=list)
    projects: list[GroupSpent] = field(default_factory=list)
    faults: list[RepeatedFault] = field(default_factory=list)
    simulated_steps: list[StepHistory] = field(default_factory=list)
    skipped: int = 0
    """Profiles that are damaged, or newer than this gpucal."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """Why, for the first of them."""
    notes: list[str] = field(default_factory=list)
