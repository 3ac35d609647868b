"""Reads the SetUp from the running job: the model at its first step, the batches and the graph in its second.

It only looks. One of torch's forward hooks would show in whatever is traced, exported or compiled meanwhile.
"""

from dataclasses import replace
from threading import get_ident
from typing import Any

from gpucal_flow.model.set_up import SetUp
from gpucal_flow.workload import batches, internals, stack

PRECISIONS = {"torch.float32": "fp32", "torch.float16": "fp16", "torch.bfloat16": "bf16"}
# By the name of a module's class, or of one of its bases.
_PARALLEL = {
    "DeepSpeedEngine": "deepspeed",
    "FullyShardedDataParallel": "fsdp",
    "FSDPModule": "fsdp",
    "DistributedDataParallel": "ddp",
    "DataParallel": "data-parallel",
}
MAX_NODES, MAX_LOADERS = 5000, 64
# Of the optimizer's weights. With less, we have found only a part of the model.
MIN_FOUND_SHARE = 0.9


class Observer:
    def __init__(self, torch: Any) -> None:
        self.set_up = SetUp()
        self.is_watching = False
        self.flops_per_token = 0
        self._torch = torch
        self._loader_places: dict[int, str] = {}
        self._thread = self._tokens = self._samples = self._nodes = 0
        self._weights: str | None = None
        self._computes_in: set[str | None] = set()
        self._recomputes: set[bool | None] = set()

    def loader_made(self, loader: Any) -> None:
        """By dataset, because accelerate and Lightning make a new loader from the user's."""
        if len(self._loader_places) < MAX_LOADERS and (place := stack.line_that_called_torch()):
            self._loader_places.setdefault(id(loader.dataset), place)

    def loader_settings(self, iterator: Any) -> dict[str, Any]:
        """The SetUp fields of that iterator's DataLoader, with their `places`."""
        dataset, settings = internals.loader_settings(iterator)
        place = self._loader_places.get(id(dataset))
        return settings | {"places": dict.fromkeys(settings, place) if place else {}}

    def process_settings(self, device: Any) -> SetUp:
        torch, distributed = self._torch, self._torch.distributed
        is_distributed = distributed.is_available() and distributed.is_initialized()
        return SetUp(
            device=device.type,
            tf32=internals.tf32_is_on(torch),
            cudnn_benchmark=bool(torch.backends.cudnn.benchmark),
            backend=str(distributed.get_backend()) if is_distributed else None,
            world_size=distributed.get_world_size() if is_distributed else 1,
        )

    def begin(self, optimizer: Any, device: Any) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        place = stack.users_line()
        self.set_up = replace(
            self.process_settings(device),
            trainer=stack.trainer(),
            compiled=internals.has_compiled(),
            optimizer=type(optimizer).__name__,
            places={"optimizer": place} if place else {},
        )
        self._weights, self._nodes, self.flops_per_token = _precision_of_largest(weights), 0, 0
        self._computes_in, self._recomputes = set(), set()
        if modules := _modules_of(self._torch, weights):
            self._describe_model(modules)
        self._thread, self.is_watching = get_ident(), True

    def batch_fetched(self, iterator: Any, batch: Any, samples: int) -> None:
        if get_ident() != self._thread or not self._torch.is_grad_enabled():  # a prefetcher's, or an evaluation's
            return
        settings = self.loader_settings(iterator)
        places = self.set_up.places | settings.pop("places")
        self.set_up = replace(self.set_up, batch_size=samples or None, places=places, **settings)

    def count_tokens(self, batch: Any, samples: int) -> None:
        """Of every batch, since lengths vary."""
        if tokens := batches.tokens_in(batch, self._torch.Tensor):
            self._tokens, self._samples = self._tokens + tokens, self._samples + samples

    def flops_per_sample(self) -> float:
        return self.flops_per_token * self._tokens / (self._samples or 1)

    def backward_began(self, outputs: Any) -> None:
        """The autograd graph shows the precision that the forward pass really had, and what it will recompute."""
        roots = outputs if isinstance(outputs, (list, tuple)) else [outputs]
        nodes, seen = [getattr(root, "grad_fn", None) for root in roots], set()
        while nodes and self._nodes < MAX_NODES:
            if (node := nodes.pop()) is None or node in seen:
                continue
            seen.add(node)
            self._nodes += 1
            self._computes_in.update(map(PRECISIONS.get, internals.gradient_dtypes(node) or ()))
            self._recomputes.add(internals.is_recomputed(node))
            nodes += [following for following, _ in node.next_functions]

    def end(self) -> None:
        if not self.is_watching:
            return
        self.is_watching = False
        # What is compiled is one node, whose inside is hidden.
        is_seen_whole = not (self.set_up.compiled or internals.has_compiled())
        recomputes = True in self._recomputes or (False if False in self._recomputes and is_seen_whole else None)
        self.set_up = replace(self.set_up, precision=self._precision(is_seen_whole), checkpointing=recomputes)

    def _precision(self, is_seen_whole: bool) -> str | None:
        """An optimizer's fp32 weights may be under an autocast, or the master copies of a model in 16 bits."""
        if self._weights != "fp32":
            return self._weights
        if half := next((half for half in ("bf16", "fp16") if half in self._computes_in), None):
            return f"{half}-mixed"
        return "fp32" if "fp32" in self._computes_in and is_seen_whole else None

    def _describe_model(self, modules: list[Any]) -> None:
        kinds = {kind.__name__ for module in modules for kind in type(module).__mro__}
        parallel = next((name for kind, name in _PARALLEL.items() if kind in kinds), None)
        self.set_up = replace(
            self.set_up,
            convolutions="_ConvNd" in kinds,
            parallel=parallel or ("none" if self.set_up.world_size == 1 else None),
            lora=any("lora_" in name.lower() for module in modules for name in _member_names(module)),
        )
        if parallel in ("fsdp", "deepspeed"):  # a shard's size says nothing of the model's
            return
        tables = [module for module in modules if isinstance(module, self._torch.nn.Embedding)]
        weights, multiplied = _weights_of(modules), _weights_of([module for module in modules if module not in tables])
        self._computes_in |= {_precision_of_largest(weights)} - {"fp32"}  # fp32 weights may be under an autocast
        self.set_up = replace(
            self.set_up,
            parameters=sum(weight.numel() for weight in weights),
            trainable_parameters=sum(weight.numel() for weight in weights if weight.requires_grad),
        )
        # Experts and packed 4-bit weights break the rule: 2 FLOPs a weight forward, 2 back, and 2 for its gradient.
        if tables and not any(word in kind.lower() for kind in kinds for word in ("moe", "expert", "4bit")):
            self.flops_per_token = sum(weight.numel() * (6 if weight.requires_grad else 4) for weight in multiplied)


