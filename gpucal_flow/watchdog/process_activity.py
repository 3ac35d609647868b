"""Whether a task's processes are getting anywhere: by their stacks, and by the CPU, memory and files that they use."""

import contextlib
import math
import operator
import os
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from gpucal_flow.model.hang import RankState
from gpucal_flow.sources.process_tree import read_table, read_text
from gpucal_flow.watchdog import stack_requests
from gpucal_flow.watchdog.evidence import Place
from gpucal_flow.watchdog.stack_requests import Answer
from gpucal_flow.watchdog.task_processes import TaskProcesses, stat_of
from gpucal_flow.watchdog.waiting import collective_in, is_a_worker, is_on_a_socket, is_parked, records_of, state_of
from gpucal_flow.workload.boot.gpucal_stacks import WITH_COLLECTIVES, our_threads

# Polling, heartbeats and logging stay well below these rates. CPU time comes in ticks of 10 ms, so a rate needs a span.
_MIN_CORES, _MIN_BYTES_S, _MIN_SPAN_S = 0.15, 100 * 1024, 0.4
_MIN_BYTES, _MIN_GROWTH_BYTES = 256 * 1024, 4 * 2**20
# A wait that polls is now and then seen between two polls, so a thread has moved once it was elsewhere in 2 looks of 4.
_LOOKS, _MIN_ELSEWHERE = 4, 2
_MIN_UNANSWERED = 2
# A DataLoader's wait wakes every 5 s. A thread that wakes far more often may launch kernels in between.
_MIN_WAKES_S = 1.0
RECORDER_S = 3.0
_OWN_CPU, _CHILDRENS_CPU, _RESIDENT = slice(11, 13), slice(13, 15), 21


class _Counters(NamedTuple):
    cpu_s: float = 0.0
    ended_childrens_cpu_s: float = 0.0
    moved_bytes: float = 0.0
    main_thread_read_bytes: float = 0.0
    main_thread_written_bytes: float = 0.0
    main_thread_wakes: float = 0.0
    resident_bytes: float = 0.0


class ProgressSigns(NamedTuple):
    """When each was last seen."""

    stack_s: float = -math.inf
    """A stack moved."""
    work_s: float = -math.inf
    """A process did what a wait does not."""
    collective_s: float = -math.inf
    """A flight recorder had advanced."""
    waking_s: float = -math.inf
    """A main thread woke often."""


@dataclass
class _Thread:
    stood_at: tuple[Place, ...]
    looks: deque[tuple[float, tuple[Place, ...]]] = field(default_factory=lambda: deque(maxlen=_LOOKS))

    def moved_s(self, now_s: float, places: tuple[Place, ...]) -> float:
        """When it came to where it is, if it has just been found to have moved."""
        self.looks.append((now_s, places))
        if sum(seen != self.stood_at for _, seen in self.looks) < _MIN_ELSEWHERE:
            return -math.inf
        while any(seen != places for _, seen in self.looks):
            self.looks.popleft()
        came_s, self.stood_at = self.looks[0][0], places
        return came_s


