"""A Recording: everything that was read during one run. Field names are the stored keys."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from gpucal_flow.model.autosize import Autosize
from gpucal_flow.model.conditions import Burn
from gpucal_flow.model.criteria import Criteria
from gpucal_flow.model.failure import RootError
from gpucal_flow.model.hang import Hang, Stack

# These are parts of a Recording, and released pickles name them here.
from gpucal_flow.model.hardware import Counter as Counter
from gpucal_flow.model.hardware import Device as Device
from gpucal_flow.model.hardware import Driver as Driver
from gpucal_flow.model.hardware import DriverState as DriverState
from gpucal_flow.model.hardware import Event as Event
from gpucal_flow.model.hardware import Host as Host
from gpucal_flow.model.hardware import Measured as Measured
from gpucal_flow.model.hardware import Membership as Membership
from gpucal_flow.model.hardware import Throttle as Throttle
from gpucal_flow.model.hardware import device_label as device_label
from gpucal_flow.model.idle_lines import IdleLine
from gpucal_flow.model.log import Log
from gpucal_flow.model.training import Region, Training

State = Literal["running", "finished", "failed", "interrupted"]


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
