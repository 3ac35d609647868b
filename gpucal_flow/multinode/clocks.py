"""Puts the nodes on one clock. Each measured its own run well, so only the starts are in doubt."""

from collections.abc import Sequence
from dataclasses import replace

from gpucal_flow.multinode.node import NodeProfile

# Smaller differences are how a job's nodes start and stop anyway.
_MIN_OFFSET_BY_STEPS_S, _MIN_OFFSET_BY_ENDS_S = 0.5, 5.0
# Quartz drifts by about 1e-4.
_DRIFT = 5e-4


def aligned(nodes: Sequence[NodeProfile]) -> list[NodeProfile]:
    """The nodes with their `start_s`, from the earliest start, and their clocks' offsets from the first node's."""
    first, by_host = nodes[0], {nodes[0].name: 0.0}
    offsets_s = [by_host.setdefault(node.name, _offset_s(node, first)) for node in nodes]
    starts_s = [stated_delay_s(node, first) - offset_s for node, offset_s in zip(nodes, offsets_s, strict=True)]
    return [
        replace(node, start_s=round(start_s - min(starts_s), 3), clock_offset_s=round(offset_s, 3))
        for node, start_s, offset_s in zip(nodes, starts_s, offsets_s, strict=True)
    ]


def stated_delay_s(node: NodeProfile, first: NodeProfile) -> float:
    """How much later it started, if both clocks are right. A log without timestamps is taken to start with it."""
    own, firsts = node.recording.started_at, first.recording.started_at
    return (own - firsts).total_seconds() if own and firsts else 0.0


def are_in_lockstep(node: NodeProfile, first: NodeProfile) -> bool:
    """Whether their ranks made the same steps in the same time, as only ranks of one run do."""
    if not _have_steps(node, first) or abs(node.training.count - first.training.count) > 1:
        return False
    own_s, firsts_s = ((one.training.last_s or 0) - (one.training.first_s or 0) for one in (node, first))
    return abs(own_s - firsts_s) <= _step_s(first) + _DRIFT * firsts_s


def _offset_s(node: NodeProfile, first: NodeProfile) -> float:
    delay_s = stated_delay_s(node, first)
    if _have_steps(node, first):  # ranks end their first step together
        offset_s = delay_s + (node.training.first_s or 0) - (first.training.first_s or 0)
        return offset_s if abs(offset_s) > _step_s(first) else 0.0
    if not node.recording.state == first.recording.state == "finished":  # a snapshot's end says nothing
        return 0.0
    # A node may join late, or leave late. What its start and its end have in common is its clock.
    end_delay_s = delay_s + node.recording.duration_s - first.recording.duration_s
    offset_s = min(delay_s, end_delay_s, key=abs)
    return offset_s if delay_s * end_delay_s > 0 and abs(offset_s) > _MIN_OFFSET_BY_ENDS_S else 0.0


def _have_steps(*nodes: NodeProfile) -> bool:
    return all(node.ranks and node.training.count and node.training.first_s is not None for node in nodes)


def _step_s(node: NodeProfile) -> float:
    return max(2 * (node.training.mean_s or 0), _MIN_OFFSET_BY_STEPS_S)
