"""The watchdog's check: what it finds, what is said of that, and when the next is due."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace

from gpucal_flow.diagnosis.rules import hangs
from gpucal_flow.model.hang import Hang, Stack
from gpucal_flow.model.recording import Recording
from gpucal_flow.monitor.settings import Settings
from gpucal_flow.util.wording import duration
from gpucal_flow.watchdog.gpu_activity import GpuActivity, GpuState
from gpucal_flow.watchdog.process_activity import ProcessActivity
from gpucal_flow.watchdog.snapshot import take_snapshot
from gpucal_flow.watchdog.task_processes import TaskProcesses
from gpucal_flow.watchdog.verdict import Verdict, shortest_timeout_s

# Between two checks: a share of the time that is allowed, and at most.
_WHILE_BUSY, _WHILE_QUIET = (0.25, 60.0), (0.1, 10.0)
_MIN_WAIT_S, _MAX_ANSWER_S = 0.1, 1.0
_MIN_LOOKS, _MAX_LATE_SHARE = 3, 0.25
# With two checks, for the job's other nodes to record the hang: stopping one node ends the waits on them all.
_OTHER_NODES_S = 5.0
_MAX_LOGGED_FRAMES = 12


class ProgressCheck:
    """Progress is a step, GPU work, or a process that moves. What the processes show outranks a GPU's reading."""

    def __init__(self, settings: Settings, gpus: GpuActivity, task: TaskProcesses, includes_root: bool) -> None:
        self._settings, self._gpus = settings, gpus
        self._activity = ProcessActivity(task, includes_root, settings.stacks)
        self.moved_s = self._stop_s = 0.0
        self._busy_s = -math.inf  # the last sign of work that may be what the others wait for
        self._was_waiting = False
        self.wait_s, self._due_s = 0.0, math.inf
        self.verdict = Verdict()

    def run(self, recording: Recording) -> None:
        """Renew `verdict` and `wait_s`. The recording needs no series."""
        settings, now_s, gpus = self._settings, recording.duration_s, self._gpus.state(recording)
        if not self.verdict.is_hung:  # time in which we were frozen, as the work may have been, does not count
            self.moved_s += max(now_s - self._due_s - _MAX_LATE_SHARE * settings.hang_after_s, 0)
        ranks = recording.training.ranks if recording.training else []
        step_s = max((rank.last_s for rank in ranks if rank.last_s is not None), default=-math.inf)
        gpus_work = now_s - gpus.work_s < self._wait_s(_WHILE_QUIET)
        self._moved(step_s)
        is_stepping = now_s - step_s < self._wait_s(_WHILE_BUSY if gpus_work else _WHILE_QUIET)
        if is_busy := is_stepping or (gpus_work and not settings.stacks):
            self._activity.forget()
            self._moved(gpus.work_s)
            self._was_waiting = False
        else:
            self._look(now_s, gpus, gpus_work)
            is_busy = gpus_work and not self._was_waiting and self._activity.looks > 1
        left_s, idle_s = self.moved_s + settings.hang_after_s - now_s, self._gpus.idle_s(recording)
        if left_s <= 0 and not self.verdict.is_hung and self._activity.looks >= _MIN_LOOKS:
            hang, stacks = take_snapshot(self._activity, self.moved_s)
            hang = replace(hang, is_busy=self._busy_s > self.moved_s)
            is_partial = 0 < len(hang.ranks) < (hang.world_size or 0)
            self._stop_s = now_s + is_partial * (2 * self._wait_s(_WHILE_QUIET) + _OTHER_NODES_S)
            self.verdict = Verdict(hang, stacks)
        if self.verdict.is_stuck and "hang" in settings.stop_on and now_s >= self._stop_s:
            self.verdict = self.verdict.stopping("hang", now_s - self.moved_s)
        elif idle_s >= settings.idle_after_s and "idle" in settings.stop_on:
            self.verdict = self._with_stacks(now_s).stopping("idle", idle_s)
        due_s = [left_s] if left_s > 0 else []
        due_s += [settings.idle_after_s - idle_s] if "idle" in settings.stop_on else []
        self.wait_s = max(min([self._wait_s(_WHILE_BUSY if is_busy else _WHILE_QUIET), *due_s]), _MIN_WAIT_S)
        self._due_s = now_s + self.wait_s

    def _look(self, now_s: float, gpus: GpuState, gpus_work: bool) -> None:
        activity, hang_after_s = self._activity, self._settings.hang_after_s
        timeout_s = min(self._wait_s(_WHILE_QUIET), _MAX_ANSWER_S)
        activity.look(now_s, timeout_s, gpus.spin_s == now_s, gpus_work or gpus.is_unknown)
        is_deciding = now_s - self.moved_s >= hang_after_s and not self.verdict.is_hung
        activity.read_recorders(now_s, 0 if is_deciding else max(self._wait_s(_WHILE_BUSY), _MAX_ANSWER_S))
        signs, held_up = activity.signs, activity.held_up()
        # A wait may have begun only just now, so what came before its first look still counts.
        was_waiting, self._was_waiting = self._was_waiting, bool(held_up) or activity.is_all_parked
        self._moved(signs.collective_s)
        if not (was_waiting and self._was_waiting):
            self._moved(gpus.work_s)
        elif not held_up:  # between two looks, a parked thread may wake and give the GPU work
            self._moved(gpus.resumed_s)
            self._busy_s = max(self._busy_s, min(signs.waking_s, gpus.work_s))
        if was_waiting and held_up and 2 * len(held_up) >= len(activity.ranks()):
            self._busy_s = max(self._busy_s, signs.work_s)
        else:
            self._moved(max(signs.stack_s, signs.work_s))
        if self.verdict.is_stuck or now_s - self._busy_s >= hang_after_s:  # that work has begun again, or has ceased
            self._moved(self._busy_s)
        if not (gpus.is_clearly_a_spin or activity.is_distributed or activity.is_plainly_waiting):
            self._moved(gpus.spin_s)
        if gpus.is_unknown and not (self._was_waiting or activity.is_plainly_waiting):  # perhaps for one long kernel
            self._moved(now_s)

    def _with_stacks(self, now_s: float) -> Verdict:
        if self.verdict.is_hung:
            return self.verdict
        self._activity.look(now_s, _MAX_ANSWER_S, gpus_spin=False)
        return Verdict(None, take_snapshot(self._activity, now_s, may_force=False)[1])

    def _moved(self, t_s: float) -> None:
        if t_s > self.moved_s:
            self.moved_s, hang = t_s, self.verdict.hang
            if hang and hang.end_s is None:
                self.verdict = replace(self.verdict, hang=replace(hang, end_s=round(t_s, 3)))

    def _wait_s(self, pace: tuple[float, float]) -> float:
        """Uneven, so that a loop cannot keep step with the looks. `random` would use up the work's own numbers."""
        share, limit_s = pace
        wait_s = max(min(share * shortest_timeout_s(self._settings), limit_s), _MIN_WAIT_S)
        return wait_s * (1 - os.urandom(1)[0] / 1024)


def news(before: Verdict, now: Verdict, recording: Recording) -> Iterator[str]:
    """The lines for the task's log."""
    is_new = now.is_hung and now.hang != before.hang
    if is_new:
        for finding in hangs.hang(now.added_to(recording)):
            yield f"{finding.title}. {finding.message}"
            yield from filter(None, [finding.action])
    elif before.is_hung and now.hang and not now.is_hung:
        yield f"the work has moved again, after {duration(_length_s(now.hang))}"
    if is_new or (now.stopped_on and not before.is_hung):
        yield from (line for stack in now.stacks for line in _lines_of(stack))
    if now.stop_message:
        yield now.stop_message


def _length_s(hang: Hang) -> float:
    return (hang.end_s or 0) - (hang.start_s or 0)


def _lines_of(stack: Stack) -> list[str]:
    frames = [frame for depth, frame in enumerate(stack.frames) if frame.is_users or depth < _MAX_LOGGED_FRAMES // 3]
    lines = [f"    {frame}" for frame in frames[:_MAX_LOGGED_FRAMES]]
    return [f"  {stack.label}, innermost call first:", *lines] if lines else [f"  {stack.label}: no answer"]
