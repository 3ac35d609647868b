"""Finds the batches of a loop that does not learn, and counts what goes through them."""

import contextlib
import threading
import weakref
from dataclasses import replace
from typing import Any, NamedTuple

from gpucal_flow.model.set_up import SetUp
from gpucal_flow.model.training import Inference, Rank
from gpucal_flow.workload import batches, internals
from gpucal_flow.workload.calls.hook import ModelCall
from gpucal_flow.workload.calls.inputs import generated_by, inputs_of
from gpucal_flow.workload.calls.models import CalledModel
from gpucal_flow.workload.calls.padding import PaddingLog
from gpucal_flow.workload.calls.readback import Readback
from gpucal_flow.workload.calls.reloads import ReloadLog
from gpucal_flow.workload.calls.set_up import InferenceObserver, users_place
from gpucal_flow.workload.calls.timeline import LOADING, Arrival, BatchTimeline
from gpucal_flow.workload.edges import CALLED, PREFILLED, RETURNED
from gpucal_flow.workload.gpu import TrainingGpu
from gpucal_flow.workload.observer import Observer
from gpucal_flow.workload.patching import Function, patch
from gpucal_flow.workload.shapes import ShapeLog
from gpucal_flow.workload.tracker import Tracker

MAX_CALLS_A_BATCH = 4096
# Up to this many batches in training mode with a graph may be a first step's, whose backward pass is yet to come.
MAX_BEFORE_BACKWARD = 3


class _Batch(threading.local):
    """The one under way on this thread."""

    def __init__(self) -> None:
        self.calls: dict[tuple[object, int], CalledModel] = {}
        self.fetched: int | None = None
        """The size of a batch that was fetched since the last call."""
        self.loader: tuple[weakref.ref[Any], int] | None = None
        """The iterator that this batch alone was fetched from, and its size."""
        self.has_graph = False

    def is_same_fetch(self, items: int) -> bool:
        """Whether a call on so many items is one more on the fetched batch, as in augmenting, decoding or denoising."""
        return self.loader is not None and self.loader[1] == items and self.loader[0]() is not None


class _Open(NamedTuple):
    model: CalledModel
    device: Any
    items: int | None
    prompt_length: int


