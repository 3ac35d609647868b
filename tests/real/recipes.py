"""The example's commands for SSHOperator, under real Airflow and OpenSSH, and for DockerOperator, with no Docker."""

import json
import logging
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from gpucal_flow.airflow.stored import document_of
from tests.real.servers import LOOPBACK, PREFIX, running
from tests.support.airflows import BIN, Airflow
from tests.support.driver import FIRST_READING, uuid_of
from tests.support.waiting import free_port, wait_for

EXAMPLE = (Path(__file__).parents[2] / "examples" / "remote_dag.py").read_text()
WORK = f"import os\nos.system({FIRST_READING!r})\nprint('a line left open', end='')"


@pytest.fixture
def variables(driver, tmp_path):
    """Those of the GPU's machine. Its working folder is `tmp_path`."""
    driver.log_calls()
    (tmp_path / "train.py").write_text(WORK)
    return {"PATH": f"{BIN}:{os.defpath}", **driver.environment}


@pytest.fixture
def sshd(variables, tmp_path):
    """Airflow's connection to it. It runs as a user that only its sandbox has."""
    port, key = free_port(), tmp_path / "key"
    subprocess.run([PREFIX / "bin/ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", key], check=True)
    (tmp_path / "passwd").write_text(f"tester:*:1000:1000::{tmp_path}:/bin/sh\n")
    options = {"ListenAddress": f"{LOOPBACK}:{port}", "HostKey": key, "AuthorizedKeysFile": f"{key}.pub"}
    options |= {"PidFile": "none", "StrictModes": "no", "PasswordAuthentication": "no"}
    options["SetEnv"] = " ".join(f"{name}={value}" for name, value in variables.items())
    (tmp_path / "sshd_config").write_text("".join(f"{name} {value}\n" for name, value in options.items()))
    sandbox = ["--die-with-parent", "--unshare-user", "--uid", "1000", "--gid", "1000", "--dev-bind", "/", "/"]
    sandbox += ["--ro-bind", tmp_path / "passwd", "/etc/passwd"]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, port)) == 0

    with running(tmp_path, "bwrap", *sandbox, PREFIX / "bin/sshd", "-D", "-e", "-f", tmp_path / "sshd_config"):
        wait_for(listens)
        extra = {"key_file": str(key), "no_host_key_check": True, "look_for_keys": False}
        yield {"conn_type": "ssh", "host": LOOPBACK, "port": port, "login": "tester", "extra": extra}


def test_a_command_over_ssh_returns_its_profile_and_logs_the_works_output(sshd, tmp_path):
    only_ssh = EXAMPLE[: EXAMPLE.index("    # In place of")] + EXAMPLE[EXAMPLE.index("    # This one returns") :]
    assert re.findall(r"task_id=\"(\w+)", only_ssh) == ["over_ssh"]
    airflow = Airflow(tmp_path / "home", only_ssh, AIRFLOW_CONN_GPU_HOST=json.dumps(sshd))
    log = airflow.run("dags test gpu_remote_example")
    assert (airflow.state("over_ssh")[0], "a line left open" in log) == ("success", True), log
    profile = document_of(airflow.xcom("over_ssh", "return_value"))
    assert (profile["state"], profile["devices"][0]["uuid"]) == ("finished", uuid_of(0))


def test_the_last_line_of_a_containers_command_is_its_profile(variables, tmp_path):
    from airflow.providers.docker.operators.docker import fetch_logs

    command = json.loads(re.search(r"command=(\[.*\])", EXAMPLE)[1])
    output = subprocess.check_output(command, cwd=tmp_path, env=variables)
    profile = document_of(fetch_logs([output], logging.getLogger(__name__))[-1])
    assert (profile["state"], profile["devices"][0]["uuid"]) == ("finished", uuid_of(0))
