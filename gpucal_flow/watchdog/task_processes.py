"""Which processes are a task's work, and how they are ended."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection
from pathlib import Path

from gpucal_flow.sources.process_tree import ProcessTree, read_text

PROC = Path("/proc")
_DYING_S = 5.0
# In the command lines of processes that serve the work and are no part of it: ours, Metaflow's and multiprocessing's.
_HELPERS = (
    *("gpucal_flow/processes/keeper.py\0", "\0-S\0guard.py\0", "\0-S\0relay.py\0"),
    *("gpucal_flow.watchdog.standby import main", "sidecar_worker", "multiprocessing.resource_tracker import main"),
)


class TaskProcesses:
    """A process's descendants, less the helpers. With a `mark`, also the orphans that have it in their environment."""

    def __init__(self, root: int, mark: str | None = None) -> None:
        self.root, self._mark = root, mark
        self._tree = ProcessTree(root, PROC)
        if root == os.getppid():  # the tree would take its reader for the sampler, and leave it out
            self._tree.pids.add(os.getpid())

    def parents(self) -> dict[int, int]:
        """By PID, each one's parent. The root is not among them. An orphan is kept once it has been seen."""
        pids = self._tree.usage().processes.keys() | (marked(self._mark) if self._mark else set())
        found = {pid: int(stat[1]) for pid in pids - {self.root} if (stat := stat_of(pid)) and stat[0] not in "ZX"}
        helpers = {pid for pid in found if any(word in read_text(PROC / f"{pid}/cmdline") for word in _HELPERS)}
        while more := {pid for pid, parent in found.items() if parent in helpers} - helpers:
            helpers |= more
        return {pid: parent for pid, parent in found.items() if pid not in helpers}


def watched_processes(pid: int) -> tuple[TaskProcesses, bool]:
    """The processes whose progress is that of the task at `pid`, and whether their root is among them.

    A rank that is profiled on its own waits for its launcher's other ranks, so it looks at those too.
    """
    launcher = int(stat_of(pid)[1])
    is_rank, is_below_one = ("\0LOCAL_RANK=" in "\0" + read_text(PROC / f"{one}/environ") for one in (pid, launcher))
    return (TaskProcesses(launcher), False) if is_rank and launcher and not is_below_one else (TaskProcesses(pid), True)


def end_processes(
    launchers: Collection[int], alive: Callable[[], set[int]], launcher_grace_s: float, others_grace_s: float
) -> list[int]:
    """SIGTERM to the launchers, which may want to stop their workers in order; then to all that is left; then SIGKILL.

    Returns those that outlived even that, as one stuck in the driver can.
    """

    def send(number: int, pids: set[int]) -> set[int]:
        for pid in sorted(pids, key=lambda pid: pid not in launchers):  # or it might replace a worker that dies
            with contextlib.suppress(OSError):
                os.kill(pid, number)
        return pids

    send(signal.SIGTERM, alive() & set(launchers))
    _wait(lambda: alive().isdisjoint(launchers), launcher_grace_s)
    send(signal.SIGTERM, alive())
    if not _wait(lambda: not alive(), others_grace_s):
        _wait(lambda: not send(getattr(signal, "SIGKILL", signal.SIGTERM), alive()), _DYING_S)
    return sorted(alive())


def marked(variable: str) -> set[int]:
    """The processes that started with that NAME=value."""
    return {int(path.name) for path in PROC.glob("[0-9]*") if f"{variable}\0" in read_text(path / "environ")}


def is_running(pid: int) -> bool:
    return stat_of(pid)[:1] not in ([], ["Z"], ["X"])


def stat_of(process: int | str) -> list[str]:
    """The fields of its stat file that follow its name: the state, the parent, and so on. Empty if it has gone."""
    return read_text(PROC / f"{process}/stat").rpartition(")")[2].split()


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline_s = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline_s:
        time.sleep(0.05)
    return holds
