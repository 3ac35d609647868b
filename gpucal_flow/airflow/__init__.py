"""The Airflow provider: GpuCheckOperator, GpuFleetCheck, @task.gpu_profile, a listener and the GPU tab.

Airflow imports this package while it is still importing itself, so the operator loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpucal_flow.airflow.decorators import gpu_profile_task
    from gpucal_flow.airflow.fleet import GpuFleetCheck
    from gpucal_flow.airflow.operators import GpuCheckOperator
    from gpucal_flow.airflow.pod import GpuPodOperator as GpuPodOperator

# Without GpuPodOperator, so that `import *` does not need the Kubernetes provider.
__all__ = ["GpuCheckOperator", "GpuFleetCheck", "gpu_profile_task"]
_HOMES = {
    "GpuCheckOperator": "operators",
    "GpuFleetCheck": "fleet",
    "GpuPodOperator": "pod",
    "gpu_profile_task": "decorators",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gpucal_flow.util.errors import needs_extra

    with needs_extra("airflow", package="airflow", purpose=name):
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