@dataclass
class SeenProcess:
    """What the looks have shown of one process."""

    parent: int | None
    facts: dict[str, int]
    usage: _Counters = field(default_factory=_Counters)
    """At the start of the span that is being measured."""
    answer: Answer | None = None
    unanswered: int = 0
    threads: dict[int | None, _Thread] = field(default_factory=dict)
    has_moved: bool = False
    workers_wakes: dict[int, int] = field(default_factory=dict)
    """By the kernel's id, of the threads on a socket that its main thread waits for."""
    workers_have_received: bool = False
    is_asleep: bool = False
    """Its main thread has not run since the last look."""
    recorded: RankState | None = None
    """What its flight recorder last said, unless its main thread has moved since."""
    recorded_s: float = -math.inf
    has_advanced: bool = False

    @property
    def stacks(self) -> list[tuple[Place, ...]]:
        return [self.answer.main, *self.answer.others.values()] if self.answer else []

    @property
    def stands_still(self) -> bool:
        """Whether its main thread was at one place in the last two looks, and has not just been found to have moved."""
        places = [seen for _, seen in self.threads[None].looks][-2:] if self.answer and not self.unanswered else []
        return len(places) == 2 and places[0] == places[1] and not self.has_moved

    @property
    def shows_a_collective(self) -> bool:
        return bool(self.answer and collective_in(self.answer.main))

    @property
    def is_held_up(self) -> bool:
        """Whether it stays in one collective. Its stack alone would be the same in a loop of them."""
        if self.recorded and any(wait.seq is not None for wait in self.recorded.waits_in):
            return not self.has_advanced
        return self.is_asleep and self.stands_still and self.shows_a_collective

    @property
    def is_python(self) -> bool:
        return bool(self.answer or self.unanswered)

    def is_receiving(self, used: _Counters) -> bool:
        """Whether it is in a slow download, or makes one request after another.

        The kernel's count of bytes read leaves out recv(2), so a thread that wakes on a socket is taken to receive.
        """
        if self.answer is None:
            return False
        has_woken = used.main_thread_wakes and is_on_a_socket(self.answer.main)
        return bool(used.main_thread_read_bytes or has_woken or self.workers_have_received)


