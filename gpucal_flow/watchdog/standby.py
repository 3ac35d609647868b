"""The watchdog as a process, for as long as the task's own process holds the GIL. `gil_timer.py` starts it.

The task's sinks are out of its reach, so it has only the log.
"""

import contextlib
import json
import os
import time
from dataclasses import replace

from gpucal_flow.model.recorder import Detail
from gpucal_flow.model.recording import Context
from gpucal_flow.monitor.settings import Settings
from gpucal_flow.monitor.supervisor import Monitor
from gpucal_flow.util.errors import warn
from gpucal_flow.watchdog import stack_requests
from gpucal_flow.watchdog.checks import ProgressCheck, news
from gpucal_flow.watchdog.gpu_activity import GpuActivity
from gpucal_flow.watchdog.stopping import GRACE_S, STOP_SIGNAL
from gpucal_flow.watchdog.task_processes import TaskProcesses, end_processes, is_running
from gpucal_flow.workload.boot.gpucal_stacks import has_signal

_ANSWER_S = 0.1


def main(orders: str) -> None:
    pid, held_s, requested_gpus, mark, options = json.loads(orders)
    settings, task = Settings(**options), TaskProcesses(pid, mark)
    if not _is_held(pid):  # it was only frozen for a while
        return
    monitor, gpus = Monitor(settings), GpuActivity(settings.interval_s)
    monitor.listeners.append(gpus.add)
    monitor.start()
    monitor.wait_until_read()
    check = ProgressCheck(settings, gpus, task, includes_root=True)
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
        _stop(task)
    elif check.verdict.is_hung and is_running(pid):
        warn("the work has moved again")


def _is_held(pid: int) -> bool:
    return stack_requests.ask([pid], _ANSWER_S) == {pid: None} and is_running(pid)


def _stop(task: TaskProcesses) -> None:
    """Many compiled calls return for a signal, and then the task can stop itself and keep its profile."""
    with contextlib.suppress(OSError):
        if has_signal(f"/proc/{task.root}/status", "SigCgt", STOP_SIGNAL):
            os.kill(task.root, STOP_SIGNAL)
    deadline_s = time.monotonic() + GRACE_S / 2
    while _is_held(task.root):
        if time.monotonic() > deadline_s:
            end_processes((), lambda: {*task.parents(), *filter(is_running, [task.root])}, 0, GRACE_S / 2)
            return
