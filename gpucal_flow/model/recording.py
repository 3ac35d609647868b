"""A Recording: everything that was read during one run. Field names are the stored keys."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from gpucal_flow.model.autosize import Autosize
from gpucal_flow.model.conditions import AtRest, Burn, GpuCondition, NodeCondition, Probe, Slowdown
from gpucal_flow.model.criteria import Criteria
from gpucal_flow.model.failure import RootError
from gpucal_flow.model.hang import Hang, Stack
from gpucal_flow.model.idle_lines import IdleLine
from gpucal_flow.model.log import Log
from gpucal_flow.model.series import Series, Summary
from gpucal_flow.model.training import Region, Training

State = Literal["running", "finished", "failed", "interrupted"]
DriverState = Literal["starting", "ready", "absent", "error", "disabled"]


@dataclass(frozen=True, kw_only=True)
class Measured:
    """Readings by metric key. A metric is in `summary`, or in `gaps` with the reason."""

    summary: dict[str, Summary] = field(default_factory=dict)
    series: dict[str, Series] = field(default_factory=dict)
    gaps: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Counter:
    start: int
    change: int


@dataclass(frozen=True)
class Throttle:
    total_s: float
    longest_s: float
    """From the first to the last of an unbroken run of three or more readings."""


@dataclass(frozen=True, kw_only=True)
class Device(Measured):
    """A GPU, or a MIG slice of one."""

    uuid: str
    name: str | None = None
    vendor: str | None = None
    index: int | None = None
    mig_index: int | None = None
    parent_uuid: str | None = None
    """The card, if this is a MIG slice or an AMD partition of one."""
    pci_bus_id: str | None = None
    compute_capability: str | None = None
    memory_total_mib: int | None = None
    memory_reserved_mib: int | None = None
    assigned: bool = False
    """A visibility variable gave this GPU to the task."""
    energy_j: float | None = None
    energy_method: str | None = None
    counters: dict[str, Counter] = field(default_factory=dict)
    throttle: dict[str, Throttle] = field(default_factory=dict)
    slowdowns: dict[str, Slowdown] = field(default_factory=dict)
    """For the groups "hardware" and "harmful", if one of their reasons was seen."""
    condition: GpuCondition = field(default_factory=GpuCondition)
    """As last inspected."""
    held_s: dict[str, float] = field(default_factory=dict)
    """For how long "links_down", "fabric", "fabric_faults", "sensors" or "silent" has been the case, if it still is."""
    at_rest: AtRest | None = None
    probe: Probe | None = None
    host: str | None = None
    """In a merged profile: the name of its node."""

    @property
    def label(self) -> str:
        label = self.uuid[:12] if self.index is None else device_label(self.index, self.mig_index)
        return f"{self.host} {label}" if self.host else label

    @property
    def memory_usable_mib(self) -> int | None:
        """What a program could allocate on an empty card."""
        if not self.memory_total_mib:
            return None
        return self.memory_total_mib - (self.memory_reserved_mib or 0)


def device_label(index: int, mig_index: int | None = None) -> str:
    return f"GPU {index}" if mig_index is None else f"GPU {index} MIG {mig_index}"


@dataclass(frozen=True, kw_only=True)
class Membership:
    """A host's part in a job of several nodes."""

    state: Literal["running", "finished", "failed", "interrupted", "missing"]
    node_index: int | None = None
    ranks: list[int] = field(default_factory=list)
    error: str | None = None
    start_s: float | None = None
    """When its own profile began, in the job's time. None, like `end_s`, for a missing node."""
    end_s: float | None = None
    clock_offset_s: float = 0.0
    """How far its clock was found to be ahead of the first node's."""
    profiles_started_at: list[datetime] = field(default_factory=list)
    """The `started_at` of each of its own profiles, by which a history knows them."""


@dataclass(frozen=True, kw_only=True)
class Host(Measured):
    name: str | None = None
    platform: str | None = None
    cpu_limit_cores: float | None = None
    memory_limit_mib: int | None = None
    earlier_peak_mib: float | None = None
    """The peak resident memory of the task's own process before the run. It is in no reading."""
    shm_total_mib: int | None = None
    condition: NodeCondition | None = None
    member: Membership | None = None
    """Set in a merged profile."""


@dataclass(frozen=True)
class Driver:
    state: DriverState = "starting"
    version: str | None = None
    cuda_version: str | None = None
    problem: str | None = None
    """Why it is not ready, as a key that rules can act on."""
    detail: str | None = None
    """The same, in words."""
    gpu_count: int | None = None
    """GPUs on the node, the task's or not."""
    visibility: str | None = None
    """The variable that chose among them, as NAME=value."""
    notes: list[str] = field(default_factory=list)
    call_s: dict[str, float] = field(default_factory=dict)
    """In a check: the median time of each driver call."""


@dataclass(frozen=True)
class Event:
    t_s: float
    kind: str
    detail: str = ""
    subject: str | None = None
    code: int | None = None
    end_s: float | None = None
    count: int = 1