class ProcessActivity:
    def __init__(self, task: TaskProcesses, includes_root: bool, reads_stacks: bool) -> None:
        self._task, self._includes_root, self._reads_stacks = task, includes_root, reads_stacks
        self.processes: dict[int, SeenProcess] = {}
        self.looks = 0
        self.signs = ProgressSigns()
        self._span_began_s = 0.0

    @property
    def is_distributed(self) -> bool:
        facts = [process.facts for process in self.processes.values()]
        return any(one.get("WORLD_SIZE", 1) > 1 or one.get("RANK", 0) > 0 for one in facts)

    @property
    def is_plainly_waiting(self) -> bool:
        """Whether a rank is in a collective, or every thread waits for another: not for a GPU, whatever it does."""
        stacks = [stack for process in self.processes.values() for stack in process.stacks]
        if any(place.path.endswith("/distributed_c10d.py") for stack in stacks for place in stack):
            return True
        return bool(stacks) and all(map(is_parked, stacks))

    @property
    def is_all_parked(self) -> bool:
        """Whether every thread of every process is seen to wait for another. torchrun and a shell only launch them."""
        parents, parked = {process.parent for process in self.processes.values()}, []
        for pid, one in self.processes.items():
            is_torchrun = one.answer and any("/torch/distributed/elastic/" in place.path for place in one.answer.main)
            if pid not in parents or (one.is_python and not is_torchrun):
                parked.append(bool(one.answer) and not one.unanswered and all(map(is_parked, one.stacks)))
        return bool(parked) and all(parked)

    def held_up(self) -> set[int]:
        """The PIDs of the ranks that wait in a collective that does not advance."""
        return {pid for pid in self.ranks().values() if self.processes[pid].is_held_up}

    def ranks(self) -> dict[int, int]:
        """By rank, its PID. A rank's workers inherit its variables, and a launcher may have a RANK of its own."""
        found = {pid: one for pid, one in self.processes.items() if one.is_python and "RANK" in one.facts}
        found = {pid: one for pid, one in found.items() if one.facts.keys() & {"LOCAL_RANK", "IN_GROUP"}} or found
        best_last = sorted(found, key=lambda pid: -len(self.ancestors(pid)))
        return {found[pid].facts["RANK"]: pid for pid in best_last}

    def ancestors(self, pid: int) -> list[int]:
        """Within the task, the nearest first."""
        parent = self.processes[pid].parent
        return [parent, *self.ancestors(parent)] if parent is not None and parent in self.processes else []

    def forget(self) -> None:
        """The work has been seen to move by other means."""
        self.processes, self.looks = {}, 0

    def look(self, now_s: float, timeout_s: float, gpus_spin: bool, gpus_work: bool = False) -> None:
        """Renew `processes` and `signs`."""
        parents: dict[int, int | None] = {self._task.root: None} if self._includes_root else {}
        parents |= self._task.parents()
        self.processes = {
            pid: self.processes.get(pid)
            or SeenProcess(parent, stack_requests.facts_in(read_text(f"/proc/{pid}/environ")))
            for pid, parent in parents.items()
        }
        answers = stack_requests.ask(parents, timeout_s) if self._reads_stacks else {}
        moved_s = {pid: _note(pid, self.processes[pid], answer, now_s) for pid, answer in answers.items()}
        self._saw(stack_s=max(moved_s.values(), default=-math.inf))
        usage, span_s = self._usage(), now_s - self._span_began_s
        if self.looks:
            uses = {pid: _Counters(*map(operator.sub, now, self.processes[pid].usage)) for pid, now in usage.items()}
            seconds, moved = max(span_s, _MIN_SPAN_S), {pid for pid, t_s in moved_s.items() if t_s > -math.inf}
            for pid, used in uses.items():  # a sandbox may count no wakes at all
                has_run = used.main_thread_wakes or used.cpu_s >= _MIN_CORES * seconds
                self.processes[pid].is_asleep = usage[pid].main_thread_wakes > 0 and not has_run
                if used.main_thread_wakes > 1 + _MIN_WAKES_S * seconds and self.processes[pid].answer:
                    self._saw(waking_s=now_s)
            if self._is_at_work(uses, seconds, gpus_spin) or self._is_awaited_work(uses, seconds, moved, gpus_work):
                self._saw(work_s=now_s)
        if self.signs.work_s == now_s or not self.looks or span_s >= _MIN_SPAN_S:
            self._span_began_s = now_s
            self.measure_from_now(usage)
        self.looks += 1

    def read_recorders(self, now_s: float, max_age_s: float) -> None:
        """Of the ranks that stand still. That costs them far more than a stack does."""
        ranks = {pid: rank for rank, pid in self.ranks().items() if self.processes[pid].stands_still}
        due = [pid for pid in ranks if now_s - self.processes[pid].recorded_s >= max_age_s]
        for pid, answer in stack_requests.ask(due, RECORDER_S, WITH_COLLECTIVES).items():
            process = self.processes[pid]
            state = state_of(ranks[pid], None, list(records_of(ranks[pid], answer))) if answer else None
            process.has_advanced = bool(state and process.recorded and state != process.recorded)
            process.recorded, process.recorded_s = state, now_s
            if process.has_advanced:
                self._saw(collective_s=now_s)
        if due:  # or what it cost them to answer would look like work
            self._span_began_s = now_s
            self.measure_from_now()

    def _saw(self, **times_s: float) -> None:
        self.signs = ProgressSigns(*map(max, self.signs, ProgressSigns(**times_s)))

    def measure_from_now(self, usage: dict[int, _Counters] | None = None) -> None:
        for pid, counters in (usage or self._usage()).items():
            self.processes[pid].usage = counters

    def _usage(self) -> dict[int, _Counters]:
        return {pid: _usage(pid, process.answer) or process.usage for pid, process in self.processes.items()}

    def _is_awaited_work(self, uses: dict[int, _Counters], seconds: float, moved: set[int], gpus_work: bool) -> bool:
        """Whether what some ranks wait for shows two signs. One may be a poll, a spin or another task's kernel."""
        if not (waiting := self.held_up()):
            return False
        is_all_heard = not any(process.unanswered for process in self.processes.values())
        if is_all_heard and waiting == set(self.ranks().values()):  # the collective may be queued behind a long kernel
            waiting = {pid for pid in waiting if self.processes[pid].shows_a_collective}
        return any(
            (pid in moved) + (uses[pid].cpu_s >= _MIN_CORES * seconds) + gpus_work >= 2
            for pid, process in self.processes.items()
            if pid not in waiting and process.unanswered < _MIN_UNANSWERED
        )

    def _is_at_work(self, uses: dict[int, _Counters], seconds: float, gpus_spin: bool) -> bool:
        """One long compiled call is work, unless it holds the GIL or others wait: waiting for a GPU uses a CPU too."""
        min_cpu_s, is_distributed = _MIN_CORES * seconds, self.is_distributed
        a_rank_waits = is_distributed and any(uses[pid].cpu_s < min_cpu_s for pid in self.ranks().values())
        a_rank_waits |= bool(self.held_up())
        has_stacks = any(process.is_python for process in self.processes.values())
        for pid, process in self.processes.items():
            used, is_held = uses[pid], process.unanswered >= _MIN_UNANSWERED
            may_be_a_rank = not has_stacks or ("RANK" in process.facts and process.parent not in self.processes)
            may_spin = (gpus_spin or a_rank_waits or is_held) if process.is_python else gpus_spin and may_be_a_rank
            if (
                used.ended_childrens_cpu_s + (0 if may_spin else used.cpu_s) >= min_cpu_s
                or used.moved_bytes >= max(_MIN_BYTES_S * seconds, _MIN_BYTES)
                or used.resident_bytes >= _MIN_GROWTH_BYTES
                or process.is_receiving(used)
                # A line of progress. A launcher's or a stuck rank's, or a logger's beside the work, would hide a hang.
                or (used.main_thread_written_bytes and not is_distributed and (process.answer or not has_stacks))
            ):
                return True
        return False


