"""The trigger of a deferred, profiled pod: it keeps the tab live while no worker runs."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Iterator
from functools import cached_property
from typing import Any

from airflow.providers.cncf.kubernetes.triggers.pod import KubernetesPodTrigger
from asgiref.sync import sync_to_async

from gpucal_flow.airflow import compat
from gpucal_flow.airflow.pod_endings import ending_of
from gpucal_flow.airflow.pod_logs import OVERLAP_S
from gpucal_flow.airflow.stored import XCOM_KEY, payload_of
from gpucal_flow.model.failure import RootError
from gpucal_flow.model.plain import from_plain, to_plain
from gpucal_flow.model.recording import Context
from gpucal_flow.result import Profile
from gpucal_flow.sinks.dispatcher import MIN_REFRESH_S, refresh_wait_s
from gpucal_flow.util.errors import describe
from gpucal_flow.wrapper.updates import UpdateReader, unmarked

ENDING_KEY = "gpucal_ending"
"""In the event: what Kubernetes did to the pod, which may be gone by the time that the task resumes."""
_LAST_READ_S = 10.0


class GpuPodTrigger(KubernetesPodTrigger):
    """Stores each update in XCom, since a trigger cannot write to the task state store."""

    def __init__(self, *, task_context: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.task_context = task_context
        self._reader = UpdateReader(from_plain(Context, task_context))
        self._stored: Profile | None = None
        self._ending: RootError | None = None
        self._read_at_s: float | None = None
        self._has_run = self._has_warned = False

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.GpuPodTrigger", {**super().serialize()[1], "task_context": self.task_context}

    @cached_property
    def hook(self) -> Any:
        """Its logs, which `logging_interval` copies to the task's, come without marked lines."""
        hook: Any = super().hook
        read = self._read_marked = hook.read_logs

        async def read_unmarked(*arguments: Any, **options: Any) -> list[str]:
            lines = await read(*arguments, **options)
            return await asyncio.to_thread(lambda: [unmarked(line.encode()).decode() for line in lines])

        hook.read_logs = read_unmarked
        return hook

    def define_pod_container_state(self, pod: Any) -> Any:
        """The trigger calls this each time that it reads the pod."""
        self._has_run = True
        with contextlib.suppress(Exception):
            self._ending = ending_of(pod, self.base_container_name) or self._ending
        return super().define_pod_container_state(pod)

    async def run(self) -> AsyncIterator[Any]:
        refreshing = asyncio.create_task(self._keep_refreshing())
        try:
            async for event in super().run():
                refreshing.cancel()
                with contextlib.suppress(asyncio.TimeoutError):  # the log may be gone before a worker is free
                    await asyncio.wait_for(self._refresh(is_last=True), _LAST_READ_S)
                event.payload[ENDING_KEY] = to_plain(self._ending)
                yield event
        finally:
            refreshing.cancel()

    async def _keep_refreshing(self) -> None:
        origin_s = time.monotonic()
        while True:
            await asyncio.sleep(max(refresh_wait_s(time.monotonic() - origin_s), MIN_REFRESH_S))
            await self._refresh()

    async def _refresh(self, is_last: bool = False) -> None:
        if not self._has_run:
            return
        began_s = time.monotonic()
        since_s = OVERLAP_S if self._read_at_s is None else math.ceil(began_s - self._read_at_s + MIN_REFRESH_S)
        with self._harmlessly():
            lines = await self._read_marked(self.pod_name, self.pod_namespace, self.base_container_name, since_s)
            self._read_at_s = began_s
            await asyncio.to_thread(self._feed, lines)
        with self._harmlessly():
            # The tab cannot follow a backend's reference, and each write would leave it another object to keep.
            is_live = compat.may_push_to_database()
            if (is_live or is_last) and (payload := await asyncio.to_thread(self._new_payload)):
                push = compat.push_to_database if is_live else compat.push_to_backend
                await sync_to_async(push)(self.task_instance, XCOM_KEY, payload)

    @contextlib.contextmanager
    def _harmlessly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001
            has_no_log = getattr(error, "status", None) in (400, 404)  # not yet, or no more
            if not has_no_log and not self._has_warned:
                self._has_warned = True
                self.log.warning(
                    "gpucal: could not refresh the GPU tab; the work is not affected (%s)", describe(error)
                )

    def _feed(self, lines: list[str]) -> None:
        for line in lines:
            self._reader.feed(line.encode())

    def _new_payload(self) -> dict[str, Any] | None:
        before, self._stored = self._stored, self._reader.latest()
        return payload_of(self._stored) if self._stored and self._stored is not before else None
