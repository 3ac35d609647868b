"""Did a run get worse than its baseline? Each measure must pass its threshold, and stand clear of its noise."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from gpucal_flow.model.busy import useful_pct
from gpucal_flow.model.ownership import task_devices
from gpucal_flow.model.recording import Recording
from gpucal_flow.model.series import Summary
from gpucal_flow.model.training import MIN_BATCHES, MIN_STEPS, Training

Verdict = Literal["regressed", "improved", "same", "expected", "unknown"]

_STEP_TIME_RISE, _THROUGHPUT_FALL, _MEMORY_RISE, _UTILIZATION_FALL_POINTS = 0.10, 0.10, 0.20, 15.0
# Less than these is a busy host's scheduling, and the allocator's rounding or a library's workspace.
_MIN_STEP_CHANGE_S, _MIN_MEMORY_CHANGE_MIB = 0.001, 256
# Slow steps that leave the median alone count once they have cost this much, the longest one aside.
_MIN_STALLED_S = 5.0
# A step is slow for the same reason as its neighbours, so a longer run is worth no more trials than this.
_MAX_TRIALS = 100
# Fewer readings, or less time, than this say nothing. The driver renews its figure only so often.
_MIN_READINGS, _MIN_S, _DRIVER_PERIOD_S = 10, 2.0, 0.2


@dataclass(frozen=True)
class Measure:
    """Field names are the stored keys."""

    key: str
    before: float | None
    after: float | None
    verdict: Verdict
    """"expected" is worse for a good reason, such as a longer step that takes a larger batch."""
    note: str = ""


def measures(before: Recording, after: Recording) -> list[Measure]:
    throughput = _throughput(before.training, after.training)
    step_time = _step_time(before.training, after.training)
    memory, utilization = _memory(before, after), _utilization(before, after)
    if before.training and after.training and (ratio := _batch_ratio(before.training, after.training)):
        note = f"the batches are {'larger' if ratio > 1 else 'smaller'}, so only the throughput tells"
        step_time = replace(step_time, verdict="unknown", note=note)
        if ratio > 1 and (memory.verdict, throughput.verdict) == ("regressed", "improved"):
            memory = replace(memory, verdict="expected", note="the batches are larger")
    if step_time.verdict == "regressed" and _takes_more_samples(throughput, before.training, after.training):
        step_time = replace(step_time, verdict="expected", note="each step takes more samples")
    if utilization.verdict == "regressed" and throughput.verdict == "improved":
        utilization = replace(utilization, verdict="expected", note="the work is done faster")
    return [step_time, throughput, memory, utilization]


def _step_time(before: Training | None, after: Training | None) -> Measure:
    old, new = (training.p50_s if training else None for training in (before, after))
    if (why_not := _why_not_compared(before, after)) or not (before and after and old and new):
        return Measure("step_time_s", old, new, "unknown", why_not)
    if max(old, new) < min(old, new) * (1 + _STEP_TIME_RISE):
        return Measure("step_time_s", old, new, "same")
    if abs(new - old) < _step_noise_s(before, after):
        return Measure("step_time_s", old, new, "same", "within the steps' own spread")
    return Measure("step_time_s", old, new, "regressed" if new > old else "improved")


def _throughput(before: Training | None, after: Training | None) -> Measure:
    old, new = (training.samples_per_s if training else None for training in (before, after))
    if (why_not := _why_not_compared(before, after)) or not (before and after):
        return Measure("samples_per_s", old, new, "unknown", why_not)
    if not (old and new):
        return Measure("samples_per_s", old, new, "unknown", f"{_which(old, new)} has no count of samples")
    if min(old, new) > max(old, new) * (1 - _THROUGHPUT_FALL):
        return Measure("samples_per_s", old, new, "same")
    if not (_is_surely_slower(after, before) if new < old else _is_surely_slower(before, after)):
        return Measure("samples_per_s", old, new, "same", "within the steps' own spread")
    return Measure("samples_per_s", old, new, "regressed" if new < old else "improved")


def _is_surely_slower(slow: Training, fast: Training) -> bool:
    """Throughput is a mean, which one hiccup can move. So the median step must agree, or the loss be large."""
    if not (slow.p50_s and slow.mean_s and fast.p50_s and fast.mean_s and _samples_per_step(fast)):
        return False
    work = _samples_per_step(slow) / _samples_per_step(fast)
    if _batch_ratio(fast, slow):  # their spreads, too, are compared for the same number of items
        size = max(_samples_per_step(slow), _samples_per_step(fast))
        slower, faster = (_for_a_batch_of(size, run) for run in (slow, fast))
        if (slower.p50_s or 0) * (1 - _THROUGHPUT_FALL / 2) - (faster.p50_s or 0) > _step_noise_s(slower, faster):
            return True
    if fast.p50_s * work < min(slow.p50_s * (1 - _THROUGHPUT_FALL / 2), slow.p50_s - _step_noise_s(slow, fast)):
        return True
    total_s = slow.mean_s * slow.count - max((rank.longest_s or 0 for rank in slow.ranks), default=0)
    lost_s = total_s - fast.mean_s * work * (slow.count - 1)
    # A mean is of every step, so here every step counts as a trial.
    noise_s = slow.count * _step_noise_s(slow, fast, max_trials=math.inf)
    return lost_s >= max(_MIN_STALLED_S, _THROUGHPUT_FALL * total_s, noise_s)


def _batch_ratio(before: Training, after: Training) -> float | None:
    """How many times larger an inference's batches have become. None if they have kept their size."""
    old, new = _samples_per_step(before), _samples_per_step(after)
    if not (old and new) or not before.kind == after.kind == "inference":
        return None
    return new / old if max(old, new) > min(old, new) * (1 + _STEP_TIME_RISE) else None


