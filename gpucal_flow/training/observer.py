"""Reads the SetUp from the running job, during its second step and no other."""

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

from gpucal_flow.record.set_up import SetUp
from gpucal_flow.training import internals

_PRECISIONS = {"torch.float32": "fp32", "torch.float16": "fp16", "torch.bfloat16": "bf16"}
_TRAINERS = {"transformers": "transformers", "lightning": "lightning", "pytorch_lightning": "lightning"}
# By the name of a module's class, or of one of its bases.
_PARALLEL = {
    "DeepSpeedEngine": "deepspeed",
    "FullyShardedDataParallel": "fsdp",
    "FSDPModule": "fsdp",
    "DistributedDataParallel": "ddp",
    "DataParallel": "data-parallel",
}
_MOST_CALLS, _MOST_LOADERS = 20_000, 64
_LIBRARIES = (str(Path(__file__).parents[1]), str(Path(os.__file__).parent))


class Observer:
    def __init__(self, torch: Any) -> None:
        self.set_up = SetUp()
        self.is_watching = False
        self.flops_per_step: float | None = None
        self._torch = torch
        self._loader_places: dict[int, str] = {}
        self._hook: Any = None
        self._calls = self._tokens = 0
        self._modules: set[int] = set()
        self._kinds: set[str] = set()
        # By id: (elements, whether it is trained, whether it multiplies rather than looks up).
        self._parameters: dict[int, tuple[int, bool, bool]] = {}
        self._autocast: str | None = None
        self._largest: tuple[int, str | None] = (0, None)
        self._has_lora = self._recomputes = False

    def loader_made(self, loader: Any) -> None:
        """By dataset, because accelerate and Lightning make a new loader from the user's."""
        frame = next((frame for frame in _frames() if not _is_torch_or_ours(frame)), None)
        if frame and _is_the_users(frame) and len(self._loader_places) < _MOST_LOADERS:
            self._loader_places.setdefault(id(loader.dataset), _place(frame))

    def begin(self, optimizer: Any, device: Any, in_backward: Any) -> None:
        torch, distributed = self._torch, self._torch.distributed
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        is_distributed = distributed.is_available() and distributed.is_initialized()
        packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in _frames())
        caller = next(filter(_is_the_users, _frames()), None)
        self.set_up = SetUp(
            trainer=next((_TRAINERS[package] for package in packages if package in _TRAINERS), None),
            device=device.type,
            precision=_PRECISIONS.get(str(max(weights, key=lambda weight: weight.numel()).dtype)),
            tf32=internals.tf32_is_on(torch),
            cudnn_benchmark=bool(torch.backends.cudnn.benchmark),
            compiled=internals.has_compiled(),
            backend=str(distributed.get_backend()) if is_distributed else None,
            world_size=distributed.get_world_size() if is_distributed else 1,
            optimizer=type(optimizer).__name__,
            places={"optimizer": _place(caller)} if caller else {},
        )
        self._weights, self.set_up = self.set_up.precision, replace(self.set_up, precision=None)
        self._in_backward = in_backward
        self.is_watching = True
        if not self.set_up.compiled:  # a global hook would change what was compiled
            self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._module_called)

    def batch_fetched(self, iterator: Any, batch: Any, samples: int) -> None:
        dataset, settings = internals.loader_settings(iterator)
        place = self._loader_places.get(id(dataset))
        places = self.set_up.places | (dict.fromkeys(settings, place) if place else {})
        self.set_up = replace(self.set_up, batch_size=samples or None, places=places, **settings)
        if isinstance(batch, Mapping) and isinstance(ids := batch.get("input_ids"), self._torch.Tensor):
            self._tokens += ids.numel()

    def end(self) -> None:
        was_watching, self.is_watching = self.is_watching, False
        self._unhook()
        if not was_watching:
            return
        if not self._parameters:  # fp32 weights may yet be under an autocast that we did not see
            self.set_up = replace(self.set_up, precision=None if self._weights == "fp32" else self._weights)
            return
        parallel = next((name for kind, name in _PARALLEL.items() if kind in self._kinds), None)
        parallel = parallel or ("none" if self.set_up.world_size == 1 else None)
        is_whole = parallel not in ("fsdp", "deepspeed")  # a shard's size says nothing of the model's
        sizes = self._parameters.values()
        self.set_up = replace(
            self.set_up,
            precision=self._precision(is_whole),
            convolutions="_ConvNd" in self._kinds,
            parallel=parallel,
            checkpointing=self._recomputes,
            lora=self._has_lora,
            parameters=sum(size for size, _, _ in sizes) if is_whole else None,
            trainable_parameters=sum(size for size, is_trained, _ in sizes if is_trained) if is_whole else None,
        )
        # Experts and packed 4-bit weights break the rule: 2 FLOPs a weight forward, 2 back, and 2 for its gradient.
        if is_whole and not any(word in kind.lower() for kind in self._kinds for word in ("moe", "expert", "4bit")):
            per_token = sum(size * (6 if is_trained else 4) for size, is_trained, multiplies in sizes if multiplies)
            self.flops_per_step = float(per_token * self._tokens) or None

    def _precision(self, is_whole: bool) -> str | None:
        """An optimizer's fp32 weights may be the master copies of a model that computes in 16 bits."""
        if self._weights != "fp32":
            return self._weights
        if (computed_in := self._autocast or self._largest[1]) in ("fp16", "bf16"):
            return f"{computed_in}-mixed"
        return "fp32" if is_whole else None  # FSDP casts each shard only as it gathers it

    def _module_called(self, module: Any, inputs: Any) -> None:
        try:
            if not internals.is_compiling(self._torch):
                self._look_at(module)
        except internals.FAULTS:
            self._parameters.clear()
            self._unhook()

    def _look_at(self, module: Any) -> None:
        torch = self._torch
        self._calls += 1
        if self._calls > _MOST_CALLS:  # the second step may never end
            self._unhook()
        self._recomputes |= self._in_backward()
        if dtype := internals.autocast_dtype(torch, self.set_up.device):
            self._autocast = _PRECISIONS.get(str(dtype))
        if id(module) in self._modules:
            return
        for part in module.modules():
            self._modules.add(id(part))
            self._kinds.update(kind.__name__ for kind in type(part).__mro__)
            for weight in part.parameters(recurse=False):
                is_tied = self._parameters.get(id(weight), (0, False, False))[2]
                multiplies = is_tied or not isinstance(part, torch.nn.Embedding)
                self._parameters[id(weight)] = (weight.numel(), weight.requires_grad, multiplies)
                if weight.numel() > self._largest[0]:
                    self._largest = (weight.numel(), _PRECISIONS.get(str(weight.dtype)))
        self._has_lora |= any("lora_" in name.lower() for name, _ in module.named_parameters())

    def _unhook(self) -> None:
        if self._hook:
            self._hook.remove()
            self._hook = None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _is_torch_or_ours(frame: FrameType) -> bool:
    name = str(frame.f_globals.get("__name__"))
    return name.partition(".")[0] in ("torch", "gpucal_flow") or name.endswith("fabric.utilities.data")


def _is_the_users(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return not (path.startswith((*_LIBRARIES, "<frozen")) or f"-packages{os.sep}" in path)


def _place(frame: FrameType) -> str:
    """The file's name alone: its folder may name a person."""
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
