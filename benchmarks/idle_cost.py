"""What looking for idle lines costs: while the GPUs are busy, while they idle, to a Python loop, and in a week.

`python -m benchmarks.idle_cost [SECONDS]`
"""

import itertools
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import gpucal_flow as gc
from gpucal_flow.workload.stack_sampler import PERIOD_S, StackSampler
from tests.support import driver
from tests.support.idle_runs import IDLE, Loop, Run, Stage

# Percent of a core. Nothing is to be added while the GPUs are busy: that budget is the noise between two runs.
BUSY_BUDGET_PCT, SAMPLING_BUDGET_PCT, SLOWDOWN_BUDGET_PCT, WEEK_BUDGET_MIB = 0.02, 0.5, 1.0, 10
SETTLING_S, DEPTH, WEEK_S = 5, 40, 7 * 86400
CHILD = f"from benchmarks.idle_cost import *; bursts(float(sys.argv[1]), {DEPTH})"


def bursts(seconds, depth):
    """The dearest case: a deep stack, and Python between short waits, so that each sample needs two wakes."""
    if depth:
        return bursts(seconds, depth - 1)
    end_s = time.monotonic() + seconds
    while time.monotonic() < end_s:
        sum(n * n for n in range(40_000))
        time.sleep(0.004)
    return None


def helpers_cpu_s(pids):
    """Of all the threads of those processes but their main ones."""
    tasks = (task for pid in pids for task in Path(f"/proc/{pid}/task").iterdir() if task.name != str(pid))
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def cpu_pct(seconds, children, stacks):
    with gc.profile(stacks=stacks):
        command = [sys.executable, "-c", CHILD, str(seconds + SETTLING_S + 2)]
        started = [subprocess.Popen(command) for _ in range(children)]
        pids = [os.getpid(), *(child.pid for child in started)]
        work = (lambda seconds, _: time.sleep(seconds)) if children else bursts
        work(SETTLING_S, DEPTH)
        before_s = helpers_cpu_s(pids)
        work(seconds, DEPTH)
        spent_s = helpers_cpu_s(pids) - before_s
        for child in started:
            child.wait()
    return 100 * spent_s / seconds


def added_pct(script, utilization, seconds, children=0):
    script.set(0, utilization=utilization)
    return cpu_pct(seconds, children, stacks=True) - cpu_pct(seconds, children, stacks=False)


def slowdown_pct(seconds):
    """The median over short rounds, with and without samples in turn, so that both meet a machine of one speed."""

    class SampleConsumer:
        period = None

        def period_s(self):
            return self.period

        def add(self, sample):
            pass

    def round_s(period_s):
        consumer.period = period_s
        (thread := threading.Thread(target=sampler.run)).start()
        began_s, total = time.perf_counter(), 0
        for number in range(4_000_000):
            total += number % 7
        took_s, consumer.period = time.perf_counter() - began_s, None
        sampler.wake()
        thread.join()
        return took_s

    sampler, ratios = StackSampler(consumer := SampleConsumer(), threading.get_ident()), []
    end_s = time.monotonic() + seconds
    while time.monotonic() < end_s:
        ratios.append(round_s(PERIOD_S) / round_s(None))
    return 100 * (median(ratios) - 1)


def week_growth_mib():
    """Every sample is at a line that was never seen before. There is one a second, so that the week takes a minute."""

    class EverNew(Loop):
        lines = itertools.count(1)

        def at(self, t_s):
            return Stage(next(self.lines), "cpu", 1, IDLE)

    def resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20

    run = Run([EverNew((1, "cpu", 1, IDLE))], period_s=1).go_on(3600)
    before_mib = resident_mib()
    run.go_on(WEEK_S - 3600).recording()
    return resident_mib() - before_mib


def main(seconds=12.0):
    seconds = float(seconds)
    with tempfile.TemporaryDirectory() as folder:
        script = driver.Script(Path(folder, "driver.script"), driver.build(Path(folder))).gpus(1)
        os.environ.update(script.environment, CUDA_VISIBLE_DEVICES="0")
        figures = [
            ("GPU busy, % of a core", lambda: added_pct(script, 100, 2 * seconds), BUSY_BUDGET_PCT),
            ("GPU half idle, % of a core", lambda: added_pct(script, 50, seconds), SAMPLING_BUDGET_PCT),
            ("the same, with 2 children", lambda: added_pct(script, 50, seconds, 2), SAMPLING_BUDGET_PCT),
            ("a Python loop, % slower", lambda: slowdown_pct(seconds), SLOWDOWN_BUDGET_PCT),
            ("from an hour to a week, MiB more", week_growth_mib, WEEK_BUDGET_MIB),
        ]
        is_over = False
        for name, measure, budget in figures:
            print(f"{name:34} {(value := measure()):6.2f}  (budget {budget:g})", flush=True)
            is_over |= value > budget
    return int(is_over)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
