"""Samples one process's stacks from a thread, at moments that do not depend on what the work is doing."""

import _thread
import contextlib
import sys
from time import monotonic, process_time, thread_time
from typing import NamedTuple, Protocol

from gpucal_flow.workload.activities import DRIVES_A_GPU, WAITS_FOR_OTHERS, Activity, StackReader
from gpucal_flow.workload.coroutines import coroutine_stacks
from gpucal_flow.workload.frames import Stack, UserLine, module_of
from gpucal_flow.workload.interpreter import restore_switch_interval, shorten_switch_interval, stack_of, thread_idents

PERIOD_S, MAX_PERIOD_S = 0.05, 0.5
# Deep stacks, many threads or a slow machine make the samples fewer, so that they take no more of a core than this.
MAX_CPU_SHARE = 0.003
# It may spend its share of this much time at once: code that is new to it takes longer to read.
_CREDIT_S = 7.0
MAX_THREADS = 16
_REST_S, _STALL_S = 1.0, 0.5
# A process that has run none of the user's code for this long, such as a launcher, is sampled seldom.
_UNINTERESTING_AFTER_S = 5.0
# Waking this late means that the work held the GIL. The next samples then allow for that.
_LATE_S, _WARY_SAMPLES, _MIN_RUNNING_SHARE = 0.0003, 40, 0.1
_BLOCKED = ("sleep", *WAITS_FOR_OTHERS, *DRIVES_A_GPU)
_THREAD_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")
_WAITS_FOR_A_THREAD = ("threading.Thread.join", "threading.join", "queue.", "time.sleep")  # a sleep here polls
_GOLDEN_RATIO = 0.6180339887498949


class Sample(NamedTuple):
    """What stands for a stretch of the monotonic clock. Several activities share it equally."""

    start_s: float
    end_s: float
    activities: tuple[Activity, ...]


class SampleConsumer(Protocol):
    def period_s(self) -> float | None:
        """The time between samples: 0 while the GPUs are busy, and None when it is over."""

    def add(self, sample: Sample) -> None: ...


def could_hold_the_gil(activities: tuple[Activity, ...]) -> tuple[Activity, ...]:
    """After a long hold on the GIL the work may have got ahead of us, and a call that waits cannot have held it."""
    return tuple(activity for activity in activities if activity.kind not in _BLOCKED)


