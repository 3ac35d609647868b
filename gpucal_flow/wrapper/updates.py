"""Profiles as marked lines of a container's log, and back.

An update is a stored profile, compressed, in base64, and cut into numbered lines. The work can print such lines too, so
the reader trusts nothing in them.
"""

import base64
import json
import re
import threading
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpucal_flow.model import codec
from gpucal_flow.model.plain import to_plain
from gpucal_flow.model.recording import Context
from gpucal_flow.result import Profile, restored
from gpucal_flow.util.bounded import parse_json
from gpucal_flow.util.errors import GpucalError, describe

# A pipe takes 4,096 bytes in one piece, whoever else writes to it. A container runtime splits lines at 16 KiB.
LINE_CHARS = 4000
MAX_LINES, MAX_JSON_BYTES = 1000, 16 * 2**20
_MARKED = re.compile(rb"::gpucal:: (\d{1,4})/(\d{1,4}) ([A-Za-z0-9+/=]{1,%d})\r?$" % LINE_CHARS)
# What is kept of a line whose end has not come. A marked line is far shorter.
_MAX_PENDING_BYTES = 65536
# Of updates that have not been looked at, older ones are needed only if the newer are damaged.
_MAX_UNREAD = 4
_IDENTITY = ("orchestrator", "task", "attempt", "user", "project", "artifact")


def marked_lines(document: codec.Document) -> list[bytes]:
    """An update's lines, each for one write. Each begins by ending whatever line the work has left open."""
    text = base64.b64encode(zlib.compress(json.dumps(document, separators=(",", ":")).encode()))
    parts = [text[start : start + LINE_CHARS] for start in range(0, len(text), LINE_CHARS)]
    if len(parts) > MAX_LINES:
        raise GpucalError(f"it would take over {MAX_LINES:,} lines of the log")
    return [b"\n::gpucal:: %d/%d %s\n" % (number, len(parts), part) for number, part in enumerate(parts, 1)]


def unmarked(line: bytes) -> bytes:
    """A line of the log without what is ours. That leaves its timestamp, or the start of a line of the work's."""
    match = _MARKED.search(line)
    return line[: match.start()] + line[match.end() :] if match else line


def split_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Lines with their ends. A very long one comes in pieces, which never divide a marked end."""
    pending = b""
    for chunk in chunks:
        *lines, pending = (pending + chunk).split(b"\n")
        yield from (line + b"\n" for line in lines)
        if len(pending) > 2 * _MAX_PENDING_BYTES:
            yield pending[:-_MAX_PENDING_BYTES]
            pending = pending[-_MAX_PENDING_BYTES:]
    if pending:
        yield pending


class UpdateReader:
    """The last valid update in a log, as a profile of the task that `context` names. Threads may share it."""

    def __init__(self, context: Context) -> None:
        self._identity = {name: to_plain(getattr(context, name)) for name in _IDENTITY}
        self._lock = threading.Lock()
        self._parts: list[bytes] = []
        self._unread: deque[bytes] = deque(maxlen=_MAX_UNREAD)
        self._latest: Profile | None = None
        self.problem: str | None = None
        """Why an update was last refused."""

    def feed(self, line: bytes) -> None:
        if not (match := _MARKED.search(line)):
            return
        number, count = int(match[1]), int(match[2])
        with self._lock:
            if number == 1:
                self._parts = []
            if number == len(self._parts) + 1 and number <= count <= MAX_LINES:
                self._parts.append(match[3])
                if number == count:
                    self._unread.append(b"".join(self._parts))
                    self._parts = []

    def latest(self) -> Profile | None:
        """Updates are decoded only here: a log that is read from its start may hold thousands."""
        with self._lock:
            while self._unread:
                try:
                    self._latest = self._decode(self._unread.pop())
                    self._unread.clear()
                except (ValueError, zlib.error) as error:
                    self.problem = describe(error)
            return self._latest

    def _decode(self, text: bytes) -> Profile:
        inflater = zlib.decompressobj()
        data = inflater.decompress(base64.b64decode(text), MAX_JSON_BYTES)
        if not inflater.eof:
            raise GpucalError(f"it is cut short, or larger than {MAX_JSON_BYTES // 2**20} MiB")
        document = parse_json(data.decode())
        recording, findings = codec.decode(document)
        context = replace(recording.context, **self._identity)
        if recording.state == "running":  # `restored` would take a clock that is behind ours for a kill
            return Profile(replace(recording, context=context), findings)
        return restored({**document, "context": to_plain(context)})
