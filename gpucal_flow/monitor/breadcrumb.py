"""A few shared bytes in which the sampler notes the driver call that it is in.

They outlive the sampler, so the monitor can name a call that hung or that ended the process.
"""

import mmap
import os
import struct
from typing import NamedTuple

_LAYOUT = struct.Struct("d32s32s")


class Call(NamedTuple):
    started_s: float
    """On the monotonic clock."""
    name: str
    gpu: str


class Breadcrumb:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, _LAYOUT.size)

    @classmethod
    def create(cls) -> "Breadcrumb | None":
        """None where it cannot be shared. A stuck sampler is then replaced, but its call is not named."""
        if os.name != "posix":
            return None
        try:
            descriptor = _anonymous_file()
            os.write(descriptor, bytes(_LAYOUT.size))
            return cls(descriptor)
        except OSError:
            return None

    def enter(self, started_s: float, name: str, gpu: str) -> None:
        self._memory[:] = _LAYOUT.pack(started_s, name.encode(), gpu.encode())

    def leave(self) -> None:
        self._memory[:8] = b"\0\0\0\0\0\0\0\0"

    def call(self) -> Call | None:
        first, second = self._memory[:], self._memory[:]
        started_s, *words = _LAYOUT.unpack(first)
        if not started_s or first != second:  # it changed under us, so the sampler is not stuck
            return None
        return Call(started_s, *(word.rstrip(b"\0").decode(errors="replace") for word in words))

    def close(self) -> None:
        self._memory.close()
        os.close(self.descriptor)


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # macOS and some conda builds lack it
        return os.memfd_create("gpucal")
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
