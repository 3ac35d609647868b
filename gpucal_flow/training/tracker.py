"""Turns the edges of a training loop into steps and phases. It knows nothing of torch.

Time belongs to the innermost span that is open, and otherwise to "other". The forward pass has no
edge of its own: it is whatever leads up to a backward pass, even inside an optimizer's closure.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

from gpucal_flow.record.training import PHASES, Rank, Region
from gpucal_flow.training.regions import RegionLog
from gpucal_flow.training.step_log import WARM_UP_STEPS, StepLog

# What happens inside these is part of them: a loader within a loader, a checkpoint's own backward pass.
_OPAQUE = ("data", "backward")
_MOST_MICRO_BATCHES = 1024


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
        self._lock = threading.RLock()  # a signal handler may mark a region while we hold it
        self._log = StepLog()
        self._regions = RegionLog()
        self._thread = threading.get_ident()
        self._open: list[str] = []
        self._first_s: float | None = None
        self._began_s = self._edge_s = clock()
        self._phases_s: dict[str, float] = {}
        self._batches: deque[int] = deque(maxlen=_MOST_MICRO_BATCHES)
        self._backwards = 0
        self._longest_region: tuple[float, str | None] = (0.0, None)
        self._samples = 0.0

    def enter(self, phase: str) -> bool:
        """Returns whether the span counts, and so must be left. A prefetching thread's wait is not the loop's."""
        spans = self._open
        if threading.get_ident() != self._thread or (spans and spans[-1] in _OPAQUE):
            return False
        if phase == "backward":
            self._backwards += 1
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
            self._batches.append(samples)

    def is_inside(self, phase: str) -> bool:
        return phase in self._open

    def end_step(self, samples: float | None = None) -> None:
        self._spend(self._open[-1] if self._open else "other")
        step_s, phases_s = self._edge_s - self._began_s, self._phases_s
        region_s, pause = self._longest_region
        pause = pause if region_s > step_s / 2 else None
        batches, backwards = self._batches, self._backwards
        if backwards and len(batches) > 2 * backwards + 2:  # batches that nothing was learnt from
            phases_s["other"] = phases_s.get("other", 0.0) + phases_s.pop("data", 0.0)
            pause = pause or "evaluation"
        while backwards and len(batches) > backwards:
            batches.popleft()
        with self._lock:
            self.count += 1
            if self._first_s is None:
                self._first_s = self._edge_s
            if self.count > WARM_UP_STEPS and threading.get_ident() == self._thread:
                self._log.add(step_s, phases_s, pause)
                self._samples += sum(batches) if samples is None else samples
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
        if self._longest_region[0] < took_s <= self._clock() - self._began_s:
            self._longest_region = (took_s, name)

    def regions(self) -> list[Region]:
        with self._lock:
            return self._regions.regions(self._clock(), self.count, self._origin_s)

    def rank(self) -> Rank:
        with self._lock:
            if self._first_s is None:
                return Rank()
            log = self._log
            first_s, last_s = (round(t_s - self._origin_s, 3) for t_s in (self._first_s, self._began_s))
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
        now_s = self._clock()
        self._phases_s[phase] = self._phases_s.get(phase, 0.0) + now_s - self._edge_s
        self._edge_s = now_s
        if self.on_edge:
            self.on_edge(phase)

    def _begin_step(self) -> None:
        self.changes += 1
        self._thread = threading.get_ident()
        self._began_s = self._edge_s
        self._phases_s = {}
        self._batches.clear()
        self._backwards = 0
        self._longest_region = (0.0, None)