class StackSampler:
    """`run` is the thread's body. `thread` is the ident of the thread that runs the work.

    With `is_woken`, it sleeps for as long as the GPUs are busy. Another thread must then call `notice_a_stall` each
    second, and `wake` when samples are wanted.
    """

    def __init__(self, consumer: SampleConsumer, thread: int, is_woken: bool = False) -> None:
        self._consumer, self._thread, self._is_woken = consumer, thread, is_woken
        self._is_resting = False
        self._reader = StackReader()
        self._alarm = _thread.allocate_lock()
        self._alarm.acquire()
        self._drivers: set[int] = set()
        self._wary_samples = self._count = 0
        self._due_s = float("inf")
        self._kept: Stack | None = None
        self._previous: list[UserLine | None] = []

    def wake(self) -> None:
        """Have it ask its consumer again."""
        with contextlib.suppress(RuntimeError):  # it has been woken already
            self._alarm.release()

    def notice_a_stall(self) -> None:
        """For any other thread of ours, as it wakes. If the work has long held the GIL, its stack is kept.

        That call has only just returned, and the work may get the GIL back before the sampling thread has a turn.
        """
        if monotonic() - self._due_s <= _STALL_S:
            if self._is_resting:
                self._due_s = monotonic() + _REST_S
        elif self._kept is None:
            self._kept = stack_of(self._thread)
            if self._is_resting:
                self.wake()

    def run(self) -> None:
        start_s = seen_s = monotonic()
        cpu_s, debt_s = thread_time(), -MAX_CPU_SHARE * _CREDIT_S
        while (period_s := self._consumer.period_s()) is not None:
            if not period_s:
                self._rest()
                start_s = seen_s = monotonic()
                continue
            cpu_share = MAX_CPU_SHARE * PERIOD_S / period_s  # a longer period is this process's part of the budget
            if start_s - seen_s > _UNINTERESTING_AFTER_S:
                period_s = MAX_PERIOD_S
            period_s = min(max(period_s, debt_s / cpu_share), MAX_PERIOD_S)
            # One moment in each period. These fall evenly, and keep step with no loop.
            self._count = (self._count + 1) % 100_000
            activities = self._look_at(start_s + period_s * (self._count**2 * _GOLDEN_RATIO % 1))
            end_s = max(start_s + period_s, monotonic())
            self._add(start_s, end_s, activities)
            seen_s = end_s if any(activity.line for activity in activities) else seen_s
            spent_s, cpu_s = (now_s := thread_time()) - cpu_s, now_s
            debt_s = max(debt_s + spent_s - cpu_share * (end_s - start_s), -cpu_share * _CREDIT_S)
            start_s = end_s

    def _rest(self) -> None:
        """A long call that holds the GIL keeps the news of idle GPUs from us, so it is sampled as it returns."""
        restore_switch_interval()
        self._due_s, self._kept, self._is_resting = monotonic() + _REST_S, None, self._is_woken
        self._alarm.acquire(timeout=-1 if self._is_woken else _REST_S)
        due_s, self._due_s, self._is_resting = self._due_s, float("inf"), False
        if monotonic() - due_s > _STALL_S:
            self._add(due_s - _REST_S / 2, monotonic(), self._look())

    def _add(self, start_s: float, end_s: float, activities: tuple[Activity, ...]) -> None:
        if end_s - start_s > MAX_PERIOD_S + _STALL_S / 2 and [one.line for one in activities] != self._previous:
            activities = could_hold_the_gil(activities)
        self._previous = [one.line for one in activities]
        self._consumer.add(Sample(start_s, end_s, activities))

    def _look_at(self, due_s: float) -> tuple[Activity, ...]:
        """The activities at that moment.

        Left alone, a thread gets the GIL where the work next waits, and would blame that line for the Python before.
        """
        interval_s = sys.getswitchinterval()
        is_wary = self._wary_samples > 0
        first_s = max(due_s - interval_s - 0.001 if is_wary else due_s, monotonic())
        slept_s, cpu_s = monotonic(), process_time()
        self._sleep_until(first_s)
        # A busy host wakes us late too, but work that only waits is no reason to touch the switch interval.
        has_run = process_time() - cpu_s > _MIN_RUNNING_SHARE * (monotonic() - slept_s) + _LATE_S
        was_held_up = has_run and _LATE_S < monotonic() - first_s < interval_s
        self._wary_samples = _WARY_SAMPLES if was_held_up else self._wary_samples - 1
        try:
            if is_wary:
                shorten_switch_interval()
                self._sleep_until(due_s)
            is_late = monotonic() - max(due_s, first_s) > _LATE_S
            activities = self._look()
        finally:
            restore_switch_interval()
        return tuple(one._replace(is_late=True) if is_late and one.kind in _BLOCKED else one for one in activities)

    def _sleep_until(self, due_s: float) -> None:
        if (seconds := due_s - monotonic()) > 0:
            self._due_s, self._kept = due_s, None
            self._alarm.acquire(timeout=seconds)
            self._due_s = float("inf")

    def _look(self) -> tuple[Activity, ...]:
        """The work's activity or, if it waits for coroutines or other threads, theirs."""
        stack, self._kept = self._kept or stack_of(self._thread), None
        restore_switch_interval()
        own = self._reader.activity(stack) if stack else Activity("workers", (), None)
        if coroutines := [self._reader.awaiting(one) for one in coroutine_stacks(self._thread, stack)]:
            awaiting = [one for one in coroutines if one.line and one.kind not in WAITS_FOR_OTHERS]
            chosen = [one for one in awaiting if one.kind != "sleep"]
            chosen = chosen or self._threads_behind(own._replace(kind="workers")) or awaiting
        else:
            chosen = self._threads_behind(own) if own.kind in ("sleep", *WAITS_FOR_OTHERS) else []
        return tuple(one.on_behalf_of(own) for one in chosen) or (own,)

    def _threads_behind(self, own: Activity) -> list[Activity]:
        """The activities of the other threads that `own` waits for."""
        # The newest threads, since a pool is younger than the libraries' helpers.
        idents = [ident for ident in thread_idents() if ident not in (self._thread, _thread.get_ident())]
        stacks = {ident: stack for ident in idents[:MAX_THREADS] if (stack := stack_of(ident))}
        others = {ident: self._reader.activity(stack) for ident, stack in stacks.items()}
        at_work = {ident: one for ident, one in others.items() if one.line and one.kind not in WAITS_FOR_OTHERS}
        self._drivers = {ident for ident, one in others.items() if one.kind in DRIVES_A_GPU or ident in self._drivers}
        driving = [one for ident, one in at_work.items() if ident in self._drivers]
        if own.kind == "sleep" and not any(others[ident].line for ident in self._drivers):
            return []
        # A thread that sleeps while another works is a heartbeat.
        chosen = driving or [one for one in at_work.values() if one.kind != "sleep"]
        if not chosen and own.kind == "workers":
            chosen = [one for ident, one in at_work.items() if _may_be_awaited(stacks[ident], own)]
        return chosen


def _may_be_awaited(stack: Stack, waiter: Activity) -> bool:
    """Of a thread that sleeps. Beside a wait for processes or for an event, it is a heartbeat."""
    if any(module_of(frame) in _THREAD_POOLS for frame in stack):
        return True
    call = waiter.line and waiter.line.call
    return not call or call.startswith(_WAITS_FOR_A_THREAD)
