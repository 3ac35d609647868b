"""File descriptors that we hold in the work's own process.

The work may close every descriptor, as a daemon does, and then be given the same numbers for its own files. So ours are
moved to numbers that it is unlikely to reach, and before each use we check that the number still leads to our file.
Python's file objects and `mmap` cannot do that: they close their number whoever has it.
"""

import contextlib
import errno
import os
import sys

# Ours go this far below the limit on open files, or below 1024 if the limit is higher: the kernel's table grows to fit.
_ROOM, _MAX_NUMBER = 64, 1024
_FIRST_AFTER_THE_STREAMS = 3


class DescriptorLostError(OSError):
    """The work has closed the descriptor."""

    def __init__(self) -> None:
        super().__init__(errno.EBADF, "the work closed one of gpucal's file descriptors")


class Descriptor:
    """Takes over an open descriptor. Nothing closes it but `close`."""

    def __init__(self, number: int, path: str | os.PathLike[str] | None = None) -> None:
        """Give the `path` that was opened where the work is running meanwhile: it may have the number already."""
        self._identity = _identity(path or number)
        self._number = number
        if (copy := _high_copy(self.fileno())) is not None:
            self.close()
            self._number = copy

    @classmethod
    def temporary(cls, content: bytes = b"") -> "Descriptor":
        """A file with no name."""
        if hasattr(os, "memfd_create"):  # macOS and some conda builds lack it
            file = cls(os.memfd_create("gpucal"))
        else:
            import tempfile

            with tempfile.TemporaryFile() as made:
                file = cls(os.dup(made.fileno()))
        try:
            file.write(content)
        except OSError:
            file.close()
            raise
        return file

    @classmethod
    def pipe(cls) -> tuple["Descriptor", "Descriptor"]:
        """(the reading end, the writing end)"""
        reading, writing = os.pipe()
        return cls(reading), cls(writing)

    @property
    def is_ours(self) -> bool:
        try:
            return self._number >= 0 and _identity(self._number) == self._identity
        except OSError:
            return False

    def fileno(self) -> int:
        """The number, for one call. Raises DescriptorLostError if it is no longer ours."""
        if not self.is_ours:
            raise DescriptorLostError
        return self._number

    def read(self, size: int) -> bytes:
        return os.read(self.fileno(), size)

    def read_from_start(self, size: int) -> bytes:
        """Up to `size` bytes of a file that another process has written."""
        size = min(size, os.fstat(self.fileno()).st_size)
        os.lseek(self.fileno(), 0, os.SEEK_SET)
        return self.read(size)

    def write(self, data: bytes) -> None:
        while data:
            data = data[os.write(self.fileno(), data) :]

    def close(self) -> None:
        with contextlib.suppress(DescriptorLostError):
            number, self._number = self.fileno(), -1
            os.close(number)


def replace_file(path: str, data: bytes) -> None:
    """Write it whole or not at all. While the storage is slow, the work has time to close our number and reuse it."""
    part = f"{path}.part"
    file = Descriptor(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0), 0o666), part)
    try:
        file.write(data)
    finally:
        file.close()
    os.replace(part, path)  # noqa: PTH105 - a child's sampler imports this module, and pathlib is slow to import


def _identity(file: int | str | os.PathLike[str]) -> tuple[int, int]:
    status = os.stat(file)  # noqa: PTH116
    return status.st_dev, status.st_ino


def _high_copy(number: int) -> int | None:
    if sys.platform != "win32":
        import fcntl

        high = min(os.sysconf("SC_OPEN_MAX"), _MAX_NUMBER) - _ROOM
        for lowest in (max(high, _FIRST_AFTER_THE_STREAMS), _FIRST_AFTER_THE_STREAMS):
            with contextlib.suppress(OSError):  # the work may have used them all
                return int(fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, lowest))
    return None
