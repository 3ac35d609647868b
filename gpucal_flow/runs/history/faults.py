"""The GPUs and hosts that are at fault again and again."""

from collections.abc import Sequence
from typing import NamedTuple

from gpucal_flow.model.findings import Finding
from gpucal_flow.model.task_summary import TaskSummary, oldest_first
from gpucal_flow.runs.history.model import RepeatedFault
from gpucal_flow.util.grouping import grouped

MIN_FAULTS = 2


class _Incident(NamedTuple):
    place: int
    """Of its task among all, oldest first."""
    task: TaskSummary
    finding: Finding
    host: str | None
    gpu: str | None


def repeated_faults(tasks: Sequence[TaskSummary]) -> list[RepeatedFault]:
    """The worst first. A host is listed beside its GPU only if that GPU does not account for its faults."""
    tasks = oldest_first(tasks)
    incidents = [
        _Incident(place, task, finding, *where)
        for place, task in enumerate(tasks)
        for finding in reversed(task.findings)  # so that the last of a task's is its gravest
        if _is_the_machines(finding, task)
        for where in _where(task, finding)
    ]
    places: dict[str | None, list[int]] = {}
    for place, task in enumerate(tasks if incidents else ()):
        for host in {node.name for node in task.nodes} or {task.host}:
            places.setdefault(host, []).append(place)
    by_gpu = {gpu: own for gpu, own in grouped(incidents, lambda one: one.gpu).items() if gpu}
    faults = [_fault(own, gpu, places) for gpu, own in by_gpu.items() if len(_places(own)) >= MIN_FAULTS]
    for host, own in grouped(incidents, lambda one: one.host).items():
        met = _places(own)
        is_one_gpus = any(met <= _places(by_gpu[gpu]) for gpu in {one.gpu for one in own} if gpu)
        if host and len(met) >= MIN_FAULTS and not is_one_gpus:
            faults.append(_fault(own, None, places))
    return sorted(faults, key=lambda fault: (fault.status != "fail", -fault.failed_attempts, -fault.attempts))


def _is_the_machines(finding: Finding, task: TaskSummary) -> bool:
    """The work's own errors would follow it to any host."""
    if finding.topic == "failure":
        return finding.blame == "hardware" or finding.evidence.get("retry_helps") == "elsewhere"
    return finding.blame == "hardware" or (task.is_check and finding.status == "fail" and finding.blame != "code")


def _where(task: TaskSummary, finding: Finding) -> list[tuple[str | None, str | None]]:
    """The host and the GPU. A subject is a GPU's UUID or a host's name, and a merged profile's evidence has hosts."""
    if (subject := finding.subject or "") in task.gpu_hosts:
        return [(task.gpu_hosts[subject], subject)]
    hosts = finding.evidence.get("hosts") if task.nodes else None
    return [(host, None) for host in str(hosts).split(",")] if hosts else [(task.host, None)]


def _places(incidents: Sequence[_Incident]) -> set[int]:
    return {incident.place for incident in incidents}


def _fault(own: Sequence[_Incident], gpu: str | None, places: dict[str | None, list[int]]) -> RepeatedFault:
    last = own[-1]
    failed = _places([one for one in own if one.task.has_failed])
    return RepeatedFault(
        host=last.host,
        gpu=gpu,
        status="fail" if any(one.finding.status == "fail" for one in own) else "warn",
        attempts=len(_places(own)),
        failed_attempts=len(failed),
        last_at=last.task.started_at,
        attempts_since=sum(place > last.place for place in places.get(last.host, ())) if last.host else 0,
        finding=last.finding,
    )
