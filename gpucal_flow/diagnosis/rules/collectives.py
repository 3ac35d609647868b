"""Which spins were waits in a collective, going by the GPU's peers and by the steps.

Light work can read just like a spin, so a GPU's own readings are never enough.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from gpucal_flow.diagnosis.rules import evidence
from gpucal_flow.diagnosis.rules.spinning import (
    MIN_CONTEXT_MIB,
    SPINNING_PCT,
    Spin,
    at,
    idle_power_w,
    spin_of,
    usual_clock_mhz,
)
from gpucal_flow.model.busy import IDLE_PCT, WAITING
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Device, Recording
from gpucal_flow.model.series import Series, Summary
from gpucal_flow.model.training import peers
from gpucal_flow.util.grouping import consecutive_runs

_Shares = dict[int, float]
"""From 0 to 1, by the index of the bucket."""

# Less than this in a whole run is left as busy.
_MIN_WAIT_S, _MIN_READINGS = 3.0, 3
# An estimate below the first is noise. One that only the peers confirm must exceed theirs by the second.
_MIN_SHARE, _MIN_SHARE_ABOVE_PEERS = 0.03, 0.1
# Ranks that do the same work have the same memory activity, within this factor.
_ACTIVITY, _SAME_WORK, _MIN_ACTIVITY_PCT = "memory_activity_pct", 1.1, 5.0
_HAS_WORKED_PCT = 50.0


def with_waiting(recording: Recording) -> Recording:
    """The recording with the metric WAITING on each GPU of the job, if any of them waited."""
    job = [] if recording.is_check else _job_devices(recording)
    spins = _spins(job)
    if any(spin and spin.has_worked for spin in spins):  # by then, a GPU that was never busy is no rank's
        spins = [spin for device, spin in zip(job, spins, strict=True) if _has_been_busy(device)]
        job = [device for device in job if _has_been_busy(device)]
    if not job:
        return recording
    step_s = job[0].series["utilization_pct"].step_s
    waits = [_between_steps(shares, step_s, recording) for shares in _waits(job, spins, step_s, recording)]
    waits = [shares if sum(shares.values()) * step_s >= _min_wait_s(recording) else {} for shares in waits]
    if not any(waits):
        return recording
    updated = {d.uuid: _with_metric(d, shares, recording.duration_s) for d, shares in zip(job, waits, strict=True)}
    return replace(recording, devices=[updated.get(device.uuid, device) for device in recording.devices])


def _job_devices(recording: Recording) -> list[Device]:
    """The GPUs whose readings can show a spin. A GPU with no context is no rank's."""
    read = [d for d in task_devices(recording) if {"utilization_pct", "power_w"} <= d.series.keys() & d.summary.keys()]
    read = [
        d for d in read if "memory_used_mib" not in d.summary or d.summary["memory_used_mib"].max >= MIN_CONTEXT_MIB
    ]
    # A loaded file may hold series whose buckets do not line up.
    return read if len({series.step_s for device in read for series in device.series.values()}) == 1 else []


def _spins(job: Sequence[Device]) -> list[Spin | None]:
    """Each GPU's spin. Its peers show the usual clock, and the idle power with a context, from which a spin rises."""
    usual_mhz: dict[str | None, float] = {}
    idle_w: dict[str | None, float] = {}
    for device in job:
        idle_w[device.name] = max(idle_w.get(device.name, 0), idle_power_w(device))
        usual_mhz[device.name] = max(usual_mhz.get(device.name, 0), usual_clock_mhz(device))
    return [spin_of(device, idle_w[device.name], usual_mhz[device.name]) for device in job]


def _waits(job: Sequence[Device], spins: Sequence[Spin | None], step_s: float, recording: Recording) -> list[_Shares]:
    is_distributed = (evidence.world_size(recording) or 1) > 1
    waits = _lockstep_waits(job, is_distributed)
    for shares, spin in zip(waits, spins, strict=True):
        if spin and (spin.has_worked or _is_more_than_light_work(spin, job, spins, step_s, recording)):
            shares.update(_partial_waits(spin, spins, is_distributed) | _whole_waits(spin, step_s, recording))
    if len(job) == 1 and not is_distributed:
        # It has no peer that we know of. Only an endless spin that touches no memory shows that it is not at work.
        return [_endless(waits[0], step_s, recording) if spins[0] and spins[0].memory_is_read else {}]
    return waits


def _has_been_busy(device: Device) -> bool:
    return device.summary["utilization_pct"].max >= _HAS_WORKED_PCT


def _is_more_than_light_work(
    spin: Spin, job: Sequence[Device], spins: Sequence[Spin | None], step_s: float, recording: Recording
) -> bool:
    """Whether it is a spin, on a GPU that never drew more power, so that this could be all that its work takes."""
    spinning = sum(bool(one and one.whole) for one in spins)
    is_endless = bool(_endless(spin.whole, step_s, recording))
    idle_peers = [peer for peer in job if _idles_in_most(peer, spin.whole)]
    if not spin.memory_is_read:
        return bool(idle_peers) and is_endless and spinning > max(len(job) / 2, 1)
    if is_endless and max(spinning, evidence.world_size(recording) or 1) > 1:
        return True
    # A rank that the job waited for has worked since, or may yet. Its context, or several spins, show that it is one.
    may_yet = not evidence.has_succeeded(recording)
    return any(_has_been_busy(p) or (may_yet and (spinning > 1 or "memory_used_mib" in p.summary)) for p in idle_peers)


