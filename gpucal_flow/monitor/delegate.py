"""Has the sampler fold and draw a live snapshot, so that the step's own process need not.

The sampler only ever works on a copy of the history. If it does not answer, nothing is lost but time.
"""

import contextlib
import itertools
import socket
import threading
from collections.abc import Callable, Sequence
from pickle import PickleBuffer
from typing import TYPE_CHECKING, Any, NamedTuple

from gpucal_flow.monitor import parcel
from gpucal_flow.monitor.checkpoint import Checkpoint
from gpucal_flow.monitor.wire import unpack

if TYPE_CHECKING:
    from gpucal_flow.record.recorder import Recorder

# The first answer takes longest, because the sampler imports the rules for it.
_ANSWER_S = 5.0


class Request(NamedTuple):
    checkpoint: Checkpoint | None
    """To replace the sampler's copy."""
    lines: Sequence[PickleBuffer | memoryview]
    """What that copy has yet to fold."""
    question: Callable[["Recorder"], Any]
    wants_checkpoint: bool


class Reply(NamedTuple):
    answer: Any
    checkpoint: Checkpoint | None


class Delegate:
    """The step's end. After one failure it stays shut, since the two ends may no longer agree."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._socket.settimeout(_ANSWER_S)
        self._asking = threading.Lock()
        self.is_open = True

    def ask(self, request: Request) -> Reply | None:
        with self._asking:
            try:
                parcel.send(self._socket, request)
                return Reply(*parcel.receive(self._socket))
            except Exception:  # noqa: BLE001 - the caller then asks here, and meets any fault of the question's own
                self._hang_up()
                return None

    def close(self) -> None:
        self._hang_up()
        with self._asking:  # or the work could be given the descriptor's number while we still read from it
            self._socket.close()

    def _hang_up(self) -> None:
        self.is_open = False
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


def serve(descriptor: int) -> None:
    """The sampler's end. Hanging up is its only way to fail, so that the readings go on."""
    with contextlib.suppress(Exception), socket.socket(fileno=descriptor) as connection:
        connection.setblocking(True)  # the work may have set a default timeout before the socket was made
        while True:
            request: Request = parcel.receive(connection)
            if request.checkpoint:
                recorder = request.checkpoint.opened()
            for message in itertools.chain.from_iterable(unpack(bytes(lines)) for lines in request.lines):
                recorder.add(message)
            answer = request.question(recorder)
            parcel.send(connection, Reply(answer, Checkpoint.of(recorder) if request.wants_checkpoint else None))
            del request, answer
