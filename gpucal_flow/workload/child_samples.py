"""How a child's stack samples reach its task: as small files in the task's folder, which the task takes away.

The child imports this beside its work. So it uses `marshal`, which is built in, and no `pathlib`.
"""
# ruff: noqa: PTH110, PTH112, PTH115, PTH118, PTH123

import _thread
import atexit
import contextlib
import marshal
import os
import sys
from time import monotonic
from typing import Any, NamedTuple

from gpucal_flow.processes.descriptors import replace_file
from gpucal_flow.workload.activities import Activity, StackReader
from gpucal_flow.workload.frames import FrameCopy, UserLine
from gpucal_flow.workload.stack_sampler import Sample, StackSampler, could_hold_the_gil

# Holds the time between samples, and is there only while they are wanted. `boot/gpucal_import_watch.py` waits for it.
PERIOD_FILE, SUFFIX = "period", ".samples"
_MIN_WRITE_S, _MAX_WRITE_S, _FINISH_DEADLINE_S = 0.5, 5.0, 2.0
# With this many files not taken, the task has been killed.
_MAX_WAITING_FILES = 200
_MAX_ANCESTORS = 8
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

left_folders: set[str] = set()
"""Of the watches that this process has left, as a task in its own right."""


class Delivery(NamedTuple):
    pids: list[int]
    """The process, its parent, and so on."""
    gpu: str | None
    samples: list[Sample]


def gpu_of_this_process() -> str | None:
    """The index or UUID of the one GPU that its launcher gave it, if there is one."""
    rank = os.environ.get("LOCAL_RANK", "")
    listed = next(filter(None, map(os.environ.get, _VISIBILITY)), "")
    visible = [entry.strip() for entry in listed.split(",") if entry.strip()]
    if not rank.isdecimal():
        return visible[0] if len(visible) == 1 else None
    return visible[int(rank) % len(visible)] if visible else rank


def unpack(data: bytes) -> Delivery:
    """Raises EOFError, LookupError, TypeError or ValueError for what `SampleWriter` did not write."""
    pids, gpu, table, samples = marshal.loads(data)
    activities = [Activity(kind, order, line and UserLine(*line), *rest) for kind, order, line, *rest in table]
    found = [Sample(float(start_s), float(end_s), tuple(activities[i] for i in ids)) for start_s, end_s, ids in samples]
    return Delivery([int(pids[0]), *map(int, pids[1:])], gpu and str(gpu), found)


def sample_into(folder: str, thread: int, since_s: float) -> None:
    """Sample this process for as long as the task's folder is there.

    The idle time from `since_s` to its first sample may go to the line that is found then.
    """
    writer = SampleWriter(folder)
    writer.add(Sample(since_s, since_s, ()))
    atexit.register(writer.finish)
    if util := sys.modules.get("multiprocessing.util"):  # whose forks end without atexit
        with contextlib.suppress(AttributeError):  # it is still being imported
            util.Finalize(None, writer.finish, exitpriority=0)
    StackSampler(writer, thread).run()


def deliver_a_stall(folder: str, start_s: float, end_s: float, stack: list[tuple[Any, ...]]) -> None:
    """For a call that held the GIL before this module was imported. `stack` is of the moment at which it returned."""
    writer = SampleWriter(folder, first_count=-1)
    activity = StackReader().activity([*map(FrameCopy._make, stack)])
    writer.add(Sample(start_s, end_s, could_hold_the_gil((activity,))))
    writer.write()


class SampleWriter:
    def __init__(self, folder: str, first_count: int = 0) -> None:
        self._folder, self._pids = folder, _ancestry()
        self._samples: list[Sample] = []
        self._began_s = self._due_s = monotonic()
        self._period_s: float | None = 0.0
        self._writing = _thread.allocate_lock()
        self._count = first_count

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)

    def period_s(self) -> float | None:
        if self._folder in left_folders:
            return None
        if not self._period_s or monotonic() >= self._due_s:
            self.write()
            self._period_s = self._read_period_s()
            wait_s = max((monotonic() - self._began_s) / 10, 10 * (self._period_s or 0))
            self._due_s = monotonic() + min(max(wait_s, _MIN_WRITE_S), _MAX_WRITE_S)
        return self._period_s

    def write(self) -> None:
        if self._pids[0] != os.getpid() or not self._samples or not self._writing.acquire(timeout=1):
            return
        samples, self._samples = self._samples, []
        table: dict[Activity, int] = {}
        rows = [(*sample[:2], [table.setdefault(one, len(table)) for one in sample.activities]) for sample in samples]
        plain = [(*one[:2], one.line and tuple(one.line), *one[3:]) for one in table]
        self._count += 1
        with contextlib.suppress(OSError):
            replace_file(self._path(self._count), marshal.dumps((self._pids, gpu_of_this_process(), plain, rows), 4))
        self._writing.release()

    def finish(self) -> None:
        """The last write is a thread's, since storage that is stuck must not keep a child from ending."""
        if self._pids[0] != os.getpid() or not self._samples:
            return
        written = _thread.allocate_lock()
        written.acquire()

        def write() -> None:
            self.write()
            written.release()

        try:
            _thread.start_new_thread(write, ())
        except RuntimeError:  # Python 3.12 starts no thread as it exits
            write()
        written.acquire(timeout=_FINISH_DEADLINE_S)

    def _read_period_s(self) -> float | None:
        if self._count > _MAX_WAITING_FILES and os.path.exists(self._path(self._count - _MAX_WAITING_FILES)):
            return None
        try:  # a link, so that it is read without a descriptor
            return float(os.readlink(os.path.join(self._folder, PERIOD_FILE)))
        except (OSError, ValueError):
            return 0.0 if os.path.isdir(self._folder) else None

    def _path(self, count: int) -> str:
        return os.path.join(self._folder, f"{count:09}-{self._pids[0]}{SUFFIX}")


def _ancestry() -> list[int]:
    pids = [os.getpid(), os.getppid()]
    with contextlib.suppress(OSError, ValueError, IndexError):
        while len(pids) <= _MAX_ANCESTORS and pids[-1] > 1:
            with open(f"/proc/{pids[-1]}/stat", "rb", buffering=0) as file:
                pids.append(int(file.read(1024).rpartition(b")")[2].split()[1]))
    return pids
