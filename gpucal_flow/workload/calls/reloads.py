"""Counts the loads of a model that bring the weights which it had before, however they are loaded."""

import functools
from collections import Counter
from typing import Any

from gpucal_flow.model.training import Reloads
from gpucal_flow.workload import internals
from gpucal_flow.workload.calls.readback import Readback

MAX_FINGERPRINTS, MAX_WEIGHTS = 256, 2048
# Weights that changed faster than this were not loaded.
MIN_LOAD_S = 0.001


class ReloadLog:
    """A sweep over checkpoints loads one class many times too. So a load is known by one number from each weight."""

    def __init__(self, torch: Any, readback: Readback) -> None:
        self._torch, self._readback = torch, readback
        self._classes: set[str] = set()
        self._loads: Counter[tuple[str, str | None, int]] = Counter()

    def is_a_later_load(self, module: Any, gap_s: float, place: str | None) -> bool:
        """For a module that is new, or whose weights have changed. The first of each class is not touched."""
        name = type(internals.uncompiled(module)).__name__
        if name not in self._classes:
            if len(self._classes) < MAX_FINGERPRINTS:
                self._classes.add(name)
            return False
        if gap_s < MIN_LOAD_S or len(self._loads) >= MAX_FINGERPRINTS:
            return False
        weights = [weight for _, _, weight in internals.weights_in(self._torch, module) if self._is_plain(weight)]
        if not weights or not self._readback.can_read(device := weights[0].device):
            return False
        corners = [one.detach()[(-1,) * one.dim()] for one in weights[:MAX_WEIGHTS] if one.device == device]
        self._readback.ask(self._torch.stack(corners), functools.partial(self._counted, name, place))
        return True

    def describe(self, loading_s: float) -> Reloads | None:
        """`loading_s` is the time that all the later loads took."""
        loads = Counter(dict(self._loads))
        if not (repeated := sum(count for count in loads.values() if count > 1)):
            return None
        (((name, place, _), count),) = loads.most_common(1)
        return Reloads(count=count, lost_s=round(loading_s * repeated / loads.total(), 3), model=name, place=place)

    def _counted(self, name: str, place: str | None, values: list[float]) -> None:
        self._loads[name, place, hash(tuple(values))] += 1

    def _is_plain(self, weight: Any) -> bool:
        """Not quantised, sparse, sharded or freed."""
        torch = self._torch
        if type(weight) not in (torch.nn.Parameter, torch.Tensor) or weight.layout != torch.strided:
            return False
        is_a_float = weight.dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64)
        return is_a_float and bool(weight.numel() and weight.untyped_storage().nbytes())
