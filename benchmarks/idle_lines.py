"""Idle lines against planted causes over the queued, scripted GPU: is the line first, and is its time right?

`python -m benchmarks.idle_lines [--seconds 10] [--runs 1] [--jobs 2] [--no-twins] [CAUSE ...]`
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tests.support import driver, idle_causes
from tests.support.scripted_gpu import readings

MIN_RIGHT_SHARE, MAX_ERROR = 0.95, 0.25


class Outcome(NamedTuple):
    name: str
    is_twin: bool
    planted: dict
    profile: dict

    @property
    def is_first(self) -> bool:
        return [line["line"] for line in self.profile["idle_lines"][:1]] == [self.planted["line"]]

    @property
    def error(self) -> float:
        """Of the planted line's idle time, as a share of the truth."""
        lines = (line for line in self.profile["idle_lines"] if line["line"] == self.planted["line"])
        return sum(line["idle_gpu_s"] for line in lines) / self.planted["idle_s"] - 1

    @property
    def findings(self) -> list[dict]:
        return [finding for finding in self.profile["findings"] if finding["id"] == "idle-line"]

    @property
    def is_right(self) -> bool:
        return not self.findings if self.is_twin else self.is_first and abs(self.error) <= MAX_ERROR

    def __str__(self) -> str:
        lines = ", ".join(f"{x['line']} {x['kind']} {x['idle_gpu_s']:.1f} s" for x in self.profile["idle_lines"][:3])
        planted = f"line {self.planted['line']}, {self.planted['idle_s']:.1f} s"
        result = "twin" if self.is_twin else f"{planted}, {self.error:+.0%}"
        return f"{'ok   ' if self.is_right else 'WRONG'} {self.name:34} {result:24} found: {lines or 'nothing'}"


def run(name: str, seconds: float, is_twin: bool, library: Path) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        script = driver.Script(Path(folder, "driver.script"), library).gpus(1, driver.H100)
        arguments = map(str, (name, seconds, is_twin, *readings.connect(script, 0)))
        environment = os.environ | script.environment | {"CUDA_VISIBLE_DEVICES": "0"}
        command = [sys.executable, "-m", idle_causes.__name__, *arguments]
        output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[1])
    return Outcome(name, is_twin, **json.loads(output))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("causes", nargs="*", default=list(idle_causes.CAUSES))
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--no-twins", action="store_true")
    options = parser.parse_args()
    kinds = [False] * options.runs + [True] * (not options.no_twins)
    outcomes = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        library = driver.build(Path(folder))
        plan = [(name, options.seconds, is_twin, library) for is_twin in kinds for name in options.causes]
        for outcome in pool.map(lambda arguments: run(*arguments), plan):
            print(outcome, flush=True)
            outcomes.append(outcome)
    planted, twins = ([one for one in outcomes if one.is_twin == is_twin] for is_twin in (False, True))
    right, errors = sum(one.is_right for one in planted), [abs(one.error) for one in planted]
    false = sum(not one.is_right for one in twins)
    print(f"The planted line was first in {sum(one.is_first for one in planted)} of {len(planted)} runs,")
    print(f"and first with its idle time within {MAX_ERROR:.0%} in {right} (budget {MIN_RIGHT_SHARE:.0%}).")
    print(f"Error in its idle time: median {median(errors):.0%}, worst {max(errors):.0%}.")
    print(f"Healthy twins with a finding: {false} of {len(twins)} (budget 0).")
    return int(right < MIN_RIGHT_SHARE * len(planted) or false > 0)


if __name__ == "__main__":
    sys.exit(main())
