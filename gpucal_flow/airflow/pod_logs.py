"""A pod's log: read for the wrapper's updates, and handed to Airflow without them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gpucal_flow.processes.threads import start_with_signals_blocked
from gpucal_flow.wrapper.updates import split_lines, unmarked

# Updates come every 30 s at the latest, so a longer silence is a broken connection or a pod that sends none.
_TIMEOUTS_S = (10, 90)
_RETRY_S = 5.0
_LAST_LINES_S = 5.0
OVERLAP_S = 120
"""How far back a new connection starts. That covers a whole update, and reading one twice does no harm."""


def hide_updates(client: Any) -> None:
    """Make a CoreV1Api's streamed logs come without marked lines. Every log that the operator reads is one."""
    read = client.read_namespaced_pod_log

    @functools.wraps(read)
    def read_unmarked(*arguments: Any, **options: Any) -> Any:
        response = read(*arguments, **options)
        return response if options.get("_preload_content", True) else _UnmarkedLog(response)

    client.read_namespaced_pod_log = read_unmarked


class _UnmarkedLog:
    """Stands in for urllib3's response."""

    def __init__(self, response: Any) -> None:
        self.response = response

    def stream(self, *arguments: Any, **options: Any) -> Iterator[bytes]:
        return map(unmarked, split_lines(self.response.stream(*arguments, **options)))

    def __iter__(self) -> Iterator[bytes]:
        return self.stream(decode_content=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.response, name)


class LogFollower:
    """Gives each line of a container's log to `feed`, over a connection of its own: the operator may read none."""

    def __init__(self, client: Callable[[], Any], pod: Any, container: str, feed: Callable[[bytes], None]) -> None:
        self._client, self._feed = client, feed
        self._where = {"name": pod.metadata.name, "namespace": pod.metadata.namespace, "container": container}
        self._stopping = threading.Event()
        self._is_cut_off = False
        self._thread: threading.Thread | None = None

    def start(self, on_break: Callable[[], object]) -> None:
        """Follow on a thread. `on_break` is called whenever the log ends, as it does with its container."""
        thread = threading.Thread(target=self._follow, args=(on_break,), name="gpucal-pod-log", daemon=True)
        self._thread = start_with_signals_blocked(thread)

    def stop(self, wait: bool) -> None:
        """With `wait`, an ended container's last lines are read first."""
        self._stopping.set()
        if self._thread and wait:
            self._thread.join(_LAST_LINES_S)
        self._is_cut_off = True

    def read_all(self) -> None:
        """What the node has kept of the log."""
        for line in self._lines():
            self._feed(line)

    def _follow(self, on_break: Callable[[], object]) -> None:
        since_s = None
        while True:
            with contextlib.suppress(Exception):  # the operator reports the API's faults, and renews the credentials
                for line in self._lines(follow=True, since_seconds=since_s):
                    if self._is_cut_off:
                        return
                    since_s = OVERLAP_S
                    self._feed(line)
            on_break()
            if self._stopping.wait(_RETRY_S):
                return

    def _lines(self, **options: Any) -> Iterator[bytes]:
        read = self._client().read_namespaced_pod_log
        response = read(**self._where, **options, _preload_content=False, _request_timeout=_TIMEOUTS_S).response
        with contextlib.closing(response):
            yield from split_lines(response.stream(decode_content=True))
