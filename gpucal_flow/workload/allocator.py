"""The figures of torch's caching allocator."""

import time
from dataclasses import replace
from typing import Any

from gpucal_flow.model.training import Rank
from gpucal_flow.workload.step_log import WARM_UP_STEPS

_MIB = 1024 * 1024
_MEMORY_EVERY_S = 0.5
MAX_LEVELS = 32


class Allocator:
    """The peaks are kept here too, because the work may reset torch's own. We never do."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._figures: dict[str, Any] = {}
        self._levels_mib: list[float] = []
        self._resting_mib: float | None = None
        self._stride = 1
        self._due_s = 0.0

    def step_ended(self, device: Any, count: int) -> None:
        is_level_due = count > WARM_UP_STEPS and count % self._stride == 0
        if not is_level_due and time.monotonic() < self._due_s:
            return
        self._due_s = time.monotonic() + _MEMORY_EVERY_S
        level_mib = self._resting_mib = self.read(device)
        if is_level_due and level_mib is not None:
            self._levels_mib = [*self._levels_mib, level_mib]
            if len(self._levels_mib) > MAX_LEVELS:
                self._levels_mib, self._stride = self._levels_mib[::2], 2 * self._stride

    def restart(self) -> None:
        """Forgets the levels, and keeps the peaks."""
        self._levels_mib, self._resting_mib, self._stride, self._due_s = [], None, 1, 0.0

    def read_every_device(self) -> None:
        """For the end of the work, which may have had no steps, or a model on several GPUs."""
        if self._cuda.is_initialized():
            for device in range(self._cuda.device_count()):
                self.read(device)

    def describe(self, rank: Rank) -> Rank:
        return replace(rank, allocated_mib=self._levels_mib, resting_mib=self._resting_mib, **self._figures)

    def read(self, device: Any) -> float | None:
        """Returns the MiB in tensors, or None if the device has never held any."""
        try:
            stats = self._cuda.memory_stats_as_nested_dict(device)  # memory_stats() flattens and sorts 100 entries
        except RuntimeError:  # a plugged-in allocator, such as RMM, keeps no figures
            return None
        if not stats or not stats["reserved_bytes"]["all"]["peak"]:
            return None
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        figures = {
            "peak_allocated_mib": round(allocated["peak"] / _MIB, 1),
            "peak_reserved_mib": round(reserved["peak"] / _MIB, 1),
            "allocation_retries": stats.get("num_alloc_retries", 0),
        }
        self._figures = {name: max(value, self._figures.get(name, 0)) for name, value in figures.items()}
        return float(round(allocated["current"] / _MIB, 1))
