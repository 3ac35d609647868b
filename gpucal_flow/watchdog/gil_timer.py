"""Starts a process when the watchdog's thread misses its turn, as it does while the work holds the GIL.

A POSIX timer calls system(3) on a thread of the C library's. That needs no GIL and no signal handler, and no process of
ours has to stand by.
"""

import ctypes
import os
import time

_SIGEV_THREAD = 2


class _SigEvent(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_byte * 64),
    )


class GilTimer:
    """Runs a shell's `line` once the time given to `set` has passed. Raises OSError where there are no such timers."""

    def __init__(self, line: str) -> None:
        libc = ctypes.PyDLL(None)  # with the GIL held, so that `set` and `close` cannot overlap
        self._librt = libc if hasattr(libc, "timer_create") else ctypes.PyDLL("librt.so.1")
        libc.strdup.restype = ctypes.c_void_p
        # Never freed: the timer's thread may be about to read it.
        event = _SigEvent(libc.strdup(os.fsencode(line)), 0, _SIGEV_THREAD, ctypes.cast(libc.system, ctypes.c_void_p))
        self._timer: ctypes.c_void_p | None = ctypes.c_void_p()
        if self._librt.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer)):
            raise OSError("no timer could be made")

    def set(self, seconds: float) -> None:
        once_after = (ctypes.c_long * 4)(0, 0, int(seconds), int(seconds % 1 * 1e9))
        if self._timer is not None:
            self._librt.timer_settime(self._timer, 0, once_after, None)

    def close(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            self._librt.timer_delete(timer)
