"""Turns the edges of a training loop into steps and phases. It knows nothing of torch, and has no clock.

Time belongs to the innermost span that is open, and otherwise to "other". The forward pass has no
edge of its own: it is whatever leads up to a backward pass, even inside an optimizer's closure.

On a GPU, time is the GPU's. An edge with a stamp happened when the GPU reached it. One without happened
no sooner than the host reached it, nor than the edge before. So a fetch, whose start is always stamped,
lasts for as long as the GPU had nothing queued.
"""

from collections import defaultdict, deque

from gpucal_flow.model.training import CHECKPOINT, EVALUATION, Region
from gpucal_flow.workload.edges import ENTER, EVALUATED, EXHAUSTED, LAST_LEAVE, LEAVE, REGION, RESTART, STEP, Edge
from gpucal_flow.workload.evaluation import Pass
from gpucal_flow.workload.regions import RegionLog
from gpucal_flow.workload.step_log import UNPLACED, WARM_UP_STEPS, StepLog

# What happens inside these is part of them: a loader within a loader, a recomputation's own backward pass.
_OPAQUE = ("data", "backward", CHECKPOINT)
MAX_MICRO_BATCHES = 4096


class Timeline:
    """Follows the thread that ended the last step. A prefetching thread's wait is not the loop's."""

    def __init__(self, now_s: float, thread: int) -> None:
        self.log = StepLog()
        self.samples = 0.0
        self.first_s: float | None = None
        self.batches, self.fetched_samples = 0, 0.0
        self.has_hidden_steps = False
        """A whole step was captured in a CUDA graph, whose replays have no edge but their fetch."""
        self.thread = thread
        self.began_s = self.edge_s = now_s
        self._spans = [("", "other")]  # the open ones: each one's name, and the phase that its time counts as
        self._steps = 0
        self._pauses = RegionLog()
        self._pass: Pass | None = None
        self._last_sources: set[int | None] = set()
        self._last_batches = 0
        # Of the step under way.
        self._phases_s: defaultdict[str, float] = defaultdict(float)
        self._batches: list[float] = []
        self._sources: set[int | None] = set()
        self._backwards, self._has_saved = 0, False
        self._longest_region: tuple[float, str | None] = (0.0, None)

    def replay(self, edges: deque[Edge]) -> None:
        """Up to the first edge that the GPU is not known to have reached."""
        spans = self._spans
        while edges:
            what, name, t_s, thread, detail, stamp = edge = edges.popleft()
            if stamp and stamp.t_s is None:
                edges.appendleft(edge)
                break
            phase = spans[-1][1]
            if what == ENTER:
                if thread != self.thread:
                    continue
                if phase in _OPAQUE:
                    spans.append((name, phase))
                    continue
                spans.append((name, name))
                if name == "backward":
                    phase = "forward"
            elif what == LEAVE:
                if thread != self.thread:
                    continue
                if spans[-1][0] == name:
                    spans.pop()
                else:
                    self._unwind(name)
                if spans[-1][1] in _OPAQUE:
                    continue
            elif what == LAST_LEAVE:
                if spans[-1][0] == name:
                    spans.pop()
            elif what != STEP:
                self._marked(edge)
                continue
            phases_s, since_s = self._phases_s, self.edge_s
            if t_s < since_s:
                t_s = since_s
            phases_s[phase] += t_s - since_s
            if stamp and stamp.t_s and stamp.t_s > t_s:
                # With no stamps between, any phase may have queued what the GPU was still at.
                phases_s[phase if stamp.weight else UNPLACED] += stamp.t_s - t_s
                t_s = stamp.t_s
            self.edge_s = t_s
            if what == ENTER:
                if self._pass or name != "optimizer":
                    self._entered(name, detail, phase)
            elif what != LEAVE:
                self._end_step(thread, detail, stamp.weight if stamp else 1.0)
            elif detail is not None:
                self._fetched(detail)
            elif phase == CHECKPOINT and self._steps:
                self._saved(since_s, t_s)

    @property
    def is_evaluating(self) -> bool:
        return bool(self._pass and self._pass.exhausted_s is None and self._is_last_an_evaluation(self._pass))

    def pauses(self, now_s: float, origin_s: float) -> list[Region]:
        """Evaluations and checkpoints, with the one under way, or that no step has followed."""
        pauses, last = self._pauses.copy(), self._pass
        if last and self._is_last_an_evaluation(last):
            pauses.add(EVALUATION, last.start_s, last.end_s(now_s if last.exhausted_s else self.edge_s))
        if last and last.saved_s:
            pauses.add(CHECKPOINT, *last.saved_s)
        if self._spans[-1][1] == CHECKPOINT and self._steps:
            pauses.open(CHECKPOINT, self.edge_s, 0)
        return pauses.regions(max(now_s, self.edge_s), 0, origin_s)

    def _marked(self, edge: Edge) -> None:
        what, name, t_s, thread, detail, stamp = edge
        if what == RESTART:
            self._begin_step(thread)
        elif what == REGION and self._longest_region[0] < detail <= t_s - self.began_s + self.log.usual_s:
            self._longest_region = (detail, name)
        elif what == EVALUATED and thread == self.thread and self._spans[-1][1] == "other":
            self._evaluated(detail, max(t_s, self.edge_s, (stamp and stamp.t_s) or 0))

    def _evaluated(self, began_s: float | None, end_s: float) -> None:
        if self._pass and self._pass.began_as and self._pass.exhausted_s is None:  # its loader will give it away
            return
        start_s = max(began_s or 0, self.edge_s)
        self._pauses.add(EVALUATION, start_s, end_s, is_new=began_s is not None)
        self._phases_s["other"] += start_s - self.edge_s
        self._phases_s[EVALUATION] += end_s - start_s
        self.edge_s = end_s

    def _entered(self, name: str, source: int | None, ended: str) -> None:
        if self._pass:
            if name == CHECKPOINT and self._pass.exhausted_s is None:
                return
            if name == "data" and self._pass.continues_with(source):
                self._pass.saved_s = None
                return
            may_be_learnt_from = name in ("backward", "optimizer") and self._pass.earlier_batches <= self._backwards
            self._end_pass(self._pass, ended, may_be_learnt_from)
        if name == "backward":
            self._backwards += 1
        elif name == "data":
            began_as = source if source is not None and source < 0 else None
            self._pass = Pass(source, self.edge_s, {**self._phases_s}, len(self._batches), began_as)

    def _fetched(self, samples: float) -> None:
        if not self._pass:
            return
        if samples == EXHAUSTED:
            self._pass.exhausted_s = self.edge_s
            return
        self._pass.batches += 1
        if len(self._batches) < MAX_MICRO_BATCHES:  # in inference no step ever ends
            self._batches.append(samples)

    def _saved(self, start_s: float, end_s: float) -> None:
        if self._pass:
            self._pass.saved_s = (self._pass.saved_s[0] if self._pass.saved_s else start_s, end_s)
        else:
            self._pauses.add(CHECKPOINT, start_s, end_s, is_new=not self._has_saved)
            self._has_saved = True

    def _end_pass(self, done: Pass, ended: str, may_be_learnt_from: bool) -> None:
        self._pass = None
        if done.saved_s:
            self._saved(*done.saved_s)
        is_one_batch = done.batches <= 1 and done.began_as is None  # as in nearly every step
        if is_one_batch or not self._is_evaluation(done, may_be_learnt_from=may_be_learnt_from):
            self._sources.add(done.source)
            return
        end_s = done.end_s(self.edge_s)
        self._pauses.add(EVALUATION, done.start_s, end_s)
        self._phases_s = phases_s = defaultdict(float, done.phases_s)
        phases_s[EVALUATION] += end_s - done.start_s
        if done.saved_s:
            phases_s[CHECKPOINT] += done.saved_s[1] - end_s
            end_s = done.saved_s[1]
        phases_s[ended] += self.edge_s - end_s
        del self._batches[done.earlier_batches :]

    def _is_evaluation(self, one: Pass, *, may_be_learnt_from: bool) -> bool:
        if not self._steps or (one.began_as is None and one.source in self._last_sources):
            return False
        return one.is_evaluation(may_be_learnt_from=may_be_learnt_from or self.has_hidden_steps)

    def _is_last_an_evaluation(self, last: Pass) -> bool:
        return self._is_evaluation(last, may_be_learnt_from=not last.is_whole and self._is_usual(last.batches))

    def _is_usual(self, batches: int) -> bool:
        return batches <= 2 * max(self._backwards, self._last_batches) + 2

    def _unwind(self, name: str) -> None:
        """Closes a span, if we saw it open, and all within it, such as an optimizer that raised."""
        if depths := [depth for depth, (opened, _) in enumerate(self._spans) if opened == name]:
            del self._spans[depths[-1] :]

    def _end_step(self, thread: int, samples: float | None, weight: float) -> None:
        if self._pass:
            self._end_pass(self._pass, "other", may_be_learnt_from=True)
        self._steps += 1
        if self._steps > WARM_UP_STEPS and thread == self.thread:
            step_s, batches = self.edge_s - self.began_s, self._batches
            phases_s: dict[str, float] = self._phases_s
            pause = self._longest_region[1] if self._longest_region[0] > step_s / 2 else None
            # An evaluation that no pass gave away: it shares the training's iterator, say.
            if len(batches) > self._last_batches > 0 and self._backwards and not self._is_usual(len(batches)):
                saving_s, batches, weight = phases_s.get(CHECKPOINT, 0.0), batches[-self._backwards :], 0.0
                phases_s = {CHECKPOINT: saving_s, EVALUATION: max(step_s - self.log.usual_s - saving_s, 0.0)}
            self.log.add(step_s, phases_s, pause, weight)
            fetched = sum(batches)
            self.samples += fetched if samples is None else samples
            self.batches, self.fetched_samples = self.batches + len(batches), self.fetched_samples + fetched
        elif self.first_s is None:
            self.first_s = self.edge_s
        self._begin_step(thread)

    def _begin_step(self, thread: int) -> None:
        if thread != self.thread:
            self.thread, self._spans[1:] = thread, []
        self.began_s, self._pass = self.edge_s, None
        self._last_sources, self._last_batches = self._sources, len(self._batches)
        self._phases_s, self._batches, self._sources = defaultdict(float), [], set()
        self._backwards, self._has_saved, self._longest_region = 0, False, (0.0, None)
