"""A real Airflow in a folder of its own, on loopback only."""

import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import sys
import textwrap
import urllib.error
import urllib.request
from pathlib import Path

from tests.support.waiting import free_port, wait_for

BIN = Path(sys.executable).parent
PASSWORD = "only-for-this-test"
CLI = (sys.executable, str(Path(__file__).with_name("airflow_cli.py")))
# The scheduler's log server would bind every interface.
SERVERS = ("api-server", "scheduler --skip-serve-logs")


class Airflow:
    def __init__(self, home, dags, **environment):
        self.home = Path(home)
        (self.home / "dags").mkdir(parents=True)
        (self.home / "dags" / "dags.py").write_text(textwrap.dedent(dags))
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("AIRFLOW", "GPUCAL_", "CUDA_VISIBLE"))}
        self.environment = inherited | {
            "AIRFLOW_HOME": str(self.home),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "AIRFLOW__USAGE_DATA_COLLECTION__ENABLED": "false",
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "NO_PROXY": "127.0.0.1,localhost",
            **environment,
        }
        self.url = self._token = None

    def command(self, *arguments):
        """Returns the finished process, with all of its output in `stdout`."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(arguments, env=self.environment, cwd=self.home, check=False, **options)

    def run(self, *command_lines):
        """Migrates the database and runs these `airflow` commands, in one process. Returns all of their output."""
        output = self.command(*CLI, "db migrate", *command_lines).stdout
        assert "airflow db migrate: succeeded" in output, output
        return output

    def migrate(self):
        self.run()
        return self

    def state(self, task_id, map_index=-1):
        """(state, try number)"""
        query = "select state, try_number from task_instance where task_id = ? and map_index = ?"
        return self._row(query, task_id, map_index) or (None, 0)

    def column(self, task_id, name):
        return self._row(f"select {name} from task_instance where task_id = ?", task_id)[0]

    def stored_state(self, task_id, try_number=1, map_index=-1):
        query = "select value from task_state_store where task_id = ? and key = ? and map_index = ?"
        row = self._row(query, task_id, f"gpu_profile.try_{try_number}", map_index)
        return row and json.loads(row[0])

    def xcom(self, task_id, key="gpu_profile", map_index=-1):
        row = self._row(
            "select cast(value as text) from xcom where task_id = ? and key = ? and map_index = ?",
            task_id,
            key,
            map_index,
        )
        return row and json.loads(row[0])

    def _row(self, query, *values):
        with contextlib.closing(sqlite3.connect(self.home / "airflow.db", timeout=30)) as database:
            return database.execute(query, values).fetchone()

    def choose_address(self, prefix=""):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}{prefix}"
        (self.home / "simple_auth_manager_passwords.json.generated").write_text(json.dumps({"admin": PASSWORD}))
        self.environment |= {
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": str(port),
            "AIRFLOW__API__BASE_URL": self.url,
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "AIRFLOW__CORE__PARALLELISM": "6",
            "AIRFLOW__API__AUTO_REFRESH_INTERVAL": "60",  # of Airflow's own pages
        }

    def wait_for_token(self):
        self._token = self.token_of("admin")

    def token_of(self, user):
        login = {"username": user, "password": PASSWORD}
        return wait_for(lambda: self.request("/auth/token", login)[1], 240, 0.5)["access_token"]

    @contextlib.contextmanager
    def serving(self, prefix="", also=(), first=()):
        """The API server, a local executor's scheduler and `also`, once the DAGs are parsed and `first` has run."""
        self.choose_address(prefix)
        commands = ("dags reserialize", *first)
        output = self.run(*commands)
        assert all(f"airflow {line}: succeeded" in output for line in commands), output
        with (self.home / "servers.log").open("w") as log:
            options = {"env": self.environment, "stdout": log, "stderr": log, "start_new_session": True}
            self._servers = [subprocess.Popen([*CLI, line], **options) for line in (*SERVERS, *also)]
        try:
            self.wait_for_token()
            yield self
        finally:
            for pid in self.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            for server in self._servers:
                server.wait()

    def processes(self):
        """The servers and their descendants: {pid: command line}."""
        import psutil

        found = {}
        for top in (psutil.Process(server.pid) for server in self._servers):
            for process in (top, *top.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    found[process.pid] = " ".join(process.cmdline())
        return found

    def request(self, path, body=None, method=None, token=None):
        """Returns (status, JSON), as the admin once logged in, or with another's `token`."""
        token = token or self._token
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers, method=method)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            return error.code, None
        except OSError:
            return None, None

    def trigger(self, dag_id):
        """Starts the run "r"."""
        wait_for(lambda: self.request(f"/api/v2/dags/{dag_id}")[0] == 200, 120, 1)
        status, _ = self.request(f"/api/v2/dags/{dag_id}/dagRuns", {"dag_run_id": "r", "logical_date": None})
        assert status == 200

    def log_in(self, page, user="admin"):
        page.goto(self.url + "/")
        page.locator("input[name=username]").fill(user)
        page.locator("input[name=password]").fill(PASSWORD)
        page.locator("[type=submit]").click()
        page.get_by_role("link", name="Dags").first.wait_for()