@dataclass(frozen=True)
class Request:
    """One decorator through which a Metaflow step asked for resources."""

    decorator: str
    """One of "resources", "kubernetes" and "batch"."""
    arguments: dict[str, str] = field(default_factory=dict)
    """Those that the user gave, each value as Python source."""
    withheld: list[str] = field(default_factory=list)
    """The names of the user's other arguments, whose values could be secret."""
    in_source: bool = True
    """False if `--with` or a deployment added it, so that the flow's file has no such line."""


@dataclass(frozen=True)
class Context:
    """Who the task is, and what it asked for."""

    orchestrator: str | None = None
    task: str | None = None
    attempt: int | None = None
    requested_gpus: int | None = None
    requested_cpus: float | None = None
    requested_memory_mib: float | None = None
    task_count: int | None = None
    """How many tasks run on this one request: a foreach's, a @parallel step's nodes, or a Slurm job's."""
    scheduler: str | None = None
    """"slurm", if the request is a Slurm job's and no orchestrator's."""
    pod_resources: dict[str, dict[str, str]] = field(default_factory=dict)
    """The "requests" and "limits" of an Airflow task's pod_override, as they were written."""
    git_commit: str | None = None
    image: str | None = None
    """The container's."""
    price_per_hour: float | None = None
    """In dollars, for all that the task holds, if the caller gave it."""
    flops_per_step: float | None = None
    """Of all ranks together, if the caller gave it."""
    artifact: str | None = None
    """Where the full profile is kept: a Metaflow artifact's name, or a URL."""
    samples_path: str | None = None
    calibrated: bool = False
    """`gpucal calibrate` stopped the job, because its steps and memory had settled."""
    screening_id: str | None = None
    """The fleet screening that a check belongs to."""
    requests: list[Request] = field(default_factory=list)
    parameters: dict[str, str] = field(default_factory=dict)
    """A short hash of each of the flow's Parameters and Configs, by name. Never the value."""
    user: str | None = None
    """Who started the run, or owns the DAG, if the orchestrator knows."""
    project: str | None = None
    """The project that the run belongs to, such as the name in Metaflow's @project."""
    job_id: str | None = None
    """What the nodes of one job share: a @parallel step's pathspec, or a Slurm job's id."""
    node_index: int | None = None
    node_count: int | None = None
    autosize: Autosize | None = None
    """Set if the task has `autosize=True`."""


@dataclass(frozen=True)
class Recording:
    simulated: bool = False
    state: State = "finished"
    error: str | None = None
    """How the work failed, if it did."""
    root_error: RootError | None = None
    started_at: datetime | None = None
    duration_s: float = 0.0
    interval_s: float | None = None
    context: Context = field(default_factory=Context)
    criteria: Criteria = field(default_factory=Criteria)
    software: dict[str, str] = field(default_factory=dict)
    driver: Driver = field(default_factory=Driver)
    devices: list[Device] = field(default_factory=list)
    topology: list[list[str | None]] = field(default_factory=list)
    """The link between each pair of `devices`, named as `nvidia-smi topo -m` names it."""
    host: Host = field(default_factory=Host)
    hosts: list[Host] = field(default_factory=list)
    """Every node of a merged profile, of which `host` is the first. Empty for one node's own."""
    events: list[Event] = field(default_factory=list)
    burn: Burn | None = None
    training: Training | None = None
    log: Log | None = None
    """Set if the readings are another tool's, and we never met the driver."""
    saving: Region | None = None
    """When Metaflow saved the artifacts, after the step's body. None if that was not measured."""
    hang_after_s: float | None = None
    """Set if a watchdog followed the work's progress. Otherwise only the readings can show a hang."""
    hang: Hang | None = None
    idle_lines: list[IdleLine] = field(default_factory=list)
    """The user's lines that ran while the GPUs idled, worst first."""
    stacks: list[Stack] = field(default_factory=list)
    """Where the work stood while it hung, the culprits first."""
    stopped_on: str | None = None
    """"hang" or "idle", if `stop_on` ended the work."""

    @property
    def is_check(self) -> bool:
        """Whether it is a health check's own result, and not a profile of some work."""
        return self.criteria.level is not None

    @property
    def regions(self) -> list[Region]:
        return [*(self.training.regions if self.training else ()), *([self.saving] if self.saving else ())]

    @property
    def misses_saving(self) -> bool:
        """A Metaflow task's peak of RAM may come while its artifacts are saved, and this ends before that did."""
        return self.context.orchestrator == "metaflow" and (self.saving is None or self.saving.is_open)

    def held_s(self, device: Device) -> float:
        """For how long the device was watched: the nodes of a job start and end at different times."""
        parts = [host.member for host in self.hosts if host.member and host.name == device.host]
        if not parts:
            return self.duration_s
        return max(part.end_s or 0 for part in parts) - min(part.start_s or 0 for part in parts)

    def events_of(self, kind: str) -> list[Event]:
        return [event for event in self.events if event.kind == kind]

    def label_of(self, uuid: str | None) -> str | None:
        return next((device.label for device in self.devices if device.uuid == uuid), None)
