"""Follows a process's model calls: as an inference until anything learns, and from then on as a training's."""

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from gpucal_flow.model.set_up import SetUp
from gpucal_flow.model.training import Rank
from gpucal_flow.util.errors import describe
from gpucal_flow.workload import batches, internals
from gpucal_flow.workload.calls.evaluation import EvaluationCalls
from gpucal_flow.workload.calls.hook import ModelCall, call_hook
from gpucal_flow.workload.calls.inference import InferenceWatch
from gpucal_flow.workload.calls.models import CalledModels
from gpucal_flow.workload.gpu import TrainingGpu
from gpucal_flow.workload.observer import Observer
from gpucal_flow.workload.shapes import ShapeLog
from gpucal_flow.workload.tracker import Tracker

# What a call is for.
_INFERRING, _EVALUATING, _TRAINING = "inferring", "evaluating", "training"


class CallWatch:
    """A fault here costs the batches, and leaves a training's steps alone."""

    def __init__(
        self,
        torch: Any,
        tracker: Tracker,
        gpu: TrainingGpu,
        observer: Observer,
        shapes: ShapeLog,
        start_reporting: Callable[[], None],
    ) -> None:
        self.seeks_models = True
        self.gap: str | None = None
        self._torch, self._tracker, self._gpu, self._shapes = torch, tracker, gpu, shapes
        self._start_reporting = start_reporting
        self._is_on = self._has_fetched = False
        self._models = CalledModels(torch)
        self._inference = InferenceWatch(torch, tracker, gpu, observer, shapes)
        self._evaluation = EvaluationCalls(tracker)
        self._trained: Callable[[], Any] = lambda: None
        self._noted_step = -1

    def start(self) -> None:
        if not self._is_on and not self.gap:
            self._is_on = True
            self._guarded(lambda: call_hook(self._torch).add(self))

    def stop(self) -> None:
        if self._is_on:
            self._is_on = False
            self._inference.close()
            self._guarded(lambda: call_hook(self._torch).remove(self))

    def learning_began(self) -> None:
        """At the first backward pass or optimizer step. The calls before it were no inference."""
        self.seeks_models, self.gap = False, None
        self._inference.close()
        self._gpu.restart()
        self._tracker.catch_up()
        self._tracker.batches = None
        if self._is_on:
            call_hook(self._torch).place()

    def batch_fetched(self, iterator: Any, samples: int) -> None:
        self._has_fetched = True
        if self.seeks_models:
            self._inference.batch_fetched(iterator, samples)
        else:
            self._evaluation.interrupt()

    def call_began(self, call: ModelCall) -> Any:
        return self._guarded(self._began, call)

    def wants_call(self, module: Any, caller: FrameType) -> bool:
        if not self._torch.is_grad_enabled():
            return self._is_evaluating(module)
        if self._has_fetched and module is self._trained():  # the usual step, which has nothing new
            self._noted_step = self._tracker.count
        else:
            self._guarded(self._note_training_call, module, caller)
        return False

    def call_prefilled(self) -> None:
        if self.seeks_models and self._is_on:
            self._guarded(self._inference.call_prefilled)

    def call_ended(self, call: ModelCall, token: Any) -> None:
        purpose, detail = token
        if purpose is _EVALUATING:
            self._guarded(self._evaluation.ended)
        elif purpose is _INFERRING and self.seeks_models and self._is_on:
            self._guarded(self._inference.call_ended, call, detail)

    def read_gpu(self) -> None:
        self._inference.read_gpu()

    def set_up(self) -> SetUp | None:
        """None unless it is an inference."""
        return self._inference.set_up() if self.seeks_models and self._inference.is_inference else None

    def describe(self, rank: Rank) -> Rank:
        return self._inference.describe(rank) if self.seeks_models and self._inference.is_inference else rank

    def _began(self, call: ModelCall) -> tuple[str, Any] | None:
        torch, module = self._torch, call.module
        if (self.seeks_models and torch.utils.data.get_worker_info()) or not (model := self._models.of(module)):
            return None
        if self.seeks_models:
            if model.weight().device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return None
            self._start_reporting()
            return _INFERRING, self._inference.call_began(call, model)
        if not call.is_generation and self._is_evaluating(module):
            self._evaluation.began()
            return _EVALUATING, None
        return _TRAINING, None

    def _is_evaluating(self, module: Any) -> bool:
        return module is self._trained() and not module.training and not self._torch.is_grad_enabled()

    def _note_training_call(self, module: Any, caller: FrameType) -> None:
        """The first model to be called after a step is the one that is trained. Without a loader, it has the batch."""
        if self._noted_step != self._tracker.count:
            if module is not self._trained():
                if not self._models.of(module):
                    return
                self._trained = weakref.ref(module)
            self._noted_step = self._tracker.count
        is_a_batch = not self._has_fetched and module is self._trained() and not internals.is_being_traced(self._torch)
        if is_a_batch and (shape := batches.shape_of(internals.arguments_of_call(caller), self._torch.Tensor)):
            self._shapes.add(shape)

    def _guarded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except internals.FAULTS as error:
            self.stop()
            if self.seeks_models:
                self.gap = f"the model's calls could not be followed ({describe(error)})"
                self._start_reporting()
