"""The nodes' recordings as one, on the job's clock."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TypeVar

from gpucal_flow.model.idle_lines import IdleLine
from gpucal_flow.model.metrics import STORED_METRICS
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Context, Device, Host, Measured, Membership, Recording, State
from gpucal_flow.model.series import MAX_BUCKETS, Series, merge_width, rounded
from gpucal_flow.model.time_shift import shifted_event, shifted_region, shifted_spans, shifted_training
from gpucal_flow.multinode.node import NodeProfile
from gpucal_flow.sizing.prices.cost import held_devices
from gpucal_flow.util.grouping import grouped
from gpucal_flow.workload.merge import merged

_M = TypeVar("_M", bound=Measured)
_WORST_FIRST: tuple[State, ...] = ("failed", "interrupted", "running", "finished")
_MAX_EVENTS, _MAX_NODES, _MAX_LINES = 1000, 1024, 20


def joined(nodes: Sequence[NodeProfile]) -> Recording:
    first, duration_s = nodes[0], round(max(node.end_s for node in nodes), 3)
    subjects = (subject for node in nodes for subject in (*node.recording.devices, node.recording.host))
    step_s = max((series.step_s for subject in subjects for series in subject.series.values()), default=1.0)
    step_s *= merge_width(duration_s, step_s, MAX_BUCKETS)
    devices, hosts = _devices(nodes), _hosts(nodes, step_s)
    holders = list({id(node): node for node, _ in devices}.values())
    events = [shifted_event(event, node.start_s) for node in nodes for event in node.recording.events]
    ended = first_to_fail(nodes) or first
    started_at = first.recording.started_at
    return replace(
        first.recording,
        state=_worst_state(nodes),
        error=ended.recording.error,
        root_error=ended.recording.root_error,
        started_at=started_at and started_at - timedelta(seconds=first.start_s),
        duration_s=duration_s,
        context=_context(nodes, holders),
        devices=[_on_grid(device, node, step_s) for node, device in devices],
        topology=[],
        host=hosts[0],
        hosts=hosts,
        events=sorted(events, key=lambda event: event.t_s)[:_MAX_EVENTS],
        training=merged([shifted_training(node.training, node.start_s) for node in nodes], duration_s),
        idle_lines=_idle_lines(holders, len(devices)),
        saving=first.recording.saving and shifted_region(first.recording.saving, first.start_s),
    )


def first_to_fail(nodes: Sequence[NodeProfile]) -> NodeProfile | None:
    """The others then fail in their next collective. A killed node's profile ends with its last snapshot."""
    failed = (node for node in nodes if node.recording.state in ("failed", "interrupted"))
    return min(failed, key=lambda node: node.end_s, default=None)


def _worst_state(nodes: Sequence[NodeProfile]) -> State:
    return min((node.recording.state for node in nodes), key=_WORST_FIRST.index)


def _devices(nodes: Sequence[NodeProfile]) -> list[tuple[NodeProfile, Device]]:
    """Each GPU once, from the profile that held it, or else watched it longest. Other tasks' GPUs are left out."""
    chosen: dict[tuple[str, str], tuple[NodeProfile, Device]] = {}
    for node in nodes:
        held = held_devices(node.recording)
        for device in held or task_devices(node.recording):
            known, key = chosen.get((node.name, device.uuid)), (node.name, device.uuid)
            claim = (bool(held), node.recording.duration_s)
            if not known or claim > (known[1].assigned, known[0].recording.duration_s):
                chosen[key] = node, replace(device, host=node.name, assigned=bool(held))
    # Pods on one machine have names of their own, and may see the same GPU. A log may have no UUIDs, only "GPU 0".
    unique: dict[str, tuple[NodeProfile, Device]] = {}
    for node, device in chosen.values():
        uuid = f"{node.name}/{device.uuid}" if node.recording.log else device.uuid
        if uuid not in unique or device.assigned > unique[uuid][1].assigned:
            unique[uuid] = node, replace(device, uuid=uuid)
    return list(unique.values())


