"""Puts a scripted GPU where gpucal looks for a real one: in `torch.cuda`, and in the weights' `device`.

The arithmetic is still the CPU's. So `torch.cuda.is_available()` stays false, and only gpucal is told that weights are
on the GPU.
"""

import contextlib
import functools
import sys
import types
import weakref
from unittest import mock

import torch
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from tests.support.scripted_gpu.allocator import SEGMENT
from tests.support.scripted_gpu.device import Event

BLOCKING = ("cpu", "numpy")


class Cuda:
    """The functions of `torch.cuda` that it replaces."""

    def __init__(self, gpu):
        self.recorded, self.contexts, self.alive = 0, {gpu.index}, weakref.WeakSet()
        self.chosen = gpu.index
        self._gpu = gpu

    def Event(self, **options):
        self.alive.add(event := Event(self._gpu, self, **options))
        return event

    def is_initialized(self):
        return True

    def device_count(self):
        return self._gpu.index + 1

    def current_device(self):
        return self.chosen

    @contextlib.contextmanager
    def device(self, device):
        before, self.chosen = self.chosen, _index(device)
        yield
        self.chosen = before

    def current_stream(self, device=None):
        self.contexts.add(self.chosen if device is None else _index(device))
        return self._gpu.stream

    def is_current_stream_capturing(self):
        return self._gpu.is_capturing

    def synchronize(self, device=None):
        self._gpu.synchronize()

    def get_device_properties(self, device):
        return types.SimpleNamespace(name="Scripted GPU", uuid=self._gpu.uuid.removeprefix("GPU-"))

    def memory_stats_as_nested_dict(self, device=None):
        return self._gpu.allocator.stats() if device is None or _index(device) == self._gpu.index else {}

    def max_memory_allocated(self, device=None):
        return self._gpu.allocator.peak_allocated

    def max_memory_reserved(self, device=None):
        return self._gpu.allocator.peak_reserved

    def reset_peak_memory_stats(self, device=None):
        self._gpu.allocator.reset_peaks()

    def empty_cache(self):
        self._gpu.allocator.empty_cache()


@contextlib.contextmanager
def beneath_torch(gpu):
    cuda, real_device = Cuda(gpu), torch.Tensor.device.__get__

    def device(weight):
        asks = sys._getframe(1).f_globals.get("__name__", "")
        return torch.device("cuda", gpu.index) if asks.startswith("gpucal_flow.") else real_device(weight)

    functions = {name: getattr(cuda, name) for name in vars(Cuda) if not name.startswith("_")}
    with (
        mock.patch.multiple(torch.cuda, **functions),
        mock.patch.object(torch.nn.Parameter, "device", property(device)),
    ):
        yield cuda


class Dispatched(TorchDispatchMode):
    """Runs any torch program on a scripted GPU: an operator launches a kernel, and a large result takes a block."""

    def __init__(self, gpu, flops_per_s):
        super().__init__()
        self._gpu, self._flops_per_s, self._held = gpu, flops_per_s, set()

    def blocking_calls(self):
        """On the CPU these are no operators, so the mode does not see them."""

        def blocking(method):
            return lambda *arguments, **options: (self._gpu.synchronize(), method(*arguments, **options))[1]

        return mock.patch.multiple(torch.Tensor, **{name: blocking(getattr(torch.Tensor, name)) for name in BLOCKING})

    def __torch_dispatch__(self, operator, kinds, arguments=(), options=None):
        if torch.is_inference_mode_enabled():  # where linear and conv2d come whole, and have no count of FLOPs
            with self:
                if (result := operator.decompose(*arguments, **(options or {}))) is not NotImplemented:
                    return result
        if operator is torch.ops.aten._local_scalar_dense.default and not _is_a_counter(arguments[0]):
            self._gpu.synchronize()
        result = operator(*arguments, **(options or {}))
        if count := flop_counter.flop_registry.get(operator.overloadpacket):
            self._gpu.launch(count(*arguments, **(options or {}), out_val=result) / self._flops_per_s)
        for tensor in tree_flatten(result)[0]:
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self._hold(tensor.untyped_storage())
        return result

    def _hold(self, storage):
        if storage.nbytes() >= SEGMENT // 2 and id(storage) not in self._held:
            self._held.add(id(storage))
            block = self._gpu.allocator.allocate(storage.nbytes())
            weakref.finalize(storage, functools.partial(self._free, id(storage), block))

    def _free(self, key, block):
        self._held.discard(key)
        self._gpu.allocator.free(block)


def _is_a_counter(tensor):
    """An optimizer's count of steps and a loader's seed are on the CPU, even in a job on a GPU."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(("torch.optim", "torch.utils.data"))


def _index(device):
    return device if isinstance(device, int) else device.index
