"""Whether a task's processes are getting anywhere: by their stacks, and by the CPU, memory and files that they use."""

import contextlib
import math
import operator
import os
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from gpucal_flow.sources.process_tree import read_table, read_text
from gpucal_flow.watchdog import stack_requests
from gpucal_flow.watchdog.evidence import Place
from gpucal_flow.watchdog.stack_requests import Answer
from gpucal_flow.watchdog.task_processes import TaskProcesses, stat_of
from gpucal_flow.workload.boot.gpucal_stacks import our_threads

# Polling, heartbeats and logging stay well below these rates. CPU time comes in ticks of 10 ms, so a rate needs a span.
_MIN_CORES, _MIN_BYTES_S, _MIN_SPAN_S = 0.15, 100 * 1024, 0.4
_MIN_BYTES, _MIN_GROWTH_BYTES = 256 * 1024, 4 * 2**20
# A wait that polls is now and then seen between two polls, so a thread has moved once it was elsewhere in 2 looks of 4.
_LOOKS, _MIN_ELSEWHERE = 4, 2
_MIN_UNANSWERED = 2
# Where a thread waits for another thread or process, and so for no GPU.
_WAITS = ("/threading.py", "/queue.py", *(f"/multiprocessing/{m}.py" for m in ("connection", "queues", "synchronize")))
# Where a thread wakes because data has come. The kernel's count of bytes read leaves out recv(2).
_NETWORK = ("/socket.py", "/ssl.py", "/asyncio/base_events.py")
_OWN_CPU, _CHILDRENS_CPU, _RESIDENT = slice(11, 13), slice(13, 15), 21


class _Counters(NamedTuple):
    cpu_s: float = 0.0
    ended_childrens_cpu_s: float = 0.0
    moved_bytes: float = 0.0
    main_thread_read_bytes: float = 0.0
    main_thread_written_bytes: float = 0.0
    main_thread_wakes: float = 0.0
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
    """At the start of the span that is being measured."""
    answer: Answer | None = None
    unanswered: int = 0
    threads: dict[int | None, _Thread] = field(default_factory=dict)

    @property
    def is_python(self) -> bool:
        return bool(self.answer or self.unanswered)

    def is_receiving(self, used: _Counters) -> bool:
        """Whether its main thread is in a slow download, or makes one request after another."""
        if self.answer is None:
            return False
        is_on_a_socket = any(place.path.endswith(_NETWORK) for place in self.answer.main[:2])
        return bool(used.main_thread_read_bytes or (is_on_a_socket and used.main_thread_wakes))


class ProcessActivity:
    def __init__(self, task: TaskProcesses, includes_root: bool, reads_stacks: bool) -> None:
        self._task, self._includes_root, self._reads_stacks = task, includes_root, reads_stacks
        self.processes: dict[int, SeenProcess] = {}
        self.looks = 0
        self._span_began_s = 0.0

    @property
    def is_distributed(self) -> bool:
        facts = [process.facts for process in self.processes.values()]
        return any(one.get("WORLD_SIZE", 1) > 1 or one.get("RANK", 0) > 0 for one in facts)

    @property
    def is_plainly_waiting(self) -> bool:
        """Whether a rank is in a collective, or every thread waits for another: not for a GPU, whatever it does."""
        answers = [process.answer for process in self.processes.values() if process.answer]
        stacks = [stack for answer in answers for stack in (answer.main, *answer.others.values())]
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
        usage, span_s = self._usage(), now_s - self._span_began_s
        is_at_work = self.looks and self._is_at_work(usage, max(span_s, _MIN_SPAN_S), gpus_spin)
        if is_at_work or not self.looks or span_s >= _MIN_SPAN_S:
            self._span_began_s = now_s
            self.measure_from_now(usage)
        self.looks += 1
        return now_s if is_at_work else max(moved_s, default=-math.inf)

    def measure_from_now(self, usage: dict[int, _Counters] | None = None) -> None:
        for pid, counters in (usage or self._usage()).items():
            self.processes[pid].usage = counters

    def _usage(self) -> dict[int, _Counters]:
        return {pid: _usage(pid, process.answer) or process.usage for pid, process in self.processes.items()}

    def _is_at_work(self, usage: dict[int, _Counters], seconds: float, gpus_spin: bool) -> bool:
        """One long compiled call is work, unless it holds the GIL or others wait: waiting for a GPU uses a CPU too."""
        uses = {pid: _Counters(*map(operator.sub, now, self.processes[pid].usage)) for pid, now in usage.items()}
        min_cpu_s, is_distributed = _MIN_CORES * seconds, self.is_distributed
        a_rank_waits = is_distributed and any(uses[pid].cpu_s < min_cpu_s for pid in self.ranks().values())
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
        sum(read_table(f"/proc/{pid}/status", "voluntary_ctxt_switches").values()),
        int(stat[_RESIDENT]) * os.sysconf("SC_PAGE_SIZE"),
    )
