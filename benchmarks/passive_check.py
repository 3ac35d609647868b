"""How long `gpucal check` takes on a healthy node of 8 scripted GPUs, start-up included. The budget is 5 s.

python -m benchmarks.passive_check
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import driver


def seconds(arguments: list[str], environment: dict[str, str]) -> float:
    began_s = time.perf_counter()
    subprocess.run([sys.executable, "-m", "gpucal_flow", *arguments], env=environment, check=True, capture_output=True)
    return time.perf_counter() - began_s


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        script = driver.Script(Path(name, "script"), driver.build(Path(name, "driver")))
        environment = os.environ | script.gpus(8, driver.H100 | driver.IDLE).set("sys", latency_us=100).environment
        bare_s, check_s = (
            statistics.median(seconds([word], environment) for _ in range(5)) for word in ("-h", "check")
        )
    print(f"A passive check takes {check_s:.2f} s, {check_s / bare_s:.1f} times as long as printing the command's help")
    sys.exit(check_s > 5)
