"""Joins the parts of a try that paused into one profile, on a clock that stood still between them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TypeVar

from gpucal_flow.model.findings import Finding, ranked
from gpucal_flow.model.idle_lines import IdleLine
from gpucal_flow.model.metrics import STORED_METRICS
from gpucal_flow.model.recording import Counter, Device, Event, Measured, Recording, Throttle
from gpucal_flow.model.series import MAX_BUCKETS, Series, Summary, merge_width, rounded
from gpucal_flow.model.time_shift import shifted_event, shifted_hang, shifted_spans, shifted_training
from gpucal_flow.result import Profile, judge, recording_of, with_totals

_M = TypeVar("_M", bound=Measured)

RESUMED = "resumed"
MAX_EVENTS = 100
MAX_LINES = 10
MAX_SPANS = 40
_SUMS = ("held_gpu_s", "idle_gpu_s", "waiting_gpu_s", "energy_j", "usd", "idle_usd")


def joined(earlier: Profile, later: Profile) -> Profile:
    """One profile of both. Time and money are the parts' sums, since each may have run on other GPUs.

    Usage is judged over the whole. Health, hangs and failures stay as each part judged them.
    """
    first, second = recording_of(earlier), recording_of(later)
    if first.is_check or second.is_check:  # a gate has no timeline to add to
        whole = later
    else:
        judged = judge(_spliced(first, second))
        usage = [finding for finding in judged.findings if _is_usage(finding)]
        others = [finding for finding in (*later.findings, *earlier.findings) if not _is_usage(finding)]
        whole = Profile(recording_of(judged), [*usage, *_worst_of_each(others)])
    sums = {name: _sum(getattr(part.totals, name) for part in (earlier, later)) for name in _SUMS}
    priced = next((part.totals for part in (later, earlier) if part.totals.price_source), later.totals)
    prices = {"price_source": priced.price_source, "price_is_estimate": priced.price_is_estimate}
    return with_totals(whole, replace(whole.totals, **sums, **prices))  # type: ignore[arg-type]


def _is_usage(finding: Finding) -> bool:
    return finding.topic == "usage" and finding.id != "hang"


def _worst_of_each(findings: Iterable[Finding]) -> list[Finding]:
    """One for each check and subject. What one part could not read, another's verdict answers."""
    findings = ranked(findings)
    answered = {finding.id for finding in findings if finding.status in ("pass", "warn", "fail")}
    kept = (finding for finding in reversed(findings) if finding.status != "unknown" or finding.id not in answered)
    return list({(finding.id, finding.subject): finding for finding in kept}.values())


def _spliced(first: Recording, second: Recording) -> Recording:
    splice = _Splice(first, second)
    # A part may end before the driver has answered.
    seen = second if len(second.devices) >= len(first.devices) else first
    began = f" at {second.started_at:%Y-%m-%d %H:%M:%S %Z}" if second.started_at else ""
    resumed = Event(first.duration_s, RESUMED, f"resumed on {second.host.name or 'a worker'}{began}")
    events = [*first.events, resumed, *(shifted_event(event, first.duration_s) for event in second.events)]
    hang = second.hang and shifted_hang(second.hang, first.duration_s)
    training = second.training and shifted_training(second.training, first.duration_s)
    started_at = first.started_at
    if second.state == "running" and second.started_at:  # a page tells a killed task by where its readings end
        started_at = second.started_at - timedelta(seconds=first.duration_s)
    requested_gpus = second.context.requested_gpus or first.context.requested_gpus
    return replace(
        second,
        simulated=first.simulated or second.simulated,
        started_at=started_at,
        duration_s=splice.duration_s,
        context=replace(second.context, requested_gpus=requested_gpus),
        driver=seen.driver,
        topology=seen.topology,
        devices=[splice.device(before, after) for before, after in _pairs(first.devices, second.devices)],
        host=splice.measured(
            first.host, second.host if second.host.name else replace(second.host, name=first.host.name)
        ),
        events=sorted(sorted(events, key=lambda e: e.kind == RESUMED)[:MAX_EVENTS], key=lambda e: e.t_s),
        hang=hang or first.hang,
        stacks=second.stacks or first.stacks,
        idle_lines=splice.idle_lines(first.idle_lines, second.idle_lines),
        training=max(first.training, training, key=lambda one: one.count if one else -1),
    )


def _pairs(first: Sequence[Device], second: Sequence[Device]) -> list[tuple[Device, Device]]:
    """Each GPU with itself or, on another worker, with the one that took its place. Without either, with a blank."""
    before, again = {device.uuid: device for device in first}, {device.uuid for device in second}
    left = [device for device in first if device.uuid not in again]
    pairs = [(before.get(one.uuid) or (left.pop(0) if left else _blank(one)), one) for one in second]
    return [*pairs, *((one, _blank(one)) for one in left)]


def _blank(device: Device) -> Device:
    return replace(device, summary={}, series={}, energy_j=None, counters={}, throttle={})