def _idles_in_most(device: Device, buckets: _Shares) -> bool:
    read = (at(device.series["utilization_pct"].mean, index) for index in buckets)
    return 2 * sum(pct is not None and pct < IDLE_PCT for pct in read) > len(buckets)


def _whole_waits(spin: Spin, step_s: float, recording: Recording) -> _Shares:
    """The buckets of waiting alone. Power lags utilisation by up to 1 s, so by power each burst begins like a spin."""
    min_s = 0 if spin.memory_is_read else _min_wait_s(recording)
    return {
        index: spin.whole[index] for run in consecutive_runs(spin.whole) if len(run) * step_s >= min_s for index in run
    }


def _partial_waits(spin: Spin, spins: Sequence[Spin | None], is_distributed: bool) -> _Shares:
    """The buckets of some waiting. An ambiguous dip counts only if most GPUs show far more of it than some peer."""
    shares = {}
    for index, share in spin.partial.items():
        if spin.memory_is_read and index not in spin.dipped:
            shares[index] = share
            continue
        of_all = [one.whole.get(index) or one.partial.get(index, 0) if one else 0 for one in spins]
        enough = min(of_all) + max(min(of_all), _MIN_SHARE_ABOVE_PEERS)
        gpus = max(len(spins) / 2, 1 if is_distributed or index not in spin.dipped else 2)
        if share >= enough and sum(one >= enough for one in of_all) >= gpus:
            shares[index] = share
    return {index: share for index, share in shares.items() if share >= _MIN_SHARE}


def _lockstep_waits(job: Sequence[Device], is_distributed: bool) -> list[_Shares]:
    """Waits too short for any one reading: all GPUs but one read fully busy, on no more memory activity than it has."""
    waits: list[_Shares] = [{} for _ in job]
    if len(job) < (2 if is_distributed else 3) or not all(_ACTIVITY in device.series for device in job):
        return waits
    busy, active = (zip(*(d.series[key].mean for d in job), strict=False) for key in ("utilization_pct", _ACTIVITY))
    for index, (busy_pct, active_pct) in enumerate(zip(busy, active, strict=False)):
        if None in busy_pct or None in active_pct:
            continue
        lowest, next_lowest = sorted(busy_pct)[:2]
        if next_lowest < SPINNING_PCT or next_lowest - lowest < 100 * _MIN_SHARE_ABOVE_PEERS:
            continue
        slowest_pct = active_pct[busy_pct.index(lowest)]
        if slowest_pct >= _MIN_ACTIVITY_PCT and all(
            1 / _SAME_WORK <= p / slowest_pct <= _SAME_WORK for p in active_pct
        ):
            for shares, pct in zip(waits, busy_pct, strict=True):
                shares.update({index: (pct - lowest) / 100} if pct > lowest else {})
    return waits


def _between_steps(shares: _Shares, step_s: float, recording: Recording) -> _Shares:
    """The waits, less any spin amid the steps that outlasts every step and pause: no step ends while a rank waits."""
    training = recording.training
    ranks = [rank for rank in peers(training.ranks) if rank.longest_s] if training else []
    if not shares or not training or not ranks:
        return shares
    first_s, last_s = min(rank.first_s or 0 for rank in ranks), max(rank.last_s or 0 for rank in ranks)
    longest_s = max(rank.longest_s or 0 for rank in ranks)
    pauses_s = sum(region.total_s / region.count for region in training.regions if region.count and not region.steps)
    kept = dict(shares)
    for run in consecutive_runs({index: share for index, share in shares.items() if 100 * share >= SPINNING_PCT}):
        amid_s = min((run[-1] + 1) * step_s, last_s) - max(run[0] * step_s, first_s)
        if amid_s > 2 * (longest_s + pauses_s + step_s):
            kept = {index: share for index, share in kept.items() if not run[0] <= index <= run[-1]}
    return kept


def _endless(shares: _Shares, step_s: float, recording: Recording) -> _Shares:
    """The last wait, if it can be a hang."""
    whole = {index: share for index, share in shares.items() if 100 * share >= SPINNING_PCT}
    last = next(reversed(list(consecutive_runs(whole))), None)
    if not last:
        return {}
    span = evidence.TimeSpan(last[0] * step_s, min((last[-1] + 1) * step_s, recording.duration_s))
    return {index: shares[index] for index in last} if evidence.may_be_a_hang(span, recording) else {}


def _min_wait_s(recording: Recording) -> float:
    return max(_MIN_WAIT_S, _MIN_READINGS * (recording.interval_s or 1))


def _with_metric(device: Device, shares: _Shares, duration_s: float) -> Device:
    busy, step_s = device.summary["utilization_pct"], device.series["utilization_pct"].step_s
    column: list[float | None] = [
        None if pct is None else round(min(100 * shares.get(index, 0), pct))
        for index, pct in enumerate(device.series["utilization_pct"].mean)
    ]
    read = {index: pct for index, pct in enumerate(column) if pct is not None}
    if not read:
        return device
    lengths_s = {index: max(min(step_s, duration_s - index * step_s), step_s / 1000) for index in read}
    mean = min(fmean(read[index] * lengths_s[index] for index in read) / fmean(lengths_s.values()), busy.mean)
    levels = sorted(read.values())
    p50, p95 = levels[len(levels) // 2], levels[len(levels) * 95 // 100]
    summary = Summary(busy.count, levels[0], round(mean, 3), p50, p95, levels[-1], read[max(read)], busy.covered_s)
    return replace(
        device,
        summary={**device.summary, WAITING: summary},
        series={**device.series, WAITING: Series(step_s, column, column, column)},
    )
