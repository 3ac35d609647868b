"""Copies a thread's stack, and changes the interpreter's settings for the moment that a sample takes.

Each is one chain of compiled calls, within which no other thread runs. So a value that the work sets is never lost,
and no call of the work's returns while we hold its frame.
"""

import gc
import os
import sys
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, chain, compress, islice, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any, TypeVar

from gpucal_flow.workload.frames import MAX_FRAMES, FrameCopy, Stack

_Item = TypeVar("_Item")

# Python's own interval, and ours. Each is kept in whole microseconds, rounded down.
_DEFAULT_S, _SHORT_S, _ROUNDING_S = 1e-6 * 5000, 1e-6 * 101, 5e-7
_SHORTER = {_DEFAULT_S: _SHORT_S + _ROUNDING_S}
# Work that reads ours and sets it again later loses a microsecond, and means the default too.
_RESTORED = dict.fromkeys((_SHORT_S, 1e-6 * 100), _DEFAULT_S + _ROUNDING_S)


def shorten_switch_interval() -> None:
    """Have a thread that runs Python give up the GIL at once. Does nothing if the work has chosen an interval."""
    _replace_switch_interval(_SHORTER)


def restore_switch_interval() -> None:
    """Does nothing if the work has set an interval of its own meanwhile."""
    _replace_switch_interval(_RESTORED)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=restore_switch_interval)


def _replace_switch_interval(table: dict[float, float]) -> None:
    list(map(sys.setswitchinterval, filter(None, map(table.get, starmap(sys.getswitchinterval, [()])))))


def thread_idents() -> list[int]:
    """Of every Python thread, the newest first."""
    return _at_once(chain.from_iterable(starmap(sys._current_frames, [()])))


def stack_of(thread: int) -> Stack:
    """Empty if the thread has ended."""
    return [*map(FrameCopy._make, _at_once(map(attrgetter(*FrameCopy._fields), _frames_of(thread))))]


def live_frame(thread: int, depth: int) -> FrameType | None:
    """One frame with its variables, to be let go at once."""
    return next(iter(_at_once(islice(_frames_of(thread), depth, depth + 1))), None)


def _frames_of(thread: int) -> Iterator[FrameType]:
    innermost = map(methodcaller("get", thread), starmap(sys._current_frames, [()]))
    return takewhile(bool, accumulate(chain(innermost, repeat("f_back", MAX_FRAMES - 1)), getattr))


def _at_once(items: Iterator[_Item]) -> list[_Item]:
    """With the collector off: before Python 3.12, one within `sys._current_frames` can deadlock (CPython 106883)."""
    results: list[Any] = []
    steps = chain((gc.isenabled, gc.disable, partial(list, items)), compress([gc.enable], results))
    try:
        results.extend(map(methodcaller("__call__"), steps))
        return list(results[2])
    finally:
        if results == [True, None]:  # an audit hook refused
            gc.enable()
        results.clear()  # it is in a cycle
