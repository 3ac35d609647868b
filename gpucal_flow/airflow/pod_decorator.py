"""@task.gpu_pod: GpuPodOperator for the TaskFlow API, in place of @task.kubernetes."""

from collections.abc import Callable, Mapping
from typing import Any

from gpucal_flow.airflow import compat
from gpucal_flow.airflow.pod import GpuPodOperator

# After that import, which says what to install if the provider is missing.
# isort: split
from airflow.providers.cncf.kubernetes.decorators.kubernetes import _KubernetesDecoratedOperator


class _GpuPodDecoratedOperator(GpuPodOperator, _KubernetesDecoratedOperator):
    custom_operator_name = "@task.gpu_pod"


def gpu_pod_task(
    python_callable: Callable[..., Any] | None = None,
    multiple_outputs: bool | None = None,
    *,
    gpu_profile: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """`@task.gpu_pod`: a function in a profiled pod. It takes `gpu_profile`, and all that `@task.kubernetes` does."""
    return compat.task_decorator_factory(
        python_callable=python_callable,
        multiple_outputs=multiple_outputs,
        decorated_operator_class=_GpuPodDecoratedOperator,
        **({} if gpu_profile is None else {"gpu_profile": gpu_profile}),
        **kwargs,
    )
