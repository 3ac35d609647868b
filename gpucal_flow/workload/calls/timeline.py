"""Turns the edges of an inference loop into batches and phases. It knows nothing of torch, and has no clock.

A batch lasts from the end of the last one's calls to the end of its own. Time is the GPU's, as in a training's
Timeline, so the gap before a call is only the time in which the GPU had nothing of the last one's left.
"""

from collections import Counter, defaultdict, deque
from typing import NamedTuple

from gpucal_flow.model.training import Generation
from gpucal_flow.workload.edges import CALLED, ENTER, PREFILLED, RETURNED, Edge
from gpucal_flow.workload.step_log import WARM_UP_STEPS, StepLog

LOADING = "loading"
_QUEUED = "queued"  # work on the GPU that was launched outside any call


class Arrival(NamedTuple):
    """The detail of a CALLED edge."""

    items: int | None
    """None if the call goes on with the batch under way."""
    tokens: int
    gap: str
    """What the time before it was for, if no fetch says so: "data", "other" or LOADING."""


class BatchTimeline:
    def __init__(self, now_s: float) -> None:
        self.log = StepLog()
        self.first_s: float | None = None
        self.began_s = self._edge_s = now_s
        self.loading_s = 0.0
        self.whole_s = 0.0
        """From the first call to the last return."""
        self._first_call_s: float | None = None
        # Of the timed batches.
        self.samples = 0.0
        self.input_tokens = self.new_tokens = 0
        self._batches = self._fetches = 0
        self._thread: int | None = None
        self._calls: dict[int, tuple[float, int, float | None]] = {}  # by thread: its start, tokens, end of prefill
        self._gap_s: defaultdict[str, float] = defaultdict(float)
        self._generation: Counter[str] = Counter()
        self._prefill_s = self._decode_s = 0.0
        # Of the batch under way.
        self._phases_s = {"data": 0.0, "forward": 0.0, "other": 0.0}
        self._items = self._input_tokens = self._new_tokens = 0

    def replay(self, edges: deque[Edge]) -> deque[Edge]:
        """Up to the first edge that the GPU is not known to have reached. Returns those that a training has too."""
        others: deque[Edge] = deque()
        while edges:
            what, name, t_s, thread, detail, stamp = edge = edges.popleft()
            if stamp and stamp.t_s is None:
                edges.appendleft(edge)
                break
            if what not in (CALLED, PREFILLED, RETURNED):
                others.append(edge)
                if name != "data" or thread != self._thread:  # a prefetching thread's wait is not the loop's
                    continue
            self._advance(t_s, (stamp.t_s or 0.0) if stamp else 0.0)
            if what == CALLED:
                self._called(thread, detail)
            elif what == RETURNED:
                self._returned(thread, detail)
            elif what == PREFILLED:
                if call := self._calls.get(thread):
                    self._calls[thread] = (*call[:2], self._edge_s)
            else:
                self._fetches = max(self._fetches + (1 if what == ENTER else -1), 0)
        return others

    def generation(self, real_share: float) -> Generation | None:
        """`real_share` is that of the prompts which is no padding."""
        if not (counts := self._generation):
            return None
        decoded = counts["new_tokens"] - counts["sequences"]  # the first token of each comes from the prefill
        return Generation(
            calls=counts["calls"],
            prefill_s=round(self._prefill_s, 6),
            decode_s=round(self._decode_s, 6),
            prompt_tokens=round(counts["prompt_tokens"] * real_share),
            new_tokens=counts["new_tokens"],
            decode_tokens_per_s=round(decoded / self._decode_s, 3) if decoded > 0 and self._decode_s else None,
        )

    def _advance(self, host_s: float, gpu_s: float) -> None:
        since_s = self._edge_s
        host_s = max(host_s, since_s)
        self._edge_s = max(host_s, gpu_s)
        if self._calls:
            self._phases_s["forward"] += self._edge_s - since_s
        else:
            self._gap_s["data" if self._fetches else "other"] += host_s - since_s
            self._gap_s[_QUEUED] += self._edge_s - host_s

    def _called(self, thread: int, arrival: Arrival) -> None:
        gap_s, self._gap_s = self._gap_s, defaultdict(float)
        if self._first_call_s is None:
            self._first_call_s = self._edge_s
        if arrival.items is not None:
            self._end_batch()
            self._items = arrival.items
        is_for_data = arrival.gap == "data" and arrival.items is not None and "data" not in gap_s
        self._phases_s["data" if is_for_data else "other"] += gap_s["other"]
        self._phases_s["data"] += gap_s["data"]
        self._phases_s["other"] += gap_s[_QUEUED]
        if arrival.gap == LOADING:
            self.loading_s += gap_s["other"]
        self._input_tokens += arrival.tokens
        self._thread, self._calls[thread] = thread, (self._edge_s, arrival.tokens, None)

    def _returned(self, thread: int, generated: tuple[int, int] | None) -> None:
        self.began_s, self.first_s = self._edge_s, self.first_s or self._edge_s
        self.whole_s = self._edge_s - (self._first_call_s or 0.0)
        if (call := self._calls.pop(thread, None)) is None or not generated:
            return
        (start_s, prompt_tokens, prefilled_s), (sequences, new_tokens) = call, generated
        self._new_tokens += new_tokens
        if prefilled_s is not None:
            self._generation.update(calls=1, prompt_tokens=prompt_tokens, sequences=sequences, new_tokens=new_tokens)
            self._prefill_s += prefilled_s - start_s
            self._decode_s += self._edge_s - prefilled_s

    def _end_batch(self) -> None:
        """Only the next one shows that a batch is over, so the last is never timed."""
        if self._batches > WARM_UP_STEPS:
            self.log.add(sum(self._phases_s.values()), self._phases_s, None, 1.0)
            self.samples += self._items
            self.input_tokens += self._input_tokens
            self.new_tokens += self._new_tokens
        self._batches += 1
        self._phases_s = {"data": 0.0, "forward": 0.0, "other": 0.0}
        self._input_tokens = self._new_tokens = 0
