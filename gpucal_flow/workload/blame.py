"""Shares a GPU's idle time among the activities that were sampled meanwhile.

A reading spans many turns of a fast loop, so a sample cannot be called idle or busy. But the GPU is drained when a
wait for it returns, and idles from there to the next launch. So the idle time goes to the loop's stages in their order,
from a wait on, until it is used up; what comes later overlapped with the GPU's work. Where no wait is recognised, each
place at which the idle time could begin is weighed by how well it fits the readings.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from gpucal_flow.workload.activities import COLLECTIVE, DRIVES_A_GPU, GPU_WAIT, GPU_WAITS, WAITS_FOR_OTHERS, Activity

# Idle shares of a window. From the first, all that ran is to blame. Up to the second, nothing is.
ALL_IDLE, ALL_BUSY = 0.9, 0.05
_MAX_STARTS = 8
# How much likelier the idle time is to begin after a wait, for each sample of it, than after a stage that may hide one.
_WAIT_ODDS = 30.0
# A stage that is known to be the host's own work hides no wait.
_MAY_HIDE_A_WAIT, _HOST_WORK_ODDS = ("cpu", "sleep"), 0.2
# The odds that the idle time ends within a stage, and not between two.
_MID_STAGE_ODDS = 0.03
# Of a window's idle share about the samples' prediction: their own noise, and that the two clocks differ a little.
_VARIANCE = 0.04
# The share of the idle time that may be no line's, such as the gaps between kernels.
_SLACK = 0.07
# On a host with no core to spare, a sample comes late, once the work waits. The work before is then seen too seldom.
_MAX_UNSEEN, _NOT_RUNNING = 0.6, ("sleep", *WAITS_FOR_OTHERS)
# These overlap with the GPU's work, or wait for it. They get what nothing else explains.
_NEAR_THE_GPU = ("launch", "copy")
# A stage with the first share of the time is all that runs. It is innocent if the GPU idles for less than the second.
_MIN_SOLE_SHARE, _MAX_DRIVERS_IDLE = 0.9, 0.35

_Stage = tuple[tuple[int, ...], str]
_Rates = dict[_Stage, float]
"""By stage, the share of its time in which the GPU idled."""


class Window(NamedTuple):
    """The time between two readings of a GPU."""

    start_s: float
    end_s: float
    idle_share: float
    seconds: dict[Activity, float]
    """What the samples stand for."""
    samples: float
    missed_idle_s: float = 0.0
    """Idle time just before it, when sampling had not begun."""

    @property
    def sampled_s(self) -> float:
        return sum(self.seconds.values())

    @property
    def is_mixed(self) -> bool:
        return ALL_BUSY < self.idle_share < ALL_IDLE


def charges(windows: Sequence[Window]) -> Iterator[tuple[Window, Activity, float]]:
    """The idle seconds of each activity in each window. They add up to no more than the windows' idle time."""
    mixed = [window for window in windows if window.is_mixed]
    rates = _Loop(mixed, windows).rates() if mixed else {}
    # A rate holds for the whole loop, so what was missed is spread over it.
    scale = 1 + sum(w.missed_idle_s for w in mixed) / (sum(w.idle_share * w.sampled_s for w in mixed) or 1)
    for window in windows:
        for activity, seconds in window.seconds.items():
            if window.is_mixed:
                rate = scale * rates.get(_stage_of(activity), 0)
            elif window.idle_share >= ALL_IDLE and activity.kind not in (GPU_WAIT, COLLECTIVE):
                rate = window.idle_share + window.missed_idle_s / window.sampled_s
            else:
                continue
            if rate and activity.line:
                yield window, activity, rate * seconds


def _stage_of(activity: Activity) -> _Stage:
    return activity.order, "loader" if activity.waited_for == "loader" else activity.kind