def _note(pid: int, process: SeenProcess, answer: Answer | None, now_s: float) -> float:
    """Returns when it moved, if it has."""
    before, process.workers_wakes = process.workers_wakes, _workers_wakes(pid, answer) if answer else {}
    process.workers_have_received = any(wakes > before.get(tid, wakes) for tid, wakes in process.workers_wakes.items())
    if answer is None:
        process.unanswered += 1
        return -math.inf
    was_held, process.unanswered = process.unanswered >= _MIN_UNANSWERED, 0
    process.answer, process.facts = answer, answer.facts
    stacks: dict[int | None, tuple[Place, ...]] = {None: answer.main}
    stacks.update(answer.others.items())
    process.threads = {ident: process.threads.get(ident) or _Thread(places) for ident, places in stacks.items()}
    moved_s = {ident: process.threads[ident].moved_s(now_s, places) for ident, places in stacks.items()}
    process.has_moved = moved_s[None] > -math.inf
    if process.has_moved:
        process.recorded = None
    return now_s if was_held else max(moved_s.values())


def _workers_wakes(pid: int, answer: Answer) -> dict[int, int]:
    stacks = {tid: answer.others.get(ident, ()) for ident, tid in answer.native_ids.items()}
    tids = [tid for tid, stack in stacks.items() if is_on_a_socket(stack) and is_a_worker(stack)]
    return {tid: _wakes(pid, tid) for tid in tids} if tids and is_parked(answer.main) else {}


def _wakes(pid: int, tid: int) -> int:
    return int(sum(read_table(f"/proc/{pid}/task/{tid}/status", "voluntary_ctxt_switches").values()))


def _usage(pid: int, answer: Answer | None) -> _Counters | None:
    """Without gpucal's own threads."""
    if len(stat := stat_of(pid)) <= _RESIDENT:
        return None
    parts = [str(pid)]
    if ours := our_threads() if pid == os.getpid() else answer and answer.our_threads:
        with contextlib.suppress(OSError):
            parts = [f"{pid}/task/{tid}" for tid in os.listdir(f"/proc/{pid}/task") if int(tid) not in ours]  # noqa: PTH208
    tick_s, main_thread = 1 / os.sysconf("SC_CLK_TCK"), read_table(f"/proc/{pid}/task/{pid}/io", "rchar|wchar")
    return _Counters(
        sum(int(ticks) for part in parts for ticks in stat_of(part)[_OWN_CPU]) * tick_s,
        sum(map(int, stat[_CHILDRENS_CPU])) * tick_s,
        sum(sum(read_table(f"/proc/{part}/io", "rchar|wchar").values()) for part in parts),
        main_thread.get("rchar", 0),
        main_thread.get("wchar", 0),
        _wakes(pid, pid),
        int(stat[_RESIDENT]) * os.sysconf("SC_PAGE_SIZE"),
    )