def _modules_of(torch: Any, weights: list[Any]) -> list[Any]:
    """Every module of the model that has these weights. Empty if it is not to be found."""
    models = [list(model.modules()) for model in stack.instances_in_scope(torch.nn.Module)]
    ids = set(map(id, weights))
    if owners := [model for model in models if not ids.isdisjoint(map(id, _weights_of(model)))]:
        modules = _distinct(module for model in owners for module in model)
        found = sum(weight.numel() for weight in _weights_of(modules) if id(weight) in ids)
        return modules if found >= MIN_FOUND_SHARE * sum(weight.numel() for weight in weights) else []
    return _distinct(module for model in models if _has_master_weights(model) for module in model)


def _has_master_weights(modules: list[Any]) -> bool:
    """For a model whose weights are not the optimizer's."""
    has_gradients = any(weight.is_leaf and weight.grad is not None for weight in _weights_of(modules))
    return has_gradients or any(kind.__name__ in _PARALLEL for kind in type(modules[0]).__mro__)


def _weights_of(modules: list[Any]) -> list[Any]:
    return _distinct(weight for module in modules for weight in module.parameters(recurse=False))


def _member_names(module: Any) -> list[str]:
    return [name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False))]


def _precision_of_largest(weights: list[Any]) -> str | None:
    return PRECISIONS.get(str(max(weights, key=lambda weight: weight.numel()).dtype))


def _distinct(objects: Any) -> list[Any]:
    return list({id(one): one for one in objects}.values())
