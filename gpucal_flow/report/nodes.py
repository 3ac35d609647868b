"""A job of several nodes: their table and, where its GPUs are too many for a line each, the spread and the outliers."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from statistics import fmean, median

from gpucal_flow.model.busy import WAITING
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.recording import Device, Host, Measured, Recording
from gpucal_flow.model.series import Series
from gpucal_flow.model.totals import Totals
from gpucal_flow.report.view import Section, table_of
from gpucal_flow.util import wording
from gpucal_flow.util.errors import shown_error

MAX_LINES = 8  # as many as there are colours
_MAX_OUTLIERS, _MAX_NODE_ROWS = 6, 16
# By metric: the statistic that is compared, and how far from the median GPU's it must be, in its unit and as a share.
_TOLERANCES = {
    "utilization_pct": ("mean", 10, 0),
    WAITING: ("mean", 10, 0),
    "memory_used_mib": ("max", 1024, 0.15),
    "power_w": ("mean", 30, 0.2),
    "temperature_c": ("max", 15, 0),
}
_STATES = {"interrupted": "killed"}
_WELL = ("running", "finished")


def outliers_of(recording: Recording, findings: Sequence[Finding]) -> list[int] | None:
    """The indices of the GPUs that a fault names or that stand apart. None if every GPU can have its line."""
    devices = recording.devices
    if len(recording.hosts) < 2 or len(devices) <= MAX_LINES:
        return None
    named = {finding.subject for finding in findings if finding.status in ("warn", "fail")}
    scores = [0.0] * len(devices)
    for key, (statistic, least, share) in _TOLERANCES.items():
        values = {i: getattr(one.summary[key], statistic) for i, one in enumerate(devices) if key in one.summary}
        usual = median(values.values()) if values else 0
        for index, value in values.items():
            scores[index] = max(scores[index], abs(value - usual) / max(least, share * usual))
    odd = (i for i, device in enumerate(devices) if scores[i] >= 1 or device.uuid in named)
    # Each node's worst before any node's second, so that one bad node does not hide another.
    turns: dict[int, int] = {}
    taken: Counter[str | None] = Counter()
    for index in sorted(odd, key=lambda i: (devices[i].uuid not in named, -scores[i])):
        turns[index] = taken[devices[index].host]
        taken[devices[index].host] += 1
    return sorted(sorted(turns, key=turns.__getitem__)[:_MAX_OUTLIERS])


def others_of(recording: Recording, outliers: Sequence[int]) -> list[Device]:
    return [device for index, device in enumerate(recording.devices) if index not in outliers]


def spread_of(subjects: Iterable[Measured], key: str) -> Series | None:
    """For each bucket, the lowest, the median and the highest mean. A merged profile's series share their buckets."""
    found = [subject.series[key] for subject in subjects if key in subject.series]
    if not found:
        return None
    buckets = [[v for v in column if v is not None] for column in zip_longest(*(one.mean for one in found))]

    def across(pick: Callable[[list[float]], float]) -> list[float | None]:
        return [round(pick(values), 2) if values else None for values in buckets]

    return Series(found[0].step_s, across(min), across(median), across(max))


def facts(recording: Recording) -> list[str]:
    states = Counter(host.member.state for host in recording.hosts if host.member)
    unwell = [f"{count:,} {_STATES.get(state, state)}" for state, count in states.items() if state not in _WELL]
    nodes = wording.counted(len(recording.hosts), "node")
    return [f"{nodes} ({', '.join(unwell)})" if unwell else nodes] if recording.hosts else []


def table(recording: Recording, findings: Sequence[Finding], totals: Totals, outliers: Sequence[int]) -> Section:
    """Every node of a few. Of many, those that ended badly, that a fault names, or that have an outlier."""
    gpus: dict[str | None, list[tuple[Device, float | None]]] = {}
    for device, busy_pct in zip_longest(recording.devices, totals.device_busy_pct[: len(recording.devices)]):
        gpus.setdefault(device.host, []).append((device, busy_pct))
    named = _named_hosts(findings) | {recording.devices[index].host for index in outliers}

    def state(host: Host) -> str:
        return host.member.state if host.member else recording.state

    def busy(host: Host) -> str | None:
        known = [pct for _, pct in gpus.get(host.name, ()) if pct is not None]
        return f"{fmean(known):.0f}%" if known else None

    def peak(key: str, say: Callable[[float], str]) -> Callable[[Host], str | None]:
        def cell(host: Host) -> str | None:
            peaks = [device.summary[key].max for device, _ in gpus.get(host.name, ()) if key in device.summary]
            return say(max(peaks)) if peaks else None

        return cell

    columns: dict[str, Callable[[Host], str | None]] = {
        "Node": lambda host: host.name or "unnamed",
        "State": lambda host: _STATES.get(state(host), state(host)),
        "GPUs": lambda host: f"{len(gpus[host.name])}" if host.name in gpus else None,
        "Ranks": lambda host: _ranks(host.member.ranks) if host.member else None,
        "Busy": busy,
        "Peak memory": peak("memory_used_mib", lambda mib: f"{wording.gib(mib)} GiB"),
        "Hottest": peak("temperature_c", "{:.0f} °C".format),
        "CPU": lambda host: f"{cpu.mean:.1f} cores" if (cpu := host.summary.get("cpu_cores")) else None,
        "Ended with": lambda host: shown_error(host.member.error) if host.member else None,
    }
    hosts = recording.hosts
    if len(hosts) > _MAX_NODE_ROWS:
        odd = (host for host in hosts if state(host) not in _WELL or host.name in named)
        hosts = sorted(odd, key=lambda host: state(host) in _WELL)[:_MAX_NODE_ROWS]
    section = table_of("Nodes", columns, hosts)
    if hosts and (more := len(recording.hosts) - len(hosts)):
        return replace(section, rows=[*section.rows, [f"{more:,} more", *[""] * (len(section.columns) - 1)]])
    return section


def with_notable_ranks(recording: Recording, findings: Sequence[Finding], outliers: Sequence[int] | None) -> Recording:
    """Of a large job, only the ranks on an outlier or on a node that a fault names, after one other for comparison."""
    if outliers is None or recording.training is None:
        return recording
    hosts, odd = _named_hosts(findings), {recording.devices[index].uuid for index in outliers}
    notable = odd | {device.uuid for device in recording.devices if device.host in hosts}
    ranks = sorted(recording.training.ranks, key=lambda rank: rank.gpu not in odd)
    shown = [*[rank for rank in ranks if rank.gpu not in notable][:1], *(rank for rank in ranks if rank.gpu in notable)]
    return replace(recording, training=replace(recording.training, ranks=shown))


def _named_hosts(findings: Sequence[Finding]) -> set[str | None]:
    faults = [finding for finding in findings if finding.status in ("warn", "fail")]
    return {name for one in faults for name in (one.subject, *str(one.evidence.get("hosts", "")).split(",")) if name}


def _ranks(ranks: Sequence[int]) -> str:
    is_a_range = len(ranks) > 2 and max(ranks) - min(ranks) == len(ranks) - 1
    return f"{min(ranks)}-{max(ranks)}" if is_a_range else wording.some_of(list(map(str, ranks)))
