"""What importing our operator adds to the parsing of a DAG file. The budget is 50 ms.

python -m benchmarks.dag_import
"""

import os
import statistics
import subprocess
import sys
import tempfile

CODE = """
import time
began = time.perf_counter()
from airflow.sdk import DAG, BaseOperator, task
between = time.perf_counter()
from gpucal_flow.airflow import GpuCheckOperator
print(between - began, time.perf_counter() - between)
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"AIRFLOW_HOME": home}
        outputs = [subprocess.check_output([sys.executable, "-c", CODE], env=environment) for _ in range(7)]
    airflow_ms, ours_ms = (1000 * statistics.median(float(out.split()[i]) for out in outputs) for i in (-2, -1))
    print(f"Airflow imports in {airflow_ms:.0f} ms; our operator adds {ours_ms:.0f} ms ({ours_ms / airflow_ms:.1%})")
    sys.exit(ours_ms > 50)
