"""A wrapped command, in an "image" whose Python has only its standard library."""

import ast
import contextlib
import functools
import json
import re
import shutil
import signal
import subprocess
import venv
from pathlib import Path

import psutil
import pytest

from gpucal_flow.health.check.criteria import resolve_criteria
from gpucal_flow.model.recording import Context
from gpucal_flow.processes.launcher import PACKAGE
from gpucal_flow.result import recording_of
from gpucal_flow.wrapper import boot, launch
from gpucal_flow.wrapper.container import WrapperConfig
from gpucal_flow.wrapper.updates import UpdateReader, unmarked
from tests.support.driver import FIRST_READING, uuid_of
from tests.support.waiting import wait_for

AS_PID_1 = [shutil.which("unshare"), "--user", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
TASK = Context("airflow", "dag/run/task", 1)
UNPROFILED = "gpucal: this container is neither checked nor profiled: "


@pytest.fixture
def container(driver, tmp_path):
    """Starts a command as a container would, in a folder with a base64.py of the user's."""
    venv.create(tmp_path / "image", symlinks=True)
    (tmp_path / "image/bin/sh").symlink_to(shutil.which("sh"))
    (tmp_path / "base64.py").write_text("raise SystemExit('the user has a module of that name')")

    def start(*command, variables=(), runtime=(), **config):
        how = launch.launch_for(command[0], WrapperConfig(TASK, **config), str(tmp_path / "volume"))
        ours = how.variables | how.archive
        assert sum(map(len, ours.values())) < 2**20 * 3 // 4  # half of what etcd takes for an object
        environment = {"PATH": str(tmp_path / "image/bin"), **driver.environment, **dict(variables), **ours}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*runtime, *how.command, *command], env=environment, cwd=tmp_path, **pipes)

    return start


def ended(process):
    """Returns its exit code, its standard output, the lines of its log that the task shows, and its last update."""
    with process:
        output, errors = process.communicate(timeout=120)
    reader = UpdateReader(TASK)
    for line in errors.splitlines():
        reader.feed(line)
    shown = [line.decode() for line in map(unmarked, errors.splitlines()) if line]
    return process.returncode, output.decode(), shown, reader.latest()


@pytest.mark.parametrize("before", [(), ("/usr/bin/env",)], ids=["started by its Python", "started by a shell"])
def test_the_work_gets_its_arguments_and_variables_and_keeps_its_exit_code_and_is_profiled(container, driver, before):
    driver.log_calls()
    code = f"""import importlib.util, json, os, sys
os.system({FIRST_READING!r})
assert not any(map(importlib.util.find_spec, ("click", "pynvml", "gpucal_flow")))
print(json.dumps([sys.argv[1:], dict(os.environ)]))
sys.exit("RuntimeError: CUDA out of memory")"""
    words, variables = ["", "a b", "$HOME", "*", "'\"", "--help", "\n"], {"odd.name-1": "$x", "LANG": "C.UTF-8"}
    process = container(*before, "python", "-c", code, *words, variables=variables, options={"interval": "0.2"})
    status, output, shown, profile = ended(process)
    assert (status, shown) == (1, ["RuntimeError: CUDA out of memory"])
    arguments, environment = json.loads(output)
    assert arguments == words
    assert variables.items() <= environment.items()
    assert not [name for name in environment if "BOOT" in name or name in ("PYTHONPATH", "LC_CTYPE")]
    recording = recording_of(profile)
    assert (recording.state, recording.interval_s, recording.devices[0].uuid) == ("failed", 0.2, uuid_of(0))
    assert recording.root_error.signature == "cuda-out-of-memory"


def test_a_signal_reaches_the_work_and_the_last_update_follows_its_end(container):
    process = container("sh", "-c", "trap 'echo saved; exit 7' TERM; echo ready; while /bin/sleep 0.1; do :; done")
    assert process.stdout.readline() == b"ready\n"
    process.send_signal(signal.SIGTERM)
    status, output, _, profile = ended(process)
    assert (status, output, recording_of(profile).error) == (7, "saved\n", "exit code 7")


