import json
import os
import pty
import shlex
import signal
import subprocess
import sys

import pytest

import gpucal_flow as gc
from tests.support.driver import FIRST_READING
from tests.support.waiting import samplers, wait_for

RUN = [sys.executable, "-m", "gpucal_flow", "run"]
LISTENER = """import signal, sys, time
seen = []
signal.signal(signal.{name}, lambda *_: seen.append(1))
print("ready", sys.stdin.isatty(), flush=True)
while not seen: time.sleep(0.01)
time.sleep(0.5)
sys.exit(40 + len(seen))"""


def test_the_command_keeps_its_input_output_and_exit_code(driver, gpucal, tmp_path):
    files = ("--out", "p.json", "--html", "p.html", "--xcom", "x.json", "--samples", "s.csv")
    driver.log_calls()
    script = f"cat; {FIRST_READING}; exit 3 # token=abc"
    done = gpucal("run", *files, "--interval", "0.1", "--", "sh", "-c", script, input="in\n")
    assert (done.returncode, done.stdout) == (3, "in\n")
    assert "Busy: 80%" in done.stderr
    for name in ("p.json", "p.html", "x.json"):
        stored = gc.load(tmp_path / name).to_dict()
        assert (stored["state"], stored["error"], stored["context"]["task"]) == ("failed", "exit code 3", "sh")
        assert "token=abc" not in (tmp_path / name).read_text()
    assert (tmp_path / "s.csv").read_text().startswith("timestamp,")


@pytest.mark.parametrize(
    ("command", "code"), [(["sh", "-c", "kill -9 $$"], 137), (["no-such-program"], 127), (["/"], 126)]
)
def test_exit_codes_are_a_shells(no_driver, gpucal, command, code):
    done = gpucal("run", "--", *command)
    assert done.returncode == code
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"])
def test_a_signal_is_passed_on_and_the_profile_is_still_written(driver, tmp_path, name):
    command = [*RUN, "--out", tmp_path / "p.json", "--", sys.executable, "-c", LISTENER.format(name=name)]

    def with_default_signals():  # a test runner in the background may have been told to ignore some
        signal.signal(getattr(signal, name), signal.SIG_DFL)

    with subprocess.Popen(
        command, stdout=subprocess.PIPE, start_new_session=True, preexec_fn=with_default_signals
    ) as process:
        process.stdout.readline()
        process.send_signal(getattr(signal, name))
        assert process.wait() == 41
    assert json.loads((tmp_path / "p.json").read_text())["state"] == "failed"


def test_on_a_terminal_the_command_has_the_terminal_and_gets_ctrl_c_once(driver):
    ours, theirs = pty.openpty()

    def take_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.close(os.open(os.ttyname(0), os.O_RDWR))

    command = [*RUN, "--", sys.executable, "-c", LISTENER.format(name="SIGINT")]
    with subprocess.Popen(
        command, stdin=theirs, stdout=subprocess.PIPE, start_new_session=True, preexec_fn=take_terminal
    ) as process:
        assert process.stdout.readline() == b"ready True\n"
        os.write(ours, b"\x03")
        assert process.wait() == 41
    os.close(ours)
    os.close(theirs)


def test_killed_outright_it_leaves_its_last_snapshot_and_no_sampler(driver, tmp_path):
    out = tmp_path / "p.json"
    with subprocess.Popen([*RUN, "--out", out, "--", "cat"], stdin=subprocess.PIPE) as process:
        wait_for(lambda: out.exists() and gc.load(out).devices)
        process.kill()
    wait_for(lambda: not samplers(driver), 10)
    assert gc.load(out).devices[0].name == "NVIDIA L4"


@pytest.mark.parametrize("redirect", ["2>/dev/full", "2>&1 | true"])
def test_when_nobody_can_read_the_summary_the_files_and_the_exit_code_are_kept(driver, tmp_path, redirect):
    line = f"{shlex.join(RUN)} --out p.json --xcom x.json -- sleep 1 {redirect}; exit ${{PIPESTATUS[0]}}"
    assert subprocess.run(["bash", "-c", line], cwd=tmp_path, check=False).returncode == 0
    assert [gc.load(tmp_path / name).to_dict()["state"] for name in ("p.json", "x.json")] == ["finished"] * 2


def test_a_full_disk_costs_one_warning_and_not_the_exit_code(driver, gpucal):
    done = gpucal("run", "--out", "/dev/full", "--", "true")
    assert (done.returncode, done.stderr.count("No space left")) == (0, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--interval", "0"], "interval must be a number"),
        (["--out", "/dev/null/p.json"], "--out: cannot write"),
        (["--nonsense"], "--nonsense"),
    ],
)
def test_bad_usage_exits_with_2_and_one_line_before_the_command_runs(gpucal, tmp_path, arguments, message):
    done = gpucal("run", *arguments, "--", "touch", "ran")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert message in done.stderr
    assert not (tmp_path / "ran").exists()
