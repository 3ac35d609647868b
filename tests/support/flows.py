"""Runs real Metaflow flows in a folder of their own, and reads what they stored."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.waiting import free_port, wait_for

HEADER = """
import gc as collector, os, signal, sys, time
from pathlib import Path
collector.disable()  # it would sweep Metaflow's objects at the import and at the exit, in each of a run's processes
from metaflow import *
collector.freeze()
collector.enable()
import gpucal_flow as gc
from gpucal_flow import gpu_profile, gpu_profile_all

def wait_for_card(samples=1):
    '''Until this attempt's stored card has that many readings, or says that there is no GPU.'''
    from gpucal_flow.storage.metaflow_tasks import latest_card
    while True:
        card = latest_card(Task(current.pathspec), current.retry_count)
        if card and card["context"]["attempt"] == current.retry_count:
            read = card["devices"] and card["devices"][0]["summary"].get("power_w", {}).get("count", 0) >= samples
            if read or card["driver"]["state"] == "absent":
                return
        time.sleep(0.1)
"""
CLIENT = """
import gc as collector
collector.disable()
import json, gpucal_flow as gc
from metaflow import *
from metaflow.cards import get_cards
collector.freeze()
run = Flow("F").latest_run
"""
# `card server` has no option for its address.
LOOPBACK_SERVER = """
import http.server, runpy, sys
bind = http.server.HTTPServer.server_bind
def on_loopback(server):
    server.server_address = ("127.0.0.1", server.server_address[1])
    bind(server)
http.server.HTTPServer.server_bind = on_loopback
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Flow:
    def __init__(self, folder, source):
        self.folder = Path(folder)
        self.environment = {"USER": "tester", "METAFLOW_HOME": str(self.folder / "no-config")}
        (self.folder / "flow.py").write_text(
            f"{HEADER}\n{textwrap.dedent(source)}\nif __name__ == '__main__':\n    F()\n"
        )

    def run(self, *arguments, succeeds=True):
        """Returns everything that it printed."""
        with self.started(*arguments) as process:
            output = process.communicate()[0]
        assert (process.returncode == 0) is succeeds, output
        return output

    def started(self, *arguments):
        return self._python("flow.py", "--no-pylint", *(arguments or ["run"]))

    def ask(self, expression):
        """Evaluate in a new client, where `run` is the latest run. The value must be JSON."""
        with self._python("-c", f"{CLIENT}\nprint(json.dumps({expression}))") as process:
            output = process.communicate()[0]
        assert process.returncode == 0, output
        return json.loads(output.splitlines()[-1])

    @contextlib.contextmanager
    def card_server(self):
        port = free_port()
        arguments = ("flow.py", "card", "server", "--port", str(port), "--poll-interval", "1")
        with self._python("-c", LOOPBACK_SERVER, *arguments) as server:
            wait_for(lambda: f"0100007F:{port:04X}" in Path(f"/proc/{server.pid}/net/tcp").read_text())
            yield f"http://127.0.0.1:{port}"

    @contextlib.contextmanager
    def _python(self, *arguments):
        with subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=os.environ | self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)


def on_s3(flow, s3):
    """`s3` is the fixture."""
    flow.environment |= s3.environment | {
        "METAFLOW_DEFAULT_DATASTORE": "s3",
        "METAFLOW_DATASTORE_SYSROOT_S3": f"s3://{s3.bucket}/metaflow",
        "METAFLOW_S3_ENDPOINT_URL": s3.url,
    }


def one_step(decorators, body, before=""):
    """A flow whose `start` has these decorators and this body."""
    lines = [
        *textwrap.dedent(before).splitlines(),
        "class F(FlowSpec):",
        *(f"    {decorator}" for decorator in decorators.split()),
        "    @step",
        "    def start(self):",
        *(f"        {line}" for line in textwrap.dedent(body).splitlines()),
        "        self.next(self.end)",
        "    @step",
        "    def end(self): pass",
    ]
    return "\n".join(lines)


# Stands in for Kubernetes: the process that would submit a pod runs the task itself, and notes the pod's request.
AS_A_POD = """
if "kubernetes" in sys.argv and "step" in sys.argv:
    at = sys.argv.index("kubernetes")
    options = dict(zip(sys.argv, sys.argv[1:]))
    os.environ["POD_MEMORY"] = options["--memory"]
    print(*(float(options.get(name, 0)) for name in ("--gpu", "--cpu", "--memory")), file=open("pods", "a"), flush=True)
    kept = ("--run-id", "--task-id", "--input-paths", "--split-index", "--retry-count", "--max-user-code-retries")
    passed = [word for name in kept if name in options for word in (name, options[name])]
    sys.argv[at:] = ["step", sys.argv[at + 2], *passed]
"""