def is_asleep(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return all(one.status() != psutil.STATUS_RUNNING for one in (process, *process.children()))


def python_that(prepares, waits="signal.pause()"):
    code = f"""import os, signal
signal.signal(signal.SIGXCPU, lambda *_: os._exit(5))
{prepares}
print("ready", flush=True)
while True: {waits}"""
    return ["python", "-c", code]


@pytest.mark.parametrize(
    ("command", "code", "error"),
    [
        (python_that("pass"), 5, "exit code 5"),
        (["sh", "-c", "trap 'exit 5' XCPU; echo ready; while /bin/sleep 0.1; do :; done"], 5, "exit code 5"),
        (python_that("signal.signal(15, lambda *_: os._exit(0))"), 0, "exit code 0, after SIGTERM"),
        (python_that("signal.pthread_sigmask(0, [15])", "os._exit(signal.sigwait([15]))"), 15, "exit code 15"),
    ],
    ids=["no handler", "a shell with no trap", "exits with 0", "sigwait"],
)
def test_sigterm_does_to_the_work_what_it_would_do_to_pid_1_and_stopped_work_has_not_finished(
    container, tmp_path, command, code, error
):
    if not AS_PID_1[0] or subprocess.run([*AS_PID_1, "true"], check=False).returncode:
        pytest.skip("needs user namespaces")
    plain = subprocess.Popen([*AS_PID_1, *command], env={"PATH": str(tmp_path / "image/bin")}, stdout=subprocess.PIPE)
    wrapped = container(*command, runtime=AS_PID_1)
    for process in (plain, wrapped):
        assert process.stdout.readline() == b"ready\n"
        (first,) = psutil.Process(process.pid).children()
        wait_for(functools.partial(is_asleep, first))
        for number in (signal.SIGTERM, signal.SIGXCPU) if code == 5 else (signal.SIGTERM,):
            first.send_signal(number)
    plain.communicate(timeout=120)
    status, _, _, profile = ended(wrapped)
    assert (plain.returncode, status, profile.status, recording_of(profile).error) == (code, code, "fail", error)


def test_a_gate_that_refuses_keeps_the_work_from_running(container):
    criteria = resolve_criteria({"min_gpus": 2, "sustained_s": 0})
    status, output, shown, profile = ended(container("sh", "-c", "echo ran", criteria=criteria))
    assert (status, output, profile.status, recording_of(profile).is_check) == (1, "", "fail", True)
    assert "the command was not run" in shown[-1]


def without_python(folder):
    for path in (folder / "image/bin").glob("python*"):
        path.unlink()


def with_an_old_python(folder):
    (site,) = folder.glob("image/lib/*/site-packages")
    (site / "old.pth").write_text("import sys; sys.version_info = (3, 8, 18)")


@pytest.mark.parametrize(
    ("spoil", "program", "reason"),
    [
        (without_python, "sh", "it has no Python 3.10 or later on its PATH"),
        (with_an_old_python, "sh", "it has no Python 3.10 or later on its PATH"),
        (with_an_old_python, "python", "its Python is 3.8, and gpucal needs 3.10 or later"),
        (lambda folder: (folder / "volume").touch(), "sh", "Not a directory"),
    ],
)
def test_where_it_cannot_be_profiled_the_work_runs_as_the_same_process_and_one_line_says_why(
    container, tmp_path, spoil, program, reason
):
    spoil(tmp_path)
    script = {"sh": "echo $$; /usr/bin/env; exit 5", "python": "import os; print(os.getpid(), os.environ); exit(5)"}
    process = container(program, "-c", script[program])
    status, output, (line,), profile = ended(process)
    assert (status, int(output.split()[0]), profile) == (5, process.pid, None)
    assert "GPUCAL_BOOT" not in output
    assert line.startswith(UNPROFILED)
    assert reason in line


def test_what_is_left_behind_exists_and_nothing_that_travels_imports_it():
    assert [name for name in launch._LEFT_BEHIND if not (PACKAGE / name).exists()] == ["_shipped"]  # Metaflow's
    everything = set(PACKAGE.rglob("*.py"))
    shipped, missed = set(launch._needed(everything)), set()
    for path in shipped - {PACKAGE / "__init__.py", PACKAGE / "__main__.py"}:
        for module, names in re.findall(r"from gpucal_flow\.(\S+) import (\([^)]*|.*)", path.read_text()):
            place, members = PACKAGE / module.replace(".", "/"), ("__init__", *re.findall(r"\w+", names))
            if {place.with_suffix(".py"), *(place / f"{name}.py" for name in members)} & everything - shipped:
                missed.add((path.name, module))
    assert missed == {("optional.py", "sinks.export")}  # only with `export`, which the wrapper turns off


def test_the_first_code_in_a_container_has_no_syntax_that_an_old_python_lacks():
    nodes = list(ast.walk(ast.parse(Path(boot.__file__).read_text(), feature_version=(3, 4))))
    assert not [node for node in nodes if isinstance(node, ast.JoinedStr) or getattr(node, "annotation", None)]
