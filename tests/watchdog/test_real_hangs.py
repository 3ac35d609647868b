"""Real processes that hang: what is said, what is kept, and what is ended."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import gpucal_flow as gc
from gpucal_flow.result import redacted
from gpucal_flow.watchdog.task_processes import is_running
from tests.support.driver import IDLE
from tests.support.flows import Flow, one_step
from tests.support.waiting import free_port, problems, wait_for

RUN = [sys.executable, "-m", "gpucal_flow", "run", "--interval", "0.1", "--out", "profile.json"]
QUICK_GRACE = "from gpucal_flow.watchdog import stopping; stopping.GRACE_S = 0.5"


@pytest.fixture(autouse=True)
def idle_gpu(driver, tmp_path, monkeypatch):
    driver.set(0, **IDLE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # children would inherit its being ignored
    yield
    signal.signal(signal.SIGINT, before)


def script(code):
    """Writes work.py. Returns the numbers of its lines that end in "# here"."""
    Path("work.py").write_text(code := textwrap.dedent(code))
    return [number for number, line in enumerate(code.splitlines(), 1) if line.endswith("# here")]


@contextlib.contextmanager
def started(*command):
    with Path("log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def torchrun(ranks):
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, "work.py"]


def log():
    return Path("log").read_text()


def stored(name="profile.json"):
    return json.loads(Path(name).read_text()) if Path(name).exists() else {"findings": []}


def found(profile, name="hang"):
    return next((finding for finding in profile["findings"] if finding["id"] == name), None)


def lines_of(profile):
    """Of each group of stacks, its ranks and its innermost line of work.py."""
    return [
        (stack["ranks"], next(frame["line"] for frame in stack["frames"] if frame["file"] == "work.py"))
        for stack in profile["stacks"]
    ]


def test_torchrun_names_the_stuck_rank_and_its_line_and_the_evidence_outlives_a_kill(driver):
    """Rank 1 holds the GIL, and the others wait in DDP's backward, which no stack shows to be a collective."""
    driver.set(0, utilization=100)  # with working power and memory activity
    stuck, waiting = script("""
        import ctypes, os, threading, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank, model = dist.get_rank(), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))

        def dump():
            while not os.path.exists("dumps"):
                time.sleep(0.2)
            with open(f"dumps/part{rank}", "wb") as file:
                file.write(torch._C._distributed_c10d._dump_fr_trace())
            os.rename(file.name, f"dumps/trace_{rank}")

        threading.Thread(target=dump, daemon=True).start()
        for step in range(4):
            loss = model(torch.ones(2)).sum()
            if (rank, step) == (1, 3):
                ctypes.PyDLL(None).sleep(9999)  # here
            loss.backward()  # here
    """)
    with started(*RUN, "--hang-after", "2", "--", *torchrun(3)):
        wait_for(lambda: (found(stored()) or {}).get("evidence", {}).get("line") == stuck, 200)
        kept = stored()
        Path("dumps").mkdir()
        wait_for(lambda: len(list(Path("dumps").glob("trace_*"))) == 2)
    assert found(kept)["evidence"].items() >= {"culprit_ranks": "1", "file": "work.py", "line": stuck}.items()
    assert lines_of(kept)[:2] == [([1], stuck), ([0, 2], waiting)]
    assert [rank["holds_gil"] for rank in kept["hang"]["ranks"]] == [False, True, False]
    assert f"rank 1 at work.py:{stuck}" in log()
    killed = gc.load({**kept, "state": "interrupted"})
    assert problems(killed)["failure-cause"].evidence["cause"] == "hang"
    assert "work.py" not in json.dumps(redacted(killed).to_dict())
    assert gc.load("dumps").findings[0].evidence == {"culprit_ranks": "1", "missing_ranks": "1"}


@pytest.mark.slow
def test_ranks_that_are_always_seen_in_one_collective_are_healthy_while_it_advances(driver):
    driver.set(0, utilization=80)
    script("""
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        print("BEGAN", flush=True)
        for _ in range(12):
            time.sleep(0.7 * dist.get_rank())
            dist.all_reduce(torch.ones(1))
        for _ in range(12):
            time.sleep(0.7 * dist.get_rank())
            dist.send(torch.ones(1), 0) if dist.get_rank() else dist.recv(torch.ones(1), 1)
    """)
    with started(*RUN, "--hang-after", "3", "--", *torchrun(2)) as run:
        assert run.wait() == 0
    assert "hung" not in log().partition("BEGAN")[2]


