"""@task.gpu_profile: GpuCheckOperator for the TaskFlow API."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpucal_flow.airflow import compat
from gpucal_flow.airflow.operators import GpuCheckOperator
from gpucal_flow.util.signatures import implemented_by

if TYPE_CHECKING:
    from gpucal_flow.model.findings import Finding
    from gpucal_flow.result import Profile


class _GpuProfileDecoratedOperator(compat.DecoratedOperator, GpuCheckOperator):  # type: ignore[misc]
    custom_operator_name = "@task.gpu_profile"
    template_fields: Sequence[str] = GpuCheckOperator.template_fields
    template_fields_renderers = GpuCheckOperator.template_fields_renderers
    shallow_copy_attrs: Sequence[str] = GpuCheckOperator.shallow_copy_attrs

    def __init__(self, *, python_callable: Callable[..., Any], op_args: Any, op_kwargs: Any, **kwargs: Any) -> None:
        work: dict[str, Any] = {"python_callable": python_callable, "op_args": op_args, "op_kwargs": op_kwargs}
        super().__init__(kwargs_to_upstream=work, **work, **kwargs)


def _decorate(
    python_callable: Callable[..., Any] | None = None, multiple_outputs: bool | None = None, **kwargs: Any
) -> Any:
    return compat.task_decorator_factory(
        python_callable=python_callable,
        multiple_outputs=multiple_outputs,
        decorated_operator_class=_GpuProfileDecoratedOperator,
        **kwargs,
    )


@implemented_by(_decorate)
def gpu_profile_task(
    python_callable: Callable[..., Any] | None = None,
    multiple_outputs: bool | None = None,
    *,
    level: str | None = None,
    check_options: Mapping[str, Any] | None = None,
    min_gpus: int | str | None = None,
    min_free_memory_gib: float | str | None = None,
    max_temperature_c: float | str | None = None,
    gpu_name: str | None = None,
    min_driver_version: str | None = None,
    min_compute_capability: float | str | None = None,
    retry_on_failure: bool = True,
    on_unhealthy: Callable[[Any, "Profile"], object] | None = None,
    interval: float | None = None,
    torch: bool | None = None,
    price_per_hour: float | None = None,
    flops_per_step: float | None = None,
    stacks: bool | None = None,
    hang_after_s: float | None = None,
    stop_on: str | Sequence[str] | None = None,
    idle_after_s: float | None = None,
    on_finding: Callable[["Finding", "Profile"], object] | str | None = None,
    export: str | Sequence[str] | None = None,
    autosize: bool = False,
    retry_by_cause: bool = False,
    samples_path: str | None = None,
    artifact_path: Any = None,
    conn_id: str | None = None,
    **kwargs: Any,
) -> Any:
    """`@task.gpu_profile`: check the GPUs, then profile the function. The arguments are `GpuCheckOperator`'s.

    Airflow's type stub cannot be extended by a provider, so decorate with this name to have an editor list them.
    """
