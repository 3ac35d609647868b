"""The recent samples of a task's processes, and whose of them explain a GPU's idle time."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from gpucal_flow.workload.activities import COLLECTIVE, DRIVES_A_GPU, UNSAMPLED, WAITS_FOR_OTHERS, Activity
from gpucal_flow.workload.child_samples import Delivery
from gpucal_flow.workload.stack_sampler import Sample

MAX_PROCESSES, MAX_SAMPLES = 512, 20_000
_MIN_GAP_S = 0.01
_UNKNOWN = Activity("cpu", (), None)
# Not a collective: the rank that the others wait for may have been in none yet.
_USES_THE_GPU = set(DRIVES_A_GPU) - {COLLECTIVE}

_Seconds = dict[Activity, float]


@dataclass
class SampledProcess:
    ancestors: list[int]
    gpu: str | None = None
    samples: deque[Sample] = field(default_factory=lambda: deque(maxlen=MAX_SAMPLES))
    until_s: float = 0.0
    """Where its samples end."""
    runs_user_code: bool = False
    drives_a_gpu: bool = False


@dataclass(frozen=True)
class _Seen:
    process: SampledProcess
    seconds: _Seconds
    samples: float


class SampledProcesses:
    def __init__(self) -> None:
        self.by_pid: dict[int, SampledProcess] = {}

    def add(self, delivery: Delivery) -> None:
        pid, *ancestors = delivery.pids
        if pid not in self.by_pid and len(self.by_pid) >= MAX_PROCESSES:
            return
        process = self.by_pid.setdefault(pid, SampledProcess(ancestors))
        process.gpu = delivery.gpu
        for sample in delivery.samples:
            if process.until_s and sample.start_s > process.until_s + _MIN_GAP_S:
                process.samples.append(Sample(process.until_s, sample.start_s, (UNSAMPLED,)))
            process.samples.append(sample)
            process.until_s = sample.end_s
            for activity in sample.activities:
                process.runs_user_code |= bool(activity.line)
                process.drives_a_gpu |= bool(activity.line) and activity.kind in _USES_THE_GPU

    def drop_until(self, t_s: float) -> None:
        for process in self.by_pid.values():
            while process.samples and process.samples[0].end_s <= t_s:
                process.samples.popleft()

    def during(self, start_s: float, end_s: float) -> "SampledWindow":
        seen = {}
        for pid, process in self.by_pid.items():
            seconds: _Seconds = {}
            samples = 0.0
            first = bisect_right(process.samples, start_s, key=lambda sample: sample.end_s)
            for sample in islice(process.samples, first, None):
                if sample.start_s >= end_s:
                    break
                if (overlap_s := min(sample.end_s, end_s) - max(sample.start_s, start_s)) > 0:
                    samples += overlap_s / (sample.end_s - sample.start_s)
                    for activity in (activities := sample.activities or (_UNKNOWN,)):
                        seconds[activity] = seconds.get(activity, 0) + overlap_s / len(activities)
            if seconds:
                seen[pid] = _Seen(process, seconds, samples)
        return SampledWindow(seen, end_s - start_s)


class SampledWindow:
    """What the processes did between two readings."""

    def __init__(self, seen: dict[int, _Seen], length_s: float) -> None:
        self._seen, self._length_s = seen, length_s
        self._children: dict[int | None, list[int]] = {}
        for pid, one in seen.items():
            parent = next((ancestor for ancestor in one.process.ancestors if ancestor in seen), None)
            self._children.setdefault(parent, []).append(pid)
        # A library's daemon has no parent here, and must not pass for the work.
        roots = self._children.get(None, [])
        self._children[None] = [pid for pid in roots if self._has_user_code(pid)] or roots

    @property
    def gpus(self) -> set[str]:
        """Those that have a process of their own."""
        return {one.process.gpu for one in self._seen.values() if one.process.gpu and one.process.runs_user_code}

    def behind(self, gpus: Sequence[str] | None, is_all_idle: bool) -> tuple[_Seconds, float]:
        """The activities of the processes on those GPUs, or on any, and how many samples they rest on."""
        seconds, samples = self._of_children(None, gpus, with_waits=True)
        waited_s = sum(one_s for activity, one_s in seconds.items() if activity.kind == COLLECTIVE)
        if is_all_idle and waited_s:  # a rank that waits for another on the host
            theirs, _ = self._of_children(None, None, with_waits=True)
            theirs = {activity: one_s for activity, one_s in theirs.items() if activity.kind not in DRIVES_A_GPU}
            for activity, one_s in _scaled(theirs, waited_s).items():
                seconds[activity] = seconds.get(activity, 0) + one_s
            seconds = {one: one_s for one, one_s in seconds.items() if not theirs or one.kind != COLLECTIVE}
        seconds = _scaled(seconds, min(sum(seconds.values()), self._length_s))
        return {activity: one_s for activity, one_s in seconds.items() if activity is not UNSAMPLED}, samples

    def _of_children(self, pid: int | None, gpus: Sequence[str] | None, with_waits: bool) -> tuple[_Seconds, float]:
        total: _Seconds = {}
        samples = 0.0
        children = [one for one in self._children.get(pid, ()) if self._is_on(one, gpus)]
        for child in [one for one in children if self._is_a_rank(one, pid)] or children:
            seconds, count = self._of(child, gpus)
            process = self._seen[child].process
            # A pool's worker that has nothing to do is no reason for anyone's wait, and nor is a library's helper.
            for activity, one_s in seconds.items():
                is_at_work = process.runs_user_code and activity.kind not in WAITS_FOR_OTHERS
                if activity.line or is_at_work or with_waits:
                    total[activity] = total.get(activity, 0) + one_s
            samples += count if total else 0
        return total, samples

    def _of(self, pid: int, gpus: Sequence[str] | None) -> tuple[_Seconds, float]:
        """A process's own activities, with its children's in place of its waiting for them."""
        own = self._seen[pid]
        theirs, their_samples = self._of_children(pid, gpus, with_waits=False)
        if not theirs:
            return own.seconds, own.samples
        has_ranks = any(self._is_a_rank(one, pid) for one in self._children[pid])
        is_a_launcher = not own.process.runs_user_code or (has_ranks and not own.process.drives_a_gpu)
        seconds: _Seconds = {}
        # A child that has just begun, or has ended, accounts for only a part of the time.
        covered = min(max(sum(self._seen[one].seconds.values()) for one in self._children[pid]) / self._length_s, 1)
        for waiter, waited_s in own.seconds.items():
            if is_a_launcher or waiter.kind in WAITS_FOR_OTHERS:
                for activity, one_s in _scaled(theirs, waited_s * covered).items():
                    joined = activity.on_behalf_of(waiter)
                    seconds[joined] = seconds.get(joined, 0) + one_s
                waited_s *= 1 - covered
            if waited_s > 1e-6:
                seconds[waiter] = seconds.get(waiter, 0) + waited_s
        only_waits = is_a_launcher or all(waiter.kind in WAITS_FOR_OTHERS for waiter in own.seconds)
        return seconds, their_samples if only_waits else own.samples

    def _has_user_code(self, pid: int) -> bool:
        return self._seen[pid].process.runs_user_code or any(map(self._has_user_code, self._children.get(pid, ())))

    def _is_a_rank(self, pid: int, parent: int | None) -> bool:
        process = self._seen[pid].process
        has_its_own_gpu = process.gpu not in (None, parent and self._seen[parent].process.gpu)
        return process.drives_a_gpu or has_its_own_gpu

    def _is_on(self, pid: int, gpus: Sequence[str] | None) -> bool:
        """A launcher is on its ranks' GPUs, whichever it was given itself."""
        gpu = self._seen[pid].process.gpu
        return gpus is None or gpu is None or gpu in gpus or any(self._is_on(one, gpus) for one in self._ranks_of(pid))

    def _ranks_of(self, pid: int) -> list[int]:
        return [one for one in self._children.get(pid, ()) if self._seen[one].process.gpu]


def _scaled(seconds: _Seconds, total_s: float) -> _Seconds:
    factor = total_s / (sum(seconds.values()) or 1)
    return {activity: one_s * factor for activity, one_s in seconds.items()}
