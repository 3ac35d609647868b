"""Collects the edges of a training loop, and says what it has done so far.

Edges are queued, and replayed many at once. Between two of torch's calls, none of our code is in the
processor's cache, and each line costs several times what it does in a loop.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from threading import RLock, get_ident
from typing import TYPE_CHECKING, Any

from gpucal_flow.model.training import CHECKPOINT, Rank, Region
from gpucal_flow.workload.cuda import CudaClock
from gpucal_flow.workload.edges import ENTER, LEAVE, REGION, RESTART, STEP, Edge, Stamp
from gpucal_flow.workload.regions import RegionLog
from gpucal_flow.workload.timeline import Timeline

if TYPE_CHECKING:
    from gpucal_flow.workload.calls.timeline import BatchTimeline

MAX_QUEUED = 384  # 64 plain steps


class Tracker:
    """Any thread may add an edge or take a snapshot."""

    def __init__(self, origin_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.count = 0
        self.is_by_hand = False
        self.clock = clock
        self.gpu: CudaClock | None = None
        """Stamps the edges, once the work is known to run on a GPU."""
        self.edges: deque[Edge] = deque(maxlen=32 * MAX_QUEUED)
        """Whoever adds to it keeps `count`, and must `catch_up` if over MAX_QUEUED wait."""
        self.batches: BatchTimeline | None = None
        """Gets the edges first, from the first call of a model until anything learns."""
        self.origin_s = origin_s
        self._lock = RLock()  # a signal handler may mark a region while we hold it
        self._is_replaying = False
        self._timeline = Timeline(self.clock(), get_ident())
        self._regions = RegionLog()
        self._region_edges = 0

    @property
    def version(self) -> object:
        """Changes whenever a snapshot would have something new."""
        edges_s = self._timeline.edge_s, self.batches and self.batches.began_s
        return self.count, self._region_edges, len(self.edges), edges_s

    def enter(self, phase: str) -> None:
        gpu = self.gpu
        self._add(ENTER, phase, None, gpu.stamp() if gpu and (gpu.weight or phase in ("data", CHECKPOINT)) else None)

    def leave(self, phase: str, samples: int | None = None) -> None:
        gpu = self.gpu
        self._add(LEAVE, phase, samples, gpu.stamp() if gpu and gpu.weight else None)

    def add_stamped(self, what: str, detail: Any = None) -> None:
        self._add(what, "", detail, self.gpu.stamp() if self.gpu else None)

    def end_step(self, samples: float | None = None) -> None:
        self.count += 1
        self._add(STEP, "", samples, self.gpu.end_step(self.count) if self.gpu else None)

    def end_step_by_hand(self, samples: float | None) -> None:
        """From the first of these on, an optimizer ends no step."""
        if self.count and not self.is_by_hand:  # its optimizer has just counted this one
            self._add(RESTART)
        else:
            self.end_step(samples)
        self.is_by_hand = True

    def catch_up(self) -> Timeline:
        with self._lock:
            if not self._is_replaying:
                try:
                    self._is_replaying = True
                    self._timeline.replay(batches.replay(self.edges) if (batches := self.batches) else self.edges)
                finally:
                    self._is_replaying = False
        return self._timeline

    def open_region(self, name: str) -> str:
        with self._lock:
            self._region_edges += 1
            return self._regions.open(name, self.clock(), self.count)

    def close_region(self, name: str) -> None:
        with self._lock:
            self._region_edges += 1
            self._add(REGION, name, self._regions.close(name, self.clock(), self.count))

    def regions(self) -> list[Region]:
        """Those that the user marked, and the evaluations and checkpoints that we saw, unless theirs has that name."""
        with self._lock:
            marked = self._regions.regions(self.clock(), self.count, self.origin_s)
            seen = self.catch_up().pauses(self.clock(), self.origin_s)
        return [*marked, *(region for region in seen if all(region.name != one.name for one in marked))]

    def samples_a_step(self) -> float:
        """In the batches of a usual step, whatever a loader's look-ahead or a skipped step adds to some."""
        timeline = self.catch_up()
        mean_batch = timeline.fetched_samples / (timeline.batches or 1)
        return mean_batch * round(timeline.batches / (timeline.log.count or 1))

    def rank(self) -> Rank:
        with self._lock:
            return replace(self.rank_of(self._timeline, self.count), is_evaluating=self._timeline.is_evaluating)

    def rank_of(self, timeline: "Timeline | BatchTimeline", count: int) -> Rank:
        with self._lock:
            self.catch_up()
            if timeline.first_s is None:
                return Rank()
            log = timeline.log
            first_s, last_s = (round(t_s - self.origin_s, 3) for t_s in (timeline.first_s, timeline.began_s))
            if not log.total_s:
                return Rank(count=count, first_s=first_s, last_s=last_s)
            return Rank(
                count=count,
                first_s=first_s,
                last_s=last_s,
                mean_s=round(log.total_s / log.count, 6),
                p50_s=round(log.percentile_s(0.5), 6),
                p90_s=round(log.percentile_s(0.9), 6),
                longest_s=round(log.longest_s, 6),
                phases_s=log.phases_s(),
                samples_per_s=round(timeline.samples / log.total_s, 3) or None,
                stalls=log.stalls(),
            )

    def _add(self, what: str, name: str = "", detail: Any = None, stamp: Stamp | None = None) -> None:
        self.edges.append((what, name, self.clock(), get_ident(), detail, stamp))
        if len(self.edges) > MAX_QUEUED:
            self.catch_up()
