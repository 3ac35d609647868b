"""What `gpucal report` needs for a day's log of 8 GPUs, polled each second. The budget is 20 s and 150 MB.

python -m benchmarks.smi_log
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

GPUS, POLLS = 8, 86_400
HEADER = (
    "timestamp, index, name, pci.bus_id, pstate, temperature.gpu, utilization.gpu [%], utilization.memory [%], "
    "memory.total [MiB], memory.free [MiB], memory.used [MiB], power.draw [W], clocks.current.sm [MHz]\n"
)


def write_log(path: Path) -> None:
    """Every reading changes with every poll, which is the worst case."""
    between, start = random.Random(1).randint, datetime(2026, 3, 1, 9)
    with path.open("w") as file:
        file.write(HEADER)
        for poll in range(POLLS):
            for gpu in range(GPUS):
                stamp = f"{start + timedelta(seconds=poll, milliseconds=3 * gpu):%Y/%m/%d %H:%M:%S.%f}"[:-3]
                used = between(20_000, 70_000)
                file.write(
                    f"{stamp}, {gpu}, NVIDIA H100 80GB HBM3, 00000000:1{gpu}:00.0, P0, {between(50, 70)}, "
                    f"{between(40, 100)} %, {between(10, 60)} %, 81559 MiB, {81_000 - used} MiB, {used} MiB, "
                    f"{between(10_000, 70_000) / 100:.2f} W, {15 * between(100, 132)} MHz\n"
                )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        log, out = Path(folder, "day.csv"), Path(folder, "day.json")
        write_log(log)
        began_s = time.perf_counter()
        with out.open("w") as file:
            process = subprocess.Popen([sys.executable, "-m", "gpucal_flow", "report", log, "--json"], stdout=file)
            usage = os.wait4(process.pid, 0)[2]
        wall_s, peak_mb = time.perf_counter() - began_s, usage.ru_maxrss * 1024 / 1e6
        rows = sum(device["summary"]["power_w"]["count"] for device in json.loads(out.read_text())["devices"])
        print(
            f"{rows:,} rows ({log.stat().st_size / 1e6:.0f} MB) take {wall_s:.1f} s "
            f"({usage.ru_utime + usage.ru_stime:.1f} s of CPU) and {peak_mb:.0f} MB"
        )
    sys.exit(rows != GPUS * POLLS or wall_s > 20 or peak_mb > 150)
