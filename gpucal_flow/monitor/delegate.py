"""Has the sampler fold and draw a live snapshot, so that the step's own process need not.

The sampler only ever works on a copy of the history. If it does not answer, nothing is lost but time.
"""

import contextlib
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from gpucal_flow.monitor.checkpoint import PROTOCOL, Checkpoint
from gpucal_flow.monitor.wire import unpack

if TYPE_CHECKING:
    from gpucal_flow.record.recorder import Recorder

# The first answer takes longest, because the sampler imports the rules for it.
_ANSWER_S = 5.0
# Where there is no such flag, it is enough that our threads block SIGPIPE.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Request(NamedTuple):
    checkpoint: Checkpoint | None
    """To replace the sampler's copy."""
    lines: list[bytes]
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
                _send(self._socket, request)
                with self._socket.makefile("rb") as replies:
                    return Reply(*pickle.load(replies))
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


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """If an object of the work's slipped into a request, unpickling it could import all of torch here."""
        if module.partition(".")[0] not in {"gpucal_flow", *sys.stdlib_module_names}:
            raise pickle.UnpicklingError(f"{module} is not for the sampler to import")
        return super().find_class(module, name)


def serve(descriptor: int) -> None:
    """The sampler's end. Hanging up is its only way to fail, so that the readings go on."""
    with contextlib.suppress(Exception), socket.socket(fileno=descriptor) as connection:
        connection.setblocking(True)  # the work may have set a default timeout before the socket was made
        with connection.makefile("rb") as requests:
            while True:
                request: Request = _Unpickler(requests).load()
                if request.checkpoint:
                    recorder = request.checkpoint.opened()
                for lines in request.lines:
                    for message in unpack(lines):
                        recorder.add(message)
                answer = request.question(recorder)
                _send(connection, (answer, Checkpoint.of(recorder) if request.wants_checkpoint else None))
                del request, answer


def _send(connection: socket.socket, value: object) -> None:
    pickle.dump(value, SimpleNamespace(write=lambda piece: connection.sendall(piece, _NO_SIGPIPE)), PROTOCOL)
