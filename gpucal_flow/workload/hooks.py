"""The edges of a PyTorch loop: fetching a batch, the backward pass, the optimizer's step and saving a checkpoint.

The Hugging Face Trainer and Lightning go through the same ones. torch is handed to us; we never import it.
The wrappers queue their edges themselves, because a call of `Tracker.enter` would cost as much again.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from threading import get_ident
from typing import Any

from gpucal_flow.model.set_up import SetUp
from gpucal_flow.model.training import CHECKPOINT, Rank
from gpucal_flow.util.errors import describe
from gpucal_flow.workload import internals
from gpucal_flow.workload.batches import shape_of
from gpucal_flow.workload.edges import ENTER, EXHAUSTED, LAST_LEAVE, LEAVE, NEW_PASS, NEW_PASS_WITHOUT_GRAD
from gpucal_flow.workload.gpu import TrainingGpu
from gpucal_flow.workload.observer import Observer
from gpucal_flow.workload.patching import Function, patch
from gpucal_flow.workload.shapes import ShapeLog
from gpucal_flow.workload.stepping import IN_BACKWARD, Stepping
from gpucal_flow.workload.tracker import MAX_QUEUED, Tracker

_hidden = functools.partial(internals.hidden_from_compiler, recursive=True)


class TorchHooks:
    def __init__(self, torch: Any, tracker: Tracker, start_reporting: Callable[[], None]) -> None:
        """`start_reporting` is called when there is first something to report: a model's call, a step, or a gap."""
        from gpucal_flow.workload.calls.watch import CallWatch  # a task without torch need not import it

        self._gap: str | None = None
        self.observer = Observer(torch)
        self._torch = torch
        self._tracker = tracker
        self._start_reporting = start_reporting
        self._undo = contextlib.ExitStack()
        self._is_on = False
        self._gpu = TrainingGpu(torch, tracker)
        self._inspected: int | None = None
        self._rank: int | None = None
        self._stepping = Stepping()
        self._shapes = ShapeLog()
        self._calls = CallWatch(torch, tracker, self._gpu, self.observer, self._shapes, start_reporting)
        self._optimizer_depth = 0
        self._stepped_in_backward: Any = None
        self._unpatched_savers = list(internals.SAVERS)
        self._modules_loaded = 0

    @property
    def gap(self) -> str | None:
        """Why phases are missing."""
        return self._gap or self._calls.gap

    @property
    def set_up(self) -> SetUp:
        return self._calls.set_up() or self.observer.set_up

    def install(self) -> None:
        """Call again once the compiler has loaded: on an old torch, we can hide from it only then."""
        if self._gap:
            return
        self._undo.close()
        self._is_on = True
        try:
            self._install()
        except internals.FAULTS as error:
            self._disable(error)
            self._undo.close()
        else:
            self._calls.start()

    def remove(self) -> None:
        with contextlib.suppress(*internals.FAULTS):
            self.observer.end()
        self._is_on = False
        self._undo.close()
        self._calls.stop()
        self._gpu.close()

    def read_gpu(self) -> None:
        with contextlib.suppress(*internals.FAULTS):
            self._gpu.read()
            self._calls.read_gpu()

    def step_marked(self) -> None:
        """After `gc.step()`."""
        if self._inspected is None:
            self._guarded(self._gpu.follow_current_device)
        self._guarded(self._gpu.step_ended)

    def describe(self, rank: Rank) -> Rank:
        flops = self.observer.flops_per_sample() * self._tracker.samples_a_step()
        rank = self._calls.describe(rank)
        rank = replace(rank, rank=self._rank, flops_per_step=flops or None, batch_shapes=self._shapes.describe())
        rank = self._gpu.describe(rank)
        return replace(rank, phases_s={}) if self.gap else rank

    def _install(self) -> None:
        torch, optimizers = self._torch, internals.optimizer_module()
        self._backward_pass_id = internals.backward_pass_id(torch)
        self._unpatched_savers, self._modules_loaded = list(internals.SAVERS), 0
        loader = torch.utils.data.DataLoader
        patch(self._undo, loader, "__init__", self._wrap_loader_init)
        patch(self._undo, loader, "__iter__", functools.partial(self._wrap_fetch, starts_a_pass=True))
        patch(self._undo, internals.loader_iterator_class(), "__next__", self._wrap_fetch)
        patch(self._undo, torch.autograd, "backward", self._wrap_backward)
        for register, hook in (
            (optimizers.register_optimizer_step_pre_hook, self._optimizer_began),
            (optimizers.register_optimizer_step_post_hook, self._optimizer_ended),
        ):
            self._undo.callback(register(_hidden(hook)).remove)

    def _patch_savers(self) -> None:
        """Those of the libraries that the work has loaded by now."""
        self._modules_loaded = len(sys.modules)
        for saver in self._unpatched_savers[:]:
            if owner := internals.owner_of(*saver):
                self._unpatched_savers.remove(saver)
                patch(self._undo, owner, saver[2], self._wrap_save)

    def _wrap_loader_init(self, original: Function) -> Function:
        guarded = _hidden(self._guarded)

        def wrapper(loader: Any, /, *arguments: Any, **options: Any) -> None:
            original(loader, *arguments, **options)
            guarded(self.observer.loader_made, loader)

        return wrapper

    def _wrap_fetch(self, original: Function, starts_a_pass: bool = False) -> Function:
        tracker, edges, clock, guarded = self._tracker, self._tracker.edges, self._tracker.clock, _hidden(self._guarded)
        is_grad_enabled, count_samples = self._torch.is_grad_enabled, _hidden(self._samples_in)

        def wrapper(loader: Any, /) -> Any:
            if not self._is_on:
                return original(loader)
            source = (NEW_PASS if is_grad_enabled() else NEW_PASS_WITHOUT_GRAD) if starts_a_pass else id(loader)
            gpu, samples = tracker.gpu, None
            edges.append((ENTER, "data", clock(), get_ident(), source, guarded(gpu.stamp) if gpu else None))
            try:
                result = original(loader)
                if not starts_a_pass:
                    samples = count_samples(result, loader)
                return result
            except StopIteration:
                samples = EXHAUSTED
                raise
            finally:
                stamp = guarded(gpu.stamp) if gpu and gpu.weight else None
                edges.append((LEAVE, "data", clock(), get_ident(), samples, stamp))
                if len(edges) > MAX_QUEUED:
                    guarded(tracker.catch_up)

        return wrapper

    def _wrap_backward(self, original: Function) -> Function:
        tracker, edges, clock, guarded = self._tracker, self._tracker.edges, self._tracker.clock, _hidden(self._guarded)

        def wrapper(*arguments: Any, **options: Any) -> Any:
            if not self._is_on:
                return original(*arguments, **options)
            if self._calls.seeks_models:
                guarded(self._calls.learning_began)
            if self.observer.is_watching and arguments:
                guarded(self.observer.backward_began, arguments[0])
            gpu = tracker.gpu if tracker.gpu and tracker.gpu.weight else None
            edges.append((ENTER, "backward", clock(), get_ident(), None, guarded(gpu.stamp) if gpu else None))
            try:
                return original(*arguments, **options)
            finally:
                edges.append((LEAVE, "backward", clock(), get_ident(), None, guarded(gpu.stamp) if gpu else None))
                self._stepping.has_new_gradients = True
                if self._stepped_in_backward or len(edges) > MAX_QUEUED:
                    guarded(self._after_backward)

        return wrapper

    def _wrap_save(self, original: Function) -> Function:
        tracker, guarded = self._tracker, _hidden(self._guarded)

        def wrapper(*arguments: Any, **options: Any) -> Any:
            guarded(tracker.enter, CHECKPOINT)
            try:
                return original(*arguments, **options)
            finally:
                guarded(tracker.leave, CHECKPOINT)

        return wrapper

    def _guarded(self, function: Function, *arguments: Any) -> Any:
        try:
            return function(*arguments) if self._is_on else None
        except internals.FAULTS as error:
            self._disable(error)

    def _disable(self, error: Exception) -> None:
        self._is_on, self._tracker.gpu = False, None
        self._calls.stop()
        self._gap = f"this torch could not be followed ({describe(error)})"
        self._start_reporting()

    def _samples_in(self, batch: Any, iterator: Any) -> int:
        try:
            observer = self.observer
            if shape := shape_of(batch, self._torch.Tensor):
                self._shapes.add(shape)
            samples = (int(shape[0]) if shape else 0) or internals.loader_batch_size(iterator)
            self._calls.batch_fetched(iterator, samples)
            if observer.is_watching:
                observer.batch_fetched(iterator, batch, samples)
            if observer.flops_per_token:
                observer.count_tokens(batch, samples)
        except internals.FAULTS as error:
            self._disable(error)
            return 0
        return samples

    def _after_backward(self) -> None:
        if self._stepped_in_backward and self._backward_pass_id() < 0:
            optimizer, self._stepped_in_backward = self._stepped_in_backward, None
            if self._stepping.ends_a_step(IN_BACKWARD):
                if not self._tracker.is_by_hand:
                    self._tracker.end_step()
                self._after_a_step(optimizer)
        if len(self._tracker.edges) > MAX_QUEUED:
            self._tracker.catch_up()

    def _optimizer_began(self, optimizer: Any, arguments: Any, options: Any) -> None:
        tracker = self._tracker
        if self._calls.seeks_models:
            self._guarded(self._calls.learning_began)
        if self._backward_pass_id() >= 0:
            self._stepped_in_backward = optimizer
            return
        if self._optimizer_depth:
            if self._guarded(internals.open_optimizer_steps) != 1:
                self._optimizer_depth += 1
                return
            self._guarded(tracker.leave, "optimizer")  # the last one raised
        self._optimizer_depth, gpu = 1, tracker.gpu
        stamp = self._guarded(gpu.stamp) if gpu and gpu.weight else None
        tracker.edges.append((ENTER, "optimizer", tracker.clock(), get_ident(), None, stamp))

    def _optimizer_ended(self, optimizer: Any, arguments: Any, options: Any) -> None:
        if self._stepped_in_backward and self._backward_pass_id() >= 0:
            return
        if self._optimizer_depth > 1:
            self._optimizer_depth -= 1
            return
        self._optimizer_depth, tracker = 0, self._tracker
        leads = self._is_on and self._stepping.ends_a_step(id(optimizer))
        if leads and not tracker.is_by_hand:
            tracker.count += 1
            stamp = self._guarded(tracker.gpu.end_step, tracker.count) if tracker.gpu else None
            tracker.edges.append((LAST_LEAVE, "optimizer", tracker.clock(), get_ident(), None, stamp))
            if len(tracker.edges) > MAX_QUEUED:
                self._guarded(tracker.catch_up)
        else:
            self._guarded(tracker.leave, "optimizer")
        is_new = self._inspected != id(optimizer) or len(sys.modules) != self._modules_loaded
        if leads and (tracker.gpu or is_new or self.observer.is_watching):
            self._guarded(self._after_a_step, optimizer)

    def _after_a_step(self, optimizer: Any) -> None:
        if self.observer.is_watching:
            self.observer.end()
        if self._inspected != id(optimizer) and not (self._inspected and self._tracker.gpu):
            self._inspect_optimizer(optimizer)
        if len(sys.modules) != self._modules_loaded:
            self._patch_savers()
        if not self._tracker.is_by_hand:
            self._gpu.step_ended()

    def _inspect_optimizer(self, optimizer: Any) -> None:
        """The first optimizer, and then the first on a GPU: a smoke test on the CPU may come before the real job."""
        self._start_reporting()
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        if (weight := next(weights, None)) is None:
            return
        is_first, self._inspected, device = (
            self._inspected is None,
            id(optimizer),
            self._gpu.follow_weights(weight.device),
        )
        if is_first or device.type == "cuda":
            self.observer.begin(optimizer, device)
            self._rank = self._torch.distributed.get_rank() if self.observer.set_up.backend else None
