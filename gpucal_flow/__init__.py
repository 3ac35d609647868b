"""Watch a pipeline step's GPUs and say whether they are fit, and well used.

Names load on first use: DAG files, flow files and the sampler all import this package, and each
should pay only for what it needs.
"""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpucal_flow.version import __version__

if TYPE_CHECKING:
    from gpucal_flow.diagnosis.compare.comparison import Comparison, compare
    from gpucal_flow.health.check.public import check
    from gpucal_flow.loading import load
    from gpucal_flow.metaflow.decorators import gpu_profile, gpu_profile_all
    from gpucal_flow.metaflow.fleet import gpu_fleet
    from gpucal_flow.model.findings import Finding
    from gpucal_flow.model.hardware import Device
    from gpucal_flow.model.recommendation import Recommendation
    from gpucal_flow.model.series import Series, Summary
    from gpucal_flow.model.totals import Totals
    from gpucal_flow.multinode.run import merge
    from gpucal_flow.result import Profile
    from gpucal_flow.runs.history.result import RunHistory, history
    from gpucal_flow.session import Watch, profile
    from gpucal_flow.sizing.estimate.run import estimate
    from gpucal_flow.sizing.memory.cards import Card
    from gpucal_flow.sizing.memory.estimate import Estimate, Split
    from gpucal_flow.sizing.pick.result import Pick
    from gpucal_flow.sizing.pick.run import pick
    from gpucal_flow.util.errors import GpucalError
    from gpucal_flow.watchdog.verdict import WorkStoppedError
    from gpucal_flow.workload.marks import phase, step

__all__ = [
    "Card",
    "Comparison",
    "Device",
    "Estimate",
    "Finding",
    "GpucalError",
    "Pick",
    "Profile",
    "Recommendation",
    "RunHistory",
    "Series",
    "Split",
    "Summary",
    "Totals",
    "Watch",
    "WorkStoppedError",
    "__version__",
    "check",
    "compare",
    "estimate",
    "gpu_fleet",
    "gpu_profile",
    "gpu_profile_all",
    "history",
    "load",
    "merge",
    "phase",
    "pick",
    "profile",
    "step",
]

# Each makes Metaflow put this whole package, page and all, into a remote task's code package. 2.16 reads the second.
_PACKAGE_POLICIES = ("METAFLOW_PACKAGE_POLICY", "METAFLOW_PACKAGE")
# A flow in a clone's root also takes our .py files along as its own, and they hide that whole copy.
if os.path.isdir(_whole := os.path.join(os.path.dirname(__path__[0]), ".mf_code", __name__)):  # noqa: PTH112, PTH118, PTH120
    __path__ = [_whole]

_HOMES = {
    "Card": "sizing.memory.cards",
    "Comparison": "diagnosis.compare.comparison",
    "Device": "model.hardware",
    "Estimate": "sizing.memory.estimate",
    "Finding": "model.findings",
    "GpucalError": "util.errors",
    "Pick": "sizing.pick.result",
    "Profile": "result",
    "Recommendation": "model.recommendation",
    "RunHistory": "runs.history.result",
    "Series": "model.series",
    "Split": "sizing.memory.estimate",
    "Summary": "model.series",
    "Totals": "model.totals",
    "Watch": "session",
    "WorkStoppedError": "watchdog.verdict",
    "check": "health.check.public",
    "compare": "diagnosis.compare.comparison",
    "estimate": "sizing.estimate.run",
    "gpu_fleet": "metaflow.fleet",
    "gpu_profile": "metaflow.decorators",
    "gpu_profile_all": "metaflow.decorators",
    "history": "runs.history.result",
    "load": "loading",
    "merge": "multinode.run",
    "phase": "workload.marks",
    "pick": "sizing.pick.run",
    "profile": "session",
    "step": "workload.marks",
}


if not TYPE_CHECKING:  # or mypy would take a misspelt name for one of these

    def __getattr__(name: str) -> Any:
        if name in _PACKAGE_POLICIES and import_module(f"{__name__}.metaflow.shipping").can_be_included():
            return "include"
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from gpucal_flow.util.errors import needs_extra

        with needs_extra("metaflow", package="metaflow", purpose=f"@{name}"):
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


class _MovedModuleFinder:
    """Finds the modules that old pickles name. As the last finder, it is asked only for what no other has."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> Any:
        is_ours = name.startswith(f"{__name__}.") and name != f"{__name__}.moved"
        return import_module(f"{__name__}.moved").spec_of(name) if is_ours else None


sys.meta_path.append(_MovedModuleFinder)
