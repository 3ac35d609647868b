"""Modules that a released gpucal named in its pickles, and where their classes are.

A flow that sets `self.profile = watch.result` stores the module of every class inside it. Nothing imports this file
until one of these names is asked for. Add a row whenever a class that a result holds is moved.
"""

import dataclasses
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gpucal_flow.model.pickles import fill_new_fields

MOVED = {
    "api.comparing": "diagnosis.compare.comparison",
    "api.pick_result": "sizing.pick.result",
    "api.result": "result",
    "api.watch": "session",
    "diagnosis.changes": "diagnosis.compare.changes",
    "diagnosis.comparison": "diagnosis.compare.measures",
    "diagnosis.regressions": "diagnosis.compare.regressions",
    "record.conditions": "model.conditions",
    "record.criteria": "model.criteria",
    "record.errors": "util.errors",
    "record.failure": "model.failure",
    "record.findings": "model.findings",
    "record.gpu_specs": "model.gpu_specs",
    "record.log": "model.log",
    "record.model": "model.recording",
    "record.series": "model.series",
    "record.set_up": "model.set_up",
    "record.training": "model.training",
    "sizing.needs": "sizing.advice.needs",
    "sizing.offers": "sizing.prices.offers",
    "sizing.ranking": "sizing.advice.ranking",
    "sizing.scaling": "sizing.advice.scaling",
}
_REMOVED_PACKAGES = ("api", "record")


def spec_of(name: str) -> ModuleSpec | None:
    """The import spec of a module that moved, or None for any other name."""
    old = name.partition(".")[2]
    if old in MOVED or old in _REMOVED_PACKAGES:
        return ModuleSpec(name, _AliasLoader(), is_package=old in _REMOVED_PACKAGES)  # type: ignore[arg-type]
    return None


class _AliasLoader:
    """Gives an old module the very classes of the new one, so that `isinstance` holds."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if new := MOVED.get(module.__name__.partition(".")[2]):
            names: dict[str, Any] = vars(import_module(f"{__package__}.{new}"))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("_")})
            homes = (new, "model.hardware")  # split from model.recording; other imported classes may have slots
            for value in names.values():
                if isinstance(value, type) and dataclasses.is_dataclass(value) and value.__module__.endswith(homes):
                    value.__setstate__ = fill_new_fields  # type: ignore[attr-defined]
