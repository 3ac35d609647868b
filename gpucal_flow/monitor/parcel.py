"""One value, pickled, over the socket between a step and its sampler.

Its `PickleBuffer`s, which can be several MB, follow the pickle as they are. They arrive as views of a mapping of
their own, which goes back to the system as soon as they are dropped: malloc would keep the room.
"""

import io
import itertools
import mmap
import pickle
import socket
import sys
from typing import Any

from gpucal_flow.monitor.checkpoint import PROTOCOL

# Where there is no such flag, it is enough that our threads block SIGPIPE.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_BUFFERS_A_WRITE = 8  # each write wakes the reader, and a history has hundreds of columns


def send(connection: socket.socket, value: object) -> None:
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(value, PROTOCOL, buffer_callback=buffers.append)
    views = [buffer.raw() for buffer in buffers]
    connection.sendall(pickle.dumps((pickled, [len(view) for view in views]), PROTOCOL), _NO_SIGPIPE)
    for start in range(0, len(views), _BUFFERS_A_WRITE):
        connection.sendall(b"".join(views[start : start + _BUFFERS_A_WRITE]), _NO_SIGPIPE)


def receive(connection: socket.socket) -> Any:
    """The ends take turns, so nothing can follow a parcel to be lost in the reader's buffer."""
    with connection.makefile("rb") as file:
        pickled, sizes = _Unpickler(file).load()
        edges = [0, *itertools.accumulate(sizes)]
        room = memoryview(mmap.mmap(-1, edges[-1], access=mmap.ACCESS_COPY) if edges[-1] else bytearray())
        if file.readinto(room) < len(room):
            raise EOFError("the other end hung up in the middle of a parcel")
    # Not PickleBuffers again: before Python 3.13, one that wraps a memoryview can crash the garbage collector.
    buffers = [room[start:end] for start, end in itertools.pairwise(edges)]
    return _Unpickler(io.BytesIO(pickled), buffers=buffers).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """If an object of the work's slipped into a request, unpickling it could import all of torch in the sampler."""
        if module.partition(".")[0] not in {"gpucal_flow", *sys.stdlib_module_names}:
            raise pickle.UnpicklingError(f"{module} is not for the sampler to import")
        return super().find_class(module, name)
