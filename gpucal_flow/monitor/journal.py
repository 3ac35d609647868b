"""The run's history, which stays in the step so that it outlives any sampler."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pickle import PickleBuffer
from typing import TypeVar, cast

from gpucal_flow.monitor.checkpoint import Checkpoint
from gpucal_flow.monitor.delegate import Delegate, Request
from gpucal_flow.monitor.wire import unpack
from gpucal_flow.record.errors import describe
from gpucal_flow.record.model import Event
from gpucal_flow.record.recorder import Recorder

_T = TypeVar("_T")
# Lines since the checkpoint are folded again at the step's end. This is about 90 s of eight GPUs at 1 Hz.
_CHECKPOINT_BYTES = 256 * 1024
# More than this piles up only if nobody asks, as when the card's storage is stuck.
_MOST_BYTES = 4 * 1024 * 1024


@dataclass
class _Loan:
    """A history that a sampler folds for us, and all that it takes to do without that sampler."""

    delegate: Delegate
    checkpoint: Checkpoint
    lines: list[bytes] = field(default_factory=list)
    """Since the checkpoint."""
    sent: int | None = None
    """How many of those the sampler has; None until it has the checkpoint."""

    def size(self) -> int:
        return sum(map(len, self.lines))

    def replayed(self) -> Recorder:
        recorder = self.checkpoint.opened()
        for lines in self.lines:
            try:
                _fold(recorder, lines)
            except Exception as error:  # noqa: BLE001
                detail = f"some readings could not be used ({describe(error)})"
                recorder.add(Event(recorder.last_gpu_reading_s or 0.0, "monitor-error", detail))
        return recorder


class Journal:
    """Folds a sampler's lines as they come or, while the history is on loan, only keeps them."""

    def __init__(self, recorder: Recorder) -> None:
        self._history: Recorder | _Loan = recorder
        self._changed = threading.Condition()

    def add(self, lines: bytes) -> None:
        with self._changed:
            if isinstance(self._history, _Loan) and self._history.size() < _MOST_BYTES:
                self._history.lines.append(lines)
            else:
                _fold(self._taken_back(), lines)
            self._changed.notify_all()

    def apply(self, action: Callable[[Recorder], _T]) -> _T:
        """Read or change the history in this process, which ends any loan."""
        with self._changed:
            self._changed.notify_all()
            return action(self._taken_back())

    def end_loan(self) -> None:
        with self._changed:
            self._taken_back()

    def wait_for(self, condition: Callable[[Recorder], bool], timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: condition(self._taken_back()), timeout_s)

    def ask(self, question: Callable[[Recorder], _T], delegate: Delegate | None) -> _T:
        """As `apply`, but in the sampler if it will answer. For one thread only, and a question that pickles."""
        if delegate is None or not delegate.is_open:
            return self.apply(question)
        with self._changed:
            if not isinstance(self._history, _Loan) or self._history.delegate is not delegate:
                self._history = _Loan(delegate, Checkpoint.of(self._taken_back()))
            loan = self._history
            count, checkpoint = len(loan.lines), loan.checkpoint if loan.sent is None else None
            unsent = [PickleBuffer(lines) for lines in loan.lines[loan.sent :]]
            request = Request(checkpoint, unsent, question, loan.size() > _CHECKPOINT_BYTES)
        if (reply := delegate.ask(request)) is None:
            return self.apply(question)
        with self._changed:
            if reply.checkpoint:
                loan.checkpoint, loan.lines, loan.sent = reply.checkpoint, loan.lines[count:], 0
            else:
                loan.sent = count
        return cast(_T, reply.answer)

    def _taken_back(self) -> Recorder:
        if isinstance(self._history, _Loan):
            self._history = self._history.replayed()
        return self._history


def _fold(recorder: Recorder, lines: bytes) -> None:
    for message in unpack(lines):
        recorder.add(message)
