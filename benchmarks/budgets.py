"""The budgets for 8 GPUs at 1 Hz with the card live. The driver is scripted; Metaflow is real.

python -m benchmarks.budgets [--seconds 60] [--days 7]
"""

import argparse
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from gpucal_flow.api.result import card_of, judge
from gpucal_flow.monitor.publisher import SLOWEST_REFRESH_S
from gpucal_flow.record.reading import Reading
from gpucal_flow.report.page import render_page
from gpucal_flow.report.payload import CARD
from gpucal_flow.report.sections import LINK_NAMES
from gpucal_flow.stores.outerbounds import to_artifact
from tests.support import driver, simulation

FLOW = """
import time
launched = time.time()
import atexit, json, os, sys
from pathlib import Path
from metaflow import FlowSpec, step
marks = {"launched": launched}
if "step" in sys.argv and "start" in sys.argv:
    atexit.register(lambda: Path("marks.json").write_text(json.dumps(marks | {"exited": time.time()})))
if os.environ["PROFILED"]:
    from gpucal_flow import gpu_profile
else:
    gpu_profile = lambda step: step

def usage():
    '''CPU seconds of this process and of its sampler, and the megabytes that each has resident.'''
    tasks = Path("/proc/self/task").iterdir()
    children = [pid for task in tasks for pid in (task / "children").read_text().split()]
    samplers = [pid for pid in children if b"sampler" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    threads = [path for pid in samplers for path in Path(f"/proc/{pid}").glob("task/*/schedstat")]
    sampler_s = sum(int(path.read_text().split()[0]) for path in threads)
    resident = lambda pid: int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    return [time.process_time(), sampler_s / 1e9, resident("self"), sum(map(resident, samplers))]

class Bench(FlowSpec):
    @gpu_profile
    @step
    def start(self):
        marks["began"] = time.time()
        time.sleep(2)
        marks["before"] = usage()
        time.sleep(float(os.environ["SECONDS_WATCHED"]))
        marks["after"] = usage()
        marks["ended"] = time.time()
        self.next(self.end)
    @step
    def end(self): pass

Bench()
"""
REPEATS = 5
SPIKE_MIB = 80_999


def run_flow(folder: Path, script: driver.Script, *, profiled: bool, seconds: float) -> dict:
    (folder / "flow.py").write_text(FLOW)
    variables = {"PROFILED": "1" * profiled, "SECONDS_WATCHED": str(seconds), "USER": "benchmark"}
    command = [sys.executable, "flow.py", "run"]
    subprocess.run(
        command, cwd=folder, env=os.environ | script.environment | variables, check=True, capture_output=True
    )
    return json.loads((folder / "marks.json").read_text())


def resident_mb(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def long_run(days: float) -> dict:
    """A simulated run on a fake clock, in a process of its own so that its memory can be told apart."""
    seconds = int(days * 86400)

    def spike(reading: Reading) -> None:
        if int(reading.t_s) == seconds // 3 and reading.subject.endswith("5"):
            reading.values["memory_used_mib"] = SPIKE_MIB

    before_mb = resident_mb("VmRSS")
    recorder = simulation.simulate("healthy-node", seconds, edit=spike)
    began_s = time.process_time()
    card = card_of(judge(replace(recorder.snapshot(seconds, CARD), state="running")))
    card_bytes = max(len(render_page(card)), len(json.dumps(card)))
    refresh_s = time.process_time() - began_s

    began_s = time.perf_counter()
    recording = recorder.snapshot(seconds)
    profile = judge(recording)
    artifact = to_artifact(recording, profile.to_dict(), LINK_NAMES)
    pickled = pickle.dumps(artifact, 4)
    render_page(card_of(profile))
    finish_s, grown_mb = time.perf_counter() - began_s, resident_mb("VmHWM") - before_mb
    peaks = [max(one["devices"][5]["series"]["memory_used_mib"]["max"]) for one in (card, artifact["gpucal"])]
    return {
        "card_kb": card_bytes / 1e3,
        "artifact_mb": len(pickled) / 1e6,
        "grown_mb": grown_mb,
        "refresh_s": refresh_s,
        "finish_s": finish_s,
        "spike_kept": peaks == [SPIKE_MIB] * 2,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long the live step is watched")
    parser.add_argument("--days", type=float, default=7, help="the length of the simulated run")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        script = driver.Script(folder / "script", driver.build(folder / "driver"))
        script.gpus(8, driver.H100, utilization="square 20 98 7 0.8", processes="0:51000")
        pairs = [[run_flow(folder, script, profiled=on, seconds=0) for on in (False, True)] for _ in range(REPEATS)]
        bare, watched = (run_flow(folder, script, profiled=on, seconds=options.seconds) for on in (False, True))
    with ProcessPoolExecutor(1) as pool:
        week = pool.submit(long_run, options.days).result()

    def delay(first: str, last: str) -> float:
        return statistics.median((on[last] - on[first]) - (off[last] - off[first]) for off, on in pairs)

    def cpu_pct(marks: dict, index: int) -> float:
        return 100 * (marks["after"][index] - marks["before"][index]) / options.seconds

    in_step, in_sampler = cpu_pct(watched, 0) - cpu_pct(bare, 0), cpu_pct(watched, 1)
    late_cpu = in_step + in_sampler + 100 * week["refresh_s"] / SLOWEST_REFRESH_S
    memory_mb = watched["after"][2] - bare["after"][2] + watched["after"][3]
    rows = [
        (f"CPU, % of a core ({in_step:.2f} in the step, {in_sampler:.2f} in the sampler)", in_step + in_sampler, 1),
        ("  plus the refreshes of a full history", late_cpu, 1),
        ("The step starts later by, s", delay("launched", "began"), 0.2),
        ("The step ends later by, s", delay("ended", "exited"), 1),
        ("  plus the storing of a full history", delay("ended", "exited") + week["finish_s"], 1),
        (f"Card after {options.days:g} simulated days, KB", week["card_kb"], 500),
        ("Artifact, MB", week["artifact_mb"], 3),
        (f"Our memory at its peak, MB ({memory_mb:.0f} at the start)", memory_mb + week["grown_mb"], 60),
    ]
    print(f"{'':<66}{'measured':>9}{'budget':>8}")
    for label, measured, budget in rows:
        print(f"{label:<66}{measured:>9.2f}{budget:>8g}{'' if measured <= budget else '  OVER'}")
    print(f"A one-sample spike is still the maximum: {'yes' if week['spike_kept'] else 'NO'}")
    return int(not week["spike_kept"] or any(measured > budget for _, measured, budget in rows))


if __name__ == "__main__":
    sys.exit(main())