class InferenceWatch:
    """A batch begins with a fetch, or with a new iteration: a model is called from where it was in this batch."""

    def __init__(self, torch: Any, tracker: Tracker, gpu: TrainingGpu, observer: Observer, shapes: ShapeLog) -> None:
        self._torch, self._tracker, self._gpu, self._shapes = torch, tracker, gpu, shapes
        self._observer = InferenceObserver(torch, observer)
        self._readback = Readback(torch.cuda)
        self._padding, self._reloads = PaddingLog(self._readback), ReloadLog(torch, self._readback)
        self._timeline = BatchTimeline(tracker.clock())
        self._batch = _Batch()
        self._lock = threading.RLock()
        self._undo = contextlib.ExitStack()
        self._count = self._items = self._input_tokens = self._new_tokens = 0
        self._with_graph = self._as_if_training = 0
        self._differentiates = False
        self._returned_s = tracker.clock()
        self._built_at: str | None = None

    @property
    def is_inference(self) -> bool:
        if not self._count or self._observer.is_about_to_train:
            return False
        may_learn = self._differentiates or self._tracker.is_by_hand or self._as_if_training <= MAX_BEFORE_BACKWARD
        return not (self._as_if_training and may_learn)

    def batch_fetched(self, iterator: Any, samples: int) -> None:
        batch = self._batch
        batch.loader, batch.fetched = (weakref.ref(iterator), samples) if batch.fetched is None else None, samples
        self._observer.batch_fetched(iterator)

    def call_began(self, call: ModelCall, model: CalledModel) -> _Open:
        weight, inputs = model.weight(), inputs_of(call, model.argument_names, self._torch)
        tokens = 0 if inputs.token_ids is None else inputs.token_ids.numel()
        with self._lock:
            if self._tracker.batches is None:
                self._start()
            now_s, device = self._tracker.clock(), weight.device
            is_timed = self._gpu.follow_call(device)
            items = self._items_if_first(call, model, inputs.items, inputs.shape)
            gap = "data" if is_timed and model.calls else "other"
            if not model.calls or model.version != internals.version_of(weight):
                place = self._built_at or users_place()
                gap = LOADING if self._reloads.is_a_later_load(call.module, now_s - self._returned_s, place) else gap
            self._readback.read()
            if inputs.mask is not None:
                self._padding.add(inputs.mask, now_s)
            model.calls += 1
            call.is_inspected |= model.calls & (model.calls - 1) == 0  # the 1st, 2nd, 4th and so on
            self._input_tokens += tokens
            self._tracker.add_stamped(CALLED, Arrival(items, tokens, gap))
        return _Open(model, device, items, inputs.token_ids.shape[1] if tokens else 0)

    def call_prefilled(self) -> None:
        with self._lock:
            self._tracker.add_stamped(PREFILLED)

    def call_ended(self, call: ModelCall, opened: _Open) -> None:
        generated = generated_by(call, opened.prompt_length, self._torch) if call.is_generation else None
        with self._lock:
            self._gpu.follow_call(opened.device)
            self._tracker.add_stamped(RETURNED, generated)
            if (weight := opened.model.weight()) is not None:
                opened.model.version = internals.version_of(weight)
            if call.has_returned:
                self._count_call(call, opened)
                self._new_tokens += generated[1] if generated else 0
            if call.is_inspected:
                self._observer.inspect(call, opened.device)
            self._returned_s, self._built_at = self._tracker.clock(), None

    def read_gpu(self) -> None:
        self._readback.read()

    def close(self) -> None:
        """It takes no lock, which a fork may have inherited held."""
        self._undo.close()
        self._readback.close()

    def set_up(self) -> SetUp:
        return self._observer.set_up(autograd=2 * self._with_graph > self._count and not self._differentiates)

    def describe(self, rank: Rank) -> Rank:
        """Steps that the user marks stay as they are."""
        timeline, padding_share = self._timeline, self._padding.share()
        rank = rank if self._tracker.is_by_hand else self._tracker.rank_of(timeline, self._count)
        real_share, total_s = 1 - (padding_share or 0), timeline.log.total_s
        tokens = round(self._input_tokens * real_share) + self._new_tokens
        timed_tokens = timeline.input_tokens * real_share + timeline.new_tokens
        if not total_s and (total_s := timeline.whole_s):  # too few batches to leave out the warm-up
            timed_tokens = tokens
            if not self._tracker.is_by_hand:
                rank = replace(rank, samples_per_s=round(self._items / total_s, 3) or None)
        inference = Inference(
            has_marked_steps=self._tracker.is_by_hand,
            items=self._items,
            tokens=tokens or None,
            tokens_per_s=round(timed_tokens / total_s, 3) if timed_tokens and total_s else None,
            padding_share=None if padding_share is None else round(padding_share, 4),
            padded_length=self._padding.only_length(),
            place=self._observer.place,
            generation=timeline.generation(real_share),
            reloads=self._reloads.describe(timeline.loading_s),
        )
        return replace(rank, kind="inference", inference=inference)

    def _start(self) -> None:
        self._tracker.batches = self._timeline
        if owner := internals.owner_of(*internals.DIFFERENTIATE):
            patch(self._undo, owner, internals.DIFFERENTIATE[2], self._wrap_differentiate)
        is_under_compiler = internals.is_under_compiler(self._torch)

        def being_built(*_: Any) -> None:
            if not is_under_compiler() and self._built_at is None:
                self._built_at = users_place() or ""

        def wrap_unpickle(original: Function) -> Function:
            def wrapper(module: Any, state: Any) -> Any:
                being_built()
                return original(module, state)

            return wrapper

        register = self._torch.nn.modules.module.register_module_parameter_registration_hook
        self._undo.callback(register(internals.never_compiled(being_built)).remove)
        patch(self._undo, self._torch.nn.Module, "__setstate__", wrap_unpickle)

    def _wrap_differentiate(self, original: Function) -> Function:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            self._differentiates = True
            return original(*arguments, **options)

        return wrapper

    def _items_if_first(self, call: ModelCall, model: CalledModel, items: int, shape: Any) -> int | None:
        """The size of the batch that this call begins, or None if it goes on with one."""
        batch, key = self._batch, (call.site, id(model))
        calls, fetched, batch.fetched = batch.calls, batch.fetched, None
        is_next_iteration = key in calls and not batch.is_same_fetch(items)
        is_first = fetched is not None or is_next_iteration or not 0 < len(calls) < MAX_CALLS_A_BATCH
        is_first, model.was_training = is_first or model.was_training != call.module.training, call.module.training
        if not is_first and not model.calls:  # a model for each batch, and not an ensemble's first round
            is_first = self._built_at is not None or next(iter(calls.values())).weight() is None
        if is_first:
            if not batch.has_graph:
                self._as_if_training = 0
            calls.clear()
            batch.has_graph = False
            if shape and fetched is None:
                self._shapes.add(shape)
        calls[key] = model
        return (items or fetched or 0) if is_first else None

    def _count_call(self, call: ModelCall, opened: _Open) -> None:
        torch, batch = self._torch, self._batch
        if opened.items is not None:
            self._count, self._items = self._count + 1, self._items + opened.items
            self._observer.batch_began(opened.items)
            self._gpu.batch_ended(self._count)
        outputs = batches.tensors_in(call.output, torch.Tensor) if torch.is_grad_enabled() else ()
        if not batch.has_graph and any(output.requires_grad for output in outputs):
            batch.has_graph = True
            self._with_graph += 1
            self._as_if_training += call.module.training
