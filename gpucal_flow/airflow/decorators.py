"""@task.gpu_profile: GpuCheckOperator for the TaskFlow API."""

from collections.abc import Callable, Sequence
from typing import Any

from gpucal_flow.airflow import compat
from gpucal_flow.airflow.operators import GpuCheckOperator


class _GpuProfileDecoratedOperator(compat.DecoratedOperator, GpuCheckOperator):  # type: ignore[misc]
    custom_operator_name = "@task.gpu_profile"
    template_fields: Sequence[str] = GpuCheckOperator.template_fields
    template_fields_renderers = GpuCheckOperator.template_fields_renderers
    shallow_copy_attrs: Sequence[str] = GpuCheckOperator.shallow_copy_attrs

    def __init__(self, *, python_callable: Callable[..., Any], op_args: Any, op_kwargs: Any, **kwargs: Any) -> None:
        work: dict[str, Any] = {"python_callable": python_callable, "op_args": op_args, "op_kwargs": op_kwargs}
        super().__init__(kwargs_to_upstream=work, **work, **kwargs)


def gpu_profile_task(
    python_callable: Callable[..., Any] | None = None, multiple_outputs: bool | None = None, **kwargs: Any
) -> Any:
    """Check the GPUs, then run the function under the monitor. It takes GpuCheckOperator's arguments."""
    return compat.task_decorator_factory(
        python_callable=python_callable,
        multiple_outputs=multiple_outputs,
        decorated_operator_class=_GpuProfileDecoratedOperator,
        **kwargs,
    )
