"""The three edges of a PyTorch loop: fetching a batch, the backward pass and the optimizer's step.

The Hugging Face Trainer and Lightning go through the same three. torch is handed to us; we never import it.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from threading import get_ident
from typing import Any

from gpucal_flow.record.errors import describe
from gpucal_flow.record.training import Rank
from gpucal_flow.training import internals
from gpucal_flow.training.cuda import Allocator, CudaClock
from gpucal_flow.training.observer import Observer
from gpucal_flow.training.timeline import ENTER, LAST_LEAVE, LEAVE
from gpucal_flow.training.tracker import MOST_QUEUED, Tracker

_Function = Callable[..., Any]
_hidden = functools.partial(internals.hidden_from_compiler, recursive=True)


class TorchHooks:
    def __init__(self, torch: Any, tracker: Tracker, on_news: Callable[[], None]) -> None:
        """`on_news` is called when there is first something to report: a step, or a gap."""
        self.gap: str | None = None
        self.observer = Observer(torch)
        self._torch = torch
        self._tracker = tracker
        self._on_news = on_news
        self._undo = contextlib.ExitStack()
        self._is_on = False
        self._allocator: Allocator | None = None
        self._cuda_clock: CudaClock | None = None
        self._device: Any = None
        self._identity: dict[str, Any] = {}
        self._optimizer_depth = 0
        self._leader: int | None = None
        self._since_leader: set[int] = set()

    def install(self) -> None:
        """Call again once the compiler has loaded: on an old torch, we can hide from it only then."""
        if self.gap:
            return
        self._undo.close()
        self._is_on = True
        try:
            self._install()
        except internals.FAULTS as error:
            self._give_up(error)
            self._undo.close()

    def remove(self) -> None:
        with contextlib.suppress(*internals.FAULTS):
            self.observer.end()
        self._is_on = False
        self._undo.close()
        if self._cuda_clock:
            self._cuda_clock.close()

    def read_last_memory(self) -> None:
        with contextlib.suppress(*internals.FAULTS):
            if self._allocator:
                self._allocator.read_every_device()

    def step_ended(self) -> None:
        try:
            if self._is_on and self._cuda_clock and self._allocator:
                self._cuda_clock.step_ended()
                self._allocator.step_ended(self._device, self._tracker.count)
        except internals.FAULTS as error:
            self._give_up(error)

    def describe(self, rank: Rank) -> Rank:
        rank = replace(rank, flops_per_step=self.observer.flops_per_step, **self._identity)
        rank = self._cuda_clock.describe(rank) if self._cuda_clock else rank
        rank = self._allocator.describe(rank) if self._allocator else rank
        return replace(rank, phases_s={}) if self.gap else rank

    def _install(self) -> None:
        torch, optimizers = self._torch, internals.optimizer_module()
        self._allocator = self._allocator or Allocator(torch.cuda)
        loader, iterator = torch.utils.data.DataLoader, internals.loader_iterator_class()
        self._patch(loader, "__init__", self._noting_its_place(loader.__init__))
        self._patch(loader, "__iter__", self._timed(loader.__iter__, "data"))
        self._patch(iterator, "__next__", self._timed(iterator.__next__, "data", _hidden(self._samples_in)))
        self._patch(torch.autograd, "backward", self._timed(torch.autograd.backward, "backward"))
        for register, hook in (
            (optimizers.register_optimizer_step_pre_hook, self._optimizer_began),
            (optimizers.register_optimizer_step_post_hook, self._optimizer_ended),
        ):
            self._undo.callback(register(_hidden(hook)).remove)

    def _patch(self, owner: Any, name: str, wrapper: _Function) -> None:
        original = getattr(owner, name)
        # Not recursive: whether the compiler sees what torch calls from here is none of our business.
        patched = internals.hidden_from_compiler(functools.wraps(original)(wrapper), recursive=False)
        setattr(owner, name, patched)

        @self._undo.callback
        def unpatch() -> None:
            if getattr(owner, name) is patched:  # under someone else's wrapper, ours stays and passes calls through
                setattr(owner, name, original)

    def _noting_its_place(self, original: _Function) -> _Function:
        guarded = _hidden(self._guarded)

        def wrapper(loader: Any, /, *arguments: Any, **options: Any) -> None:
            original(loader, *arguments, **options)
            guarded(self.observer.loader_made, loader)

        return wrapper

    def _timed(self, original: _Function, phase: str, samples_in: _Function | None = None) -> _Function:
        """It queues its edges itself, because a call of `Tracker.enter` would cost as much again."""
        tracker, edges, clock, guarded = self._tracker, self._tracker.edges, self._tracker.clock, _hidden(self._guarded)

        def wrapper(*arguments: Any, **options: Any) -> Any:
            if not self._is_on:
                return original(*arguments, **options)
            edges.append((ENTER, phase, clock(), get_ident(), None))
            if tracker.on_edge:
                guarded(tracker.catch_up)
            samples = None
            try:
                result = original(*arguments, **options)
                if samples_in:
                    samples = samples_in(result, arguments[0])
                return result
            finally:
                edges.append((LEAVE, phase, clock(), get_ident(), samples))
                if tracker.on_edge or len(edges) > MOST_QUEUED:
                    guarded(tracker.catch_up)

        return wrapper

    def _guarded(self, function: _Function, *arguments: Any) -> Any:
        try:
            return function(*arguments) if self._is_on else None
        except internals.FAULTS as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self._is_on, self._tracker.on_edge = False, None
        self.gap = f"this torch could not be followed ({describe(error)})"
        self._on_news()

    def _samples_in(self, batch: Any, iterator: Any) -> int | None:
        try:
            samples = None if batch is None else _size_of(batch, self._torch.Tensor)
            if self.observer.is_watching and samples is not None and self._tracker.is_the_loops_span():
                self.observer.batch_fetched(iterator, batch, samples)
            return samples
        except internals.FAULTS as error:
            self._give_up(error)
            return None

    def _optimizer_began(self, optimizer: Any, arguments: Any, options: Any) -> None:
        tracker = self._tracker
        if self._optimizer_depth:
            if self._guarded(internals.open_optimizer_steps) != 1:
                self._optimizer_depth += 1
                return
            self._guarded(tracker.leave, "optimizer")  # the last one raised
        self._optimizer_depth = 1
        tracker.edges.append((ENTER, "optimizer", tracker.clock(), get_ident(), None))
        if tracker.on_edge:
            self._guarded(tracker.catch_up)

    def _optimizer_ended(self, optimizer: Any, arguments: Any, options: Any) -> None:
        if self._optimizer_depth > 1:
            self._optimizer_depth -= 1
            return
        self._optimizer_depth, tracker = 0, self._tracker
        leads = (self._leader == id(optimizer) and not self._since_leader) or self._leads(id(optimizer))
        ends_a_step = leads and self._is_on and not tracker.is_by_hand
        tracker.edges.append((LAST_LEAVE if ends_a_step else LEAVE, "optimizer", tracker.clock(), get_ident(), None))
        tracker.count += ends_a_step
        if tracker.on_edge or len(tracker.edges) > MOST_QUEUED:
            self._guarded(tracker.catch_up)
        if leads and self._device is None:
            self._guarded(self._meet, optimizer)
            self._on_news()
        elif leads and self.observer.is_watching:
            self._guarded(self.observer.end)
        if ends_a_step and self._cuda_clock:
            self.step_ended()

    def _leads(self, optimizer: int) -> bool:
        """Of several optimizers, as in a GAN, one ends the steps. Another takes over by stepping twice without it."""
        if self._leader in (None, optimizer) or optimizer in self._since_leader:
            self._leader = optimizer
            self._since_leader.clear()
            return True
        self._since_leader.add(optimizer)
        return False

    def _meet(self, optimizer: Any) -> None:
        torch = self._torch
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        if (weight := next(weights, None)) is None:
            return
        self._device = device = _where_it_computes(torch, weight.device)
        self.observer.begin(optimizer, device, lambda: self._tracker.is_inside("backward"))
        if self.observer.set_up.backend:
            self._identity["rank"] = torch.distributed.get_rank()
        if device.type == "cuda":
            self._cuda_clock = CudaClock(torch.cuda, device, self._tracker)
            if uuid := getattr(torch.cuda.get_device_properties(device), "uuid", None):
                self._identity["gpu"] = f"GPU-{uuid}"


def _where_it_computes(torch: Any, weights_on: Any) -> Any:
    """DeepSpeed and FSDP can keep the optimizer's weights on the CPU, in a job whose ranks are GPUs."""
    ranks = torch.distributed
    if weights_on.type == "cpu" and torch.cuda.is_initialized() and ranks.is_available() and ranks.is_initialized():
        return torch.device("cuda", torch.cuda.current_device()) if "nccl" in ranks.get_backend() else weights_on
    return weights_on


def _size_of(batch: Any, tensor: type) -> int:
    """The first dimension of its first tensor, or 0."""
    if isinstance(batch, tensor):
        shape = batch.shape  # type: ignore[attr-defined]
        return int(shape[0]) if shape else 0
    parts = batch if isinstance(batch, (list, tuple)) else batch.values() if isinstance(batch, Mapping) else ()
    for part in parts:
        if size := _size_of(part, tensor):
            return size
    return 0
