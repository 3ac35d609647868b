"""What `gpucal history` costs, start-up and the page included. The tasks are edited copies of one simulated profile.

The budget for 10,000 tasks in a folder is 10 s and 300 MB, with a page under 2 MB. Ten times the tasks may cost
12 times as much. Metaflow's local store has no budget, and is measured beside it.

python -m benchmarks.history [TASKS]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

from tests.support import simulation

COMMAND = [sys.executable, "-m", "gpucal_flow"]
STEPS, SHARDS = 50, 2
FLOW = """
from metaflow import FlowSpec, resources, step
from gpucal_flow import gpu_profile

class Sweep(FlowSpec):
    @step
    def start(self):
        self.shards = list(range(10))
        self.next(self.train, foreach="shards")

    @gpu_profile
    @resources(gpu=4, cpu=16, memory=64000)
    @step
    def train(self):
        self.next(self.join)

    @step
    def join(self, inputs):
        self.next(self.end)

    @step
    def end(self):
        pass

Sweep()
"""


def profile_text(seconds: int) -> str:
    """A task of 4 GPUs, with a mark for each value that its copies change."""
    document = simulation.profile("input-bound", seconds, simulated=False).to_dict()
    document["context"] |= {"orchestrator": "metaflow", "task": "@TASK", "attempt": 0, "user": "@USER"}
    document["totals"] |= {"idle_gpu_s": "@IDLE", "usd": 30.0, "idle_usd": 15.0, "step_time_s": "@STEP"}
    return json.dumps(document | {"started_at": "@START"}, separators=(",", ":"))


def write_tasks(folder: Path, text: str, count: int) -> None:
    """Nightly runs of 50 steps. One step gets slower halfway."""
    noise, first, runs = random.Random(0), datetime(2026, 1, 1, tzinfo=timezone.utc), count // STEPS // SHARDS
    head, cut, rest = text.partition('"devices":')
    for number in range(count):
        step, run = number % STEPS, number // STEPS // SHARDS
        values = {
            "@TASK": f"Flow{step % 10}/{run}/step{step}/{number}",
            "@USER": f"user{step % 7}",
            "@START": (first + timedelta(days=run, seconds=step)).isoformat(),
            "@IDLE": step + noise.random(),
            "@STEP": noise.gauss(0.3 if step == 0 and run >= runs // 2 else 0.2, 0.002),
        }
        own = head
        for mark, value in values.items():
            own = own.replace(f'"{mark}"', json.dumps(value))
        (folder / f"{number}.json").write_text(own + cut + rest)


def measured(folder: Path, *arguments: str) -> tuple[dict, float, float, float]:
    """(the history, seconds, megabytes at the peak, megabytes of its page)"""
    page, answer = folder / ".page.html", folder / ".answer"
    command = [*COMMAND, "history", *arguments, "--json", "--html", str(page)]
    began_s = time.perf_counter()
    with answer.open("w") as out, subprocess.Popen(command, cwd=folder, stdout=out) as process:
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - began_s
    print(f"{seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU), ", end="")
    megabytes, page_mb = usage.ru_maxrss * 1024 / 1e6, page.stat().st_size / 1e6
    print(f"{megabytes:.0f} MB, a page of {page_mb:.2f} MB")
    return json.loads(answer.read_text()), seconds, megabytes, page_mb


def from_a_folder(text: str, count: int) -> tuple[float, ...]:
    with tempfile.TemporaryDirectory() as name:
        write_tasks(Path(name), text, count)
        print(f"{count:,} tasks in a folder, {len(text) / 1000:,.0f} KB each: ", end="")
        history, *cost = measured(Path(name), name)
    assert (history["tasks"], len(history["steps"]), history["skipped"]) == (count, STEPS, 0)
    changed = [(step["name"], change["run"]) for step in history["steps"] for change in step["changes"]]
    assert count < 1000 or changed == [("Flow0/step0", str(count // STEPS // SHARDS // 2))], changed
    return tuple(cost)


def from_metaflow(count: int) -> None:
    """One real run, whose records are then copied under other ids."""
    with tempfile.TemporaryDirectory() as name:
        Path(name, "flow.py").write_text(FLOW)
        os.environ.update(USER="bench", METAFLOW_HOME=name)
        simulated = os.environ | {"GPUCAL_SIMULATE": "input-bound"}
        run = [sys.executable, "flow.py", "--no-pylint", "run", "--max-workers", "2"]
        subprocess.run(run, cwd=name, env=simulated, capture_output=True, check=True)
        (real,) = (path for path in Path(name, ".metaflow", "Sweep").iterdir() if path.name.isdecimal())
        records = {path.relative_to(real): path.read_bytes() for path in real.rglob("*") if path.is_file()}
        for copy in (str(int(real.name) + number) for number in range(1, count // 10)):
            for path, data in records.items():
                (target := real.with_name(copy) / path).parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(data.replace(real.name.encode(), copy.encode()))
        print(f"{count:,} tasks in {count // 10:,} runs in Metaflow's local store: ", end="")
        history = measured(Path(name))[0]
    assert (history["tasks"], history["skipped"]) == (count, 0)


if __name__ == "__main__":
    tasks = int(sys.argv[1]) if sys.argv[1:] else 10_000
    short, long = profile_text(120), profile_text(1000)  # 10,000 of the long would take 10 GB of disk
    small, large = from_a_folder(short, tasks // 10), from_a_folder(short, tasks)
    from_a_folder(long, tasks // 10)
    ratios = [after / before for before, after in zip(small[:2], large[:2], strict=True)]
    print(f"Ten times the tasks take {ratios[0]:.1f} times the time and {ratios[1]:.1f} times the memory")
    from_metaflow(tasks // 10)
    sys.exit(large[0] > 10 or large[1] > 300 or large[2] > 2 or max(ratios) > 12)
