"""Reads an inference's SetUp from its loaders, and from a few calls of its largest model."""

import sys
from collections import Counter
from dataclasses import replace
from typing import Any

from gpucal_flow.model.set_up import SetUp
from gpucal_flow.workload import batches, frames, internals
from gpucal_flow.workload.calls.hook import ModelCall
from gpucal_flow.workload.observer import PRECISIONS, Observer

MAX_BATCH_SIZES = 256
# By the start of the name of a module on the stack. Each has its own words for a setting.
_WRAPPERS = {
    "transformers.trainer": "transformers",
    "transformers.pipelines": "pipeline",
    "sentence_transformers": "sentence-transformers",
    "lightning": "lightning",
    "pytorch_lightning": "lightning",
}
# The functions of those from which an evaluation comes before the first step.
_ABOUT_TO_TRAIN = ("_inner_training_loop", "_run_sanity_check")


class InferenceObserver:
    def __init__(self, torch: Any, observer: Observer) -> None:
        self.place: str | None = None
        self.is_about_to_train = False
        self._torch, self._observer = torch, observer
        self._of_model = SetUp()
        self._sizes: Counter[int] = Counter()
        # The loader that is being read and the one that gave the most batches: how many, and its settings.
        self._iterator: int | None = None
        self._fetches, self._most_fetches = 0, 0
        self._settings: dict[str, Any] = {}
        self._of_loader: dict[str, Any] = {}

    def batch_fetched(self, iterator: Any) -> None:
        if id(iterator) != self._iterator:
            self._iterator, self._fetches, self._settings = id(iterator), 0, self._observer.loader_settings(iterator)
        self._fetches += 1
        if self._fetches > self._most_fetches:
            self._most_fetches, self._of_loader = self._fetches, self._settings

    def batch_began(self, items: int) -> None:
        if items in self._sizes or len(self._sizes) < MAX_BATCH_SIZES:
            self._sizes[items] += 1

    def inspect(self, call: ModelCall, device: Any) -> None:
        """After the call, when a lazy module has its weights."""
        weights = [*{id(one): one for _, _, one in internals.weights_in(self._torch, call.module)}.values()]
        parameters = sum(weight.numel() for weight in weights)
        if not weights or parameters < (self._of_model.parameters or 0):
            return
        stack = frames.frames_from(sys._getframe(1))  # with this frame in it, a cycle would keep the output alive
        wrapped = [(frame, name) for frame in stack if (name := _wrapper_of(frames.module_of(frame)))]
        self.is_about_to_train = any(frame.f_code.co_name in _ABOUT_TO_TRAIN for frame, _ in wrapped)
        self.place = users_place()
        self._of_model = replace(
            self._observer.process_settings(device),
            trainer=wrapped[0][1] if wrapped else None,
            compiled=call.is_compiled,
            precision=self._precision(call, weights),
            parameters=parameters,
        )

    def set_up(self, autograd: bool) -> SetUp:
        sizes, loader = dict(self._sizes), {**self._of_loader}
        places = dict.fromkeys(("precision", "autograd"), self.place) if self.place else {}
        places |= loader.pop("places", {})
        size = max(sizes, key=sizes.__getitem__, default=0) or None
        return replace(self._of_model, batch_size=size, autograd=autograd, places=places, **loader)

    def _precision(self, call: ModelCall, weights: list[Any]) -> str | None:
        stored = PRECISIONS.get(str(max(weights, key=lambda weight: weight.numel()).dtype))
        if stored != "fp32":
            return stored
        dtypes = [call.autocast, internals.autocast_dtype(self._torch)]
        dtypes += [output.dtype for output in batches.tensors_in(call.output, self._torch.Tensor)]
        if half := next((name for dtype in dtypes if (name := PRECISIONS.get(str(dtype))) in ("bf16", "fp16")), None):
            return f"{half}-mixed"
        return None if call.is_opaque else "fp32"


def users_place() -> str | None:
    """The "file:line" of the user's code on this stack. A model's own `__init__` does not say where it is built."""
    for frame in frames.frames_from(sys._getframe()):
        if frame.f_code.co_name != "__init__" and frames.is_user_code(frame):
            return f"{frames.file_name(frame.f_code.co_filename)}:{frame.f_lineno}"
    return None


def _wrapper_of(module: str) -> str | None:
    return next((name for start, name in _WRAPPERS.items() if f"{module}.".startswith(f"{start}.")), None)
