import json
import time
from datetime import datetime, timedelta

import pytest

from gpucal_flow.sources.kernel_log import parse_kernel_log, read_kernel_log
from gpucal_flow.sources.node import rdma_ports
from tests.support.captures import CAPTURES, needs_captures

XID = "NVRM: Xid (PCI:0000:9B:00): 79, gone"


@pytest.mark.parametrize(
    "stamp",
    [
        lambda then: f"3,9,{int((time.monotonic() - 10) * 1e6)},-;",
        lambda then: f"[{time.monotonic() - 10:12.6f}] ",
        lambda then: then.strftime("[%a %b %d %H:%M:%S %Y] "),
        lambda then: then.astimezone().isoformat() + " host kernel: ",
        lambda then: then.strftime("%b %e %H:%M:%S host kernel: [1.5] "),
    ],
    ids=["kmsg", "dmesg", "dmesg -T", "journal", "syslog"],
)
def test_every_common_timestamp_gives_the_age(stamp):
    (line,) = parse_kernel_log([stamp(datetime.now() - timedelta(seconds=10)) + XID], now_s=0)
    assert (line.kind, line.code, line.address) == ("xid", 79, "0000:9b:00")
    assert line.t_s == pytest.approx(-10, abs=3)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("amdgpu 0000:03:00.0: amdgpu: GPU reset begin!", "amdgpu-reset"),
        ("amdgpu 0000:03:00.0: amdgpu: GPU reset(2) failed", "amdgpu-dead"),
        ("amdgpu 0000:03:00.0: amdgpu: 2 uncorrectable hardware errors detected in umc block", "amdgpu-memory"),
        ("amdgpu 0000:03:00.0: amdgpu: 0 uncorrectable hardware errors detected in umc block", None),
        ("amdgpu 0000:03:00.0: amdgpu: [gfxhub0] retry page fault (src_id:0)", "amdgpu-page-fault"),
        ("NMI watchdog: Watchdog detected hard LOCKUP on cpu 1", "lock-up"),
        ("NMI watchdog: Shutting down hard lockup detector on all cpus", None),
    ],
)
def test_other_faults_are_told_from_what_only_resembles_them(text, kind):
    assert [line.kind for line in parse_kernel_log([text], 0)] == ([kind] if kind else [])


def test_a_storm_of_lines_is_counted():
    (line,) = parse_kernel_log([XID] * 5000, 0)
    assert (line.count, line.t_s) == (5000, None)


@needs_captures
def test_real_logs():
    def read(name):
        return read_kernel_log(CAPTURES / "kernel-logs" / name, 0)

    assert read("kmsg-raw.log") == read("kmsg-peermem.log") == []
    assert [(line.code, line.address, line.count) for line in read("dmesg-xid-119.log")] == [(119, "0000:9b:00", 5)]
    text = (CAPTURES / "kernel-logs" / "xid-sxid-lines.MIXED.log").read_text().splitlines()
    lines = [line for one in text for line in parse_kernel_log([one], 0)]
    assert {(line.code, line.fatal) for line in lines if line.kind == "sxid"} >= {(20034, True), (12028, False)}
    assert {line.fatal for line in lines if line.code == 145} == {True, False, None}
    assert {line.code for line in lines if line.kind == "xid"}.isdisjoint({12028, 20034, 22013})


@needs_captures
def test_real_infiniband_trees(driver):
    def ports(name):
        for path, text in json.loads((CAPTURES / "infiniband" / f"{name}.json").read_text()).items():
            driver.write(f"{name}/sys/class/infiniband/{path}", text)
        return rdma_ports(driver.root / name, "^mlx5_bond")

    h100 = ports("sysfs-h100")
    assert (len(h100), sum(port.selected for port in h100), {port.state for port in h100}) == (9, 8, {"ACTIVE"})
    assert (h100[0].rate, h100[0].firmware, h100[0].link_layer) == ("400 Gb/sec (4X NDR)", "28.41.1000", "InfiniBand")
    names = [(port.device, port.port) for port in ports("sysfs-procfs")]
    assert names == [("hfi1_0", 1), ("mlx4_0", 1), ("mlx4_0", 2), ("mlx5_0", 1)]
