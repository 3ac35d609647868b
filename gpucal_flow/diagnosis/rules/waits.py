"""Who waited for whom, and when, read from the metric that `collectives` adds."""

import itertools
from dataclasses import dataclass
from statistics import median

from gpucal_flow.diagnosis.rules import evidence
from gpucal_flow.diagnosis.rules.evidence import TimeSpan
from gpucal_flow.diagnosis.rules.spinning import SPINNING_PCT, at, is_throttled, usual_clock_mhz
from gpucal_flow.model.busy import WAITING
from gpucal_flow.model.findings import Evidence
from gpucal_flow.model.recording import Device, Recording
from gpucal_flow.model.series import Series
from gpucal_flow.model.training import peers
from gpucal_flow.util.wording import gpu_list

# A GPU stands apart from those that wait if it waits under this share as long, and idles or draws this much more.
_MAX_CULPRIT_WAIT_SHARE, _WORKING_POWER_FACTOR = 0.25, 1.25


@dataclass(frozen=True)
class Wait:
    """All the waiting in some part of a run."""

    waiters: list[Device]
    culprits: list[Device]
    """The GPUs that stood apart for most of it."""
    culprit_ranks: list[int]
    """Empty unless the rank of each is known."""
    seconds: float
    """In which any GPU waited."""
    waiting_gpu_s: float
    culprits_idle_gpu_s: float
    all_waited: bool
    """For most of it, no GPU here stood apart."""
    is_whole_job: bool
    """The job is known to have no rank on another node."""
    power_w: float | None
    """None if no bucket held only waiting."""

    @property
    def culprits_idled(self) -> bool:
        return 2 * self.culprits_idle_gpu_s > self.seconds * len(self.culprits)

    @property
    def culprit_names(self) -> str:
        """The culprits as text, such as "rank 0", "ranks 1, 5" or "GPU 3"."""
        if not self.culprit_ranks:
            return gpu_list(self.culprits)
        return f"rank{'s' if len(self.culprit_ranks) > 1 else ''} {', '.join(map(str, self.culprit_ranks))}"

    @property
    def culprit_process(self) -> str:
        which = "the processes" if len(self.culprits) > 1 else "the process"
        return self.culprit_names if self.culprit_ranks else f"{which} on {self.culprit_names}"

    @property
    def culprit_evidence(self) -> Evidence:
        gpus = [device.index for device in self.culprits if device.index is not None]
        numbers = {"culprit_ranks": self.culprit_ranks, "culprit_gpus": gpus}
        return {key: ",".join(map(str, some)) for key, some in numbers.items() if some}

    @property
    def signs(self) -> str:
        level = f"on a flat {self.power_w:.0f} W" if self.power_w else "while doing no work"
        return f"{gpu_list(self.waiters)} read fully busy {level}"


def whole_waits(recording: Recording) -> list[TimeSpan]:
    """The unbroken times in which some GPU mostly waited."""
    series = [device.series[WAITING] for device in recording.devices if WAITING in device.series]
    columns = itertools.zip_longest(*(one.mean for one in series))
    max_pct: list[float | None] = [max(pct or 0 for pct in column) for column in columns]
    together = [Device(uuid="", series={WAITING: Series(one.step_s, max_pct, max_pct, max_pct)}) for one in series[:1]]
    return evidence.spans(together, WAITING, lambda pct: pct >= 50, recording.duration_s)


def wait_in(recording: Recording, span: TimeSpan) -> Wait | None:
    job = [device for device in recording.devices if {WAITING, "utilization_pct", "power_w"} <= device.series.keys()]
    if not job:
        return None
    step_s, buckets = job[0].series[WAITING].step_s, job[0].series[WAITING].buckets(span.start_s, span.end_s)
    waited_s, apart_s, idle_s = ([0.0] * len(job) for _ in range(3))
    seconds, all_waited_s, levels_w = 0.0, 0.0, []
    for index in range(buckets.start, min(buckets.stop, max(len(d.series[WAITING].mean) for d in job))):
        shares = [at(device.series[WAITING].mean, index) or 0 for device in job]
        if not (max_pct := max(shares)):
            continue
        per_pct_s, waiter = max(min(step_s, recording.duration_s - index * step_s), 0) / 100, job[shares.index(max_pct)]
        apart = [
            i
            for i, d in enumerate(job)
            if shares[i] <= _MAX_CULPRIT_WAIT_SHARE * max_pct and _differs(d, waiter, index)
        ]
        for i in apart:
            apart_s[i] += max_pct * per_pct_s
            idle_s[i] += min(max(_busy_pct(waiter, index) - _busy_pct(job[i], index), 0), max_pct) * per_pct_s
        waited_s = [total_s + pct * per_pct_s for total_s, pct in zip(waited_s, shares, strict=True)]
        seconds += max_pct * per_pct_s
        all_waited_s += 0 if apart else max_pct * per_pct_s
        levels_w += [at(waiter.series["power_w"].mean, index) or 0] if max_pct >= SPINNING_PCT else []
    if not seconds:
        return None
    blamed = [i for i, one_s in enumerate(apart_s) if 2 * one_s > seconds and waited_s[i] < max(waited_s) / 2]
    culprits = [job[i] for i in blamed]
    return Wait(
        [device for i, device in enumerate(job) if waited_s[i] and i not in blamed],
        culprits,
        _ranks_of(culprits, recording),
        seconds,
        sum(waited_s),
        sum(idle_s[i] for i in blamed),
        2 * all_waited_s > seconds,
        1 < ((recording.training and recording.training.set_up.world_size) or 0) <= len(job),
        median(levels_w) if levels_w else None,
    )


def _busy_pct(device: Device, index: int) -> float:
    """Its utilisation in that bucket: 0 for a GPU that has stopped answering."""
    return at(device.series["utilization_pct"].mean, index) or 0


def _differs(device: Device, waiter: Device, index: int) -> bool:
    """Whether it clearly differs from the waiter. One that only just missed a threshold is waiting too."""
    if is_throttled(device, index, usual_clock_mhz(waiter if device.name == waiter.name else device)):
        return True
    low_w, waiters_low_w = (at(one.series["power_w"].min, index) or 0 for one in (device, waiter))
    return (
        at(device.series["utilization_pct"].min, index) or 0
    ) < SPINNING_PCT or low_w > _WORKING_POWER_FACTOR * waiters_low_w


def _ranks_of(devices: list[Device], recording: Recording) -> list[int]:
    """Their ranks, if all are known. A rank with no step yet is not a peer, and counts only for a GPU that has none."""
    ranks = recording.training.ranks if recording.training else []
    by_gpu = {rank.gpu: rank.rank for rank in (*ranks, *peers(ranks)) if rank.rank is not None}
    return sorted(by_gpu[device.uuid] for device in devices) if all(d.uuid in by_gpu for d in devices) else []
