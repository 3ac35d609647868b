"""What the roll-up keeps of each node's check: a few kilobytes, so that ten thousand fit in memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from gpucal_flow.health.rules.occupancy import foreign_processes, is_shared
from gpucal_flow.model.conditions import Process
from gpucal_flow.model.criteria import Criteria
from gpucal_flow.model.findings import Finding, ranked
from gpucal_flow.model.recording import Device, Recording, State
from gpucal_flow.util.grouping import grouped
from gpucal_flow.util.wording import counted

_UNKNOWN_MODEL = "unknown GPU"


@dataclass(frozen=True)
class GpuResult:
    uuid: str
    label: str
    model: str
    figures: dict[str, float]
    dtype: str | None
    is_graded: bool
    """It finished its burn, and had the whole card."""
    foreign_processes: list[Process]
    group_size: int
    """The GPUs of its check, among which its all-reduce ran."""


@dataclass(frozen=True, kw_only=True)
class NodeResult:
    host: str
    is_host_known: bool = True
    """False if `host` is only the name of a queue or a task."""
    source: str | None = None
    missing_reason: str | None = None
    """Why nothing came from this node, if nothing did."""
    unseen_reason: str | None = None
    """Why the roll-up cannot see the result of a task that ended well, if it cannot."""
    read_error: str | None = None
    """Why what came could not be read, if it could not."""
    screening_id: str | None = None
    simulated: bool = False
    state: State = "finished"
    started_at: datetime | None = None
    ended_at: datetime | None = None
    stored_at: datetime | None = None
    """By the file system's clock, where the two above are by the node's."""
    criteria: Criteria = field(default_factory=Criteria)
    problems: list[Finding] = field(default_factory=list)
    gpus: list[GpuResult] = field(default_factory=list)
    traits: dict[str, dict[str, str]] = field(default_factory=dict)
    """By GPU model, what should be the same on all nodes that have that model."""
    call_s: dict[str, float] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """What its findings give as their subject."""
        return self.host

    @property
    def was_read(self) -> bool:
        return self.missing_reason is None and self.unseen_reason is None and self.read_error is None

    @property
    def has_failed(self) -> bool:
        """Whether its own check would fail a gate."""
        return any(problem.status != "warn" for problem in self.problems)

    @property
    def model(self) -> str | None:
        return Counter(gpu.model for gpu in self.gpus).most_common(1)[0][0] if self.gpus else None


def summarise(recording: Recording, findings: Sequence[Finding], *, host: str, source: str) -> NodeResult:
    started_at = recording.started_at
    models = grouped(recording.devices, lambda device: device.name or _UNKNOWN_MODEL)
    return NodeResult(
        host=host,
        source=source,
        screening_id=recording.context.screening_id,
        simulated=recording.simulated,
        state=recording.state,
        started_at=started_at,
        ended_at=started_at and started_at + timedelta(seconds=recording.duration_s),
        criteria=recording.criteria,
        problems=_problems(recording, findings),
        gpus=[_gpu(device, recording) for device in recording.devices],
        traits={model: _traits(recording, devices) for model, devices in models.items() if model != _UNKNOWN_MODEL},
        call_s=recording.driver.call_s,
    )


def joined(results: Sequence[NodeResult]) -> NodeResult:
    """The results of the tasks on one host as that host's. A GPU or a problem that several of them saw counts once."""
    if len(results) == 1:
        return results[0]
    gpus: dict[str, GpuResult] = {}
    for gpu in sorted((gpu for result in results for gpu in result.gpus), key=lambda gpu: not gpu.is_graded):
        gpus.setdefault(gpu.uuid, gpu)
    problems: dict[tuple[str | None, ...], Finding] = {}
    for problem in (problem for result in results for problem in result.problems):
        problems.setdefault((problem.id, problem.status, problem.subject), problem)
    # The tasks' GPUs may be a part of the host's, so their count says nothing of the host.
    traits = {
        model: {trait: value for trait, value in own.items() if trait != "gpu-count" or _see_the_same(results)}
        for result in reversed(results)
        for model, own in result.traits.items()
    }
    return replace(results[0], gpus=list(gpus.values()), problems=list(problems.values()), traits=traits)


def _see_the_same(results: Sequence[NodeResult]) -> bool:
    return len({frozenset(gpu.uuid for gpu in result.gpus) for result in results}) == 1


def _problems(recording: Recording, findings: Sequence[Finding]) -> list[Finding]:
    """One finding for each kind of problem, however many of the node's GPUs have it."""
    verdicts = [f for f in ranked(findings) if f.topic == "health" and not f.optional]
    alike: dict[tuple[str, str], list[Finding]] = {}
    for finding in verdicts:
        if finding.status in ("fail", "warn", "unknown"):
            alike.setdefault((finding.id, finding.status), []).append(finding)
    problems = [_merged(group, recording) for group in alike.values()]
    was_checked = recording.devices and any(finding.status in ("pass", "warn") for finding in verdicts)
    if not was_checked and all(problem.status == "warn" for problem in problems):
        problems.append(
            Finding("no-verdict", "unknown", "No checks ran on a GPU", "Its result has no GPU, or no verdict.")
        )
    return problems


def _merged(alike: list[Finding], recording: Recording) -> Finding:
    first, *others = alike
    labels = [recording.label_of(finding.subject) for finding in others]
    also = ", ".join(dict.fromkeys(filter(None, labels))) or counted(len(others), "more finding")
    message = f"{first.message} Also: {also}." if others else first.message
    gpu = {"uuid": first.subject, "gpu": label} if (label := recording.label_of(first.subject)) else {}
    gpu |= {"uuids": ",".join(finding.subject for finding in alike if finding.subject)} if gpu and others else {}
    return replace(first, title=first.title or first.id, message=message, evidence={**first.evidence, **gpu})


def _gpu(device: Device, recording: Recording) -> GpuResult:
    probe = device.probe
    return GpuResult(
        device.uuid,
        device.label,
        device.name or _UNKNOWN_MODEL,
        probe.figures if probe else {},
        probe.dtype if probe else None,
        probe is not None and probe.outcome == "done" and not is_shared(device),
        foreign_processes(device, recording.criteria),
        len(recording.devices),
    )


def _traits(recording: Recording, devices: list[Device]) -> dict[str, str]:
    """What should match across nodes, by trait. What was not read is left out, and so is never drift."""
    software, node = recording.software, recording.host.condition
    ports = [port for port in node.rdma_ports if port.state == "ACTIVE"] if node else []
    # Only a check lists what is installed. A run lists what the work imported.
    lacking = "none" if recording.is_check and software else None

    def across_gpus(form: str, read: Callable[[Device], object]) -> str:
        return _listed(form.format(value) for value in map(read, devices) if value)

    traits = {
        "check-level": recording.criteria.level,
        "driver": recording.driver.version,
        "cuda": recording.driver.cuda_version,
        "rocm": software.get("rocm"),
        "torch": software.get("torch", lacking),
        "nccl": software.get("nccl", lacking),
        "kernel": software.get("kernel"),
        "nic-firmware": _listed(port.firmware for port in ports if port.firmware),
        "port-count": str(len(ports)) if node else None,
        "gpu-count": str(len(devices)),
        "pcie-width": across_gpus("x{}", lambda device: device.condition.pcie_width),
        "pcie-generation": across_gpus("{}", lambda device: device.condition.pcie_generation),
        "memory-size": across_gpus("{} MiB", lambda device: device.memory_total_mib),
    }
    return {trait: value for trait, value in traits.items() if value}


def _listed(values: Iterable[str]) -> str:
    return " and ".join(sorted(set(values)))