def _for_a_batch_of(items: float, run: Training) -> Training:
    times = items / _samples_per_step(run)
    return replace(run, p50_s=(run.p50_s or 0) * times, p90_s=(run.p90_s or 0) * times)


def _takes_more_samples(throughput: Measure, before: Training | None, after: Training | None) -> bool:
    if not (before and after) or throughput.verdict not in ("same", "improved"):
        return False
    return _samples_per_step(after) > _samples_per_step(before) * (1 + _STEP_TIME_RISE / 2)


def _samples_per_step(training: Training) -> float:
    return (training.samples_per_s or 0) * (training.mean_s or 0)


def _step_noise_s(*runs: Training, max_trials: float = _MAX_TRIALS) -> float:
    """Three standard errors of the difference of two medians. p90 - p50 stands in for 1.25 standard deviations."""
    errors_s = (((run.p90_s or 0) - (run.p50_s or 0)) / math.sqrt(min(run.count, max_trials)) for run in runs)
    return max(3 * math.hypot(*errors_s), _MIN_STEP_CHANGE_S)


def _why_not_compared(before: Training | None, after: Training | None) -> str:
    """Empty if their steps can be."""
    old, new = (bool(run and run.p50_s and run.count >= run.min_count) for run in (before, after))
    kinds = {run.kind for run in (before, after) if run and run.count}
    if old and new:
        return "one run trains and the other only infers" if len(kinds) > 1 else ""
    enough = f"{MIN_BATCHES} timed batches" if kinds == {"inference"} else f"{MIN_STEPS} timed steps"
    return f"{_which(old, new)} has fewer than {enough}"


def _memory(before: Recording, after: Recording) -> Measure:
    # Both runs by the same method, and by the one that a neighbour on the GPU disturbs least.
    methods: dict[str, Callable[[Recording], float | None]] = {
        "by torch's allocator": lambda run: run.training.peak_allocated_mib if run.training else None,
        "the task's share": lambda run: max((s.max for s in _summaries(run, "task_memory_mib", 2)), default=0) or None,
        "on the fullest GPU": lambda run: max((s.max for s in _summaries(run, "memory_used_mib")), default=None),
    }
    for method, peak_mib in methods.items():
        old, new = peak_mib(before), peak_mib(after)
        if old is not None and new is not None:
            low, high = sorted((old, new))
            differs = high >= max(low * (1 + _MEMORY_RISE), low + _MIN_MEMORY_CHANGE_MIB)
            verdict: Verdict = "same" if not differs else "regressed" if new > old else "improved"
            return Measure("peak_memory_mib", old, new, verdict, method)
    return Measure("peak_memory_mib", old, new, "unknown", _too_few_readings(old, new))


def _utilization(before: Recording, after: Recording) -> Measure:
    runs = [_summaries(run, "utilization_pct") for run in (before, after)]
    # A rank that waits in a collective reads as busy, and must not make its run look better used.
    useful = [useful_pct(task_devices(run)) if read else None for run, read in zip((before, after), runs, strict=True)]
    old, new = (None if pct is None else round(pct, 1) for pct in useful)
    if old is None or new is None:
        return Measure("utilization_pct", old, new, "unknown", _too_few_readings(old, new))
    if abs(new - old) < _UTILIZATION_FALL_POINTS:
        return Measure("utilization_pct", old, new, "same")
    # Two standard errors, of the widest spread that the range allows. GPUs of one job rise and fall together.
    if abs(new - old) < 2 * math.sqrt(sum(fmean(map(_variance_of_mean, run)) for run in runs)):
        return Measure("utilization_pct", old, new, "same", "within the readings' own spread")
    return Measure("utilization_pct", old, new, "regressed" if new < old else "improved")


def _variance_of_mean(busy: Summary) -> float:
    trials = min(busy.count, (busy.covered_s or math.inf) / _DRIVER_PERIOD_S)
    return max((busy.max - busy.mean) * (busy.mean - busy.min), 0) / max(trials, 1)


def _summaries(recording: Recording, key: str, min_readings: int = _MIN_READINGS) -> list[Summary]:
    found = (device.summary.get(key) for device in task_devices(recording))
    return [s for s in found if s and s.count >= min_readings and (s.covered_s or recording.duration_s) >= _MIN_S]


def _too_few_readings(old: float | None, new: float | None) -> str:
    return f"{_which(old is not None, new is not None)} has too few GPU readings"


def _which(old: object, new: object) -> str:
    """Of the two runs, the one that lacks something."""
    return "the new run" if old else "the baseline" if new else "each run"
