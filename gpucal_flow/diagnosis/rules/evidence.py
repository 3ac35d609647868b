"""What the rules look at, and how much of it is enough."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from gpucal_flow.model.busy import IDLE_PCT
from gpucal_flow.model.findings import Finding
from gpucal_flow.model.ownership import owned_devices, task_devices
from gpucal_flow.model.recording import Device, Measured, Recording
from gpucal_flow.model.training import MIN_STEPS, Training, peers
from gpucal_flow.util.wording import some_of

# A running step may still be loading its data. A pattern in the readings needs as long to show.
SETTLED_S = 60.0
# PyTorch's NCCL watchdog waits ten minutes, and then ends the job.
HANG_S = 300.0
# A launcher gives its workers 30 s to exit before it kills them.
_EXIT_S = 60.0
# Fewer readings, or less time, than this give no diagnosis at all.
_MIN_READINGS, _MIN_S = 5, 2.0


def busy_pct(device: Device, recording: Recording) -> float | None:
    """The mean utilisation, or None if there are too few readings."""
    summary = device.summary.get("utilization_pct")
    min_s = SETTLED_S if recording.state == "running" else _MIN_S
    if summary is None or summary.count < _MIN_READINGS:
        return None
    covered_s = recording.duration_s if summary.covered_s is None else summary.covered_s
    return summary.mean if covered_s >= max(min_s, recording.duration_s / 2) else None


def working_devices(recording: Recording) -> list[Device]:
    """The task's GPUs that were not idle. An unused one has its own rule, and must not dilute the others' figures."""
    return [device for device in task_devices(recording) if (busy_pct(device, recording) or 0) >= IDLE_PCT]


def is_the_tasks(recording: Recording) -> bool:
    """Whether any GPU is the task's. With every visible GPU idle, a request is wasted whichever was meant."""
    return bool(owned_devices(recording) or recording.context.requested_gpus)


def has_succeeded(recording: Recording) -> bool:
    """Whether the work ended well, or is saving its artifacts. A finished log may have ended on a hang."""
    is_saving = recording.saving is not None and recording.state != "failed"
    return is_saving or (recording.state == "finished" and recording.log is None)


def mean_of(subjects: Sequence[Measured], key: str) -> float | None:
    means = [subject.summary[key].mean for subject in subjects if key in subject.summary]
    return fmean(means) if means else None


def timed_training(recording: Recording) -> Training | None:
    training = recording.training
    return training if training and training.count >= MIN_STEPS and training.mean_s else None


def timed_inference(recording: Recording) -> Training | None:
    training = recording.training
    is_timed = training and training.kind == "inference" and training.count >= training.min_count and training.mean_s
    return training if is_timed else None


def gpus_kept_waiting(recording: Recording) -> int:
    ranks = recording.training.ranks if recording.training else []
    return max(len(working_devices(recording)), len(peers(ranks)), 1)


@dataclass(frozen=True)
class TimeSpan:
    start_s: float
    end_s: float

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s


def spans(subjects: Sequence[Measured], key: str, holds: Callable[[float], bool], duration_s: float) -> list[TimeSpan]:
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
            found.append(TimeSpan(start * step_s, min(end * step_s, duration_s)))
        start = end
    return found


def slack_s(recording: Recording) -> float:
    """The tolerance at a run's two ends, since the first and last readings are not exactly there."""
    return max(5.0, 2 * (recording.interval_s or 1), 0.02 * recording.duration_s)


def lasts_to_the_end(span: TimeSpan, recording: Recording) -> bool:
    return span.end_s > recording.duration_s - slack_s(recording)


def may_be_a_hang(span: TimeSpan, recording: Recording) -> bool:
    """Whether it is long enough, and nothing came after it but a failed job's exit."""
    after_s = _EXIT_S if recording.state == "failed" else max(5.0, 2 * (recording.interval_s or 1))
    after_s += recording.saving.total_s if recording.saving else 0
    return span.length_s >= HANG_S and span.end_s >= recording.duration_s - after_s and not has_succeeded(recording)


def world_size(recording: Recording) -> int | None:
    """The ranks of the job, on all its nodes."""
    training = recording.training
    if training and training.kind == "inference":  # its workers need not be ranks
        return training.set_up.world_size
    return (max(len(peers(training.ranks)), training.set_up.world_size or 0) or None) if training else None


def idle_spans(recording: Recording) -> list[TimeSpan]:
    """When all the working GPUs idled. Empty for GPUs that were idle all along, which have another rule."""
    return spans(working_devices(recording), "utilization_pct", lambda pct: pct < IDLE_PCT, recording.duration_s)


def inner_idle_spans(recording: Recording) -> list[TimeSpan]:
    """The idle spans with work before and after them."""
    idle = idle_spans(recording)
    if idle and idle[0].start_s < slack_s(recording):
        del idle[0]
    return [span for span in idle if not lasts_to_the_end(span, recording)]


def with_hosts(finding: Finding, job: Recording) -> Finding:
    """With the hosts of the ranks or GPUs that it blames, if `job` is a merged profile."""
    blamed = str(finding.evidence.get("culprit_ranks", finding.evidence.get("rank"))).split(",")
    hosts = [str(host.name) for host in job.hosts if host.member and {*map(str, host.member.ranks)} & {*blamed}]
    hosts = hosts or [device.host for device in job.devices if device.host and device.uuid == finding.subject]
    if not hosts:
        return finding
    hosts = list(dict.fromkeys(hosts))
    evidence = {**finding.evidence, "hosts": ",".join(hosts)}
    return replace(finding, title=f"{finding.title} (on {some_of(hosts)})", evidence=evidence)
