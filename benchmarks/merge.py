"""What `gpucal report A B ...` costs for 128 nodes of 8 GPUs and a day. The nodes are copies of one simulated node.

The budget is 30 s and 1 GB, for a page under 3 MB.

python -m benchmarks.merge
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import gpucal_flow as gc
from gpucal_flow.result import judge
from tests.support import loops, simulation

NODES, GPUS, DAY_S, SLOW_NODE = 128, 8, 86_400, 77


def write_nodes(folder: Path) -> None:
    """Read every 85 s, which fills as many buckets as a reading each second does. One node's loaders are slow."""
    node = simulation.recording("healthy-node", DAY_S, interval_s=DAY_S / 1020)
    usual, slow = loops.rank(backward=0.11), loops.rank(data=0.051)
    for index in range(NODES):
        devices = [replace(device, uuid=f"GPU-{index}-{device.index}", assigned=True) for device in node.devices]
        rank = slow if index == SLOW_NODE else usual
        ranks = [replace(rank, rank=index * GPUS + device.index, gpu=device.uuid) for device in devices]
        training = loops.job(*ranks, world_size=NODES * GPUS)
        own = replace(node, devices=devices, host=replace(node.host, name=f"gpu{index:03}"), training=training)
        (folder / f"{index}.json").write_text(json.dumps(judge(own).to_dict()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_nodes(folder := Path(name))
        files, page = sorted(folder.iterdir()), folder / "job.html"
        began_s = time.perf_counter()
        command = [sys.executable, "-m", "gpucal_flow", "report", *files, "--html", page]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            usage = os.wait4(process.pid, 0)[2]
        seconds, megabytes = time.perf_counter() - began_s, usage.ru_maxrss * 1024 / 1e6
        node_mb, page_mb = files[0].stat().st_size / 1e6, page.stat().st_size / 1e6
        named = [finding.evidence["hosts"] for finding in gc.load(page).findings if finding.id == "straggler"]
    assert named == [f"gpu{SLOW_NODE:03}"], named
    cpu_s = usage.ru_utime + usage.ru_stime
    print(f"{NODES} nodes, {node_mb:.1f} MB each: {seconds:.1f} s ({cpu_s:.1f} s of CPU), {megabytes:.0f} MB")
    print(f"The page: {page_mb:.1f} MB")
    sys.exit(seconds > 30 or megabytes > 1000 or page_mb > 3)
