"""Brings small tensors to the host without waiting for the GPU."""

import os
from collections import deque
from collections.abc import Callable
from typing import Any

from gpucal_flow.workload.cuda import never_free

MAX_PENDING = 64


class Readback:
    def __init__(self, cuda: Any) -> None:
        self._cuda, self._pid = cuda, os.getpid()
        self._pending: deque[tuple[Any, Any, Callable[[Any], None]]] = deque()

    def can_read(self, device: Any) -> bool:
        return device.type in ("cpu", "cuda") and len(self._pending) < MAX_PENDING

    def ask(self, tensor: Any, then: Callable[[Any], None]) -> None:
        """`then` gets its `tolist()`: at once, or from the first `read` after the GPU has copied it."""
        if (device := tensor.device).type == "cpu":
            then(tensor.tolist())
            return
        copy, event = tensor.to("cpu", non_blocking=True), self._cuda.Event()  # into pinned memory
        event.record(self._cuda.current_stream(device))
        self._pending.append((event, copy, then))

    def read(self) -> None:
        pending = self._pending
        while pending and not self._cuda.is_current_stream_capturing() and pending[0][0].query():
            _, copy, then = pending.popleft()
            then(copy.tolist())

    def close(self) -> None:
        if self._pending and os.getpid() != self._pid:
            never_free([*self._pending])
        self._pending.clear()