def _hosts(nodes: Sequence[NodeProfile], step_s: float) -> list[Host]:
    """One for each node. With a Slurm task for each GPU, a node has several profiles, and the first speaks for it."""
    groups = grouped(nodes, lambda node: (node.name, node.recording.context.node_index))
    hosts = []
    for (name, index), group in groups.items():
        member = Membership(
            state=_worst_state(group),
            node_index=index,
            ranks=sorted(rank for node in group for rank in node.ranks),
            error=(first_to_fail(group) or group[0]).recording.error,
            start_s=min(node.start_s for node in group),
            end_s=round(max(node.end_s for node in group), 3),
            clock_offset_s=group[0].clock_offset_s,
            profiles_started_at=[node.recording.started_at for node in group if node.recording.started_at],
        )
        hosts.append(replace(_on_grid(group[0].recording.host, group[0], step_s), name=name, member=member))
    return [*hosts, *(Host(name=name, member=member) for name, member in _missing(nodes))]


def _missing(nodes: Sequence[NodeProfile]) -> Iterator[tuple[str, Membership]]:
    """The nodes that the job is known to have had: by their count, or else by whole blocks of ranks."""
    if count := max(node.recording.context.node_count or 0 for node in nodes):
        present = {node.recording.context.node_index for node in nodes}
        absent = [] if None in present else [index for index in range(min(count, _MAX_NODES)) if index not in present]
        yield from ((f"node {index}", Membership(state="missing", node_index=index)) for index in absent)
    elif all(node.ranks for node in nodes):
        seen, size = {rank for node in nodes for rank in node.ranks}, max(len(node.ranks) for node in nodes)
        world = range(min(nodes[0].world_size or 0, size * _MAX_NODES))
        for index in range(math.ceil(len(world) / size)):
            if seen.isdisjoint(ranks := world[index * size : (index + 1) * size]):
                yield f"node {index}", Membership(state="missing", node_index=index, ranks=list(ranks))


def _context(nodes: Sequence[NodeProfile], holders: Sequence[NodeProfile]) -> Context:
    """The first node's, with the price of them all. The GPUs are assigned by now, so their request would mislead."""
    prices = [node.recording.context.price_per_hour for node in holders]
    price = None if not prices or None in prices else sum(filter(None, prices))
    context = nodes[0].recording.context
    return replace(context, price_per_hour=price, requested_gpus=None, node_index=None, artifact=None)


def _idle_lines(holders: Sequence[NodeProfile], gpu_count: int) -> list[IdleLine]:
    """Each line once, with the time and cost of all nodes, and the rest from the node where it lost the most."""
    found: dict[tuple[str, int], list[tuple[IdleLine, NodeProfile]]] = {}
    for node in holders:
        for line in node.recording.idle_lines:
            found.setdefault((line.file, line.line), []).append((line, node))
    lines = []
    for cases in found.values():
        worst, node = max(cases, key=lambda case: case[0].idle_gpu_s)
        gpu_s, costs = sum(line.idle_gpu_s for line, _ in cases), [line.idle_usd for line, _ in cases]
        usd = None if None in costs else sum(filter(None, costs))
        spans_s = shifted_spans(worst.spans_s, node.start_s)
        lines.append(replace(worst, idle_gpu_s=gpu_s, idle_usd=usd, idle_s=gpu_s / gpu_count, spans_s=spans_s))
    return sorted(lines, key=lambda line: -line.idle_gpu_s)[:_MAX_LINES]


def _on_grid(subject: _M, node: NodeProfile, step_s: float) -> _M:
    series = {
        key: _regridded(one, node.start_s, step_s, STORED_METRICS[key].digits)
        for key, one in subject.series.items()
        if key in STORED_METRICS
    }
    return replace(subject, series=series)


def _regridded(series: Series, start_s: float, step_s: float, digits: int) -> Series:
    """Each bucket goes whole into the one that its middle falls in."""
    if series.step_s == step_s:
        gap: list[float | None] = [None] * int(start_s / step_s + 0.5)
        return Series(step_s, gap + series.min, gap + series.mean, gap + series.max) if gap else series
    places = [int((start_s + (index + 0.5) * series.step_s) / step_s) for index in range(len(series.mean))]
    columns = []
    for values, pick in ((series.min, min), (series.mean, lambda group: sum(group) / len(group)), (series.max, max)):
        groups: list[list[float]] = [[] for _ in range(places[-1] + 1 if places else 0)]
        for place, value in zip(places, values, strict=True):
            groups[place] += [] if value is None else [value]
        columns.append(rounded((pick(group) if group else None for group in groups), digits))
    return Series(step_s, *columns)
