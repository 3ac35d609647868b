"""A wrapped command, in an "image" whose Python has only its standard library."""

import ast
import json
import re
import shutil
import signal
import subprocess
import venv
from pathlib import Path

import pytest

from gpucal_flow.health.check.criteria import resolve_criteria
from gpucal_flow.model.recording import Context
from gpucal_flow.processes.launcher import PACKAGE
from gpucal_flow.result import recording_of
from gpucal_flow.wrapper import boot, launch
from gpucal_flow.wrapper.container import WrapperConfig
from gpucal_flow.wrapper.updates import UpdateReader, unmarked
from tests.support.driver import FIRST_READING, uuid_of

TASK = Context("airflow", "dag/run/task", 1)
UNPROFILED = "gpucal: this container is neither checked nor profiled: "


@pytest.fixture
def container(driver, tmp_path):
    """Starts a command as a container would, in a folder with a base64.py of the user's."""
    venv.create(tmp_path / "image", symlinks=True)
    (tmp_path / "image/bin/sh").symlink_to(shutil.which("sh"))
    (tmp_path / "base64.py").write_text("raise SystemExit('the user has a module of that name')")

    def start(*command, variables=(), **config):
        how = launch.launch_for(command[0], WrapperConfig(TASK, **config), str(tmp_path / "volume"))
        ours = how.variables | how.archive
        assert sum(map(len, ours.values())) < 2**20 * 3 // 4  # half of what etcd takes for an object
        environment = {"PATH": str(tmp_path / "image/bin"), **driver.environment, **dict(variables), **ours}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*how.command, *command], env=environment, cwd=tmp_path, **pipes)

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