class _Splice:
    """Puts the second part's readings after the first's."""

    def __init__(self, first: Recording, second: Recording) -> None:
        self._offset_s = first.duration_s
        self.duration_s = round(first.duration_s + second.duration_s, 3)
        step_s = second.interval_s or 1.0
        self._step_s = step_s * merge_width(self.duration_s, step_s, MAX_BUCKETS)

    def device(self, first: Device, second: Device) -> Device:
        whole = replace(
            self.measured(first, second),
            energy_j=_sum((first.energy_j, second.energy_j)),
            energy_method=second.energy_method or first.energy_method,
        )
        if first.uuid != second.uuid:  # another card's faults are not this one's
            return whole
        counters, throttle = dict(first.counters), dict(first.throttle)
        for key, counter in second.counters.items():
            start = counters.get(key, Counter(counter.start, 0))
            counters[key] = Counter(start.start, start.change + counter.change)
        for key, spell in second.throttle.items():
            before = throttle.get(key, Throttle(0, 0))
            throttle[key] = Throttle(before.total_s + spell.total_s, max(before.longest_s, spell.longest_s))
        return replace(whole, counters=counters, throttle=throttle)

    def measured(self, first: _M, second: _M) -> _M:
        summary = {**first.summary, **second.summary}
        summary |= {
            key: _summary(one, second.summary[key]) for key, one in first.summary.items() if key in second.summary
        }
        keys = [key for key in {**first.series, **second.series} if key in STORED_METRICS]
        series = {key: self._series(first.series.get(key), second.series.get(key), key) for key in keys}
        gaps = {key: why for key, why in second.gaps.items() if key not in summary}
        return replace(second, summary=summary, series=series, gaps=gaps)

    def idle_lines(self, first: Sequence[IdleLine], second: Sequence[IdleLine]) -> list[IdleLine]:
        """Worst first. A line that both parts ran gets their sum."""
        lines = {line.place: line for line in first}
        for line in second:
            later = replace(line, spans_s=shifted_spans(line.spans_s, self._offset_s))
            parts = [*filter(None, [lines.get(line.place)]), later]
            lines[line.place] = replace(
                line,
                idle_gpu_s=sum(part.idle_gpu_s for part in parts),
                idle_usd=_sum(part.idle_usd for part in parts),
                idle_s=_sum(part.idle_s for part in parts),
                spans_s=[span for part in parts for span in part.spans_s][-MAX_SPANS:],
            )
        return sorted(lines.values(), key=lambda line: -line.idle_gpu_s)[:MAX_LINES]

    def _series(self, first: Series | None, second: Series | None, key: str) -> Series:
        """Each new bucket takes the old ones that it overlaps, weighted by how much."""
        buckets: list[list[tuple[float, ...]]] = [[] for _ in range(math.ceil(self.duration_s / self._step_s))]
        for series, from_s, to_s in ((first, 0, self._offset_s), (second, self._offset_s, self.duration_s)):
            for index, (low, mean, high) in enumerate(
                zip(series.min, series.mean, series.max, strict=True) if series else ()
            ):
                if series and not (low is None or mean is None or high is None):
                    start_s = from_s + index * series.step_s
                    for place, overlap_s in self._overlaps(start_s, min(start_s + series.step_s, to_s)):
                        buckets[place].append((low, mean, high, overlap_s))
        columns = (
            (min(part[0] for part in bucket) if bucket else None for bucket in buckets),
            (_mean([(part[1], part[3]) for part in bucket]) if bucket else None for bucket in buckets),
            (max(part[2] for part in bucket) if bucket else None for bucket in buckets),
        )
        return Series(self._step_s, *(rounded(column, STORED_METRICS[key].digits) for column in columns))

    def _overlaps(self, start_s: float, end_s: float) -> list[tuple[int, float]]:
        places = range(int(start_s / self._step_s), math.ceil(end_s / self._step_s))
        lengths_s = ((i, min(end_s, (i + 1) * self._step_s) - max(start_s, i * self._step_s)) for i in places)
        return [(place, length_s) for place, length_s in lengths_s if length_s > 1e-6]


def _summary(first: Summary, second: Summary) -> Summary:
    """The percentiles are estimates: the longer part's median, and the higher p95 of the parts that can reach it."""
    weighted = [(one, one.covered_s or one.count or 1) for one in (first, second)]
    total = sum(weight for _, weight in weighted)
    return Summary(
        count=first.count + second.count,
        min=min(first.min, second.min),
        mean=round(_mean([(one.mean, weight) for one, weight in weighted]), 3),
        p50=max(weighted, key=lambda pair: pair[1])[0].p50,
        p95=max(one.p95 for one, weight in weighted if weight >= 0.05 * total),
        max=max(first.max, second.max),
        last=second.last,
        covered_s=_sum((first.covered_s, second.covered_s)),
    )


def _mean(weighted: Sequence[tuple[float, float]]) -> float:
    return sum(value * weight for value, weight in weighted) / sum(weight for _, weight in weighted)


def _sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
