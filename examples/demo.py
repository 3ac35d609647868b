"""What `make demo` runs: the example flow, on this machine's GPUs or else on simulated ones."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

FLOW = [os.path.relpath(sys.executable), os.path.relpath(Path(__file__).with_name("demo_flow.py"))]

if __name__ == "__main__":
    command = shlex.join(FLOW)
    if os.environ.get("USER", "root") == "root" and "METAFLOW_USER" not in os.environ:  # Metaflow wants a name
        os.environ["METAFLOW_USER"] = "demo"
        command = f"METAFLOW_USER=demo {command}"
    found = json.loads(subprocess.check_output([sys.executable, "-m", "gpucal_flow", "doctor", "--json"]))
    if not found["devices"]:
        os.environ["GPUCAL_SIMULATE"] = "slow-input"
        print("This machine has no GPU, so the demo uses simulated ones (GPUCAL_SIMULATE=slow-input).")
    print(f"The step takes 33 s. To watch its card live, run in another terminal:\n  {command} card server\n")
    sys.stdout.flush()
    subprocess.run([*FLOW, "run"], check=True)
    subprocess.run([*FLOW, "--quiet", "card", "get", "embed", "demo-card.html"], check=True)
    print(f"\nThe finished card is in {Path('demo-card.html').absolute()}. Open that file, or run:")
    print(f"  {command} card view embed")
