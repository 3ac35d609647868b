"""What `gpucal fleet` costs, start-up and reports included. The nodes are copies of one simulated node of 8 GPUs.

The budget for 1,000 nodes is 10 s and 500 MB, and 10,000 may cost 12 times as much.

python -m benchmarks.fleet
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = [sys.executable, "-m", "gpucal_flow"]


def burned(seconds: int) -> dict:
    arguments = ["check", "--level", "burn", "--set", f"burn_s={seconds}", "--json", "--screening-id", "bench"]
    environment = os.environ | {"GPUCAL_SIMULATE": "healthy-node"}
    return json.loads(subprocess.run([*COMMAND, *arguments], env=environment, capture_output=True, check=True).stdout)


def write_nodes(folder: Path, result: dict, count: int) -> None:
    """One in 100 never reports, one in 50 has a slow GPU, and one in 20 has another driver."""
    noise = random.Random(0)
    text = json.dumps(result, separators=(",", ":"))
    speed, driver = (
        json.dumps({key: value}, separators=(",", ":"))[1:-1]
        for key, value in (("tflops", result["devices"][0]["probe"]["figures"]["tflops"]), ("version", "580.0"))
    )
    for number in (number for number in range(1, count + 1) if number % 100):
        own = text.replace(f'"name":"{result["host"]["name"]}"', f'"name":"gpu{number:05}"')
        own = own.replace(speed, f'"tflops":{noise.uniform(715, 740) if number % 50 != 7 else 500:.1f}', 1)
        own = own.replace(driver, '"version":"550.54"') if number % 20 == 3 else own
        (folder / f"gpu{number:05}.json").write_text(own)


def cost(result: dict, count: int) -> tuple[float, float]:
    """(seconds, megabytes at the peak)"""
    with tempfile.TemporaryDirectory() as name:
        write_nodes(Path(name), result, count)
        size_kb = Path(name, "gpu00001.json").stat().st_size / 1000
        arguments = ["fleet", name, "--expect", f"gpu[00001-{count:05}]", "--screening-id", "bench"]
        began_s = time.perf_counter()
        with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.DEVNULL) as process:
            usage = os.wait4(process.pid, 0)[2]
        seconds, megabytes = time.perf_counter() - began_s, usage.ru_maxrss * 1024 / 1e6
        fleet = json.loads(Path(name, "fleet_report.json").read_text())
    found = [finding["id"] for finding in fleet["findings"]]
    planted = {"never-reported": count // 100, "slow-gemm-speed": count // 50, "drift-driver": count // 20}
    assert {check: found.count(check) for check in planted} == planted
    cpu_s = usage.ru_utime + usage.ru_stime
    print(f"{count:,} nodes, {size_kb:.0f} KB each: {seconds:.1f} s ({cpu_s:.1f} s of CPU), {megabytes:.0f} MB")
    return seconds, megabytes


if __name__ == "__main__":
    seconds, megabytes = cost(burned(60), 1000)
    short = burned(1)  # ten thousand results of a whole burn would take 5 GB of disk
    ratios = [large / small for small, large in zip(cost(short, 1000), cost(short, 10_000), strict=True)]
    print(f"Ten times the nodes take {ratios[0]:.1f} times the time and {ratios[1]:.1f} times the memory")
    sys.exit(seconds > 10 or megabytes > 500 or max(ratios) > 12)
