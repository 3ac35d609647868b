"""GpuPodOperator. DAG files import this every 30 s, so the wrapper is imported only to execute."""

import functools
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpucal_flow.airflow import compat
from gpucal_flow.airflow.operators import refuse
from gpucal_flow.airflow.pod_options import check_literals, parse_pod_options
from gpucal_flow.util.errors import GpucalError, describe, needs_extra

with needs_extra("kubernetes", package="kubernetes", purpose="A profiled pod"):
    import kubernetes  # noqa: F401 - it comes with the provider

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.cncf.kubernetes.triggers.pod import KubernetesPodTrigger

if TYPE_CHECKING:
    from gpucal_flow.airflow.pod_watch import PodWatch


class GpuPodOperator(KubernetesPodOperator):
    """A KubernetesPodOperator whose container is profiled, and checked first if asked. Its image needs only Python.

    It is also a mixin for that operator's subclasses: ``class Profiled(GpuPodOperator, YourPodOperator): ...``.

    :param gpu_profile: options by the names of GpuCheckOperator's arguments, such as ``{"min_gpus": 8, "stop_on":
        "hang"}``. With ``level`` or any threshold, a gate runs before the command (templated)
    :param kwargs: those of KubernetesPodOperator
    """

    template_fields: Sequence[str] = (*KubernetesPodOperator.template_fields, "gpu_profile")

    def __init__(self, *, gpu_profile: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gpu_profile = gpu_profile
        self._gpu_watch: PodWatch | None = None
        self._has_shell = True
        check_literals(gpu_profile)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """As a mixin, it must not hide the other class's templated fields."""
        super().__init_subclass__(**kwargs)
        if "template_fields" not in vars(cls):
            others = [base for base in cls.__bases__ if base is not GpuPodOperator] or [GpuPodOperator]
            fields = (field for base in others for field in getattr(base, "template_fields", ()))
            cls.template_fields = tuple(dict.fromkeys((*fields, "gpu_profile")))

    def execute(self, context: Any) -> Any:
        return self._watched(context, functools.partial(super().execute, context))

    def trigger_reentry(self, context: Any, event: dict[str, Any]) -> Any:
        return self._watched(context, functools.partial(super().trigger_reentry, context, event), event)

    def build_pod_request_obj(self, context: Any = None, **kwargs: Any) -> Any:
        pod = super().build_pod_request_obj(context, **kwargs)
        if self._gpu_watch and self._has_shell:
            self._gpu_watch.wrap(pod)
        return pod

    def get_or_create_pod(self, pod_request_obj: Any, context: Any) -> Any:
        if not (self._gpu_watch and self._gpu_watch.archive):
            return super().get_or_create_pod(pod_request_obj, context)
        from gpucal_flow.airflow.pod_spec import sending_archive

        with sending_archive(self.client, self.base_container_name, self._gpu_watch.archive):
            return super().get_or_create_pod(pod_request_obj, context)

    @cached_property
    def client(self) -> Any:
        from gpucal_flow.airflow.pod_logs import hide_updates

        client = super().client
        hide_updates(client)
        return client

    def await_pod_completion(self, pod: Any) -> None:  # type: ignore[override]
        if self._gpu_watch:
            self._gpu_watch.follow(pod)
        super().await_pod_completion(pod)

    def defer(self, *, trigger: Any, **kwargs: Any) -> Any:
        if self._gpu_watch and compat.HAS_TAB and type(trigger) is KubernetesPodTrigger:
            from gpucal_flow.airflow.pod_trigger import GpuPodTrigger
            from gpucal_flow.model.plain import to_plain

            trigger = GpuPodTrigger(task_context=to_plain(self._gpu_watch.task), **trigger.serialize()[1])
        return super().defer(trigger=trigger, **kwargs)

    def cleanup(self, pod: Any, remote_pod: Any, *args: Any, **kwargs: Any) -> None:
        from gpucal_flow.airflow.pod_spec import hide_wrapper

        if self._gpu_watch and self.pod:
            self._gpu_watch.take_last_look(self.pod)
        hide_wrapper(remote_pod)
        super().cleanup(pod, remote_pod, *args, **kwargs)

    def on_kill(self) -> None:
        if self._gpu_watch:
            self._gpu_watch.note_kill()
        super().on_kill()

    def _watched(self, context: Any, work: Callable[[], Any], event: dict[str, Any] | None = None) -> Any:
        # `execute` resumes at once for a pod that has ended, and is watched already.
        if self._gpu_watch or not (watch := self._new_watch(context, event)):
            return work()
        from gpucal_flow.airflow.pod_watch import say_unprofiled

        self._gpu_watch = watch
        try:
            result = work()
        except compat.TaskDeferred:
            raise
        except BaseException as error:
            if not (watch.lacks_shell and isinstance(error, Exception)):
                profile = watch.finish(error)
                if profile and (reason := watch.refusal(profile)):
                    refuse(watch.options, context, profile, reason)
                raise
        else:
            watch.finish(None)
            return result
        finally:
            self._gpu_watch = None
        say_unprofiled(
            "its image has no /bin/sh, so it is started again as it was. A command that is `python` needs none"
        )
        self.pod = self.pod_request_obj = self.remote_pod = None
        self._has_shell = False
        return self.execute(context)

    def _new_watch(self, context: Any, event: dict[str, Any] | None) -> "PodWatch | None":
        """Only a wrong option fails the task, and only before there is a pod, which would be left behind."""
        from gpucal_flow.airflow.pod_watch import PodWatch, say_unprofiled

        try:
            watch = PodWatch(self, context, parse_pod_options(self.gpu_profile or {}), event)
        except Exception as error:  # noqa: BLE001
            if isinstance(error, GpucalError) and event is None:
                raise compat.AirflowFailException(str(error)) from None  # a retry would render the same
            say_unprofiled(describe(error))
            return None
        return None if watch.is_disabled else watch
