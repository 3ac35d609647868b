"""Follows a task's training and its stacks: in its own process, and in every Python that it starts."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gpucal_flow.model.plain import from_plain
from gpucal_flow.model.recording import Device
from gpucal_flow.model.training import Training
from gpucal_flow.util.bounded import parse_json, read_file
from gpucal_flow.workload.boot.gpucal_import_watch import FOLLOW_TORCH, STACK_FOLDERS, follow_forks
from gpucal_flow.workload.process import WATCHES, Follower, followers

if TYPE_CHECKING:
    from gpucal_flow.workload.idle_watch import IdleWatch

_BOOT = str(Path(__file__).absolute().with_name("boot"))
# Has `boot/sitecustomize.py` put PYTHONPATH back: "launcher" or "work", and then "=" and its value, if it had one.
_RESTORE_PATH = "GPUCAL_RESTORE_PATH"
_MAX_CHILDREN, _MAX_BYTES = 128, 2**20


class ProcessFollowers:
    def __init__(self, origin_s: float, follows_torch: bool) -> None:
        # Only named here: a child makes it when it has something to say, so most tasks leave nothing, even if killed.
        folder = Path(_scratch_folder(), f"gpucal-{os.urandom(12).hex()}")
        self._watch = [str(folder), origin_s, follows_torch]
        self._follower = Follower(folder, origin_s, follows_torch, is_child=False)
        self._is_on_the_path = False
        self._final: list[Training] | None = None
        self.idle: IdleWatch | None = None

    def sample_stacks(self, interval_s: float, devices: Callable[[], Sequence[Device]]) -> "IdleWatch":
        """Call it before `start`, on the work's thread, and give the result every reading."""
        from gpucal_flow.workload.idle_watch import IdleWatch

        self.idle = IdleWatch(self._follower.folder, self._follower.origin_s, interval_s, devices)
        return self.idle

    def start(self) -> None:
        followers()  # before our own watch is in the environment, where it would look like a parent's
        self._follower.start()
        _set_watches([*_watches(), self._watch])
        if self.idle:
            follow_forks()
            _set(STACK_FOLDERS, "\n".join([*_stack_folders(), str(self._follower.folder)]))
            self.idle.start()
        if self._follower.follows_torch and _path_can_take_a_folder():
            os.environ["PYTHONPATH"] += os.pathsep + _BOOT
            self._is_on_the_path = True

    def stop(self) -> None:
        if self._final is not None:
            return
        if self.idle:
            self.idle.stop()
        self._follower.stop()
        _set_watches([watch for watch in _watches() if watch != self._watch])
        if self._is_on_the_path and _BOOT in (paths := os.environ.get("PYTHONPATH", "").split(os.pathsep)):
            paths.remove(_BOOT)
            _set("PYTHONPATH", os.pathsep.join(paths))
        self._final = self.snapshots()
        shutil.rmtree(self._follower.folder, ignore_errors=True)

    def snapshots(self) -> list[Training]:
        """One for each process."""
        if self._final is not None:
            return self._final
        found = [self._follower.snapshot()]
        with contextlib.suppress(OSError):
            paths = sorted(self._follower.folder.glob("*.json"), key=lambda path: -path.stat().st_mtime)
            for path in paths[:_MAX_CHILDREN]:
                with contextlib.suppress(OSError, ValueError):
                    text = read_file(path, _MAX_BYTES, "child's steps").decode()
                    found.append(from_plain(Training, parse_json(text)))
        return found


def variables_for(command: Sequence[str]) -> dict[str, str]:
    """What to add to a command's environment so that it is followed."""
    if not {FOLLOW_TORCH, STACK_FOLDERS} & os.environ.keys():
        return {}
    return _way_in(command) | ({} if FOLLOW_TORCH in os.environ else {FOLLOW_TORCH: "0"})


def _way_in(command: Sequence[str]) -> dict[str, str]:
    """The variables for a command whose Python may not have gpucal.

    Only for one that is sure to run our `sitecustomize` before any of the work's code, which then finds
    PYTHONPATH as it was.
    """
    path, program = os.environ.get("PYTHONPATH"), shutil.which(command[0])
    if not program or _BOOT in (path or "").split(os.pathsep):
        return {}
    if _is_installed() and Path(program).parent == Path(sys.executable).parent:
        return {}
    if not (role := _role(Path(program), command[1:])):
        return {}
    own = "" if path is None else f"={path}"
    return {"PYTHONPATH": os.pathsep.join(filter(None, (_BOOT, path))), _RESTORE_PATH: role + own}


def _role(program: Path, arguments: Sequence[str]) -> str | None:
    """Whether it is torchrun, as "launcher", or a Python that reads PYTHONPATH, as "work"."""
    words = [word for word in arguments if word not in ("-u", "-B", "-O")]
    if program.name != "torchrun":
        if not re.fullmatch(r"python[\d.]*", program.name) or _is_a_script(program):
            return None
        if words[:1] and words[0].startswith("-") and words[0] not in ("-m", "-c"):
            return None
        if words[:2] not in (["-m", "torch.distributed.run"], ["-m", "torch.distributed.launch"]):
            return "work"
    return None if any(re.match(r"--(no[-_]p|run[-_]path)", word) for word in words) else "launcher"


def _is_a_script(program: Path) -> bool:
    with contextlib.suppress(OSError), program.open("rb") as file:
        return file.read(2) == b"#!"
    return True


def _path_can_take_a_folder() -> bool:
    """Work sets PYTHONPATH if it finds it unset, and may use a lone folder as a folder. A list is only a list.

    We add to a lone folder all the same where there is no other way in, as in a Metaflow code package.
    """
    path = os.environ.get("PYTHONPATH", "")
    return os.pathsep in path or (bool(path) and not _is_installed())


def _is_installed() -> bool:
    """Whether this interpreter has `gpucal.pth`, which comes with this module."""
    return importlib.util.find_spec("gpucal_site") is not None


def leave_parents_watch() -> None:
    """For a process that a watched task started as a task in its own right: its steps are not that task's."""
    if watches := _watches():
        from gpucal_flow.workload.child_samples import left_folders

        left_folders.add(str(followers()[-1].folder))
        followers()[-1].stop()
        _set_watches(watches[:-1])


def _scratch_folder() -> str:
    names = (os.environ.get("TMPDIR"), os.environ.get("TEMP"), "/tmp")
    return os.path.abspath(next((name for name in names if name and os.access(name, os.W_OK)), "/dev/shm"))  # noqa: PTH100


def _watches() -> list[object]:
    with contextlib.suppress(TypeError, ValueError):
        return list(json.loads(os.environ.get(WATCHES, "[]")))
    return []


def _stack_folders() -> list[str]:
    return os.environ.get(STACK_FOLDERS, "").splitlines()


def _set_watches(watches: list[object]) -> None:
    _set(WATCHES, json.dumps(watches) if watches else "")
    folders = [watch[0] for watch in watches if isinstance(watch, list) and watch]
    _set(STACK_FOLDERS, "\n".join(folder for folder in _stack_folders() if folder in folders))
    _set(FOLLOW_TORCH, "1" if any(isinstance(watch, list) and watch[2:] == [True] for watch in watches) else "")


def _set(name: str, value: str) -> None:
    if value:
        os.environ[name] = value
    else:
        os.environ.pop(name, None)
