"""Follows the training in one process. In a task's child, it leaves snapshots where the task will look."""

import atexit
import contextlib
import json
import os
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

from gpucal_flow.model.plain import to_plain
from gpucal_flow.model.set_up import SetUp
from gpucal_flow.model.training import Training
from gpucal_flow.processes.descriptors import replace_file
from gpucal_flow.processes.threads import start_with_signals_blocked
from gpucal_flow.workload import internals
from gpucal_flow.workload.boot.gpucal_import_watch import ImportWatch
from gpucal_flow.workload.hooks import TorchHooks
from gpucal_flow.workload.tracker import Tracker

# A JSON list of [folder, the run's start on the monotonic clock, whether to follow torch], one for each open watch.
WATCHES = "GPUCAL_WATCHES"
_FASTEST_WRITE_S, _SLOWEST_WRITE_S = 0.5, 5.0
_FINISH_DEADLINE_S = 3.0  # storage that is stuck must not keep a child from ending

_followers: list["Follower"] | None = None


def followers() -> list["Follower"]:
    """This process's. The first call takes up the watches of the tasks above it."""
    global _followers
    if _followers is None:
        _followers = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_begin_again)
        with contextlib.suppress(TypeError, ValueError):
            for folder, origin_s, follows_torch in json.loads(os.environ.get(WATCHES, "[]")):
                Follower(Path(folder), float(origin_s), follows_torch, is_child=True).start()
    return _followers


def _begin_again() -> None:
    """A fork has none of our threads, and its steps are not its parent's."""
    for inherited in followers()[:]:
        inherited.stop()
        Follower(inherited.folder, inherited.origin_s, inherited.follows_torch, is_child=True).start()


class Follower:
    def __init__(self, folder: Path, origin_s: float, follows_torch: bool, *, is_child: bool) -> None:
        self.folder, self.origin_s, self.follows_torch = folder, origin_s, follows_torch
        self.tracker = Tracker(origin_s)
        self._hooks: TorchHooks | None = None
        self._imports = [ImportWatch(name, self._hook_torch) for name in ("torch", internals.COMPILER)]
        self._must_start_writing = is_child
        self._pid = os.getpid()
        self._writer = threading.Thread(target=self._keep_writing, name="gpucal-training", daemon=True)
        self._finishing = threading.Event()

    def start(self) -> None:
        followers().append(self)
        for watch in self._imports if self.follows_torch else ():
            watch.start()

    def stop(self) -> None:
        followers().remove(self)
        for watch in self._imports:
            watch.cancel()
        if self._hooks:
            if self._pid == os.getpid():  # CUDA may not be touched in a fork
                self._hooks.read_gpu()
            self._hooks.remove()

    def end_step_by_hand(self, samples: float | None) -> None:
        with contextlib.suppress(*internals.FAULTS):  # on a GPU, an edge records an event
            self.tracker.end_step_by_hand(samples)
        if self._hooks:
            self._hooks.step_marked()
        self.start_reporting()

    def start_reporting(self) -> None:
        """A child that never trains, such as a loader's worker, starts no thread and writes no file."""
        if not self._must_start_writing:
            return
        self._must_start_writing = False
        atexit.register(self._finish)
        if util := sys.modules.get("multiprocessing.util"):  # whose forks end without atexit
            util.Finalize(None, self._finish, exitpriority=0)
        with contextlib.suppress(OSError, RuntimeError):
            self.folder.mkdir(mode=0o700, exist_ok=True)
            start_with_signals_blocked(self._writer)

    def snapshot(self) -> Training:
        hooks, rank = self._hooks, self.tracker.rank()
        rank = hooks.describe(rank) if hooks else rank
        if rank.rank is None and (number := os.environ.get("RANK", "")).isdecimal():
            rank = replace(rank, rank=int(number))
        return Training(
            ranks=[rank] if rank.count or rank.peak_reserved_mib else [],
            regions=self.tracker.regions(),
            set_up=hooks.set_up if hooks else SetUp(),
            gap=hooks.gap if hooks else None,
        )

    def _hook_torch(self) -> None:
        self._hooks = self._hooks or TorchHooks(sys.modules["torch"], self.tracker, self.start_reporting)
        self._hooks.install()

    def _keep_writing(self) -> None:
        began_s = time.monotonic()
        written: object = None
        while not self._finishing.is_set():
            if written != (written := self.tracker.version) and not self._write():
                return
            self._finishing.wait(min(max((time.monotonic() - began_s) / 600, _FASTEST_WRITE_S), _SLOWEST_WRITE_S))
        self._write()

    def _finish(self) -> None:
        if self._pid == os.getpid() and self._writer.is_alive() and not self._finishing.is_set():
            if self._hooks:
                self._hooks.read_gpu()
            self._finishing.set()
            self._writer.join(_FINISH_DEADLINE_S)

    def _write(self) -> bool:
        """Returns False once the task has ended, and taken the folder away."""
        path = self.folder / f"{self._pid}-{id(self):x}.json"
        try:
            replace_file(str(path), json.dumps(to_plain(self.snapshot())).encode())
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True
