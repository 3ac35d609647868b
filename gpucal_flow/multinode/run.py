"""gc.merge."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike

from gpucal_flow.diagnosis.rules.collectives import with_waiting
from gpucal_flow.loading import load
from gpucal_flow.model.busy import WAITING
from gpucal_flow.model.codec import MAX_ENTRIES
from gpucal_flow.model.metrics import STORED_METRICS
from gpucal_flow.model.recorder import Detail, coarsened
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.series import MAX_BUCKETS
from gpucal_flow.multinode.clocks import aligned
from gpucal_flow.multinode.hangs import with_hang
from gpucal_flow.multinode.joining import joined
from gpucal_flow.multinode.node import NodeProfile
from gpucal_flow.multinode.validation import require_one_job
from gpucal_flow.multinode.verdicts import job_findings
from gpucal_flow.result import Profile, recording_of, with_advice_of
from gpucal_flow.util.errors import GpucalError

# Beyond this many profiles, each keeps fewer buckets, and only the series that the page and the rules use.
MAX_IN_FULL = 16
_IN_FULL = Detail(MAX_BUCKETS, tuple(STORED_METRICS))
_IN_BRIEF = Detail(
    256,
    ("utilization_pct", "memory_used_mib", "memory_activity_pct", "power_w", "sm_clock_mhz", WAITING, "cpu_cores"),
)


def merge(profiles: Iterable[object]) -> Profile:
    """Join the profiles of one job's nodes into one, and judge stragglers, waits and hangs across them.

    Each is a Profile, or anything that `load` opens. A GPU counts once, however many of them saw it.
    Raises GpucalError, with the reason, if they are not of one job.
    """
    if isinstance(profiles, (str, PathLike, Mapping)) or not isinstance(profiles, Iterable):
        raise GpucalError("merge takes a list of profiles, one for each node")
    if not (sources := list(profiles)):
        raise GpucalError("merge was given no profiles")
    return job_of(sources)


def job_of(sources: Sequence[object], is_over: bool = False) -> Profile:
    """With `is_over`, nodes that still run do not make the job a running one: nothing will update it."""
    nodes = aligned(_nodes(sources))
    job = with_hang(joined(nodes), nodes)
    if is_over and job.state == "running":
        job = replace(job, state="finished")
    if len(job.devices) > (limit := MAX_ENTRIES["devices"]):
        raise GpucalError(f"a profile holds at most {limit:,} GPUs, and this job has {len(job.devices):,}")
    job = with_waiting(job)
    return with_advice_of(_node_to_size_by(nodes, job), job, job_findings(job, nodes))


def _nodes(sources: Sequence[object]) -> list[NodeProfile]:
    """Opened one at a time, and in the job's order. A profile that is given twice counts once."""
    detail = _IN_FULL if len(sources) <= MAX_IN_FULL else _IN_BRIEF
    nodes: list[NodeProfile] = []
    for source in sources:
        profile = source if isinstance(source, Profile) else load(source)
        recording = coarsened(recording_of(profile), detail)
        if not any(_is_the_same(recording, node.recording) for node in nodes):
            nodes.append(NodeProfile(recording.host.name or f"node {len(nodes)}", recording, profile.findings))
    nodes.sort(key=lambda node: (node.recording.context.node_index or 0, node.ranks[:1]))
    nodes = list(_named_apart(nodes))
    require_one_job(nodes)
    return nodes


def _named_apart(nodes: Sequence[NodeProfile]) -> Iterator[NodeProfile]:
    """Containers on two machines may share a host name. Another GPU at the same PCI address tells them apart."""
    machines: dict[str, dict[str, str]] = {}
    for node in nodes:
        cards = {d.pci_bus_id: d.parent_uuid or d.uuid for d in node.recording.devices if d.pci_bus_id}
        for number in itertools.count(1):
            known = machines.setdefault(name := node.name if number == 1 else f"{node.name} ({number})", {})
            if all(known.get(address, uuid) == uuid for address, uuid in cards.items()):
                break
        known |= cards
        yield replace(node, name=name)


def _is_the_same(one: Recording, other: Recording) -> bool:
    def identity(recording: Recording) -> object:
        started_s = recording.started_at and round(recording.started_at.timestamp() - 0.0005, 2)
        gpus = [(device.uuid, device.summary) for device in recording.devices]
        return started_s, recording.duration_s, recording.host.name, recording.context, gpus

    return identity(one) == identity(other) and one.training == other.training


def _node_to_size_by(nodes: Sequence[NodeProfile], job: Recording) -> Recording:
    """The nodes share one request, which must suit a node that has the busiest GPUs and each of the hosts' peaks."""

    def needs(recording: Recording) -> tuple[int, float]:
        summaries = [device.summary for device in recording.devices]
        working = sum(one["utilization_pct"].max > 0 for one in summaries if "utilization_pct" in one)
        return working, max((one["memory_used_mib"].max for one in summaries if "memory_used_mib" in one), default=0)

    node = max((node.recording for node in nodes), key=needs)
    hosts = [node.recording.host for node in nodes]
    peaks = {
        key: max((host for host in hosts if key in host.summary), key=lambda host: host.summary[key].max)
        for key in node.host.summary
    }
    host = replace(
        node.host,
        summary={key: one.summary[key] for key, one in peaks.items()},
        series={key: one.series[key] for key, one in peaks.items() if key in one.series},
    )
    # A task may have used the RAM or the GPUs that a missing node would show.
    is_whole = all(host.member and host.member.state != "missing" for host in job.hosts)
    context = replace(node.context, task_count=None if is_whole else len(job.hosts))
    return replace(node, host=host, context=context, state=job.state, error=job.error, root_error=job.root_error)
