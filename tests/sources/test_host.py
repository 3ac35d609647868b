import os
import subprocess
import sys
import time

import pytest

import gpucal_flow as gc
from gpucal_flow.sources.host import HostSource
from tests.support.waiting import until

MIB = 2**20
NET = "Inter-|\n face |\n  lo: 999999999 0 0 0 0 0 0 0 999999999\n eth0: {} 0 0 0 0 0 0 0 {}\n"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


def process(pid, parent, ticks=0, pages=0, read=0):
    stat = f"{pid} (a) b (c) S {parent} " + "0 " * 9 + f"{ticks} 0 0 0 " + "0 " * 6 + f"{pages} 0"
    return {f"proc/{pid}/stat": stat, f"proc/{pid}/io": f"read_bytes: {read}\nwrite_bytes: 0\n"}


V2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/cpu.max": "50000 100000\n",
    "sys/fs/cgroup/job/memory.max": 4096 * MIB,
    "sys/fs/cgroup/job/memory.current": 3000 * MIB,
    "sys/fs/cgroup/job/memory.stat": f"inactive_file {1000 * MIB}\n",
}
# In a container the path names the host's cgroup, but only the top folder is mounted.
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 4096 * MIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 3000 * MIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 5\ntotal_inactive_file {1000 * MIB}\n",
}


@pytest.mark.parametrize(("cgroup", "cpu"), [(V2, "job"), (V1, "cpu")], ids=["v2", "v1"])
def test_the_process_tree_is_measured_against_its_cgroup(tmp_path, cgroup, cpu):
    stat = f"sys/fs/cgroup/{cpu}/cpu.stat"
    write(tmp_path, cgroup | process(10, 1) | process(99, 1) | {"proc/meminfo": "MemTotal: 99999999 kB"})
    write(tmp_path, {stat: "nr_periods 100\nnr_throttled 10", "proc/net/dev": NET.format(0, 0)})
    source = HostSource(10, tmp_path)
    source.read(0.0)

    ticks, pages = os.sysconf("SC_CLK_TCK"), MIB // os.sysconf("SC_PAGE_SIZE")
    write(tmp_path, process(10, 1, ticks, 100 * pages) | process(99, 1, 50 * ticks, 9000 * pages))
    write(tmp_path, process(12, 10, ticks, 20 * pages, 8 * MIB) | process(11, 12, ticks, 3 * pages))
    write(tmp_path, {stat: "nr_periods 120\nnr_throttled 25", "proc/net/dev": NET.format(6 * MIB, 2 * MIB)})

    assert (source.describe().cpu_limit_cores, source.describe().memory_limit_mib) == (0.5, 4096)
    assert source.read(2.0).values == {
        "cpu_cores": 1.5,
        "cpu_throttled_pct": 75,
        "memory_mib": 123,
        "cgroup_memory_mib": 2000,
        "disk_read_mib_s": 4,
        "disk_write_mib_s": 0,
        "network_rx_mib_s": 3,
        "network_tx_mib_s": 1,
    }


def test_without_proc_every_host_metric_is_a_gap_that_says_why(tmp_path):
    source = HostSource(10, tmp_path)
    reading = source.read(1.0)
    assert reading.values == {}
    assert "Linux" in reading.gaps["cpu_cores"]
    assert source.describe().memory_limit_mib is None


def test_a_real_childs_memory_and_cpu_are_counted(no_driver):
    def host(profile, key):
        return profile.to_dict()["host"]["summary"].get(key, {}).get("last", 0)

    def others_cpu_s(profile):
        """Not a share of a core, which depends on what else the machine is doing."""
        cores = profile.to_dict()["host"]["summary"].get("cpu_cores", {"mean": 0, "covered_s": 0})
        return cores["mean"] * cores["covered_s"] - (time.process_time() - our_cpu_s)

    our_cpu_s = time.process_time()
    with gc.profile(interval=0.1) as watch:
        before = until(watch, lambda profile: host(profile, "memory_mib"))
        child = subprocess.Popen([sys.executable, "-c", "held = b'x' * 300 * 2**20\nwhile True: pass"])
        try:
            until(watch, lambda profile: host(profile, "memory_mib") > before + 280)
            until(watch, lambda profile: others_cpu_s(profile) > 1)
        finally:
            child.kill()
            child.wait()
    assert watch.result.to_dict()["host"]["summary"]["memory_mib"]["max"] > before + 280
