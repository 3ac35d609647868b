"""Whether a task's processes are getting anywhere: by their stacks, and by the CPU, memory and files that they use."""

import math
import os
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from gpucal_flow.sources.process_tree import read_table, read_text
from gpucal_flow.watchdog import stack_requests
from gpucal_flow.watchdog.evidence import Place
from gpucal_flow.watchdog.stack_requests import Answer
from gpucal_flow.watchdog.task_processes import TaskProcesses, stat_of

# Each is a rate, and the least between two looks. Polling, heartbeats and logging stay well below them.
_MIN_CORES, _MIN_CPU_S = 0.15, 0.06
_MIN_BYTES_S, _MIN_BYTES = 100 * 1024, 256 * 1024
_MIN_GROWTH_BYTES = 4 * 2**20
# A wait that polls is now and then seen between two polls, so a thread has moved once it was elsewhere in 2 looks of 4.
_LOOKS, _MIN_ELSEWHERE = 4, 2
_MIN_UNANSWERED = 2
# Where a thread waits for another thread or process, and so for no GPU.
_WAITS = ("/threading.py", "/queue.py", *(f"/multiprocessing/{m}.py" for m in ("connection", "queues", "synchronize")))
_OWN_CPU, _CHILDRENS_CPU, _RESIDENT = slice(11, 13), slice(13, 15), 21


class _Counters(NamedTuple):
    cpu_s: float = 0.0
    ended_childrens_cpu_s: float = 0.0
    moved_bytes: float = 0.0
    main_thread_read_bytes: float = 0.0
    resident_bytes: float = 0.0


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
    used: _Counters = field(default_factory=_Counters)
    """Since the look before."""
    answer: Answer | None = None
    unanswered: int = 0
    threads: dict[int | None, _Thread] = field(default_factory=dict)

    @property
    def is_python(self) -> bool:
        return bool(self.answer or self.unanswered)


class ProcessActivity:
    def __init__(self, task: TaskProcesses, includes_root: bool, reads_stacks: bool) -> None:
        self._task, self._includes_root, self._reads_stacks = task, includes_root, reads_stacks
        self.processes: dict[int, SeenProcess] = {}
        self.looks = 0
        self._looked_s = 0.0

    @property
    def is_distributed(self) -> bool:
        facts = [process.facts for process in self.processes.values()]
        return any(one.get("WORLD_SIZE", 1) > 1 or one.get("RANK", 0) > 0 for one in facts)

    @property
    def is_plainly_waiting(self) -> bool:
        """Whether a rank is in a collective, or every process waits for another: not for a GPU, whatever it does."""
        stacks = [process.answer.main for process in self.processes.values() if process.answer]
        if any(place.path.endswith("/distributed_c10d.py") for stack in stacks for place in stack):
            return True
        return bool(stacks) and all(any(place.path.endswith(_WAITS) for place in stack[:2]) for stack in stacks)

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

    def look(self, now_s: float, timeout_s: float, gpus_spin: bool) -> float:
        """Returns when the work last moved, if it has since the last look."""
        parents: dict[int, int | None] = {self._task.root: None} if self._includes_root else {}
        parents |= self._task.parents()
        self.processes = {
            pid: self.processes.get(pid)
            or SeenProcess(parent, stack_requests.facts_in(read_text(f"/proc/{pid}/environ")))
            for pid, parent in parents.items()
        }
        answers = stack_requests.ask(parents, timeout_s) if self._reads_stacks else {}
        moved_s = [_note(self.processes[pid], answer, now_s) for pid, answer in answers.items()]
        self.read_usage()
        if self.looks and self._is_at_work(now_s - self._looked_s, gpus_spin):
            moved_s.append(now_s)
        self.looks, self._looked_s = self.looks + 1, now_s
        return max(moved_s, default=-math.inf)

    def read_usage(self) -> None:
        for pid, process in self.processes.items():
            before, process.usage = process.usage, _usage(pid) or process.usage
            process.used = _Counters(*(now - then for now, then in zip(process.usage, before, strict=True)))

    def _is_at_work(self, seconds: float, gpus_spin: bool) -> bool:
        """One long compiled call is work, unless it holds the GIL or others wait: waiting for a GPU uses a CPU too."""
        processes, min_cpu_s = self.processes.values(), max(_MIN_CORES * seconds, _MIN_CPU_S)
        ranks = [self.processes[pid] for pid in self.ranks().values()]
        a_rank_waits = self.is_distributed and any(rank.used.cpu_s < min_cpu_s for rank in ranks)
        has_stacks = any(process.is_python for process in processes)
        for process in processes:
            used = process.used
            is_held = process.unanswered >= _MIN_UNANSWERED
            may_spin = (gpus_spin or a_rank_waits or is_held) if process.is_python else gpus_spin and not has_stacks
            if (
                used.ended_childrens_cpu_s + (0 if may_spin else used.cpu_s) >= min_cpu_s
                or used.moved_bytes >= max(_MIN_BYTES_S * seconds, _MIN_BYTES)
                or used.resident_bytes >= _MIN_GROWTH_BYTES
                or (process.answer and used.main_thread_read_bytes > 0)  # a slow download, or one request after another
            ):
                return True
        return False


def _note(process: SeenProcess, answer: Answer | None, now_s: float) -> float:
    """Returns when it moved, if it has."""
    if answer is None:
        process.unanswered += 1
        return -math.inf
    was_held, process.unanswered = process.unanswered >= _MIN_UNANSWERED, 0
    process.answer, process.facts = answer, answer.facts
    stacks: dict[int | None, tuple[Place, ...]] = {None: answer.main}
    stacks.update(answer.others.items())
    process.threads = {ident: process.threads.get(ident) or _Thread(places) for ident, places in stacks.items()}
    moved_s = max(process.threads[ident].moved_s(now_s, places) for ident, places in stacks.items())
    return now_s if was_held else moved_s


def _usage(pid: int) -> _Counters | None:
    """In our own process, without our own threads."""
    if len(stat := stat_of(pid)) <= _RESIDENT:
        return None
    parts = [str(pid)]
    if pid == os.getpid():
        ours = {str(thread.native_id) for thread in threading.enumerate() if thread.name.startswith("gpucal")}
        parts = [f"{pid}/task/{name}" for name in os.listdir(f"/proc/{pid}/task") if name not in ours]  # noqa: PTH208
    tick_s = 1 / os.sysconf("SC_CLK_TCK")
    return _Counters(
        sum(int(ticks) for part in parts for ticks in stat_of(part)[_OWN_CPU]) * tick_s,
        sum(map(int, stat[_CHILDRENS_CPU])) * tick_s,
        sum(sum(read_table(f"/proc/{part}/io", "rchar|wchar").values()) for part in parts),
        read_table(f"/proc/{pid}/task/{pid}/io", "rchar").get("rchar", 0),
        int(stat[_RESIDENT]) * os.sysconf("SC_PAGE_SIZE"),
    )
