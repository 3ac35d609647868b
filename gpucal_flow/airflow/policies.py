"""Our cluster policies, which let `autosize` and `retry_by_cause` reach the Kubernetes executor's pods.

Every Airflow process imports this while Airflow is still importing itself. They do nothing for other tasks.
"""

import sys
from typing import Any

from airflow.policies import hookimpl

ANNOTATION = "gpucal_options"
_OPTIONS = ("autosize", "retry_by_cause")


@hookimpl(trylast=True)  # to see the request as the other policies leave it
def task_policy(task: Any) -> None:
    """The scheduler sees no operator's arguments, so a task that has one of ours says so on its pod."""
    ours, kind = sys.modules.get("gpucal_flow.airflow.operators"), getattr(task, "operator_class", None)
    if not (ours and isinstance(kind, type) and issubclass(kind, ours.GpuCheckOperator)):
        return
    given = getattr(task, "partial_kwargs", None) or vars(task)  # a mapped one is not built yet
    if options := [name for name in _OPTIONS if given.get(name)]:
        from gpucal_flow.airflow.executor_pods import annotate

        annotate(task, given, options)


@hookimpl(tryfirst=True)  # so that a cluster's own rules, such as a least request, have the last word
def pod_mutation_hook(pod: Any) -> None:
    if ANNOTATION in (getattr(pod.metadata, "annotations", None) or ()):
        from gpucal_flow.airflow.executor_pods import prepare

        prepare(pod)
