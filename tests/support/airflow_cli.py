"""Runs each argument as an `airflow` command line, all in this process, and prints how each ended.

Importing Airflow and building its task API takes many seconds, a fifth of them in the garbage collector.
"""

import gc
import shlex
import sys
import traceback

if __name__ == "__main__":
    gc.set_threshold(200_000, 50, 50)
    del sys.path[0]  # this folder, whose modules are not Airflow's to import
    from airflow.__main__ import main

    for line in sys.argv[1:]:
        sys.argv, code = ["airflow", *shlex.split(line)], 0
        try:
            main()
        except SystemExit as end:
            code = end.code or 0
        except BaseException:  # noqa: BLE001 - on Airflow 2, a task's timeout ends the whole command
            traceback.print_exc()
            code = 1
        print(f"\nairflow {line}: {'failed' if code else 'succeeded'}", flush=True)
    gc.freeze()
