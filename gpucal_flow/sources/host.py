"""The host as the task meets it: its processes' CPU, memory and disk, the network and /dev/shm."""

import os
import platform
import shutil
from pathlib import Path

from gpucal_flow.model.hardware import Host
from gpucal_flow.model.metrics import HOST_METRICS
from gpucal_flow.model.reading import HOST, Reading
from gpucal_flow.sources.cgroup import Cgroup
from gpucal_flow.sources.host_memory import TreeMemory
from gpucal_flow.sources.process_tree import ProcessTree, is_count, read_table, read_text

_MIB = 1024 * 1024
_MIN_RATE_SPAN_S = 0.2  # below this, a rate from 10 ms ticks is noise
# Traffic on these also crosses a real interface, or never leaves the machine.
_VIRTUAL_INTERFACES = ("lo", "veth", "docker", "br-", "cni", "cali", "flannel", "bond")


class HostSource:
    def __init__(self, task_pid: int, root: Path = Path("/")) -> None:
        self._root = root
        self._network_path, self._shm_path = str(root / "proc/net/dev"), str(root / "dev/shm")
        self._has_proc = (root / "proc/self").exists()
        self.cgroup = Cgroup(root)
        self._totals: dict[str, float] = {}
        self._totals_s = -_MIN_RATE_SPAN_S
        self.tree = ProcessTree(task_pid, root / "proc")
        self._memory = TreeMemory(root / "proc")

    def describe(self) -> Host:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        installed_bytes = read_table(self._root / "proc/meminfo").get("MemTotal", 0) * 1024
        memory_bytes = min(filter(None, (installed_bytes, self.cgroup.memory_limit_bytes)), default=0)
        shm = self._shm_bytes()
        return Host(
            name=os.environ.get("GPUCAL_HOST") or platform.node() or None,
            platform=f"{platform.system()} {platform.release()} {platform.machine()}",
            cpu_limit_cores=min(filter(None, (cores, self.cgroup.cpu_limit_cores)), default=None),
            memory_limit_mib=memory_bytes // _MIB or None,
            shm_total_mib=shm and shm[0] // _MIB,
        )

    def read(self, t_s: float) -> Reading:
        if not self._has_proc:
            return Reading(t_s, HOST, {}, dict.fromkeys(HOST_METRICS, "host readings need Linux's /proc"))
        reading = Reading(t_s, HOST, {}, {})
        usage = self.tree.usage()
        reading.values["memory_mib"] = _with_peak(*self._memory.read(usage.processes, t_s))
        if charged := self.cgroup.memory_bytes():
            reading.values["cgroup_memory_mib"] = _with_peak(charged[0] / _MIB, charged[1] / _MIB)
        else:
            reading.gaps["cgroup_memory_mib"] = "no memory limit is set"
        if shm := self._shm_bytes():
            reading.values["shm_used_mib"] = shm[1] / _MIB
        else:
            reading.gaps["shm_used_mib"] = "there is no /dev/shm"

        totals = {"cpu_cores": usage.cpu_s}
        for keys, pair, why_not in (
            (("disk_read_mib_s", "disk_write_mib_s"), usage.disk_bytes, "the kernel gives no I/O per process"),
            (("network_rx_mib_s", "network_tx_mib_s"), self._network_bytes(), "no network interface was found"),
        ):
            if pair:
                totals.update(zip(keys, (total / _MIB for total in pair), strict=True))
            else:
                reading.gaps.update(dict.fromkeys(keys, why_not))
        if periods := self.cgroup.cpu_periods():
            totals["periods"], totals["throttled"] = periods
        else:
            reading.gaps["cpu_throttled_pct"] = "no CPU quota is set"
        self._add_rates(reading, totals)
        return reading

    def _add_rates(self, reading: Reading, totals: dict[str, float]) -> None:
        span_s = reading.t_s - self._totals_s
        if span_s < _MIN_RATE_SPAN_S:
            return
        growth = {key: total - self._totals[key] for key, total in totals.items() if key in self._totals}
        self._totals, self._totals_s = totals, reading.t_s
        if "periods" in growth:
            periods, throttled = growth.pop("periods"), growth.pop("throttled")
            reading.values["cpu_throttled_pct"] = 100 * throttled / periods if periods else 0
        # A total falls when a process ends outside the tree or an interface goes; that span is unknown.
        reading.values.update({key: amount / span_s for key, amount in growth.items() if amount >= 0})

    def _network_bytes(self) -> tuple[int, int] | None:
        lines = (line.partition(":") for line in read_text(self._network_path).splitlines())
        rows = [row.split() for name, _, row in lines if row and not name.strip().startswith(_VIRTUAL_INTERFACES)]
        rows = [row for row in rows if len(row) > 8 and is_count(row[0]) and is_count(row[8])]
        return (sum(int(row[0]) for row in rows), sum(int(row[8]) for row in rows)) if rows else None

    def _shm_bytes(self) -> tuple[int, int] | None:
        """(total, used)"""
        try:
            return shutil.disk_usage(self._shm_path)[:2]
        except OSError:
            return None


def _with_peak(now: float, peak: float) -> float | tuple[float, float, float]:
    return (now, now, peak) if peak > now else now
