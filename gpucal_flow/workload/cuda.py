"""Says when the GPU reached an edge, by CUDA events. Nothing here waits for the GPU.

On the host, an edge only says when work was launched, and the host may be many steps ahead.
"""

import os
import random
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any

from gpucal_flow.workload.edges import Stamp

# Every step's end and every fetch's start is stamped. The other edges are in each of the first steps, then in ever
# fewer, down to one step in this many. At random, because a fixed stride can fall in with a period of the work's.
FIRST_STEPS, MAX_WEIGHT = 16, 16
READ_EVERY_EVENTS, READ_EVERY_S = 64, 0.25


def never_free(objects: list[Any]) -> None:
    """Not even at exit."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


class CudaClock:
    """For one device, on which the work has started CUDA already."""

    def __init__(self, cuda: Any, device: Any, clock: Callable[[], float]) -> None:
        self.weight = 0.0
        """If every edge of this step is to be stamped, how many steps it stands for."""
        self.stepped_s = 0.0
        """When the host last ended a step."""
        self.has_captured_a_step = False
        self._cuda = cuda
        self._device = device
        self._clock = clock
        self._chance = random.Random(0).random  # our own: the global one is the work's
        self._pid = os.getpid()
        self._thread = get_ident()
        self._stream = cuda.current_stream(device)
        self._unread: deque[tuple[Any, float, Stamp]] = deque()
        self._last_read: tuple[Any, float] | None = None
        self._spare: list[Any] = []
        self._read_at_length, self._read_at_s = 0, 0.0

    def stamp(self) -> Stamp | None:
        """Only on the training thread: from another, an event could break a graph capture."""
        if get_ident() != self._thread:
            return None
        now_s = self._clock()
        if self._cuda.is_current_stream_capturing():  # an event would become part of the CUDA graph
            self.weight = 0.0
            return Stamp(now_s, 0.0)
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._unread.append((event, now_s, stamp := Stamp(None, self.weight)))
        if len(self._unread) >= self._read_at_length or now_s >= self._read_at_s:
            self.read()
        return stamp

    def end_step(self, count: int) -> Stamp | None:
        self._thread, self.stepped_s = get_ident(), self._clock()
        # One stream for a whole step: a prefetcher may fetch on its own, which does not wait for the work.
        if self.weight and (stream := self._cuda.current_stream(self._device)) != self._stream:
            self._stream, self.weight = stream, 0.0
        stamp, weight = self.stamp(), MAX_WEIGHT if count > FIRST_STEPS * MAX_WEIGHT else max(count / FIRST_STEPS, 1)
        self.has_captured_a_step |= bool(stamp and stamp.t_s) and self._cuda.is_current_stream_capturing()
        self.weight = weight if self._chance() * weight < 1 else 0.0
        return stamp

    def follow_this_thread(self) -> None:
        """In an inference, on whichever thread and stream a model is called."""
        self._thread, self.stepped_s, self._stream = get_ident(), self._clock(), self._cuda.current_stream(self._device)

    def give_up_unread(self) -> None:
        """Gives the host's time to each stamp that has not been read."""
        for _, recorded_s, stamp in self._unread:
            stamp.t_s = recorded_s

    def read(self) -> None:
        """Give its time to each stamp that the GPU has reached."""
        unread = self._unread
        if unread and not self._cuda.is_current_stream_capturing():
            with self._cuda.device(self._device):  # or torch before 2.4 starts CUDA on the current device too
                while unread and unread[0][0].query():
                    self._place(*unread.popleft())
        self._read_at_length, self._read_at_s = len(unread) + READ_EVERY_EVENTS, self._clock() + READ_EVERY_S

    def close(self) -> None:
        """Freeing a CUDA event aborts a forked process, such as a loader's worker. So none may be left as garbage."""
        if os.getpid() != self._pid:
            never_free([*self._unread, self._last_read, *self._spare])
        self._unread.clear()
        self._spare.clear()
        self._last_read = None

    def _place(self, event: Any, recorded_s: float, stamp: Stamp) -> None:
        """Events only give intervals. But each was reached between its recording and now, which ties the clocks."""
        t_s = recorded_s
        if self._last_read:
            last, last_s = self._last_read
            t_s = min(max(last_s + last.elapsed_time(event) / 1000, recorded_s), self._clock())
            self._spare.append(last)
        self._last_read, stamp.t_s = (event, t_s), t_s
