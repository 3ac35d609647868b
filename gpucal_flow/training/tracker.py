"""Turns the edges of a training loop into steps and phases. It knows nothing of torch.

Time belongs to the innermost span that is open, and otherwise to "other". The forward pass has no
edge of its own: it is whatever leads up to a backward pass, even inside an optimizer's closure.
"""

import time
from collections import deque
from collections.abc import Callable
from threading import RLock, get_ident

from gpucal_flow.record.training import PHASES, Rank, Region
from gpucal_flow.training.regions import RegionLog
from gpucal_flow.training.step_log import WARM_UP_STEPS, StepLog

# What happens inside these is part of them: a loader within a loader, a checkpoint's own backward pass.
_OPAQUE = ("data", "backward")
_MOST_MICRO_BATCHES = 1024
_FOLD_EVERY = 64


class _Step:
    backwards = 0
    longest_region: tuple[float, str | None] = (0.0, None)
    ended_s = 0.0
    samples: float | None = None

    def __init__(self, began_s: float) -> None:
        self.began_s = began_s
        self.phases_s: dict[str, float] = {}
        self.batches: list[int] = []


class Tracker:
    """Edges come from the training thread. Any thread may take a snapshot."""

    def __init__(self, origin_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.count = 0
        self.changes = 0
        self.is_by_hand = False
        self.on_edge: Callable[[str], None] | None = None
        """Told the phase that has just ended, during a step that is timed on the GPU as well."""
        self._origin_s = origin_s
        self._clock = clock
        self._lock = RLock()  # a signal handler may mark a region while we hold it
        self._log = StepLog()
        self._regions = RegionLog()
        self._thread = get_ident()
        self._open: list[str] = []
        self._first_s: float | None = None
        self._edge_s = clock()
        self._step = _Step(self._edge_s)
        self._ended: deque[_Step] = deque()
        self._samples = 0.0

    def enter(self, phase: str) -> bool:
        """Returns whether the span counts, and so must be left. A prefetching thread's wait is not the loop's."""
        spans = self._open
        if get_ident() != self._thread or (spans and spans[-1] in _OPAQUE):
            return False
        if phase == "backward":
            self._step.backwards += 1
            self._spend("forward")
        else:
            self._spend(spans[-1] if spans else "other")
        spans.append(phase)
        return True

    def leave(self, samples: int | None = None) -> None:
        """`samples` is the size of the batch that was fetched, or 0 for one of unknown size."""
        if self._open:
            self._spend(self._open.pop())
        if samples is not None:
            batches = self._step.batches
            batches.append(samples)
            if len(batches) > 2 * _MOST_MICRO_BATCHES:  # inference, in which no step ever ends
                del batches[:_MOST_MICRO_BATCHES]

    def is_inside(self, phase: str) -> bool:
        return phase in self._open

    def end_step(self, samples: float | None = None) -> None:
        self._spend(self._open[-1] if self._open else "other")
        step, self.count = self._step, self.count + 1
        if self.count > WARM_UP_STEPS and get_ident() == self._thread:
            step.ended_s, step.samples = self._edge_s, samples
            self._ended.append(step)
            if len(self._ended) >= _FOLD_EVERY:
                self._fold()
        elif self._first_s is None:
            self._first_s = self._edge_s
        self._begin_step()

    def end_step_by_hand(self, samples: float | None) -> None:
        """From the first of these on, an optimizer ends no step."""
        if self.count and not self.is_by_hand:  # its optimizer has just counted this one
            self._begin_step()
        else:
            self.end_step(samples)
        self.is_by_hand = True

    def open_region(self, name: str) -> str:
        with self._lock:
            self.changes += 1
            return self._regions.open(name, self._clock(), self.count)

    def close_region(self, name: str) -> None:
        with self._lock:
            self.changes += 1
            took_s = self._regions.close(name, self._clock(), self.count)
        if self._step.longest_region[0] < took_s <= self._clock() - self._step.began_s:
            self._step.longest_region = (took_s, name)

    def regions(self) -> list[Region]:
        with self._lock:
            return self._regions.regions(self._clock(), self.count, self._origin_s)

    def rank(self) -> Rank:
        with self._lock:
            if self._first_s is None:
                return Rank()
            self._fold()
            log = self._log
            first_s, last_s = (round(t_s - self._origin_s, 3) for t_s in (self._first_s, self._step.began_s))
            if not log.total_s:
                return Rank(count=self.count, first_s=first_s, last_s=last_s)
            phases_s = log.phases.seconds()
            return Rank(
                count=self.count,
                first_s=first_s,
                last_s=last_s,
                mean_s=round(log.total_s / log.phases.count, 6),
                p50_s=round(log.percentile_s(0.5), 6),
                p90_s=round(log.percentile_s(0.9), 6),
                longest_s=round(log.longest_s, 6),
                phases_s={phase: phases_s[phase] for phase in PHASES if phase in phases_s and len(phases_s) > 1},
                samples_per_s=round(self._samples / log.total_s, 3) or None,
                stalls=log.stalls(),
            )

    def _spend(self, phase: str) -> None:
        now_s, phases_s = self._clock(), self._step.phases_s
        phases_s[phase] = phases_s.get(phase, 0.0) + now_s - self._edge_s
        self._edge_s = now_s
        if self.on_edge:
            self.on_edge(phase)

    def _begin_step(self) -> None:
        self.changes += 1
        self._thread = get_ident()
        self._step = _Step(self._edge_s)

    def _fold(self) -> None:
        """Many at once: between two steps of real work, none of this is in the processor's cache."""
        with self._lock:
            while self._ended:
                step = self._ended.popleft()
                step_s, phases_s, batches = step.ended_s - step.began_s, step.phases_s, step.batches
                pause = step.longest_region[1] if step.longest_region[0] > step_s / 2 else None
                if step.backwards and len(batches) > 2 * step.backwards + 2:  # batches that nothing was learnt from
                    phases_s["other"] = phases_s.get("other", 0.0) + phases_s.pop("data", 0.0)
                    pause = pause or "evaluation"
                self._log.add(step_s, phases_s, pause)
                self._samples += sum(batches[-step.backwards :]) if step.samples is None else step.samples
