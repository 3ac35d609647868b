"""How much `autosize=True` adds to a Metaflow run whose first step has it, after 20 runs. The budget is 2 s.

python -m benchmarks.autosize [EARLIER_RUNS]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.support import driver
from tests.support.flows import Flow, one_step

STEP = "@gpu_profile(autosize=os.environ['AUTOSIZE']) @resources(gpu=1,cpu=16,memory=64000)"


def seconds(flow: Flow, autosize: bool) -> float:
    flow.environment["AUTOSIZE"] = str(autosize)
    began_s = time.perf_counter()
    output = flow.run()
    assert not autosize or ("Autosize" in output and "could not" not in output), output
    return time.perf_counter() - began_s


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 20
    with tempfile.TemporaryDirectory() as name:
        script = driver.Script(Path(name, "script"), driver.build(Path(name, "driver")))
        flow = Flow(name, one_step(STEP, "pass"))
        flow.environment |= script.gpus(1, driver.H100).environment
        for _ in range(runs):
            seconds(flow, False)
        added_s = statistics.median(seconds(flow, True) - seconds(flow, False) for _ in range(5))
    print(f"Autosize adds {added_s:.2f} s to a run that has {runs} or more before it, in Metaflow's local store")
    sys.exit(added_s > 2)