@pytest.mark.slow
def test_a_rank_is_spared_while_it_saves_and_stopped_when_it_polls():
    script("""
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        while dist.get_rank() == 1 and not os.path.exists("saved"):
            with open("checkpoint", "wb") as file:
                file.write(bytes(2**19))
            time.sleep(0.1)
        dist.barrier()
        while dist.get_rank() == 1 and not os.path.exists("never"):
            time.sleep(0.13)
            time.sleep(0.17)
        dist.all_reduce(torch.ones(1))
    """)
    options = ["--hang-after", "4", "--stop-on", "hang"]
    with started(*RUN, *options, "--", *torchrun(2)) as run:
        wait_for(lambda: "Rank 0 waits in barrier" in log(), 200)
        with pytest.raises(subprocess.TimeoutExpired):
            run.wait(5)
        assert (stored()["hang"]["is_busy"], found(stored())["evidence"]["culprit_ranks"]) == (True, "1")
        Path("saved").touch()
        assert run.wait(60) == 124
    assert "has moved again" in log()
    assert found(stored())["message"].startswith("Rank 0 waits in all_reduce. Rank 1 has not entered")


@pytest.mark.parametrize(
    "wait", ["lock.acquire()", pytest.param("pool.submit(queue.Queue().get).result()", marks=pytest.mark.slow)]
)
def test_a_parked_task_has_hung_although_its_gpu_reads_as_working(driver, wait):
    """At first a thread may be waiting for a kernel, and that is no hang."""
    driver.set(0, utilization=80)
    script(f"""
        import concurrent.futures, queue, threading, time
        pool, lock = concurrent.futures.ThreadPoolExecutor(), threading.Lock()
        def synchronize():
            time.sleep(2.5)
        (thread := threading.Thread(target=synchronize)).start()
        thread.join()
        print("SYNCHRONIZED", lock.acquire(), flush=True)
        {wait}
    """)
    with started(*RUN, "--hang-after", "1", "--stop-on", "hang", "--no-torch", "--", sys.executable, "work.py") as run:
        assert run.wait(60) == 124
    assert log().index("SYNCHRONIZED") < log().index("seems to have hung")


def test_a_stopped_command_exits_with_124_and_leaves_no_process():
    worker, parent = script("""
        import multiprocessing, os, queue, subprocess
        def work():
            queue.Queue().get()  # here
        if __name__ == "__main__":
            subprocess.run("setsid sleep 9999 & echo $! > orphan", shell=True)
            child = multiprocessing.get_context("fork").Process(target=work)
            child.start()
            open("worker", "w").write(str(child.pid))
            child.join()  # here
    """)
    with (
        started("sleep", "9999") as bystander,
        started(*RUN, "--hang-after", "1", "--stop-on", "hang", "--no-torch", "--", sys.executable, "work.py") as run,
    ):
        assert run.wait() == 124
        assert [is_running(int(Path(name).read_text())) for name in ("orphan", "worker")] == [False, False]
        assert bystander.poll() is None
    profile = stored()
    assert (profile["status"], profile["state"], profile["stopped_on"]) == ("fail", "failed", "hang")
    assert found(profile, "failure-cause")["evidence"]["cause"] == "hang"
    assert lines_of(profile) == [([], worker), ([], parent)]


def test_a_pool_of_slow_requests_has_hung_only_once_the_answers_stop():
    (line,) = script("""
        import socket
        from concurrent.futures import ThreadPoolExecutor
        def fetch(_):
            link.recv(1)  # here
        (link := socket.socket(socket.AF_UNIX)).connect("server")
        list(ThreadPoolExecutor(1).map(fetch, range(99)))
    """)
    command = [*RUN, "--hang-after", "1.5", "--no-torch", "--", sys.executable, "work.py"]
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("server")
        server.listen()
        with started(*command), server.accept()[0] as link:
            for _ in range(30):
                link.send(b"x")
                time.sleep(0.1)
            assert f"work.py:{line}" not in log()
            wait_for(lambda: f"1 thread at work.py:{line}" in log(), 60)


def test_an_idle_command_that_is_not_python_is_stopped():
    with started(*RUN, "--idle-after", "0.5", "--stop-on", "idle", "--", "sleep", "9999") as run:
        assert run.wait() == 124
    assert (stored()["status"], found(stored(), "failure-cause")["evidence"]["cause"]) == ("fail", "idle")
    assert "its GPUs were idle for" in log()


