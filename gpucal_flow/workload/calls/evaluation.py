"""Finds an evaluation that has no DataLoader, between a training's steps."""

from gpucal_flow.workload.edges import EVALUATED
from gpucal_flow.workload.evaluation import MIN_BATCHES
from gpucal_flow.workload.tracker import Tracker


class EvaluationCalls:
    """Calls in a row of the model that is being trained, in eval mode and with autograd off."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._is_on = False
        self._calls, self._after_step, self._began_s = 0, 1, 0.0  # the model is known from the second step

    def interrupt(self) -> None:
        """At a fetch: the Timeline knows a loader's evaluation by itself."""
        self._is_on = False

    def began(self) -> None:
        if (step := self._tracker.count) != self._after_step:
            self._is_on = step > self._after_step + 1  # not in every step, as a policy's rollouts are
            self._calls, self._after_step, self._began_s = 0, step, self._tracker.clock()

    def ended(self) -> None:
        self._calls += 1
        if self._is_on and self._calls >= MIN_BATCHES:
            self._tracker.add_stamped(EVALUATED, self._began_s if self._calls == MIN_BATCHES else None)
