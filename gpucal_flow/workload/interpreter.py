"""The two settings of the interpreter that a stack sample changes for a moment, and puts back.

Each change is one chain of compiled calls. No other thread runs within it, so a value that the work sets is never lost.
"""

import gc
import os
import sys
from itertools import chain, compress, starmap
from operator import methodcaller
from types import FrameType
from typing import Any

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


def current_frames() -> dict[int, FrameType]:
    """`sys._current_frames()`. Before Python 3.12, a collection within it can deadlock the process (CPython 106883)."""
    results: list[Any] = []
    steps = chain((gc.isenabled, gc.disable, sys._current_frames), compress([gc.enable], results))
    try:
        results.extend(map(methodcaller("__call__"), steps))
        return dict(results[2])
    finally:
        if results == [True, None]:  # an audit hook refused
            gc.enable()
        results.clear()  # it is in a cycle, and the frames hold the work's tensors
