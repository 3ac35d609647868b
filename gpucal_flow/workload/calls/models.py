"""The models that a process calls. Nothing here keeps one alive, or runs its code."""

import contextlib
import inspect
import weakref
from typing import Any

from gpucal_flow.workload import internals


class CalledModel:
    """A module with weights, known by the first. torch will not swap a tensor that has a weakref, so its layer has."""

    def __init__(self, module: Any, layer: Any, name: str) -> None:
        self.calls = 0
        self.was_training = module.training
        self.version: int | None = None
        """Of that weight, after the last call."""
        self.argument_names = _argument_names(internals.uncompiled(module))
        self._layer, self._name = weakref.ref(layer), name

    def weight(self) -> Any:
        """None once the model is gone, or that weight is."""
        layer = self._layer()
        return None if layer is None else internals.weight_of(layer, self._name)


class CalledModels:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._by_id: dict[int, tuple[weakref.ref[Any], CalledModel]] = {}

    def of(self, module: Any) -> CalledModel | None:
        """None for a module with no weights, such as a loss or an image's transform."""
        key, by_id = id(module), self._by_id
        if (known := by_id.get(key)) and known[1].weight() is not None:
            return known[1]
        for layer, name, _ in internals.weights_in(self._torch, module):
            by_id[key] = (
                weakref.ref(module, lambda _: by_id.pop(key, None)),
                model := CalledModel(module, layer, name),
            )
            return model
        return None


def _argument_names(module: Any) -> list[str]:
    with contextlib.suppress(*internals.FAULTS):  # a scripted module has no signature
        return list(inspect.signature(type(module).forward).parameters)[1:]
    return []
