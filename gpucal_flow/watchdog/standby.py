"""The watchdog as a process, for as long as the task's own process holds the GIL. `gil_timer.py` starts it.

The task's sinks are out of its reach, so it has only the log, and a file for its verdict if it stops the work.
"""

import contextlib
import json
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

from gpucal_flow.model.plain import to_plain
from gpucal_flow.model.recorder import Detail
from gpucal_flow.model.recording import Context
from gpucal_flow.monitor.settings import Settings
from gpucal_flow.monitor.supervisor import Monitor
from gpucal_flow.util.errors import warn
from gpucal_flow.watchdog import stack_requests
from gpucal_flow.watchdog.checks import ProgressCheck, news
from gpucal_flow.watchdog.gpu_activity import GpuActivity
from gpucal_flow.watchdog.stopping import GRACE_S
from gpucal_flow.watchdog.task_processes import TaskProcesses, end_processes, is_running, watched_processes
from gpucal_flow.watchdog.verdict import Verdict
from gpucal_flow.workload.boot.gpucal_stacks import is_caught

_ANSWER_S = 0.1


def main(request: str) -> None:
    pid, held_s, requested_gpus, stop, options = json.loads(request)
    settings = Settings(**options)
    if not _is_held(pid):  # it was only frozen for a while
        return
    monitor, gpus = Monitor(settings), GpuActivity(settings.interval_s)
    monitor.listeners.append(gpus.add)
    monitor.start()
    monitor.wait_until_read()
    check = ProgressCheck(settings, gpus, *watched_processes(pid))
    check.moved_s = -held_s
    while not check.verdict.stopped_on and _is_held(pid):
        monitor.catch_up()
        recording = replace(monitor.snapshot(Detail(1, ())), context=Context(requested_gpus=requested_gpus))
        before = check.verdict
        check.run(recording)
        for line in news(before, check.verdict, replace(recording, hang_after_s=settings.hang_after_s)):
            warn(line)
        due_s = time.monotonic() + check.wait_s
        while not check.verdict.stopped_on and time.monotonic() < due_s and is_running(pid):
            time.sleep(_ANSWER_S)  # in short naps: whoever reads the task's log waits for us to close it
    monitor.stop()
    if check.verdict.stopped_on:
        (mark, path, origin_s), verdict = stop, check.verdict
        if verdict.hang:  # onto the task's clock
            start_s = max((verdict.hang.start_s or 0) + monitor.origin_s - origin_s, 0)
            verdict = replace(verdict, hang=replace(verdict.hang, start_s=round(start_s, 3)))
        _stop(TaskProcesses(pid, mark), verdict, Path(path))
    elif check.verdict.is_hung and is_running(pid):
        warn("the work has moved again")


def _is_held(pid: int) -> bool:
    return stack_requests.ask([pid], _ANSWER_S) == {pid: None} and is_running(pid)


def _stop(task: TaskProcesses, verdict: Verdict, verdict_path: Path) -> None:
    """Many compiled calls return for Ctrl-C, and then the task can stop itself and keep its profile."""
    is_left = False
    with contextlib.suppress(OSError):
        with verdict_path.open("x") as file:
            json.dump(to_plain(verdict), file)
        is_left = True
        if is_caught(task.root, signal.SIGINT):
            os.kill(task.root, signal.SIGINT)
    deadline_s = time.monotonic() + GRACE_S / 2
    while is_running(task.root) and verdict_path.exists() and time.monotonic() < deadline_s:
        time.sleep(_ANSWER_S)
    if not is_left or verdict_path.exists():  # the task takes the file
        verdict_path.unlink(missing_ok=True)
        end_processes((), lambda: {*task.parents(), *filter(is_running, [task.root])}, 0, GRACE_S / 2)
