"""What the rules look at, and how much of it is enough."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from gpucal_flow.record.model import Device, Measured, Recording
from gpucal_flow.record.ownership import owned_devices, task_devices
from gpucal_flow.record.training import LEAST_STEPS, Training, peers

# Below this, the step would finish about as soon without waiting for a GPU.
IDLE_PCT = 10.0
# A running step may still be loading its data. A pattern in the readings needs as long to show.
SETTLED_S = 60.0
# Fewer readings, or less time, than this give no diagnosis at all.
_LEAST_READINGS, _LEAST_S = 5, 2.0


def busy_pct(device: Device, recording: Recording) -> float | None:
    """None when there is too little to go on."""
    summary = device.summary.get("utilization_pct")
    least_s = SETTLED_S if recording.state == "running" else _LEAST_S
    if summary is None or summary.count < _LEAST_READINGS:
        return None
    covered_s = recording.duration_s if summary.covered_s is None else summary.covered_s
    return summary.mean if covered_s >= max(least_s, recording.duration_s / 2) else None


def working_devices(recording: Recording) -> list[Device]:
    """An unused GPU has its own rule, and must not dilute the others'."""
    return [device for device in task_devices(recording) if (busy_pct(device, recording) or 0) >= IDLE_PCT]


def is_the_tasks(recording: Recording) -> bool:
    """With every visible GPU idle, a request is wasted whichever of them was meant."""
    return bool(owned_devices(recording) or recording.context.requested_gpus)


def mean_of(subjects: Sequence[Measured], key: str) -> float | None:
    means = [subject.summary[key].mean for subject in subjects if key in subject.summary]
    return fmean(means) if means else None


def timed_training(recording: Recording) -> Training | None:
    training = recording.training
    return training if training and training.count >= LEAST_STEPS and training.mean_s else None


def gpus_kept_waiting(recording: Recording) -> int:
    ranks = recording.training.ranks if recording.training else []
    return max(len(working_devices(recording)), len(peers(ranks)), 1)


@dataclass(frozen=True)
class Spell:
    start_s: float
    end_s: float

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s


def spells(subjects: Sequence[Measured], key: str, holds: Callable[[float], bool], duration_s: float) -> list[Spell]:
    """The unbroken times in which a reading met `holds` on all the subjects. A gap meets nothing."""
    series = [subject.series.get(key) for subject in subjects]
    if not series or not all(series):
        return []
    step_s = max(one.step_s for one in series if one)
    columns = zip(*(one.mean for one in series if one), strict=False)
    found, start = [], 0
    for is_met, run in itertools.groupby(all(v is not None and holds(v) for v in column) for column in columns):
        end = start + sum(1 for _ in run)
        if is_met:
            found.append(Spell(start * step_s, min(end * step_s, duration_s)))
        start = end
    return found
