"""Follows a task's training: in its own process, and in every Python that it starts."""

import contextlib
import json
import os
import shutil
from pathlib import Path

from gpucal_flow.record.bounded import parse_json, read_file
from gpucal_flow.record.plain import from_plain
from gpucal_flow.record.training import Training
from gpucal_flow.training.process import WATCHES, Follower, followers

_BOOT = str(Path(__file__).absolute().with_name("boot"))
_MOST_CHILDREN, _MOST_BYTES = 128, 2**20


class Job:
    def __init__(self, origin_s: float, follows_torch: bool) -> None:
        # Only named here: a child makes it when it has something to say, so most tasks leave nothing, even if killed.
        folder = Path(_scratch_folder(), f"gpucal-{os.urandom(12).hex()}")
        self._watch = [str(folder), origin_s, follows_torch]
        self._follower = Follower(folder, origin_s, follows_torch, is_child=False)
        self._final: list[Training] | None = None

    def start(self) -> None:
        followers()  # before our own watch is in the environment, where it would look like a parent's
        self._follower.start()
        _set(WATCHES, json.dumps([*_watches(), self._watch]))
        if self._follower.follows_torch:
            _set("PYTHONPATH", os.pathsep.join(filter(None, (_BOOT, os.environ.get("PYTHONPATH")))))

    def stop(self) -> None:
        if self._final is not None:
            return
        self._follower.stop()
        others = [watch for watch in _watches() if watch != self._watch]
        _set(WATCHES, json.dumps(others) if others else "")
        if self._follower.follows_torch and _BOOT in (paths := os.environ.get("PYTHONPATH", "").split(os.pathsep)):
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
            for path in paths[:_MOST_CHILDREN]:
                with contextlib.suppress(OSError, ValueError):
                    text = read_file(path, _MOST_BYTES, "child's steps").decode()
                    found.append(from_plain(Training, parse_json(text)))
        return found


def _scratch_folder() -> str:
    names = (os.environ.get("TMPDIR"), os.environ.get("TEMP"), "/tmp")
    return os.path.abspath(next((name for name in names if name and os.access(name, os.W_OK)), "/dev/shm"))  # noqa: PTH100


def _watches() -> list[object]:
    with contextlib.suppress(TypeError, ValueError):
        return list(json.loads(os.environ.get(WATCHES, "[]")))
    return []


def _set(name: str, value: str) -> None:
    if value:
        os.environ[name] = value
    else:
        os.environ.pop(name, None)
