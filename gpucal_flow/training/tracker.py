"""Collects the edges of a training loop, and says what it has done so far.

Edges are queued, and replayed many at once. Between two of torch's calls, none of our code is in the
processor's cache, and each line costs several times what it does in a loop.
"""

import time
from collections import deque
from collections.abc import Callable
from threading import RLock, get_ident

from gpucal_flow.record.training import PHASES, Rank, Region
from gpucal_flow.training.regions import RegionLog
from gpucal_flow.training.timeline import ENTER, LEAVE, RESTART, STEP, Edge, Timeline

MOST_QUEUED = 384  # 64 plain steps


class Tracker:
    """Any thread may add an edge or take a snapshot."""

    def __init__(self, origin_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.count = 0
        self.is_by_hand = False
        self.clock = clock
        self.edges: deque[Edge] = deque(maxlen=16 * MOST_QUEUED)
        """Whoever adds to it keeps `count`, and must `catch_up` if there is an `on_edge` or over MOST_QUEUED wait."""
        self.on_edge: Callable[[str], None] | None = None
        """Told the phase that has just ended, during a step that is timed on the GPU as well."""
        self._origin_s = origin_s
        self._lock = RLock()  # a signal handler may mark a region while we hold it
        self._is_replaying = False
        self._timeline = Timeline(clock(), get_ident())
        self._regions = RegionLog()
        self._region_edges = 0

    @property
    def changes(self) -> int:
        """Grows whenever a snapshot would have something new."""
        return self.count + self._region_edges

    def enter(self, phase: str) -> None:
        self._add(ENTER, phase)

    def leave(self, phase: str, samples: int | None = None) -> None:
        self._add(LEAVE, phase, samples)

    def end_step(self, samples: float | None = None) -> None:
        self.count += 1
        self._add(STEP, samples=samples)

    def end_step_by_hand(self, samples: float | None) -> None:
        """From the first of these on, an optimizer ends no step."""
        if self.count and not self.is_by_hand:  # its optimizer has just counted this one
            self._add(RESTART)
        else:
            self.end_step(samples)
        self.is_by_hand = True

    def catch_up(self) -> None:
        """Only the training thread tells `on_edge`: on another, an event would start CUDA on the wrong device."""
        timeline = self._replayed()
        if timeline.thread == get_ident():
            phase, timeline.just_ended = timeline.just_ended, None
            if phase and self.on_edge:
                self.on_edge(phase)

    def is_inside(self, phase: str) -> bool:
        return self._replayed().is_inside(phase)

    def is_the_loops_span(self) -> bool:
        """Whether the span that the caller is in counts: it is neither another thread's nor part of a fetch."""
        return self._replayed().is_the_loops_span(get_ident())

    def open_region(self, name: str) -> str:
        with self._lock:
            self._region_edges += 1
            return self._regions.open(name, self.clock(), self.count)

    def close_region(self, name: str) -> None:
        with self._lock:
            self._region_edges += 1
            took_s = self._regions.close(name, self.clock(), self.count)
            self._replayed().region_closed(name, took_s, self.clock())

    def regions(self) -> list[Region]:
        with self._lock:
            return self._regions.regions(self.clock(), self.count, self._origin_s)

    def rank(self) -> Rank:
        with self._lock:
            timeline = self._replayed()
            if timeline.first_s is None:
                return Rank()
            log = timeline.log
            first_s, last_s = (round(t_s - self._origin_s, 3) for t_s in (timeline.first_s, timeline.began_s))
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
                samples_per_s=round(timeline.samples / log.total_s, 3) or None,
                stalls=log.stalls(),
            )

    def _add(self, what: str, phase: str = "", samples: float | None = None) -> None:
        self.edges.append((what, phase, self.clock(), get_ident(), samples))
        if self.on_edge or len(self.edges) > MOST_QUEUED:
            self.catch_up()

    def _replayed(self) -> Timeline:
        with self._lock:
            if not self._is_replaying:
                try:
                    self._is_replaying = True
                    self._timeline.replay(self.edges)
                finally:
                    self._is_replaying = False
        return self._timeline
