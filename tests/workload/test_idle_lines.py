"""Idle lines in real processes, over the scripted driver and the queued GPU."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gpucal_flow as gc
from benchmarks import idle_lines as planted
from gpucal_flow.workload import boot, idle_watch, process, stack_sampler
from gpucal_flow.workload.boot.gpucal_import_watch import FOLLOW_TORCH, STACK_FOLDERS
from gpucal_flow.workload.child_samples import unpack
from tests.support.airflows import Airflow
from tests.support.flows import Flow, one_step
from tests.support.waiting import free_port, has_read, until, wait_for

# Rank 0 idles at line 3 itself, and rank 1 waits for a worker that does.
WORK = """import multiprocessing, os, time
def fetch(key):
    time.sleep(3.5 + len("SECRET") * 0)  # SECRET
def wait():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(fetch, ["SECRET"])
fetch("SECRET") if os.environ["LOCAL_RANK"] == "0" else wait()
"""
DAG = """import time
from airflow.sdk import DAG, task
with DAG("d"):
    @task.gpu_profile(interval=0.2)
    def work():
        time.sleep(4)
    work()
"""
RANKS = "LOCAL_RANK=0 python {0} & LOCAL_RANK=1 python {0}; wait"


@pytest.fixture
def idle_gpus(no_driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    return no_driver.fault("sys", "nvmlInitWithFlags", None).gpus(2, utilization=0)


def test_the_ranks_of_a_command_and_their_workers_are_sampled_without_torch(idle_gpus, gpucal, tmp_path):
    (tmp_path / "work.py").write_text(WORK)
    done = gpucal("run", "--no-torch", "--interval", 0.2, "--out", "p.json", "--", "sh", "-c", RANKS.format("work.py"))
    profile = json.loads(text := (tmp_path / "p.json").read_text())
    line = profile["idle_lines"][0]
    assert (line["file"], line["line"], line["function"], line["call"]) == ("work.py", 3, "fetch", "time.sleep")
    assert line["text"] == 'time.sleep(3.5 + len("...") * 0)'
    assert 3.6 < line["idle_gpu_s"] <= profile["totals"]["idle_gpu_s"]
    assert "SECRET" not in text + done.stderr
    assert "work.py:3" in done.stderr


def test_a_call_that_holds_the_gil_before_a_child_has_imported_the_sampler_is_delivered(tmp_path):
    code = "import ctypes, time\nctypes.PyDLL(None).sleep(1)\ntime.sleep(0.5)"
    watch = {FOLLOW_TORCH: "0", STACK_FOLDERS: str(tmp_path), "PYTHONPATH": str(Path(boot.__file__).parent)}
    subprocess.run([sys.executable, "-c", code], env=os.environ | watch, check=True)
    samples = [sample for path in tmp_path.glob("*.samples") for sample in unpack(path.read_bytes()).samples]
    (held,) = (sample for sample in samples if [one.line.line for one in sample.activities if one.line] == [2])
    assert held.end_s - held.start_s >= 1


def test_a_metaflow_steps_line_is_in_its_log_and_its_profile(idle_gpus, tmp_path):
    flow = Flow(tmp_path, one_step("@gpu_profile(interval=0.2)", "time.sleep(3)  # SECRET"))
    output = flow.run()
    (line, *_) = flow.ask("gc.load(run['start'].task.pathspec).to_dict()['idle_lines']")
    assert (line["file"], line["function"], line["text"]) == ("flow.py", "start", "time.sleep(3)")
    assert (tmp_path / "flow.py").read_text().splitlines()[line["line"] - 1].endswith("# SECRET")
    assert f"flow.py:{line['line']}" in output


def test_sampling_follows_the_gpus_and_the_lines_show_while_the_work_runs(idle_gpus, monkeypatch):
    looks, look = [], stack_sampler.stack_of
    monkeypatch.setattr(stack_sampler, "stack_of", lambda thread: (looks.append(1), look(thread))[1])
    monkeypatch.setattr(idle_watch, "_has_children", lambda: False)  # other tests leave this process a browser
    idle_gpus.gpus(2, utilization=100)
    interval_s = sys.getswitchinterval()
    with gc.profile(interval=0.1) as watch:
        wait_for(watch._session._job.idle.is_resting)
        until(watch, has_read(watch.result.devices[0].summary["memory_used_mib"].count + 2))
        before = len(looks)
        until(watch, has_read(watch.result.devices[0].summary["memory_used_mib"].count + 5))
        assert (len(looks), watch.result.to_dict()["idle_lines"]) == (before, [])
        idle_gpus.gpus(2, utilization=0)
        while not any(finding.id == "idle-line" for finding in watch.result.findings):
            time.sleep(0.3)
        assert not Path(json.loads(os.environ[process.WATCHES])[0][0]).exists()
    (finding,) = (finding for finding in watch.result.findings if finding.id == "idle-line")
    assert "time.sleep(0.3)" in finding.message
    assert sys.getswitchinterval() == interval_s
    assert not any(thread.name == "gpucal-lines" for thread in threading.enumerate())


def test_without_stacks_nothing_is_sampled(idle_gpus):
    with gc.profile(interval=0.1, stacks=False) as watch:
        until(watch, has_read(10))
        assert not any(thread.name == "gpucal-lines" for thread in threading.enumerate())
        assert "GPUCAL_STACK_FOLDERS" not in os.environ
    assert watch.result.to_dict()["idle_lines"] == []


def test_a_fault_in_sampling_costs_one_warning_and_the_lines(idle_gpus, monkeypatch, capfd):
    monkeypatch.setattr(stack_sampler, "stack_of", lambda _: 1 / 0)
    with gc.profile(interval=0.1) as watch:
        until(watch, has_read(5))
    assert capfd.readouterr().err.count("no more stacks") == 1
    assert watch.result.to_dict()["idle_lines"] == []


def test_planted_causes_come_first_and_a_healthy_twin_gets_no_finding(library):
    """Their times are judged by `benchmarks/idle_lines.py`, on a quiet machine."""
    plan = [("after_longer_overlapped_work", False), ("in_a_producer_thread", False), ("one_long_download", True)]
    with ThreadPoolExecutor(len(plan)) as pool:
        *causes, twin = pool.map(lambda one: planted.run(one[0], 6, one[1], library), plan)
    assert all(outcome.is_first for outcome in causes), list(map(str, causes))
    assert not twin.findings


@pytest.mark.slow
def test_python_between_short_waits_is_seen_although_it_holds_the_gil(library):
    outcome = planted.run("python_4_ms", 8, False, library)
    assert outcome.is_right, str(outcome)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_an_airflow_tasks_line_is_in_its_xcom(idle_gpus, tmp_path):
    with Airflow(tmp_path / "home", DAG).serving() as airflow:
        airflow.trigger("d")
        wait_for(lambda: airflow.state("work")[0] == "success", 400, 1)
        line = airflow.xcom("work")["idle_lines"][0]
    assert (line["line"], line["function"], line["text"]) == (6, "work", "time.sleep(4)")
    assert line["idle_s"] == pytest.approx(4, rel=0.25)


@pytest.mark.slow
def test_each_of_torchruns_ranks_answers_for_its_gpu(idle_gpus, gpucal, tmp_path):
    (tmp_path / "work.py").write_text("import time\ntime.sleep(6)")
    launcher = (
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    gpucal("run", "--interval", 0.2, "--out", "p.json", "--", sys.executable, "-m", *launcher, "work.py")
    (line,) = json.loads((tmp_path / "p.json").read_text())["idle_lines"]
    assert (line["file"], line["line"], line["idle_gpu_s"]) == ("work.py", 2, pytest.approx(12, rel=0.25))
