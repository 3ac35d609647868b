"""A real Airflow with the Celery executor, over its own Redis and PostgreSQL, all on loopback."""

import contextlib
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.airflows import Airflow
from tests.support.waiting import free_port, wait_for


class Cluster(Airflow):
    @contextlib.contextmanager
    def running(self, workers):
        """`workers` maps each worker's queues to the variables that make it a machine of its own."""
        self._processes = {}
        with contextlib.ExitStack() as self._stack:
            database, broker = self._postgres(), self._redis()
            self.choose_address()
            self.environment |= {
                "AIRFLOW__CORE__EXECUTOR": "CeleryExecutor",
                "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"postgresql+psycopg2://{database}",
                "AIRFLOW__CELERY__RESULT_BACKEND": f"db+postgresql+psycopg2://{database}",
                "AIRFLOW__CELERY__BROKER_URL": broker,
                "AIRFLOW__CELERY__SYNC_PARALLELISM": "1",
                "AIRFLOW__API_AUTH__JWT_SECRET": secrets.token_hex(32),
                "AIRFLOW__API__SECRET_KEY": secrets.token_hex(16),
            }
            self.migrate()
            self._start("api-server", ["airflow", "api-server"])
            self._start("dag-processor", ["airflow", "dag-processor"])
            self._start("scheduler", ["airflow", "scheduler", "--skip-serve-logs"])
            for number, (queues, variables) in enumerate(workers.items()):
                name = f"worker-{number}"
                options = ["--queues", queues, "--concurrency", "1", "--celery-hostname", name, "--skip-serve-logs"]
                self._start(name, ["airflow", "celery", "worker", *options, "--pid", f"{name}.pid"], variables)
            self.wait_for_token()
            yield self

    def request(self, *arguments, **options):
        """Tests poll through this, so a part that has died ends the wait at once, with its log."""
        for name, process in self._processes.items():
            assert process.poll() is None, (self.home / f"{name}.log").read_text()[-4000:]
        return super().request(*arguments, **options)

    def _postgres(self):
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
        assert found[-1], "PostgreSQL is not installed: apt-get install postgresql"
        programs, port = Path(found[-1]).parent, str(free_port())
        folder = self._stack.enter_context(tempfile.TemporaryDirectory())
        as_whom = {"user": "postgres"} if os.geteuid() == 0 else {}  # it refuses to run as root
        if as_whom:
            shutil.chown(folder, "postgres")
        options = ["-D", folder, "-U", "airflow", "--auth=trust", "--encoding=UTF8", "--no-sync"]
        subprocess.run([programs / "initdb", *options], cwd=folder, check=True, capture_output=True, **as_whom)
        options = ["-D", folder, "-h", "127.0.0.1", "-p", port, "-k", folder, "-F"]
        self._start("postgres", [programs / "postgres", *options], cwd=folder, **as_whom)
        wait_for(lambda: self.command(programs / "pg_isready", "-h", "127.0.0.1", "-p", port).returncode == 0)
        return f"airflow@127.0.0.1:{port}/postgres"

    def _redis(self):
        assert shutil.which("redis-server"), "Redis is not installed: apt-get install redis-server"
        port = str(free_port())
        self._start("redis", ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""])
        wait_for(lambda: "Ready to accept" in (self.home / "redis.log").read_text())
        return f"redis://127.0.0.1:{port}/0"

    def _start(self, name, command, variables=None, **options):
        with (self.home / f"{name}.log").open("w") as log:
            options = {"cwd": self.home, "env": self.environment | (variables or {}), **options}
            self._processes[name] = subprocess.Popen(command, stdout=log, stderr=log, **options)
        self._stack.callback(_end, self._processes[name])


def _end(process):
    import psutil

    if process.poll() is not None:
        return
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    process.terminate()  # PostgreSQL gives its shared memory back only if it is asked to end
    for left in psutil.wait_procs(family, timeout=10)[1]:
        with contextlib.suppress(psutil.Error):
            left.kill()
    process.wait()