class _Loop:
    """The stages of the windows in which the GPU was partly idle. All the windows are evidence."""

    def __init__(self, mixed: Sequence[Window], windows: Sequence[Window]) -> None:
        self._seconds: dict[_Stage, float] = {}
        positions = {}
        for window in mixed:
            for activity, seconds in window.seconds.items():
                stage = _stage_of(activity)
                self._seconds[stage] = self._seconds.get(stage, 0) + seconds
                positions[stage] = activity.position
        self._stages = sorted(self._seconds, key=positions.__getitem__)
        total_s = sum(self._seconds.values())
        self._idle_s = sum(window.idle_share * window.sampled_s for window in mixed)
        self._sample_s = total_s / max(sum(window.samples for window in mixed), 1)
        variance = self._idle_s * (1 - self._idle_s / total_s) * self._sample_s
        self._noise_s = math.hypot(math.sqrt(variance), _SLACK * self._idle_s)
        self._late_s = sum(seconds for window in mixed for one, seconds in window.seconds.items() if one.is_late)
        self._evidence = [(window, self._shares(window)) for window in windows]

    def rates(self) -> _Rates:
        if self._is_one_call_that_drives_the_gpu():
            return {}
        guesses = [(math.log(odds) + self._log_likelihood(rates), rates) for odds, rates in self._guesses()]
        best = max(score for score, _ in guesses)
        weights = [math.exp(score - best) for score, _ in guesses]
        mean: Counter[_Stage] = Counter()
        for weight, (_, rates) in zip(weights, guesses, strict=True):
            mean.update({stage: rate * weight / sum(weights) for stage, rate in rates.items()})
        return dict(mean)

    def _is_one_call_that_drives_the_gpu(self) -> bool:
        """Such as XGBoost's `fit` or a command that is not Python: with nothing else running, the GPU's work is its."""
        (_, kind), seconds = max(self._seconds.items(), key=lambda item: item[1])
        total_s = sum(self._seconds.values())
        if seconds < _MIN_SOLE_SHARE * total_s or any(stage[1] in DRIVES_A_GPU for stage in self._stages):
            return False
        return kind == "subprocess" or (kind in _MAY_HIDE_A_WAIT and self._idle_s < _MAX_DRIVERS_IDLE * total_s)

    def _guesses(self) -> Iterator[tuple[float, _Rates]]:
        """Ways to share the idle time out, each with its prior odds."""
        stages = self._stages
        longest = sorted(stages, key=lambda stage: (stage[1] not in GPU_WAITS, -self._seconds[stage]))
        waits = [stage for stage in longest if stage[1] in GPU_WAITS]
        for before in (*waits[:_MAX_STARTS], *longest[len(waits) :][:_MAX_STARTS]):
            at = stages.index(before) + 1
            fit, rates = self._fill([[*stages[at:], *stages[:at]]])
            yield fit * self._odds_after([before]), rates
        if len(waits) > 1:
            cuts = [at for at, stage in enumerate(stages) if stage[1] in GPU_WAITS]
            ends = [*cuts[1:], cuts[0] + len(stages)]
            fit, rates = self._fill([(stages * 2)[start:end] for start, end in zip(cuts, ends, strict=True)])
            yield fit * self._odds_after(waits), rates
        # For a program that is no loop: first the stages that were seen in the idlest windows.
        fit, rates = self._fill([sorted(stages, key=self._idleness().__getitem__, reverse=True)])
        yield fit * _HOST_WORK_ODDS, rates

    def _odds_after(self, stages: Sequence[_Stage]) -> float:
        if stages[0][1] in GPU_WAITS:
            return 1 + _WAIT_ODDS * sum(self._seconds[stage] for stage in stages) / self._sample_s
        return 1.0 if stages[0][1] in _MAY_HIDE_A_WAIT else _HOST_WORK_ODDS

    def _fill(self, runs: Sequence[Sequence[_Stage]]) -> tuple[float, _Rates]:
        """Share the idle time among the runs of stages, each from its start. Also returns how well that fits."""
        runs = [[stage for stage in run if stage[1] not in (*GPU_WAITS, *_NEAR_THE_GPU)] for run in runs]
        host_s = sum(self._seconds[stage] for run in runs for stage in run)
        rest = [stage for stage in self._stages if stage[1] in _NEAR_THE_GPU]
        rest_s = sum(self._seconds[stage] for stage in rest)
        fit, rates = 1.0, {}
        for run in filter(None, runs):
            ends_s = list(accumulate(self._seconds[stage] for stage in run))
            idle_s = self._idle_s * ends_s[-1] / host_s
            nearest_s = min(ends_s, key=lambda end_s: abs(end_s - idle_s))
            before = run[: ends_s.index(nearest_s) + 1]
            running_s = 0 if rest else sum(self._seconds[stage] for stage in before if stage[1] not in _NOT_RUNNING)
            stretch = 1 + min(self._late_s, _MAX_UNSEEN * running_s) / nearest_s
            deviations = max(nearest_s - idle_s, idle_s - stretch * nearest_s, 0) / self._noise_s
            fit = min(fit, _MID_STAGE_ODDS + math.exp(-(deviations**2) / 2))
            # The driver's figure is exact and the samples' is not, so a stage's end that is near it is taken to be it.
            if deviations < 2:
                until_s, scale = nearest_s, idle_s / nearest_s
            else:
                until_s, scale = idle_s, stretch if idle_s > ends_s[-1] else 1.0
            for stage, end_s in zip(run, ends_s, strict=True):
                rates[stage] = scale * min(max(1 - (end_s - until_s) / self._seconds[stage], 0), 1)
        left_s = self._idle_s - sum(rate * self._seconds[stage] for stage, rate in rates.items())
        return fit, rates | dict.fromkeys(rest, min(max(left_s, 0) / (rest_s or 1), 1))

    def _shares(self, window: Window) -> dict[_Stage, float]:
        shares: dict[_Stage, float] = {}
        sampled_s = window.sampled_s
        for activity, seconds in window.seconds.items():
            stage = _stage_of(activity)
            shares[stage] = shares.get(stage, 0) + seconds / sampled_s
        return shares

    def _idleness(self) -> dict[_Stage, float]:
        """By stage, the mean idle share of the windows in which it was seen."""
        idle: Counter[_Stage] = Counter()
        seen: Counter[_Stage] = Counter()
        for window, shares in self._evidence:
            idle.update({stage: share * window.idle_share for stage, share in shares.items()})
            seen.update(shares)
        return {stage: idle[stage] / seen[stage] for stage in seen}

    def _log_likelihood(self, rates: _Rates) -> float:
        """How well those rates predict the idle share of each window from its samples."""
        total = 0.0
        for window, shares in self._evidence:
            if window.samples < 2:
                continue
            known = [(share, min(rates.get(stage, 0), 1)) for stage, share in shares.items() if stage in self._seconds]
            predicted = sum(share * rate for share, rate in known)
            # Without this, rates that differ would be punished for the samples' noise.
            noise = (sum(share * rate**2 for share, rate in known) - predicted**2) / (window.samples - 1)
            error = predicted - window.idle_share * sum(share for share, _ in known)
            total -= (error**2 - noise) / (2 * _VARIANCE * max(10 / window.samples, 1))
        return total
