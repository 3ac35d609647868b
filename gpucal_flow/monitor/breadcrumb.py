"""A few shared bytes in which the sampler notes the driver call that it is in.

They outlive the sampler, so the monitor can name a call that hung or that ended the process.
"""

import mmap
import os
import struct
from typing import NamedTuple

from gpucal_flow.processes.descriptors import Descriptor

_LAYOUT = struct.Struct("d32s32s")
# One more byte counts the times that a GPU stopped being busy. Readings wait in the pipe, and that news cannot.
_SIZE = _LAYOUT.size + 1


class Call(NamedTuple):
    started_s: float
    """On the monotonic clock."""
    name: str
    gpu: str


class Breadcrumb:
    """The sampler's end."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, _SIZE)

    def enter(self, started_s: float, name: str, gpu: str) -> None:
        self._memory[:-1] = _LAYOUT.pack(started_s, name.encode(), gpu.encode())

    def leave(self) -> None:
        self._memory[:8] = b"\0\0\0\0\0\0\0\0"

    def note_a_pause(self) -> None:
        self._memory[-1] = (self._memory[-1] + 1) % 256


def pauses(file: Descriptor) -> bytes:
    """What changes whenever a GPU stops being busy."""
    try:
        return os.pread(file.fileno(), 1, _LAYOUT.size)
    except OSError:
        return b""


def create_file() -> Descriptor | None:
    """None where it cannot be shared. A stuck sampler is then replaced, but its call is not named."""
    try:
        return Descriptor.temporary(bytes(_SIZE)) if os.name == "posix" else None
    except OSError:
        return None


def current_call(file: Descriptor) -> Call | None:
    try:
        first, second = (os.pread(file.fileno(), _LAYOUT.size, 0) for _ in range(2))
    except OSError:
        return None
    started_s, *words = _LAYOUT.unpack(first)
    if not started_s or first != second:  # it changed under us, so the sampler is not stuck
        return None
    return Call(started_s, *(word.rstrip(b"\0").decode(errors="replace") for word in words))
