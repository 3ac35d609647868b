"""What a task should ask for next time. Field names are the stored keys."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Resources:
    """Amounts of what a task can ask for. None is unknown."""

    gpus: int | None = None
    gpu_memory_gib: float | None = None
    """Of each GPU."""
    cpus: float | None = None
    memory_mib: float | None = None
    """The host's RAM."""
    shm_mib: float | None = None
    """The size of /dev/shm, which is judged only after it was full."""


@dataclass(frozen=True, kw_only=True)
class CheaperGpu:
    """A machine that the work would fit on. Both prices are list prices, so that like is compared with like."""

    gpu: str
    provider: str
    instance: str
    label: str
    priced_on: str | None = None
    usd_per_hour: float
    current_usd_per_hour: float
    saving_usd_per_hour: float
    saving_share: float
    break_even_slowdown: float
    """The run costs the same if it takes this many times as long."""
    min_slowdown: float
    """Estimated from the datasheets, like `max_slowdown`."""
    max_slowdown: float


@dataclass(frozen=True)
class Reason:
    """Why a request is not simply what was used, plus a margin."""

    id: str
    message: str
    resource: str | None = None
    """The field of Resources that it keeps from being cut. None is a doubt about the whole run."""


@dataclass(frozen=True, kw_only=True)
class Recommendation(Resources):
    """What to ask for next time. An amount is None where the run cannot tell."""

    requested: Resources = field(default_factory=Resources)
    """Its `gpu_memory_gib` is that of the card that the task was given."""
    used: Resources = field(default_factory=Resources)
    cheaper_gpu: CheaperGpu | None = None
    reasons: list[Reason] = field(default_factory=list)
    """The gravest first."""
    message: str = ""
    """The advice in words."""
    code: str | None = None
    """The request to paste: Metaflow's decorators, a pod's resources or #SBATCH lines."""


@dataclass(frozen=True, kw_only=True)
class StepRecommendation(Recommendation):
    """What to ask for, going by many runs of a step. `requested` is the latest run's, and `used` their peak."""

    runs: int = 0
    """How many good runs it rests on: recent ones that finished, and were long enough to show their peak."""

    @property
    def is_a_change(self) -> bool:
        """Whether its `code` differs from the request."""
        names = ("gpus", "cpus", "memory_mib", "shm_mib")
        return any(getattr(self, name) not in (None, getattr(self.requested, name)) for name in names)