def test_a_block_that_hangs_is_alerted_at_once_and_passes_when_it_moves_again():
    (line,) = script("""
        import faulthandler, json, os, threading, gpucal_flow as gc
        alerted = threading.Event()
        def alert(finding, profile):
            if finding.id == "hang":
                json.dump(profile.to_dict(), open("live.json", "w"))
                alerted.set()
                threading.Event().wait()
        faulthandler.dump_traceback_later(9999)  # its thread ends if anyone cancels it or sets another
        (timer,) = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
        with gc.profile(interval=0.1, hang_after_s=0.5, on_finding=alert) as watch:
            alerted.wait()  # here
        assert timer in os.listdir("/proc/self/task")
        json.dump(watch.result.to_dict(), open("profile.json", "w"))
    """)
    with started(sys.executable, "work.py") as work:
        assert work.wait() == 0
    assert lines_of(stored("live.json")) == [([], line)]
    assert (found(stored()), stored()["stacks"], stored()["state"]) == (None, [], "finished")


@pytest.mark.parametrize("stacks", [True, False])
def test_a_stopped_block_raises_even_if_the_work_swallows_it_and_older_children_are_spared(stacks):
    (line,) = script(f"""
        import json, queue, subprocess, gpucal_flow as gc
        older = subprocess.Popen(["sleep", "9999"])
        try:
            with gc.profile(interval=0.1, hang_after_s=0.5, stop_on="hang", stacks={stacks}) as watch:
                worker = subprocess.Popen(["sleep", "9999"])
                try:
                    queue.Queue().get()  # here
                except BaseException:
                    pass
        except gc.WorkStoppedError:
            json.dump(watch.result.to_dict() | {{"codes": [older.poll(), worker.poll()]}}, open("profile.json", "w"))
    """)
    with started(sys.executable, "work.py") as work:
        assert work.wait() == 0
    assert (stored()["status"], stored()["codes"]) == ("fail", [None, -signal.SIGTERM])
    assert lines_of(stored()) == [([], line)] * stacks
    assert ("work.py" in log() + json.dumps(stored())) is stacks


def test_a_child_that_lets_go_of_the_gil_is_heard_again():
    script("""
        import ctypes, os, signal
        assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL
        signal.signal(signal.SIGURG, lambda *_: os._exit(3))
        ctypes.PyDLL(None).read(os.open("gate", os.O_RDWR), ctypes.create_string_buffer(1), 1)
        signal.pause()  # which any signal to this thread would end
    """)
    os.mkfifo("gate")
    with started(*RUN, "--hang-after", "1", "--no-torch", "--", sys.executable, "work.py") as run:
        wait_for(lambda: "has held the GIL" in log(), 60)
        Path("gate").write_text("x")
        wait_for(lambda: "work.py:6" in log() and not stored()["hang"]["holds_gil"], 60)
        assert ("has moved again" in log(), run.poll()) == (True, None)


def test_a_stop_needs_no_handler_of_ours_and_gets_through_to_any_thread():
    script("""
        import queue, signal, threading, time, gpucal_flow as gc
        def handlers():
            return [signal.getsignal(number) for number in signal.valid_signals()]
        def stuck(wait):
            before = handlers()
            try:
                with gc.profile(hang_after_s=0.5, stop_on="hang"):
                    assert handlers() == before
                    while True:
                        try:
                            wait()
                        except Exception:
                            pass
            except gc.WorkStoppedError:
                print("STOPPED", flush=True)
        stuck(queue.Queue().get)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # as in an Airflow task
        signal.signal(signal.SIGTERM, lambda *_: print("HANDLED"))
        stuck(lambda: time.sleep(9999))
        threading.Thread(target=stuck, args=[lambda: time.sleep(0.1)]).start()
    """)
    with started(sys.executable, "work.py") as work:
        assert work.wait() == 0
    assert (log().count("STOPPED\n"), "HANDLED" in log()) == (3, False)


def test_ranks_that_are_each_profiled_see_one_another():
    """Rank 0 sees that rank 1 is busy with a slow download, and names its line once that is stuck."""
    (line,) = script("""
        import json, os, socket, subprocess, sys, threading, time
        def barrier():
            threading.Event().wait()
        if "RANK" not in os.environ:
            sending, receiving = socket.socketpair()
            for rank in "01":
                variables = os.environ | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"}
                subprocess.Popen([sys.executable, __file__], env=variables, stdin=receiving)
            for _ in range(2):
                sending.recv(1)
            for _ in range(40):
                sending.send(b"x")
                time.sleep(0.1)
            sending.close()
            sys.exit(time.sleep(9999))
        import gpucal_flow as gc
        def alert(finding, profile):
            if finding.id == "hang" and not profile.to_dict()["hang"]["is_busy"]:
                json.dump(profile.to_dict(), open("draft", "w"))
                os.rename("draft", "profile.json")
        link, is_first = socket.socket(fileno=0), os.environ["RANK"] == "0"
        with gc.profile(hang_after_s=2, on_finding=alert if is_first else None):
            link.send(b"x")
            if is_first:
                barrier()
            link.makefile("rb").read()
            threading.Event().wait()  # here
    """)
    with started(sys.executable, "work.py"):
        wait_for(lambda: found(stored()), 60)
    assert found(stored())["evidence"].items() >= {"culprit_ranks": "1", "line": line}.items()


