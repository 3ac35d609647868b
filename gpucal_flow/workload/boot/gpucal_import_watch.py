"""Waits, in a task's child, until there is something to follow: torch is imported, or the GPUs idle.

It is also installed as a top-level module, for `gpucal.pth`: importing the package would slow every child's start.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import gc
import os
import sys
import time

TYPE_CHECKING = False  # `typing` would add milliseconds to the start of every child
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# "1" while an open watch follows torch. `gpucal.pth` does nothing without it, so `torch=False` keeps us out of a
# task's children. A command is all the work there is: there it is then "0", for the stacks alone.
FOLLOW_TORCH = "GPUCAL_FOLLOW_TORCH"
# The folder of each open watch that looks at stacks, one a line.
STACK_FOLDERS = "GPUCAL_STACK_FOLDERS"
_FIRST_LOOK_S, _SLOWEST_LOOK_S, _IMPORT_DEADLINE_S = 0.1, 1.0, 5.0
_STALL_S, _SLOW_IMPORT_S = 0.5, 1.0
_start_thread, _sleep = _thread.start_new_thread, time.sleep
_importing = _thread.allocate_lock()
_follows_forks = False


class ImportWatch:
    """A finder that calls back once the work has imported a module, so that we never import it ourselves.

    `callback` must not raise.
    """

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._is_asking_the_others = False

    def start(self) -> None:
        module = sys.modules.get(self._name)
        if module is None:
            sys.meta_path.insert(0, self)
        else:
            self._callback()

    def cancel(self) -> None:
        # A new list: another thread may be in the middle of this one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking_the_others:
            return None
        self._is_asking_the_others = True
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._is_asking_the_others = False
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module") and hasattr(loader, "__dict__") and not isinstance(loader, type):
            loader.exec_module = self._then_call_back(loader, loader.exec_module)
        return spec

    def _then_call_back(self, loader: Any, execute: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            if any(finder is self for finder in sys.meta_path):
                self.cancel()
                self._callback()

        return exec_module


def follow() -> None:
    """In a task's child. Both `gpucal.pth` and our `sitecustomize` may call it."""
    if os.environ.get(FOLLOW_TORCH) == "1" and not any(isinstance(finder, ImportWatch) for finder in sys.meta_path):
        ImportWatch("torch", lambda: _call("process", lambda process: process.followers())).start()
    if os.environ.get(FOLLOW_TORCH) and os.environ.get(STACK_FOLDERS) and not _follows_forks:
        from importlib.machinery import SourceFileLoader

        follow_forks()
        _sample_when_asked()
        stacks = type(sys)("gpucal_stacks")
        try:
            SourceFileLoader(
                stacks.__name__, __file__.replace("gpucal_import_watch.py", "gpucal_stacks.py")
            ).exec_module(stacks)
        except OSError:
            return
        stacks.start()


def follow_forks() -> None:
    """Have this process's forks sampled. Where it is a child too, its first copy of this module sees to that."""
    global _follows_forks
    if _follows_forks or not hasattr(os, "register_at_fork"):
        return
    if not getattr(sys.modules.get("gpucal_import_watch"), "_follows_forks", False):
        os.register_at_fork(before=_finish_importing, after_in_child=_sample_when_asked)
    _follows_forks = True


def _finish_importing() -> None:
    """Before a fork, which would inherit the lock of a module that our thread is importing, and never get it."""
    if _importing.acquire(timeout=_IMPORT_DEADLINE_S):
        _importing.release()


def _sample_when_asked() -> None:
    """Start a thread for each watch. It is none of `threading`'s, so the work can neither count nor join it."""
    global _importing
    _importing = _thread.allocate_lock()
    caller = sys._getframe().f_back
    will_exec = caller is not None and caller.f_code.co_name == "_execute_child"
    if will_exec or not hasattr(_signal, "pthread_sigmask") or not isinstance(_start_thread, type(len)):  # gevent's
        return
    for folder in os.environ.get(STACK_FOLDERS, "").splitlines():
        before = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals() - {_signal.SIGSEGV, _signal.SIGBUS})
        try:
            _start_thread(_wait_and_sample, (folder, _thread.get_ident(), time.monotonic()))
        except RuntimeError:
            pass
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, before)


def _wait_and_sample(folder: str, thread: int, began_s: float) -> None:
    try:
        stalls = _StallWatch(thread, began_s)
        is_asked = False
        while not is_asked:
            _sleep(step_s := min(max((time.monotonic() - began_s) / 10, _FIRST_LOOK_S), _SLOWEST_LOOK_S))
            with _importing:
                stalls.check(step_s)
                is_asked = os.path.islink(f"{folder}{os.sep}period")  # noqa: PTH114
                stalls.check()
                if stalls.stack and os.path.isdir(folder):  # noqa: PTH112 - the GPUs idled during the stall
                    is_asked = True
                    _call("child_samples", lambda module: module.deliver_a_stall(folder, *stalls.span_s, stalls.stack))
                elif is_asked:
                    _call("child_samples", lambda _: None)
            stalls.stack = []
        stalls.check(_SLOW_IMPORT_S)  # the work may be past a call that stalled the import, so no line gets that time
        stalls.stack = []
        _call("child_samples", lambda module: module.sample_into(folder, thread, stalls.span_s[1]))
    except Exception:  # noqa: BLE001 - it would be printed as the work's own, perhaps as Python shuts down
        pass


class _StallWatch:
    """Keeps the stack of a long call that held the GIL, until the sampler is imported. That call has just returned."""

    def __init__(self, thread: int, began_s: float) -> None:
        self._thread, self._awake_s = thread, began_s
        self.span_s = (began_s, began_s)
        self.stack: list[tuple[Any, ...]] = []
        self.check()

    def check(self, expected_s: float = 0.0) -> None:
        """`expected_s` is how long ago the last check should have been."""
        before_s, self._awake_s = self._awake_s, time.monotonic()
        if self._awake_s - before_s > expected_s + _STALL_S:
            self.stack = _stack_of(self._thread)
            if self.span_s[0] == self.span_s[1]:  # only once
                atexit.register(_finish_importing)  # that call may have been the work's last
            self.span_s = (before_s, self._awake_s)


def _stack_of(thread: int) -> list[tuple[Any, ...]]:
    """The fields of a `FrameCopy` for each frame."""
    was_enabled = gc.isenabled()
    gc.disable()  # as in `interpreter._at_once`
    try:
        frame = sys._current_frames().get(thread)
    finally:
        if was_enabled:
            gc.enable()
    stack = []
    while frame:
        stack.append((frame.f_code, frame.f_globals, frame.f_lasti))
        frame = frame.f_back
    return stack


def _call(name: str, use: Callable[[Any], object]) -> None:
    try:
        import importlib.util

        if importlib.util.find_spec("gpucal_flow") is None:  # another environment: lend it this package, and no more
            package = __file__.rsplit(os.sep, 3)[0]
            spec: Any = importlib.util.spec_from_file_location("gpucal_flow", f"{package}{os.sep}__init__.py")
            sys.modules["gpucal_flow"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["gpucal_flow"])
        use(importlib.import_module(f"gpucal_flow.workload.{name}"))
    except (ImportError, AttributeError, OSError):
        pass  # the task has ended and its code package has gone, or this is another release
