"""Refuses profiles that are not the nodes of one job, with the reason."""

import itertools
from collections.abc import Callable, Sequence

from gpucal_flow.model.recording import Context, Recording
from gpucal_flow.multinode.clocks import are_in_lockstep, stated_delay_s
from gpucal_flow.multinode.node import NodeProfile
from gpucal_flow.util.errors import GpucalError
from gpucal_flow.util.wording import duration

# How far apart two runs may seem and still be one. With ranks in lockstep, as far as a wrong time zone puts them.
_MAX_GAP_S, _MAX_GAP_IN_LOCKSTEP_S = 300.0, 14 * 3600.0


def _run_of(context: Context) -> str | None:
    """A Metaflow step, or a DAG run, whose nodes are tasks of their own."""
    depth = {"metaflow": 3, "airflow": 2}.get(context.orchestrator or "")
    return "/".join(context.task.split("/")[:depth]) if depth and context.task else None


# What the nodes of a job have in common, where they have it at all.
_SHARED: dict[str, Callable[[Recording], object]] = {
    "kinds of data": lambda one: "simulated" if one.simulated else "measured",
    "orchestrators": lambda one: one.context.orchestrator,
    "runs or steps": lambda one: _run_of(one.context),
    "attempts": lambda one: one.context.attempt if one.context.orchestrator == "metaflow" else None,
    "jobs": lambda one: one.context.job_id,
    "world sizes": lambda one: one.training and one.training.set_up.world_size,
}


def require_one_job(nodes: Sequence[NodeProfile]) -> None:
    for node in nodes:
        if node.recording.is_check:
            raise GpucalError(f"the profile of {node.name} is a health check, not a job: `gpucal fleet` joins those")
        if node.recording.hosts:
            raise GpucalError(f"the profile of {node.name} is merged already: give each node's own")
    for what, read in _SHARED.items():
        found = {value: node.name for node in reversed(nodes) if (value := read(node.recording)) is not None}
        if len(found) > 1:
            (one, its_host), (other, others_host) = list(found.items())[-2:]
            raise _refusal(f"they have different {what}, {other} on {others_host} and {one} on {its_host}")
    hosts: dict[int, str] = {}
    for node in nodes:
        if twice := hosts.keys() & set(node.ranks):
            raise _refusal(f"rank {min(twice)} is in two of them, on {hosts[min(twice)]} and on {node.name}")
        hosts |= dict.fromkeys(node.ranks, node.name)
    for _, same_host in itertools.groupby(sorted(nodes, key=lambda node: node.name), lambda node: node.name):
        first, *others = same_host
        for node in others:
            _require_overlap(node, first, 0.0)
    for node in nodes[1:]:
        if not (node.recording.context.job_id and nodes[0].recording.context.job_id):
            _require_overlap(node, nodes[0], _MAX_GAP_IN_LOCKSTEP_S if are_in_lockstep(node, nodes[0]) else _MAX_GAP_S)


def _require_overlap(node: NodeProfile, first: NodeProfile, max_gap_s: float) -> None:
    delay_s = stated_delay_s(node, first)
    gap_s = max(delay_s - first.recording.duration_s, -delay_s - node.recording.duration_s)
    if gap_s > max_gap_s:
        earlier, later = (first, node) if delay_s > 0 else (node, first)
        raise _refusal(f"the one of {later.name} began {duration(gap_s)} after the one of {earlier.name} ended")


def _refusal(reason: str) -> GpucalError:
    return GpucalError(f"these profiles are not of one job: {reason}. To compare runs, use `gpucal compare`")