@pytest.mark.parametrize(
    "work",
    [
        "lock = ctypes.create_string_buffer(64); [ctypes.CDLL(None).pthread_mutex_lock(lock) for _ in 'ab']",
        "ThreadPoolExecutor().submit(queue.Queue().get).result()",
    ],
    ids=["in C", "a thread that Python would wait for"],
)
def test_work_that_will_not_unwind_ends_with_its_process_after_the_last_alert(work):
    script(f"""
        import ctypes, os, queue, gpucal_flow as gc
        from concurrent.futures import ThreadPoolExecutor
        {QUICK_GRACE}
        with gc.profile(hang_after_s=0.5, stop_on="hang", on_finding=lambda f, p: os.write(1, f.id.encode())):
            {work}
    """)
    with started(sys.executable, "work.py") as process:
        assert process.wait() == 124
    assert "failure-cause" in log()


@pytest.mark.parametrize(
    ("work", "code"),
    [('re.match("(a+)+$", "a" * 99 + "b")', 1), pytest.param("sum(range(10**15))", -15, marks=pytest.mark.slow)],
)
def test_a_task_that_holds_the_gil_itself_is_named_and_stopped_from_outside(work, code):
    (line,) = script(f"""
        import json, re, gpucal_flow as gc
        try:
            with gc.profile(interval=0.1, hang_after_s=1, stop_on="hang") as watch:
                {work}  # here
        finally:
            json.dump(watch.result.to_dict(), open("profile.json", "w"))
    """)
    with started(sys.executable, "work.py") as process:
        assert process.wait() == code
    if code == 1:
        assert (lines_of(stored()), stored()["hang"]["holds_gil"]) == ([([], line)], True)
        assert 0 <= stored()["hang"]["start_s"] < stored()["duration_s"] - 1
    assert f"held the GIL throughout. Stacks: the task at work.py:{line}" in log()


@pytest.mark.slow
def test_a_job_that_was_frozen_has_not_hung():
    script("""
        import os, signal, time, gpucal_flow as gc
        with gc.profile(interval=0.1, hang_after_s=3, stop_on="hang"):
            time.sleep(0.4)
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.4)
    """)
    with started(sys.executable, "work.py") as process:
        os.waitpid(process.pid, os.WUNTRACED)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(5)
        process.send_signal(signal.SIGCONT)
        assert (process.wait(), log()) == (0, "")


@pytest.mark.compat
def test_a_hung_metaflow_step_stops_by_itself_with_its_stacks_on_the_card(tmp_path, driver):
    driver.set(0, utilization=80)
    body = "try:\n    __import__('queue').Queue().get()\nexcept Exception:\n    pass"
    flow = Flow(tmp_path, one_step("@gpu_profile(interval=0.1,hang_after_s=1,stop_on='hang')", body))
    output = flow.run(succeeds=False)
    assert "The work seems to have hung" in output
    assert flow.ask("run['start'].task.exception.type").endswith(".WorkStoppedError")
    task = "run['start'].task"
    for profile in flow.ask(f"[{task}['gpu_profile_data'].data['gpucal'], get_cards({task})[0].get_data()['data']]"):
        assert (profile["status"], profile["stopped_on"]) == ("fail", "hang")
        assert found(profile)["evidence"]["file"] == "flow.py"
        assert [frame["function"] for frame in profile["stacks"][0]["frames"][:3]] == ["wait", "get", "start"]


@pytest.mark.slow
def test_a_metaflow_step_that_is_stuck_in_c_exits_with_its_stacks_on_the_card(tmp_path):
    body = "lock = ctypes.create_string_buffer(64)\nfor _ in 'ab':\n    ctypes.CDLL(None).pthread_mutex_lock(lock)"
    flow = Flow(
        tmp_path, one_step("@gpu_profile(hang_after_s=1,stop_on='hang')", body, f"import ctypes\n{QUICK_GRACE}")
    )
    assert "exits with 124" in flow.run(succeeds=False)
    card = flow.ask("get_cards(Task(f'F/{run.id}/start/1'))[0].get_data()['data']")
    assert (card["status"], card["stopped_on"], card["stacks"][0]["frames"][0]["function"]) == ("fail", "hang", "start")
