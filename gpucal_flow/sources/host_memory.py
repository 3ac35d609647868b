"""The RAM that the task's processes hold: shared pages counted once, and peaks between readings included."""

import math
import mmap
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from gpucal_flow.model.hardware import Host
from gpucal_flow.model.metrics import SLOW_S
from gpucal_flow.sources.process_tree import ProcessStat, read_table

# To give PSS the kernel walks every page of every process. That may take this share of a core, after a first burst.
_PSS_CORE_SHARE, _PSS_BURST_S = 0.002, 0.25
# A page stops being shared through a fault. Until faults could account for this share of the total, PSS stands.
# Huge pages take few faults, so it does not stand for ever.
_PSS_STALE_SHARE, _PSS_MAX_AGE_S = 0.02, 60.0

# A process that execs has new memory under its old PID.
_Key = tuple[int, bool]


@dataclass(frozen=True)
class _Pages:
    """Of one process, in KiB."""

    resident: int
    mapped: int
    """The part that is files or shared memory."""
    peak: int


class TreeMemory:
    """The sum of the processes' PSS. That is read seldom; in between, the sum follows their RSS."""

    def __init__(self, proc: Path) -> None:
        self._proc = proc
        self._peaks: dict[_Key, int] | None = None
        # As of the last PSS reading: each process's shared and mapped pages, and all the shared ones counted once.
        self._shared: dict[_Key, tuple[int, int]] = {}
        self._shared_once = 0
        self._faults: dict[_Key, int] = {}
        self._measured_s = -math.inf
        self._credit_s = _PSS_BURST_S

    def read(self, processes: Mapping[int, ProcessStat], t_s: float) -> tuple[float, float]:
        """In MiB: now, and the most since the previous reading."""
        alive = {(pid, one.is_fork): one for pid, one in processes.items() if one.resident_bytes}
        pages = {key: self._pages(key[0], one) for key, one in alive.items()}
        anonymous = {pid: one.resident - one.mapped for (pid, _), one in pages.items()}
        # Until its PSS is read, a fork is taken to share what its parent has.
        self._shared = {
            key: self._shared.get(key) or (min(anonymous[key[0]], anonymous.get(one.parent, 0)) * one.is_fork, 0)
            for key, one in alive.items()
        }
        faults = {key: one.faults for key, one in alive.items()}
        if len(alive) > 1 and self._is_pss_due(faults, self._total(pages), t_s):
            started_s = time.thread_time()
            if self._read_pss(pages):
                self._faults = faults
            self._credit_s = self._credit_at(t_s) - (time.thread_time() - started_s)
            self._measured_s = t_s
        total = self._total(pages)
        return total / 1024, (total + self._missed(pages)) / 1024

    def _pages(self, pid: int, process: ProcessStat) -> _Pages:
        status = read_table(f"{self._proc}/{pid}/status", "VmRSS|RssAnon|VmHWM")
        resident = status.get("VmRSS", process.resident_bytes // 1024)
        return _Pages(resident, max(resident - status.get("RssAnon", resident), 0), status.get("VmHWM", 0))

    def _total(self, pages: Mapping[_Key, _Pages]) -> int:
        own = sum(max(one.resident - self._shared[key][0], 0) for key, one in pages.items())
        # Workers map the same libraries and the same data set, so of what is newly mapped the largest stands for all.
        newly_mapped = [max(one.mapped - self._shared[key][1], 0) for key, one in pages.items()]
        total = self._shared_once + own - sum(newly_mapped) + max(newly_mapped, default=0)
        residents = [one.resident for one in pages.values()]
        return min(max([total, *residents]), sum(residents))

    def _credit_at(self, t_s: float) -> float:
        return min(self._credit_s + _PSS_CORE_SHARE * (t_s - self._measured_s), _PSS_BURST_S)

    def _is_pss_due(self, faults: Mapping[_Key, int], total: int, t_s: float) -> bool:
        if self._credit_at(t_s) <= 0:
            return False
        if faults.keys() != self._faults.keys() or t_s - self._measured_s >= _PSS_MAX_AGE_S:
            return True
        faulted = (sum(faults.values()) - sum(self._faults.values())) * mmap.PAGESIZE / 1024
        return t_s - self._measured_s >= SLOW_S and faulted > _PSS_STALE_SHARE * total

    def _read_pss(self, pages: Mapping[_Key, _Pages]) -> bool:
        """False if a process ended meanwhile, which hands its share to the others and would count it twice."""
        rollups = {key: read_table(self._proc / f"{key[0]}/smaps_rollup") for key in pages}
        if not all("VmRSS" in read_table(self._proc / f"{pid}/status") for pid, _ in pages):
            return False
        self._shared_once = 0
        for key, rollup in rollups.items():  # one that cannot be read shares nothing, which errs on the high side
            shared = rollup.get("Shared_Clean", 0) + rollup.get("Shared_Dirty", 0)
            self._shared[key] = (shared, pages[key].mapped)
            self._shared_once += max(rollup.get("Pss", 0) - (rollup.get("Rss", 0) - shared), 0)
        return True

    def _missed(self, pages: Mapping[_Key, _Pages]) -> int:
        """How far the processes whose high-water mark has risen have since fallen. At first, a mark may be old."""
        earlier, self._peaks = self._peaks, {key: one.peak for key, one in pages.items()}
        if earlier is None:
            return 0
        return sum(max(one.peak - one.resident, 0) for key, one in pages.items() if one.peak > earlier.get(key, 0))


class OwnPeak:
    """The peaks that only the task's own process can learn of: before the first reading, and of ended children.

    The kernel's marks are never reset, because the work may read them too.
    """

    def __init__(self) -> None:
        self._earlier = _high_water_marks()
        self._final: tuple[int, int] | None = None

    def stop(self) -> None:
        self._final = self._final or _high_water_marks()

    def added_to(self, host: Host) -> Host:
        """Only the summary is raised: when the peak came is not known."""
        (earlier, earlier_child), (own, child) = self._earlier, self._final or _high_water_marks()
        if (memory := host.summary.get("memory_mib")) is None:
            return host
        # A child starts with its parent's mark, so it counts only above that.
        peak = max(own if own > earlier else 0, child if child > max(earlier_child, own) else 0)
        summary = host.summary | {"memory_mib": replace(memory, max=max(memory.max, round(peak / 1024, 3)))}
        return replace(host, summary=summary, earlier_peak_mib=round(earlier / 1024, 1) or None)


def _high_water_marks() -> tuple[int, int]:
    """In KiB: this process's, and the largest of the children that it has waited for."""
    if not (own := read_table(f"/proc/{os.getpid()}/status", "VmHWM").get("VmHWM")):
        return 0, 0
    import resource

    return own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
