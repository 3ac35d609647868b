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

_SHORT_US, _MAX_STAND_INS = 101, 16
# Work that asks for a longer one wants its threads left alone.
_MAX_INTERVAL_S = 0.05

# Each of the work's intervals has a short one of its own. If it reads that and later sets it, we know what it meant.
_short_for: dict[float, float] = {}
_meant_by: dict[float, float] = {}


def shorten_switch_interval() -> None:
    """Have a thread that runs Python give up the GIL at once, and not at its next call that waits."""
    interval_s = sys.getswitchinterval()
    is_new = interval_s not in _short_for and len(_short_for) < _MAX_STAND_INS
    if is_new and 2e-6 * _SHORT_US < interval_s <= _MAX_INTERVAL_S:
        short_us = _SHORT_US + 2 * len(_short_for)
        # It is kept in whole microseconds, rounded down.
        _meant_by.update(dict.fromkeys((1e-6 * short_us, 1e-6 * (short_us - 1)), interval_s + 5e-7))
        _short_for[interval_s] = 1e-6 * short_us + 5e-7
    _replace_switch_interval(_short_for)


def restore_switch_interval() -> None:
    """Does nothing if the work has set an interval of its own meanwhile."""
    _replace_switch_interval(_meant_by)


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
