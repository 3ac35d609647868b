"""What the wrapper owes a command whose place as a container's PID 1 it has taken."""

import contextlib
import os
import re
import time
from pathlib import Path

from gpucal_flow.sources.process_tree import read_text

# A child that we started ourselves is reaped by its own thread long before this.
_REAP_AFTER_S = 5.0
# Any other program may poll with sigtimedwait, as tini does, and /proc does not show which signals it waits for.
_INTERPRETERS = re.compile(r"python[\d.]*|(ba|da|a|z)?sh|busybox")


def would_miss(pid: int, number: int) -> bool:
    """Whether the kernel would have dropped that signal: PID 1 gets only those that it handles or blocks."""
    masks = re.findall(r"^Sig(?:Cgt|Blk):\s*([0-9a-f]+)$", read_text(f"/proc/{pid}/status"), re.MULTILINE)
    if os.getpid() != 1 or len(masks) != 2 or any(int(mask, 16) >> (number - 1) & 1 for mask in masks):
        return False
    is_interpreter = _INTERPRETERS.fullmatch(Path(os.path.realpath(f"/proc/{pid}/exe")).name)
    return bool(is_interpreter) and "sigtimedwait" not in read_text(f"/proc/{pid}/wchan")


def reap_orphans() -> None:
    """PID 1 adopts the work's orphans, and each would stay a zombie. To wait for any child would steal the work's."""
    while True:
        stats = {int(path.parent.name): read_text(path) for path in Path("/proc").glob("[0-9]*/stat")}
        zombies = [pid for pid, stat in stats.items() if stat.rpartition(")")[2].split()[:2] == ["Z", "1"]]
        time.sleep(_REAP_AFTER_S)
        for pid in zombies:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
