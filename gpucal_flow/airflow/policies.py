"""Our cluster policies, which let `autosize` and `retry_by_cause` reach the Kubernetes executor's pods.

Every Airflow process imports this while Airflow is still importing itself. They do nothing for other tasks.
"""

from typing import Any

from airflow.policies import hookimpl

ANNOTATION = "gpucal.io/options"
_OPTIONS = ("autosize", "retry_by_cause")


@hookimpl
def task_policy(task: Any) -> None:
    """The scheduler sees no operator's arguments, so a task that has one of ours says so on its pod."""
    given = getattr(task, "partial_kwargs", None) or getattr(task, "__dict__", {})  # a mapped one is not built yet
    if options := [name for name in _OPTIONS if given.get(name)]:
        from gpucal_flow.airflow.executor_pods import annotate

        annotate(task, given, options)


@hookimpl
def pod_mutation_hook(pod: Any) -> None:
    if ANNOTATION in (getattr(pod.metadata, "annotations", None) or ()):
        from gpucal_flow.airflow.executor_pods import prepare

        prepare(pod)
