"""Phase times on the GPU's own clock, and the allocator's figures. Nothing here waits for the GPU.

On the host, an edge only says when work was launched. An event says when the GPU got that far, so the
time between the two events around a fetch is the time for which the GPU really had nothing to do.
"""

import os
import random
import time
from collections import deque
from dataclasses import replace
from typing import Any

from gpucal_flow.record.training import PHASES, Rank
from gpucal_flow.training.step_log import WARM_UP_STEPS, Means
from gpucal_flow.training.tracker import Tracker

_MIB = 1024 * 1024
# At random, because a fixed stride can fall in with a loader's workers and miss every wait.
_EARLY_STEPS, _EARLY_SHARE, _LATER_SHARE = 200, 1 / 3, 1 / 16
_MOST_EVENTS, _MOST_UNREAD_STEPS = 512, 8
_MEMORY_EVERY_S = 0.5
_MOST_LEVELS = 32


class CudaClock:
    """Times a sample of steps on one device, on which the work has started CUDA already."""

    def __init__(self, cuda: Any, device: Any, tracker: Tracker) -> None:
        self._cuda = cuda
        self._device = device
        self._tracker = tracker
        self._chance = random.Random(0)  # our own: the global one is the work's
        self._pid = os.getpid()
        self._stream: Any = None
        self._events: list[tuple[str, Any]] = []
        self._unread: deque[list[tuple[str, Any]]] = deque(maxlen=_MOST_UNREAD_STEPS)
        self._means = Means()
        self._phases_s: dict[str, float] = {}

    def step_ended(self) -> None:
        if self._events and self._cuda.current_stream(self._device) == self._stream:
            self._unread.append(self._events)
        self._abandon_step()
        count = self._tracker.count
        if self._unread and not self._cuda.is_current_stream_capturing():
            with self._cuda.device(self._device):  # or torch before 2.4 starts CUDA on the current device too
                self._read_finished_steps()
        if count >= WARM_UP_STEPS and self._chance.random() < (_EARLY_SHARE if count < _EARLY_STEPS else _LATER_SHARE):
            self._tracker.catch_up()  # now, or the first phase would be charged with it
            # One stream for the whole step: a prefetcher may fetch on its own, which does not wait for the work.
            self._stream, self._tracker.on_edge = self._cuda.current_stream(self._device), self._record
            self._record("")

    def close(self) -> None:
        """Freeing a CUDA event aborts a forked process, such as a loader's worker. So none may be left as garbage."""
        if os.getpid() != self._pid:
            import ctypes

            ctypes.pythonapi.Py_IncRef(ctypes.py_object([self._events, *self._unread]))  # never freed, even at exit
        self._abandon_step()
        self._unread.clear()

    def describe(self, rank: Rank) -> Rank:
        """Launch times would mislead, so until a step has been read there are no phases."""
        return replace(rank, clock="cuda", phases_s=self._phases_s)

    def _record(self, phase: str) -> None:
        # An event would become part of a CUDA graph. And hundreds of edges are an evaluation, not a step.
        if self._cuda.is_current_stream_capturing() or len(self._events) >= _MOST_EVENTS:
            self._abandon_step()
            return
        event = self._cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._events.append((phase, event))

    def _abandon_step(self) -> None:
        self._events, self._tracker.on_edge = [], None

    def _read_finished_steps(self) -> None:
        while self._unread and all(event.query() for _, event in reversed(self._unread[0])):
            events = self._unread.popleft()
            phases_s: dict[str, float] = {}
            for (_, start), (phase, end) in zip(events, events[1:], strict=False):  # noqa: RUF007
                phases_s[phase] = phases_s.get(phase, 0.0) + max(start.elapsed_time(end), 0) / 1000
            self._means.add(phases_s)
            means_s = self._means.seconds()
            self._phases_s = {phase: means_s[phase] for phase in PHASES if phase in means_s}


class Allocator:
    """The peaks are kept here too, because the work may reset torch's own. We never do."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._figures: dict[str, Any] = {}
        self._levels_mib: list[float] = []
        self._stride = 1
        self._due_s = 0.0

    def step_ended(self, device: Any, count: int) -> None:
        is_level_due = count > WARM_UP_STEPS and count % self._stride == 0
        if not is_level_due and time.monotonic() < self._due_s:
            return
        self._due_s = time.monotonic() + _MEMORY_EVERY_S
        level_mib = self._read(device)
        if is_level_due and level_mib is not None:
            self._levels_mib = [*self._levels_mib, level_mib]
            if len(self._levels_mib) > _MOST_LEVELS:
                self._levels_mib, self._stride = self._levels_mib[::2], 2 * self._stride

    def read_every_device(self) -> None:
        """For the end of the work, which may have had no steps, or a model on several GPUs."""
        if self._cuda.is_initialized():
            for device in range(self._cuda.device_count()):
                self._read(device)

    def describe(self, rank: Rank) -> Rank:
        return replace(rank, allocated_mib=self._levels_mib, **self._figures)

    def _read(self, device: Any) -> float | None:
        try:
            stats = self._cuda.memory_stats_as_nested_dict(device)  # memory_stats() flattens and sorts 100 entries
        except RuntimeError:  # a plugged-in allocator, such as RMM, keeps no figures
            return None
        if not stats or not stats["reserved_bytes"]["all"]["peak"]:
            return None
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        figures = {
            "peak_allocated_mib": round(allocated["peak"] / _MIB, 1),
            "peak_reserved_mib": round(reserved["peak"] / _MIB, 1),
            "allocation_retries": stats.get("num_alloc_retries", 0),
        }
        self._figures = {name: max(value, self._figures.get(name, 0)) for name, value in figures.items()}
        return float(round(allocated["current"] / _MIB, 1))
