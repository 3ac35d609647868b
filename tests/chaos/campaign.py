"""python -m tests.chaos.campaign [--runs N] [--first SEED] [--seed SEED]"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pprint import pprint

from tests.chaos.oracle import Ledger, violations
from tests.chaos.plan import plan_for
from tests.chaos.trial import Trial, build

# A run spends most of its time waiting, so this many keep two cores busy.
JOBS = 6


def outcomes(plan, folder, library):
    """With gpucal, and without."""
    return [Trial(plan, folder / name, library, watched=name == "with").run() for name in ("with", "without")]


def campaign(seeds, folder, library, jobs=JOBS):
    """Yields each seed, what it broke, and the faults that it really met."""

    def attempt(seed):
        outcome, twin = outcomes(plan_for(seed), folder / str(seed), library)
        hits = outcome.hits + Ledger(outcome.ledger).hits
        hits["hang recorded"] = bool(outcome.profile and '"start_s"' in outcome.profile)
        hits["profile checked"] = outcome.profile is not None
        return seed, list(violations(outcome, twin)), +hits

    with ThreadPoolExecutor(jobs) as pool:
        yield from pool.map(attempt, seeds)


def main():
    parser = argparse.ArgumentParser(description="Profile runs under random faults, and check that no harm is done.")
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first run's seed")
    parser.add_argument("--seed", type=int, help="make this run only, show its plan and keep its files")
    parser.add_argument("--jobs", type=int, default=JOBS)
    options = parser.parse_args()
    is_single = options.seed is not None
    seeds = [options.seed] if is_single else range(options.first, options.first + options.runs)
    if is_single:
        pprint({name: value for name, value in vars(plan_for(options.seed)).items() if name != "gpus"}, width=120)

    folder, began_s = Path(tempfile.mkdtemp(prefix="gpucal-chaos-")), time.monotonic()
    runs, times, failed = Counter(), Counter(), 0
    for done, (seed, broken, hits) in enumerate(campaign(seeds, folder, build(folder / "lib"), options.jobs), 1):
        runs.update(hits.keys())
        times.update(hits)
        failed += bool(broken)
        for check, detail in broken:
            print(f"seed {seed} ({plan_for(seed).host}): {check}: {detail}", flush=True)
        if not broken and not is_single:
            shutil.rmtree(folder / str(seed))
        if done % 50 == 0:
            print(f"{done} runs, {failed} failed", flush=True)

    print(f"\n{'Really met':32}{'runs':>6}{'times':>8}")
    for name in sorted(runs):
        print(f"{name:32}{runs[name]:6}{times[name]:8}")
    print(f"\n{len(seeds)} runs in {time.monotonic() - began_s:.0f} s: {failed} failed")
    if failed or is_single:
        print(f"Their files are in {folder}")
    else:
        shutil.rmtree(folder)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
