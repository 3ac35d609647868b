"""Turns the edges of a training loop into steps and phases. It knows nothing of torch, and has no clock.

Time belongs to the innermost span that is open, and otherwise to "other". The forward pass has no
edge of its own: it is whatever leads up to a backward pass, even inside an optimizer's closure.
"""

from collections import deque

from gpucal_flow.training.step_log import WARM_UP_STEPS, StepLog

Edge = tuple[str, str, float, int, float | None]
"""What happened, to a span of which phase, when, on which thread, and with how many samples."""
ENTER = "enter"
LEAVE = "leave"
"""Closes a span. Its samples are the size of the batch that was fetched, or 0 for one of unknown size."""
STEP = "step"
"""Ends a step. Its samples, if given, stand in for the batches'."""
LAST_LEAVE = "last leave"
"""LEAVE and STEP at once."""
RESTART = "restart"
"""Forgets the step under way."""

# What happens inside these is part of them: a loader within a loader, a checkpoint's own backward pass.
_OPAQUE = ("data", "backward")
_MOST_MICRO_BATCHES = 1024


class Timeline:
    """Follows the thread that ended the last step. A prefetching thread's wait is not the loop's."""

    def __init__(self, now_s: float, thread: int) -> None:
        self.log = StepLog()
        self.samples = 0.0
        self.first_s: float | None = None
        self.thread = thread
        self.just_ended: str | None = None
        """The phase that the latest edge ended."""
        self._spans = [("", "other")]  # the open ones: each one's phase, and the phase that its time counts as
        self._steps = 0
        self.began_s = self._edge_s = now_s
        # Of the step under way.
        self._phases_s: dict[str, float] = {}
        self._batches: list[float] = []
        self._backwards = 0
        self._longest_region: tuple[float, str | None] = (0.0, None)

    def replay(self, edges: deque[Edge]) -> None:
        spans = self._spans
        while edges:
            what, name, t_s, thread, samples = edges.popleft()
            phase, ends_a_step = spans[-1][1], what in (STEP, LAST_LEAVE)
            if ends_a_step:
                if what == LAST_LEAVE and spans[-1][0] == name:
                    spans.pop()
            elif what == RESTART:
                self._begin_step(thread)
                continue
            elif thread != self.thread:
                continue
            elif what == LEAVE:
                if spans[-1][0] == name:
                    spans.pop()
                else:
                    self._unwind(name)
                if spans[-1][1] in _OPAQUE:
                    continue
                if samples is not None:
                    self._batches.append(samples)
            elif phase in _OPAQUE:
                spans.append((name, phase))
                continue
            else:
                spans.append((name, name))
                if name == "backward":
                    phase = "forward"
                    self._backwards += 1
            self._phases_s[phase] = self._phases_s.get(phase, 0.0) + t_s - self._edge_s
            self._edge_s, self.just_ended = t_s, phase
            if ends_a_step:
                self._end_step(thread, samples)
        if len(self._batches) > 2 * _MOST_MICRO_BATCHES:  # inference, in which no step ever ends
            del self._batches[:-_MOST_MICRO_BATCHES]

    def is_inside(self, phase: str) -> bool:
        return any(counts_as == phase for _, counts_as in self._spans)

    def is_the_loops_span(self, thread: int) -> bool:
        return thread == self.thread and not any(counts_as in _OPAQUE for _, counts_as in self._spans[:-1])

    def region_closed(self, name: str, took_s: float, now_s: float) -> None:
        if self._longest_region[0] < took_s <= now_s - self.began_s:
            self._longest_region = (took_s, name)

    def _unwind(self, name: str) -> None:
        """Closes a span, if we saw it open, and all within it, such as an optimizer that raised."""
        if depths := [depth for depth, (opened, _) in enumerate(self._spans) if opened == name]:
            del self._spans[depths[-1] :]

    def _end_step(self, thread: int, samples: float | None) -> None:
        self._steps += 1
        if self._steps > WARM_UP_STEPS and thread == self.thread:
            step_s, phases_s, batches = max(self._edge_s - self.began_s, 0.0), self._phases_s, self._batches
            pause = self._longest_region[1] if self._longest_region[0] > step_s / 2 else None
            if self._backwards and len(batches) > 2 * self._backwards + 2:  # batches that nothing was learnt from
                phases_s["other"] = phases_s.get("other", 0.0) + phases_s.pop("data", 0.0)
                pause = pause or "evaluation"
            self.log.add(step_s, phases_s, pause)
            self.samples += sum(batches[-self._backwards :]) if samples is None else samples
        elif self.first_s is None:
            self.first_s = self._edge_s
        self._begin_step(thread)

    def _begin_step(self, thread: int) -> None:
        if thread != self.thread:
            self.thread, self._spans[1:] = thread, []
        self.began_s = self._edge_s
        self._phases_s, self._batches, self._backwards, self._longest_region = {}, [], 0, (0.0, None)
